"""A reader for each way of spelling calls, once the markers around them are gone. Each raises `ValueError`."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from rl.core.tool_calls import ToolCall, as_arguments
from rl.models.parsing.arguments import Signatures
from rl.models.parsing.literals import Cursor

Reader = Callable[[str, Signatures], Iterator[ToolCall]]
NAME = r"[\w.-]+"
BAR, GAP = "\uff5c", "\u2581"  # DeepSeek's markers are spelled with these.
JSON = json.JSONDecoder(strict=False)  # Models write raw line breaks in strings.

_NAMESPACE = rf"(?:\w+:|{BAR}DSML{BAR} ?)?"
_INVOKE = re.compile(rf'<({_NAMESPACE}(?:invoke|function)) name="([^"]+)">(.*?)</\1>(?=\s*(?:<\1 |\Z))', re.S)
_NAMED_PARAMETER = re.compile(rf'<({_NAMESPACE}param(?:eter)?) name="([^"]+)"([^>]*)>(.*?)</\1>', re.S)
_FUNCTION = re.compile(r"<function=([^>]+)>(.*?)</function>(?=\s*(?:<function=|\Z))", re.S)
_PARAMETER = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.S)
_KEY_AND_VALUE = re.compile(r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.S)
_PYTHON_CALL = re.compile(rf"({NAME})\(")
_GEMMA_CALL = re.compile(rf"call:({NAME})\{{")


def json_objects(body: str, _: Signatures) -> Iterator[ToolCall]:
    """`{"name": "add", "arguments": {"a": 1}}`: one, several, or a list of them."""
    while body:
        value, end = JSON.raw_decode(body)
        for call in value if isinstance(value, list) else [value]:
            if not isinstance(call, dict):
                raise ValueError('it must be a JSON object with "name" and "arguments"')
            function = call["function"] if isinstance(call.get("function"), dict) else call
            arguments = as_arguments(_first_of(function, "arguments", "parameters", "args"))
            yield ToolCall(_first_of(function, "name", "tool_name"), arguments, str(call.get("id") or ""))
        body = body[end:].lstrip(";, \n")


def _first_of(mapping: dict[str, Any], *keys: str) -> Any:
    return next((mapping[key] for key in keys if key in mapping), None)


def python_calls(body: str, _: Signatures) -> Iterator[ToolCall]:
    """`add(a=1)`: one on each line, or a list of them."""
    listed = body[1:-1] if body.startswith("[") and body.endswith("]") else body
    if calls := _valid_python(listed):
        yield from calls
        return
    cursor = Cursor(listed)
    while not cursor.is_done:
        call = cursor.match(_PYTHON_CALL)
        if not call:
            raise ValueError("it must be a call with named arguments")
        yield ToolCall(call[1], cursor.pairs("=", ")"))
        cursor.take(",")


def _valid_python(listed: str) -> list[ToolCall] | None:
    """None where a template's own spelling is no Python, as with `true`, or with quotes that are not escaped."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Such as for an unknown escape.
            nodes = ast.parse(f"[{listed}]", mode="eval").body
        calls = [node for node in getattr(nodes, "elts", ()) if isinstance(node, ast.Call) and not node.args]
        if len(calls) != len(getattr(nodes, "elts", ())) or not all(k.arg for call in calls for k in call.keywords):
            return None
        found = [(ast.unparse(call.func), {k.arg: ast.literal_eval(k.value) for k in call.keywords}) for call in calls]
    except (SyntaxError, ValueError, MemoryError):
        return None
    if not all(re.fullmatch(NAME, name) for name, _ in found):
        return None
    return [ToolCall(name, json.loads(json.dumps(arguments))) for name, arguments in found]


def gemma_call(body: str, _: Signatures) -> Iterator[ToolCall]:
    """`call:add{a:1}`"""
    cursor = Cursor(body)
    call = cursor.match(_GEMMA_CALL)
    if not call:
        raise cursor.expected("call:NAME{")
    yield ToolCall(call[1], cursor.pairs(":", "}"))


def function_tags(body: str, tools: Signatures) -> Iterator[ToolCall]:
    """`<function=add><parameter=a>1</parameter></function>`, or JSON in place of the parameters."""
    for name, inner in _all_of(_FUNCTION, body):
        if inner.lstrip().startswith("{"):
            yield ToolCall(name, as_arguments(inner))
        else:
            yield ToolCall(name, {key: tools.typed(name, key, text) for key, text in _all_of(_PARAMETER, inner)})


def invoke_tags(body: str, tools: Signatures) -> Iterator[ToolCall]:
    """`<invoke name="add"><parameter name="a">1</parameter></invoke>`, in any namespace."""
    for _, name, inner in _all_of(_INVOKE, body):
        arguments = {}
        for _, key, attributes, text in _all_of(_NAMED_PARAMETER, inner):
            if 'string="true"' in attributes:
                arguments[key] = text
            elif 'string="false"' in attributes:
                arguments[key] = JSON.decode(text)
            else:
                arguments[key] = tools.typed(name, key, text)
        yield ToolCall(name, arguments)


def key_value_tags(body: str, tools: Signatures) -> Iterator[ToolCall]:
    """`add<arg_key>a</arg_key><arg_value>1</arg_value>`"""
    call = re.fullmatch(rf"({NAME})\s*(<arg_key>.*)?", body, re.S)
    if not call:
        raise ValueError("it names no tool")
    pairs = _all_of(_KEY_AND_VALUE, call[2] or "")
    yield ToolCall(call[1], {key: tools.typed(call[1], key, text) for key, text in pairs})


def _all_of(pattern: re.Pattern[str], text: str) -> list[tuple[str, ...]]:
    """Anything left over is an argument that is misspelt or cut off, without which the call must not run."""
    cursor, found = Cursor(text), []
    while not cursor.is_done:
        match = cursor.match(pattern)
        if not match:
            raise ValueError(f"a tag is missing or misspelt at {cursor.rest[:40]!r}")
        found.append(match.groups())
    return found


def any_spelling(body: str, tools: Signatures) -> Iterator[ToolCall]:
    """Many families share a marker, and differ in what they put inside."""
    if re.match(r"\[?\s*\{", body):
        return json_objects(body, tools)
    if body.startswith("<function="):
        return function_tags(body, tools)
    if body.startswith("<"):
        return invoke_tags(body, tools)
    if re.match(rf"\[?\s*{NAME}\(", body):
        return python_calls(body, tools)
    return key_value_tags(body, tools)


def mistral_call(body: str, tools: Signatures) -> Iterator[ToolCall]:
    """`add[ARGS]{"a": 1}`, with an id in some versions, and a JSON list in older ones."""
    call = re.fullmatch(rf"({NAME})(?:\[CALL_ID\](\w+))?\[ARGS\](.*)", body, re.S)
    if call:
        yield ToolCall(call[1], as_arguments(call[3]), call[2] or "")
    else:
        yield from json_objects(body, tools)


def deepseek_calls(body: str, _: Signatures) -> Iterator[ToolCall]:
    pattern = re.compile(
        rf"<{BAR}tool{GAP}call{GAP}begin{BAR}>(.*?)<{BAR}tool{GAP}sep{BAR}>(.*?)<{BAR}tool{GAP}call{GAP}end{BAR}>", re.S
    )
    for name, arguments in _all_of(pattern, body):
        fenced = re.fullmatch(r"(\S+)\s*```json(.*)```\s*", arguments, re.S)
        if fenced:  # Older versions write the word `function` first.
            name, arguments = fenced.groups()
        yield ToolCall(name.strip(), as_arguments(arguments))


def kimi_calls(body: str, _: Signatures) -> Iterator[ToolCall]:
    """The id, such as `functions.add:0`, is the only place that names the tool."""
    pattern = re.compile(
        r"<\|tool_call_begin\|>\s*((?:functions\.)?([^:<]+):\d+)\s*"
        r"<\|tool_call_argument_begin\|>(.*?)<\|tool_call_end\|>",
        re.S,
    )
    for call_id, name, arguments in _all_of(pattern, body):
        yield ToolCall(name, as_arguments(arguments), call_id)
