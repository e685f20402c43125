"""Reading tool calls out of a reply, in the formats of the common model families."""

import ast
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import xxhash

Schema = dict[str, Any]
Parameters = dict[str, dict[str, Any]]  # By tool, the schema of each parameter.
Found = Iterator[tuple[Any, Any]]  # Each call's name and arguments.
_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_BAR, _GAP = "\uff5c", "\u2581"  # DeepSeek's markers are spelled with these.


@dataclass
class ToolCall:
    """A call that a reply makes. If it cannot be read, `error` says why."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    id: str = ""
    error: str | None = None

    @property
    def text(self) -> str:
        """In the Hermes format, which stands in where a model has none of its own."""
        body = json.dumps({"name": self.name, "arguments": self.arguments}, ensure_ascii=False)
        return f"<tool_call>\n{body}\n</tool_call>"

    def to_json(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": json.dumps(self.arguments, ensure_ascii=False)}
        return {"id": self.id, "type": "function", "function": function}

    @classmethod
    def from_json(cls, call: dict[str, Any]) -> "ToolCall":
        """OpenAI's form. Its arguments may be JSON text or an object."""
        function = call.get("function", call)
        return cls(function["name"], _arguments(function.get("arguments")), call.get("id") or "")


def parse(text: str, tools: list[Schema]) -> tuple[str, list[ToolCall]]:
    """The text less the calls that could be read, and all calls."""
    functions = (tool.get("function", tool) for tool in tools)
    parameters = {f["name"]: (f.get("parameters") or {}).get("properties") or {} for f in functions}
    calls: list[ToolCall] = []

    def take(reader: Callable[[str, Parameters], Found], block: re.Match[str]) -> str:
        try:
            calls.extend(_read(reader(block[1].strip(), parameters)))
        except _UNREADABLE as error:
            calls.append(ToolCall("", error=str(error) or type(error).__name__))
            return block[0]
        return ""

    if marked := next(((pattern, reader) for pattern, reader in _FORMATS if pattern.search(text)), None):
        rest = marked[0].sub(lambda block: take(marked[1], block), text)
    else:
        rest = "" if (calls := _unmarked(text.strip(), parameters)) else text
    for index, call in enumerate(calls):  # Mistral's templates take only nine letters and digits.
        call.id = xxhash.xxh64_hexdigest(text.encode(errors="replace"), index)[:9]
    return rest.strip() if calls else text, calls


def _read(found: Found) -> list[ToolCall]:
    calls = [ToolCall(name, _arguments(arguments)) for name, arguments in found]
    if not calls or not all(call.name and isinstance(call.name, str) for call in calls):
        raise ValueError("it names no tool")
    json.dumps([vars(call) for call in calls], ensure_ascii=False, allow_nan=False).encode()  # Templates must.
    return calls


def _unmarked(text: str, parameters: Parameters) -> list[ToolCall]:
    """Without a marker, a reply is a call only if all of it is one, and to a tool that was offered."""
    for reader in (_json, _python) if text[:1] in ("{", "[") else ():
        with suppress(*_UNREADABLE):  # Then it is an ordinary reply.
            if all(call.name in parameters for call in _read(reader(text, parameters))):
                return _read(reader(text, parameters))
    return []


def _arguments(value: Any) -> dict[str, Any]:
    value = json.loads(value) if isinstance(value, str) and value.strip() else value or {}
    if not isinstance(value, dict):
        raise ValueError("its arguments must be a JSON object")
    return value


def _json(body: str, _: Parameters) -> Found:
    while body:
        value, end = json.JSONDecoder(strict=False).raw_decode(body)
        for call in value if isinstance(value, list) else [value]:
            if not isinstance(call, dict):
                raise ValueError('it must be a JSON object with "name" and "arguments"')
            yield call.get("name"), call.get("arguments", call.get("parameters"))
        body = body[end:].lstrip("; \n")


def _python(body: str, _: Parameters) -> Found:
    tree = ast.parse(body, mode="eval").body
    for call in tree.elts if isinstance(tree, ast.List) else [tree]:
        if not isinstance(call, ast.Call) or call.args or not all(keyword.arg for keyword in call.keywords):
            raise ValueError("it must be a call with named arguments")
        yield ast.unparse(call.func), {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}


def _typed(name: str, pairs: list[tuple[str, str]], parameters: Parameters) -> dict[str, Any]:
    """These formats quote nothing, so only the schema tells the text 007 from a number."""
    arguments: dict[str, Any] = {}
    for key, value in pairs:
        arguments[key] = value.removeprefix("\n").removesuffix("\n")
        schema = parameters.get(name, {}).get(key, {})
        if not any("string" in option.get("type", "") for option in (schema, *schema.get("anyOf", ()))):
            with suppress(ValueError):  # It stays text, which the tool accepts or refuses.
                arguments[key] = json.loads(value.lower() if value.strip() in ("True", "False") else value)
    return arguments


def _tagged(body: str, parameters: Parameters) -> Found:
    if body[:1] in ("{", "["):
        yield from _json(body, parameters)
    elif whole := re.fullmatch(r"<function=([^>]+)>(.*)</function>", body, re.S):
        pairs = re.findall(r"<parameter=([^>]+)>(.*?)</parameter>", whole[2], re.S)
        yield whole[1], _typed(whole[1], pairs, parameters)
    elif whole := re.fullmatch(r"([\w.-]+)\s*(<arg_key>.*</arg_value>)?", body, re.S):
        pairs = re.findall(r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>", whole[2] or "", re.S)
        yield whole[1], _typed(whole[1], pairs, parameters)


def _mistral(body: str, parameters: Parameters) -> Found:
    named = re.fullmatch(r"([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\](.*)", body, re.S)
    yield from [(named[1], named[2])] if named else _json(body, parameters)


def _llama(body: str, parameters: Parameters) -> Found:
    return (_json if body[:1] == "{" else _python)(body, parameters)


def _deepseek(body: str, _: Parameters) -> Found:
    for call in re.findall(f"call{_GAP}begin{_BAR}>(.*?)<{_BAR}tool{_GAP}call{_GAP}end", body, re.S):
        name, _separator, arguments = call.partition(f"<{_BAR}tool{_GAP}sep{_BAR}>")
        fenced = re.fullmatch(r"(\S+)\s*```json(.*)```\s*", arguments, re.S)
        yield (fenced[1], fenced[2]) if fenced else (name.strip(), arguments)


def _kimi(body: str, _: Parameters) -> Found:
    pattern = (
        r"<\|tool_call_begin\|>\s*(?:functions\.)?([^:<]+):\d+\s*<\|tool_call_argument_begin\|>(.*?)<\|tool_call_end"
    )
    yield from re.findall(pattern, body, re.S)


def _between(start: str, end: str) -> re.Pattern[str]:
    return re.compile(rf"{re.escape(start)}(.*?)(?:{re.escape(end)}|\Z)", re.S)


_FORMATS = (
    (_between("<tool_call>", "</tool_call>"), _tagged),
    (re.compile(r"\[TOOL_CALLS\](.*?)(?=\[TOOL_CALLS\]|\Z)", re.S), _mistral),
    (_between("<|python_tag|>", "<|eom_id|>"), _llama),
    (_between("<|tool_call_start|>", "<|tool_call_end|>"), _python),
    (_between("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"), _kimi),
    (_between(*(f"<{_BAR}tool{_GAP}calls{_GAP}{word}{_BAR}>" for word in ("begin", "end"))), _deepseek),
)
