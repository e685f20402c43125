"""What a row's columns stand for: its messages, its tools and its reference."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from rl.core.errors import UserError
from rl.core.tool_calls import Schema
from rl.core.typed import text_of
from rl.core.types import Message
from rl.data import chats, choices
from rl.data.columns import COLUMNS, LETTERED_CHOICES, column_name, is_blank, present

T = TypeVar("T")

_ADDITIONS = {"input", "system", "history", "context", "choices", "starter_code"}
_OPTIONAL = _ADDITIONS | {"tools", "reasoning"}
_FORMS = {"tools": "a list of tools", "history": "a history"}


class Choice(NamedTuple):
    """What a recipe's `columns` says, by plain names."""

    mapped: frozenset[str] = frozenset()
    """They come before any other column for their part."""
    ignored: frozenset[str] = frozenset()
    """They stand for nothing, and are kept only for graders."""


class _Header(NamedTuple):
    """What follows from a row's column names alone."""

    aliases: dict[str, str]
    """The names as they were written, by their plain forms, where those differ."""
    parts: dict[str, tuple[str, ...]]
    lettered: tuple[str, ...]
    distractors: tuple[str, ...]
    is_bare: bool
    """Whether no column could add to the prompt. Most large data sets are so, and are read faster for it."""


@functools.lru_cache(maxsize=256)
def _header(names: tuple[str, ...], choice: Choice) -> _Header:
    aliases = {column_name(name): name for name in names if column_name(name) not in names}
    whole_parts = (name for part in choice.ignored & _OPTIONAL for name in COLUMNS[part])
    known, mapped = {*names, *aliases}.difference(choice.ignored, whole_parts), choice.mapped
    parts = {part: [name for name in columns if name in known] for part, columns in COLUMNS.items()}
    if {"query", "entry_point", "starter_code"} <= known:  # In LeetCodeDataset, `prompt` holds only imports.
        parts["prompt"].sort(key=lambda name: name != "query")
    ordered = {
        part: tuple(sorted(found, key=lambda name: name not in mapped)) for part, found in parts.items() if found
    }
    if "choices" in choice.ignored:
        known = set()
    lettered = next((form for form in LETTERED_CHOICES if known.issuperset(form[:3])), ())
    distractors = sorted(name for name in known if name.startswith(("incorrect_answer", "distractor")))
    is_bare = not (lettered or distractors or ordered.keys() & _ADDITIONS)
    return _Header(aliases, ordered, tuple(name for name in lettered if name in known), tuple(distractors), is_bare)


class Layout:
    """Reads one row, whichever of the usual data sets it comes from. A fault raises `UserError`, with `place`.

    `data` has each column under its own name, and also in lower case with underscores.
    """

    def __init__(
        self, place: str, row: dict[str, Any], used: dict[str, str] | None = None, choice: Choice | None = None
    ) -> None:
        """It notes in `used` what each column became."""
        self.place, self.choice = place, choice or Choice()
        self._header = _header(tuple(row), self.choice)
        self.data = dict(row)
        for plain, name in self._header.aliases.items():
            self.data[plain] = row[name]
        self._used = {} if used is None else used
        self._shuffled_answer: str | None = None

    def column(self, part: str) -> str | None:
        """The first of the part's columns in `rl.COLUMNS` that has a value."""
        for name in self._header.parts.get(part, ()):
            if not is_blank(value := self.data[name]) and value != []:
                return name
        return None

    def use(self, column: str, as_what: str) -> Any:
        """The column's value, or None. `rl check` will report it `as_what`."""
        plain = column_name(column)
        self._used[plain] = as_what
        return self.data[column] if column in self.data else self.data.get(plain)

    def has(self, column: str) -> bool:
        return column in self.data or column_name(column) in self.data

    def ignore(self, part: str) -> None:
        """For a part that comes from elsewhere."""
        parts = {name: columns for name, columns in self._header.parts.items() if name != part}
        self._header = self._header._replace(parts=parts)

    def prefer(self, part: str, column: str) -> None:
        """Makes this column the part's first, unless the recipe has mapped one."""
        if self.column(part) not in self.choice.mapped:
            self._header = self._header._replace(parts=self._header.parts | {part: (column,)})

    def filled(self, part: str) -> list[str]:
        """All the part's columns that have a value."""
        return [name for name in self._header.parts.get(part, ()) if not is_blank(self.data[name])]

    def lacks(self, what: str, remedy: str) -> UserError:
        """An error that lists the row's columns."""
        return UserError(f"{self.place}: {what}, but this row has: {present(self.data)}.\n{remedy}")

    def prompt(self, with_context: bool = True) -> list[Message]:
        """The whole conversation that the row holds. A chat may end with a reply."""
        column = self.column("prompt")
        if column is None:
            raise self._no_prompt()
        value = self.data[column]
        # `conversation` may also hold a dialogue as prose.
        is_chat = column in COLUMNS["chat"] and (column != "conversation" or _is_structured(value))
        if is_chat or (isinstance(value, list) and isinstance(value[0], dict)):
            messages = self.decode(column, "the messages", chats.messages_of)
        elif isinstance(value, str) and "Assistant:" in value and (turns := self._transcript(value)):
            self.use(column, "the messages")
            messages = turns if turns[-1]["content"] else turns[:-1]
        elif self._header.is_bare:
            return [{"role": "user", "content": text_of(self.use(column, "the prompt"))}]
        else:
            messages = [{"role": "user", "content": self.question(column, with_context)}]
        return self.opening(messages) + messages

    def _transcript(self, text: str) -> list[Message] | None:
        """Beside a reference, text after the last `Assistant:` begins the reply, so the whole stays a prompt."""
        turns = chats.transcript_of(text)
        is_begun = turns and turns[-1]["role"] == "assistant" and turns[-1]["content"]
        return None if is_begun and self.column("answer") else turns

    def opening(self, messages: list[Message]) -> list[Message]:
        """The system message and the history, which come before `messages`."""
        opening = []
        if (column := self.column("system")) and not (messages and messages[0]["role"] == "system"):
            opening.append({"role": "system", "content": text_of(self.use(column, "the system message"))})
        if (column := self.column("history")) and len(messages) == 1 and _is_structured(self.data[column]):
            opening += self.decode(column, "the history", chats.history_of)
        return opening

    def question(self, column: str, with_context: bool = True) -> str:
        """The text in `column`, with all else that is needed to answer it."""
        question = text_of(self.use(column, "the prompt"))
        text = question
        if column == "instruction" and self.column("input"):
            text += f"\n\n{text_of(self.use('input', 'the prompt'))}"
        if with_context and (context := self._context()) and context not in text:
            text = f"{context}\n\n{text}"
        if (options := self._options(question)) and not choices.are_listed_in(text, options):
            text += f"\n\n{choices.listed(options)}"
        if self.column("starter_code"):
            starter = text_of(self.use("starter_code", "the prompt")).rstrip()
            text += "" if starter.strip() in text else f"\n\nUse this starter code:\n```python\n{starter}\n```"
        return text

    def _context(self) -> str | None:
        column = self.column("context")
        passages = _passages(self.data[column]) if column else None
        if not column or not passages:
            return None
        if any(self.data[name] == self.data[column] for name in self.filled("completion")):  # It is what to write.
            return None
        self.use(column, "the context")
        return "\n\n".join(passages)

    def _options(self, question: str) -> list[str] | None:
        """Where they are not in `choices` as a list, it puts them there, for graders."""
        header = self._header
        if column := self.column("choices"):
            options, columns = choices.option_texts(self.data[column]), [column]
        elif columns := [name for name in header.lettered if not is_blank(self.data[name])]:
            # Columns named a, b and c may as well be coefficients.
            is_picked = columns[0] != "a" or str(self.data.get(self.column("answer") or "")).strip().lower() in columns
            options = [text_of(self.data[name]) for name in columns] if len(columns) > 1 and is_picked else None
        elif header.distractors and not is_blank(right := self.data.get("correct_answer")):
            columns = [name for name in header.distractors if not is_blank(self.data[name])]
            wrong = [text for name in columns for text in _listed(self.data[name])]
            options, letter = choices.shuffled(question, text_of(right), wrong)
            # SciQ is also asked as free text, so its answer stays, unless that could be an index or a letter.
            stays = columns[0].startswith("distractor") and len(text_of(right)) > 2
            self._shuffled_answer = None if stays else letter
        else:
            return None
        if options:
            for name in columns:
                self.use(name, "the options")
            given = self.data.get("choices")
            if not isinstance(given, list) and not (isinstance(given, dict) and "text" in given):
                self.data["choices"] = options
        return options

    def _no_prompt(self) -> UserError:
        if blank := self._header.parts.get("prompt"):
            name = self._header.aliases.get(blank[0], blank[0])
            return UserError(f"{self.place}: its `{name}` is blank.\nFill it in, or remove the row.")
        return UserError(
            f"{self.place}: no prompt was found among the columns: {present(self.data)}.\n"
            "Name its column, as in `columns: {prompt: NAME}`."
        )

    def tools(self) -> list[Schema] | None:
        column = self.column("tools")
        if not column or not _holds_tools(self.data[column]):
            return None
        return self.decode(column, "the tools", chats.tools_of) or None

    def reference(self, without: tuple[str, ...] = ()) -> Any:
        """The reference answer, or None. Call `prompt` first, which decides the letter of an option."""
        data, column = self.data, self.column("answer")
        if self._shuffled_answer:
            self.use("correct_answer", "an option, and the reference")
            return self._shuffled_answer
        verl = data.get("reward_model")
        if (
            column != "answer"
            and column not in self.choice.mapped
            and "reward_model" not in self.choice.ignored
            and isinstance(verl, dict)
            and not is_blank(verl.get("ground_truth"))
        ):
            answer = self.use("reward_model", "the reference")["ground_truth"]
        elif column and column not in without and (column == "answer" or not self._has_blank_answer):
            answer = self.use(column, "the reference")
        else:  # A blank `answer` is missing. No other column stands in for it.
            return None
        # In a CSV cell, ["a", "b"] lists the accepted answers, but [0, 1] is an interval.
        if isinstance(answer, list) and hasattr(answer, "text") and not (answer and isinstance(answer[0], str | dict)):
            return str(answer)
        return answer

    @property
    def _has_blank_answer(self) -> bool:
        return "answer" in self._header.parts.get("answer", ()) and not self.choice.mapped & set(COLUMNS["answer"][1:])

    def decode(self, column: str, as_what: str, read: Callable[[Any], T]) -> T:
        """What `read` makes of the column."""
        with self._explaining(column):
            return read(self.use(column, as_what))

    @contextmanager
    def _explaining(self, column: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, RecursionError) as error:
            raise UserError(
                f"{self.place}: {column} is not {_FORMS.get(column, 'a list of messages')}: {error}, in "
                f"{str(self.data[column])[:80]}\nWrite it as docs/data.md shows, or set `columns: {{{column}: false}}`."
            ) from error


def _listed(value: Any) -> list[str]:
    return list(map(text_of, value if isinstance(value, list) else [value]))


def _is_structured(value: Any) -> bool:
    """A column of that name may also hold prose, which is then reported as unused."""
    return str(value).lstrip().startswith(("[", "{"))


def _holds_tools(value: Any) -> bool:
    return _is_structured(value) and "{" in str(value) and "name" in str(value)


def _passages(value: Any) -> list[str] | None:
    """A text, a list of them, HotpotQA's titled sentences or PubMedQA's abstracts."""
    if isinstance(value, dict) and "sentences" in value and "title" in value:
        return [f"{title}: {''.join(text)}" for title, text in zip(value["title"], value["sentences"], strict=False)]
    value = value.get("contexts") if isinstance(value, dict) else value
    passages = value if isinstance(value, list) else [value]
    return passages if all(isinstance(passage, str) for passage in passages) else None
