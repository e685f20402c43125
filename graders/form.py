"""Graders of a reply's form. They say nothing about whether it is right, so pair them with one that does."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

import rl

from .references import literal_references

_MARKER = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")


def _whole_reply(episode: rl.Episode) -> rl.Call:
    calls = [call for call in episode.calls if call.train] or episode.calls
    return calls[-1] if calls else rl.Call("", messages=[])


@rl.grader
@dataclass
class Regex:
    """1 if the reply matches `pattern`. With `column`, all that the pattern captures must equal that reference."""

    pattern: str
    full: bool = False
    column: str | None = None

    def __post_init__(self) -> None:
        try:
            self._pattern = re.compile(self.pattern, re.DOTALL)
        except re.error as error:
            raise rl.UserError(f"pattern is no regular expression: {error}.\nPut it in single quotes.") from error

    def __call__(self, episode: rl.Episode) -> float:
        text = episode.completion.strip()
        matches = list(filter(None, [self._pattern.fullmatch(text)] if self.full else self._pattern.finditer(text)))
        if self.column is None:
            return float(bool(matches))
        captured = {(match[min(1, self._pattern.groups)] or "").strip() for match in matches}
        accepted = {text.strip() for text in literal_references(episode.task, self.column)}
        return float(len(captured) == 1 and captured <= accepted)


@rl.grader
@dataclass
class JsonSchema:
    """1 if the reply, bare or in one code fence, is JSON that fits `schema`, or else the row's own."""

    schema: dict[str, Any] | Path | None = None
    column: str = "schema"

    def __post_init__(self) -> None:
        source = self.schema.read_text("utf-8-sig") if isinstance(self.schema, Path) else self.schema
        self._fixed = None if source is None else _validator(source)

    def __call__(self, episode: rl.Episode) -> float:
        validator, text = self._fixed or _validator(episode.task.data[self.column]), episode.completion.strip()
        fenced = re.fullmatch(r"```(?:json)?(.*)```", text, re.DOTALL | re.IGNORECASE)
        try:
            value = json.loads(
                fenced[1] if fenced else text, parse_constant=int
            )  # NaN is not JSON, and int refuses it.
        except (ValueError, RecursionError):
            return 0.0
        return float(validator.is_valid(value))


def _validator(schema: Any) -> Any:
    import jsonschema
    from referencing import Registry

    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
        kind = jsonschema.validators.validator_for(schema)
        kind.check_schema(schema)
    except (ValueError, TypeError, jsonschema.SchemaError) as error:
        raise rl.UserError(f"the JSON schema is not valid: {str(error).splitlines()[0]}") from error
    return kind(schema, registry=Registry())  # An empty registry, so that no `$ref` is ever fetched.


def _reasons_once(call: rl.Call) -> bool:
    """Whether the reply begins with reasoning, and marks it only once, in whichever markers the model uses."""
    before, _, after = call.text.partition(call.reasoning) if call.reasoning else ("", "", "")
    # Where the reasoning is not in one piece, or holds its opening marker again, there were several blocks.
    if not after or not (call.opened_reasoning or before.strip()):
        return False
    markers = [*_MARKER.findall(before), *_MARKER.findall(after)[:1]]
    if call.opened_reasoning and markers:
        markers.append(markers[-1].replace("/", ""))
    return not any(marker in call.reasoning for marker in markers)


@rl.grader
def reasoning_format(episode: rl.Episode, *, answer_tag: str | None = None) -> float:
    """1 for one block of reasoning with something in it, and then an answer, inside `answer_tag` if that is set."""
    call = _whole_reply(episode)
    if not _reasons_once(call):
        return 0.0
    answer = call.completion.strip()
    if answer_tag:
        opening, closing = f"<{answer_tag}>", f"</{answer_tag}>"
        is_tagged_once = answer.count(opening) == answer.count(closing) == 1
        tagged = is_tagged_once and answer.startswith(opening) and answer.endswith(closing)
        answer = answer[len(opening) : -len(closing)].strip() if tagged else ""
    return float(bool(call.reasoning and answer))


@rl.grader(minimum=-1.0)
def length(
    episode: rl.Episode,
    *,
    limit: PositiveInt,
    free: NonNegativeInt = 0,
    unit: Literal["tokens", "words", "characters"] = "tokens",
) -> float:
    """A penalty on all that the policy wrote: 0 up to `free`, falling linearly to -1 at `limit`."""
    calls = [call for call in episode.calls if call.train]
    sizes = {
        # Text that was not sampled here has no tokens, so its words stand in.
        "tokens": sum(len(call.sampled_ids or call.text.split()) for call in calls),
        "words": sum(len(call.text.split()) for call in calls),
        "characters": sum(len(call.text) for call in calls),
    }
    return max(-1.0, min(0, free - sizes[unit]) / max(1, limit - free))


@rl.grader(minimum=-1.0)
def repetition(episode: rl.Episode, *, n: PositiveInt = 4) -> float:
    """A penalty: minus the share of the reply's runs of `n` words that came before in it, reasoning included."""
    words = re.findall(r"[\u3040-\u9fff]|\w{1,20}|[^\w\s]", _whole_reply(episode).text.casefold())
    runs = [tuple(words[start : start + n]) for start in range(len(words) - n + 1)]
    return len(set(runs)) / len(runs) - 1 if runs else 0.0


_NOT_PROSE = re.compile(r"```.*?```|`[^`\n]*`|\$\$.*?\$\$|\$[^$\n]*\$|\\\[.*?\\\]|\\\(.*?\\\)|\\\w+|</?\w+>", re.DOTALL)
_ENOUGH_LETTERS = 30


@rl.grader
def language(
    episode: rl.Episode, *, target: Annotated[str, Field(pattern=r"^[a-z]{2}(-[a-zA-Z]+)?$")] | None = None
) -> rl.Score:
    """The share of the reply's prose, reasoning included, in the language `target`, or else in the prompt's."""
    import langdetect

    langdetect.DetectorFactory.seed = 0

    def likely(text: str) -> list[str]:
        try:
            return [guess.lang.partition("-")[0] for guess in langdetect.detect_langs(text)]
        except langdetect.LangDetectException:  # None of its languages has these letters.
            return ["unknown"]

    asked = " ".join(str(message["content"]) for message in episode.task.messages if message["role"] == "user")
    wanted = (target or likely(_NOT_PROSE.sub(" ", asked))[0]).lower().partition("-")[0]
    if wanted == "unknown":
        raise rl.UserError("its prompt is in no language that can be told, so set `target`")
    pieces, prose = [""], _NOT_PROSE.sub(" ", _whole_reply(episode).text)
    for sentence in re.split(r"(?<=[.!?\n\u3002])", prose):  # Short sentences cannot be told apart, so they are joined.
        pieces += [""] * (_letters(pieces[-1]) >= _ENOUGH_LETTERS)
        pieces[-1] += sentence
    if len(pieces) > 1 and _letters(pieces[-1]) < _ENOUGH_LETTERS:
        pieces[-2:] = ["".join(pieces[-2:])]
    if (total := _letters(prose)) < _ENOUGH_LETTERS:
        return rl.Score(1.0)
    return rl.Score(sum(_letters(piece) for piece in pieces if wanted in likely(piece)) / total)


def _letters(text: str) -> int:
    """In bytes, so that scripts with few characters to a word count for as much."""
    return len("".join(filter(str.isalpha, text)).encode())
