"""What is compared to tell whether two tasks are the same."""

import functools
import itertools
import json
import pickle
import re
import unicodedata
from typing import Any, NamedTuple

import xxhash

from rl.core.types import Task
from rl.data.columns import column_name

# Words, numbers and operators. Of sentence punctuation only what is mathematics is kept: 3.5, 1:2, n!, f'(x), !=.
_PATTERN = r"""\ ? ( [^\W\d]{2,} | (?:[^\W\d] | \.?\d+(?:[.,:]\d+)* | \)) (?:!+ | '+(?=\())? | !=
    | [^\w\s.,;:!?"'\u2018\u2019\u201c\u201d\u2026\u3002\uff01\uff0c\uff1f\u200b\ufeff] )"""
_TOKEN = re.compile(_PATTERN, re.VERBOSE)
_ASCII_TOKEN = re.compile(_PATTERN.replace(r"[^\W\d]", "[a-z_]"), re.VERBOSE | re.ASCII)  # The same, but faster.
_LABELS = {"id", "idx", "index", "uid", "uuid", "task_id", "unique_id", "question_id", "split", "unnamed:_0"}
_SCALARS = (str, int, float)
_LEAST_PART, _LEAST_QUESTION = 3, 6


class Keys(NamedTuple):
    """Hashes of a task. Those that it has nothing for are 0."""

    exact: int
    """The messages and the data, less columns that only label the row."""
    near: int
    """The same, whatever the prompt's case, spacing and punctuation."""
    facts: int
    """The same, less the question's words: its numbers and operators, the template and the hidden data."""
    question: int
    """What the row itself asks, without the template."""
    prompt: int
    answer: int


class Parts(NamedTuple):
    """A task, divided into its fixed template, its own question and its hidden data."""

    template: str
    question: list[str]
    hidden: dict[str, str]
    """The data that the prompt does not show."""
    from_data: bool
    system: str
    said: str


def tokens(text: str) -> list[str]:
    if text.isascii():
        return _ASCII_TOKEN.findall(text.lower())
    return _TOKEN.findall(unicodedata.normalize("NFC", text).casefold())


@functools.lru_cache(maxsize=256)
def _template(text: str) -> str:
    return " ".join(tokens(text))


def _hash(*texts: str) -> int:
    return xxhash.xxh3_64_intdigest("\0".join(texts).encode("utf-8", "surrogatepass"))


def _text(value: Any) -> str:
    if isinstance(value, _SCALARS):
        return str(value)
    if isinstance(value, dict):
        entries = (f"{key!r}: {_text(item)!r}" for key, item in value.items() if item is not None)
        return f"{{{', '.join(sorted(entries))}}}"
    if isinstance(value, list | tuple):
        return json.dumps([_text(item) for item in value])
    # The text of an array or an object may leave out what tells it from another.
    return "None" if value is None else xxhash.xxh3_64_hexdigest(pickle.dumps(value))


def columns(task: Task) -> dict[str, Any]:
    """The data that has a value, by names without case or spacing. Of two names that meet, one stays as it is."""
    found: dict[str, Any] = {}
    for name, value in task.data.items():
        if value is not None and not (isinstance(value, str) and not value):
            plain = column_name(name)
            found[plain if plain == name or task.data.get(plain, value) is value else str(name)] = value
    return found


def contents(task: Task) -> tuple[str, str]:
    """All of a task but its id, whichever format it was saved in."""
    return _text(task.messages), _text(columns(task))


def _said(task: Task) -> tuple[str, str]:
    """The text of the system messages, and of the others."""
    system, others = "", []
    for message in task.messages:
        text = _text(message.get("content") if len(message) == 2 else message)
        if message.get("role") == "system":
            system += text + "\n"
        else:
            others.append(text)
    return system, "\n\x1b\n".join(others)


def _is_the_chat(value: list[Any], task: Task) -> bool:
    if not task.messages:
        return False
    last = task.messages[-1].get("content")
    return any(isinstance(item, dict) and item.get("content", item.get("value")) == last for item in value)


def parts(task: Task) -> Parts:
    system, said = _said(task)
    template, hidden = said, {}
    question: list[str] = []
    for name, value in sorted(columns(task).items()):
        if name in _LABELS or (isinstance(value, list) and _is_the_chat(value, task)):
            continue
        if name == "extra_info" and isinstance(value, dict):  # verl numbers its rows there.
            value = {key: item for key, item in value.items() if key not in _LABELS}
        if name == "answer" or not isinstance(value, str) or value not in said:
            hidden[name] = _text(value)
        elif len(words := tokens(value)) >= _LEAST_PART and value in template:
            template = template.replace(value, f"\x1a{len(question) > 0:d}")
            question += [*words, "\x1a"]
        else:
            hidden[name] = " ".join(words)
    if not task.messages:  # The environment writes its own, perhaps from the id.
        hidden["id"] = task.id
    if question:
        return Parts(_template(f"{system}\x1b{template}"), question[:-1], hidden, True, system, said)
    return Parts(_template(system), tokens(said), hidden, False, system, said)


def keys(task: Task) -> Keys:
    template, words, hidden, _, system, said = parts(task)
    rest, question = _hash(template, *hidden, *hidden.values()), " ".join(words)
    # A worked solution in GSM8K's form agrees with its bare answer.
    answer = hidden.get("answer", "").rpartition("####")[2].strip().casefold()
    near = _hash(question, str(rest))
    return Keys(
        exact=_hash(system, said, str(near)),
        near=near,
        facts=_hash(str(rest), *itertools.filterfalse(str.isalpha, words)) if hidden else 0,
        question=_hash(question) if len(words) >= _LEAST_QUESTION else 0,
        prompt=_hash(said) if said else 0,
        answer=_hash(answer) if answer else 0,
    )
