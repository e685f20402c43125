"""Finding tool calls in a reply, by the markers that the common model families put around them."""

import itertools
import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from rl.core.tool_calls import ToolCall
from rl.models.parsing import call_bodies as bodies
from rl.models.parsing.arguments import Signatures
from rl.models.parsing.call_bodies import BAR, GAP, Reader

UNREADABLE = (ValueError, TypeError, RecursionError)
_MOST_ENDS_TRIED = 8
_MOST_FAILURES = 16  # A reply that loops can hold thousands of broken calls.
_JSON_START = re.compile(r"\s*[{\[]")


class CallFormat(NamedTuple):
    """A block of calls lies between the patterns `start` and `end`. A reply that ends also ends its last block."""

    start: re.Pattern[str]
    end: re.Pattern[str]
    reader: Reader


def _between(start: str, end: str, reader: Reader) -> CallFormat:
    return CallFormat(re.compile(re.escape(start)), re.compile(re.escape(end)), reader)


_CALL_TAG = rf"(?:(?:\w+[:_])?(?:tool_calls?|function_calls)|TOOLCALL|{BAR}DSML{BAR} ?\w*calls)"
KNOWN_FORMATS = (
    CallFormat(re.compile(f"<{_CALL_TAG}>"), re.compile(f"</{_CALL_TAG}>"), bodies.any_spelling),
    CallFormat(re.compile(r"(?=<function=)"), re.compile(r"(?<=</function>)"), bodies.function_tags),
    CallFormat(re.compile(r"\[TOOL_CALLS\]"), re.compile(r"(?=\[TOOL_CALLS\])"), bodies.mistral_call),
    _between("<|python_tag|>", "<|eom_id|>", bodies.any_spelling),
    _between("<|tool_call_start|>", "<|tool_call_end|>", bodies.any_spelling),
    _between("<|tool_call|>", "<|/tool_call|>", bodies.json_objects),
    _between("<|START_ACTION|>", "<|END_ACTION|>", bodies.json_objects),
    _between("<|tool_call>", "<tool_call|>", bodies.gemma_call),
    _between("<start_function_call>", "<end_function_call>", bodies.gemma_call),
    _between("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>", bodies.kimi_calls),
    _between(f"<{BAR}tool{GAP}calls{GAP}begin{BAR}>", f"<{BAR}tool{GAP}calls{GAP}end{BAR}>", bodies.deepseek_calls),
)


def find_calls(text: str, tools: Signatures, formats: Sequence[CallFormat]) -> tuple[str, list[ToolCall]]:
    """The text less the calls that could be read, and all calls."""
    starts = [(marker.start(), at) for at, form in enumerate(formats) if (marker := form.start.search(text))]
    if not starts:
        calls = _unmarked(text.strip(), tools)
        return ("" if calls else text), calls

    # The first marker decides, since any other may be part of an argument. But prose can mention one too.
    failures: list[tuple[str, list[ToolCall]]] = []
    for _, at in sorted(starts):
        content, calls = _read_blocks(text, formats[at], tools)
        # A marker inside a call that is cut off or misspelt is no call of its own.
        is_free = not failures or _is_prose(text, formats[min(starts)[1]], formats[at])
        if is_free and not all(call.error for call in calls):
            return content, calls
        failures.append((content, calls))
    return failures[0]


def _is_prose(text: str, mentioned: CallFormat, used: CallFormat) -> bool:
    """Whether the marker of `mentioned` stands inside a sentence, and that of `used` begins a line."""
    before_mention, before_use = (form.start.split(text, 1)[0].rpartition("\n")[2] for form in (mentioned, used))
    return bool(before_mention.strip()) and not before_use.strip()


def _read_blocks(text: str, form: CallFormat, tools: Signatures) -> tuple[str, list[ToolCall]]:
    content, calls, position, failed = "", [], 0, 0
    while position < len(text) and failed < _MOST_FAILURES and (start := form.start.search(text, position)):
        end, found = _read_block(text, start.end(), form, tools)
        content += text[position : end if found[0].error else start.start()]
        calls += found
        failed += bool(found[0].error)
        position = end
    return (content + text[position:]).strip(), calls


def _read_block(text: str, start: int, form: CallFormat, tools: Signatures) -> tuple[int, list[ToolCall]]:
    """Where the block ends, and its calls. An argument may quote the end marker, so later ends are tried too."""
    ends = [end.span() for end in itertools.islice(form.end.finditer(text, start + 1), _MOST_ENDS_TRIED)]
    # Only JSON shows whether the marker of another block is quoted. Elsewhere a broken call would swallow the next.
    following = None if _JSON_START.match(text, start) else form.start.search(text, start + 1)
    failures: list[tuple[int, list[ToolCall]]] = []
    for body_end, block_end in [*ends, (len(text), len(text))]:
        if failures and following and body_end > following.start():
            break
        calls = read_calls(form.reader, text[start:body_end], tools)
        if not calls[0].error:
            return block_end, calls
        failures.append((block_end, calls))
    return failures[0]


def read_calls(reader: Reader, body: str, tools: Signatures) -> list[ToolCall]:
    """All the calls in `body`, or one whose `error` says why they cannot be read."""
    try:
        calls = list(reader(body.strip(), tools))
        require_renderable(calls)
    except UNREADABLE as error:
        return [ToolCall("", error=str(error) or type(error).__name__)]
    return calls


def require_renderable(calls: list[ToolCall]) -> None:
    """Each call goes back into a chat template, which must be able to write it as JSON."""
    if not calls or not all(call.name and isinstance(call.name, str) for call in calls):
        raise ValueError("it names no tool")
    json.dumps([vars(call) for call in calls], ensure_ascii=False, allow_nan=False).encode()


def _unmarked(text: str, tools: Signatures) -> list[ToolCall]:
    """Without a marker, a reply is a call only if all of it is one, and to a tool that was offered."""
    calls = read_calls(bodies.any_spelling, text, tools) if text.startswith(("{", "[")) else []
    return calls if all(call.name in tools for call in calls) else []
