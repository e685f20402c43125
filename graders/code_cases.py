"""Cases, for a program or for a function, and the encodings that data sets store them in."""

import ast
import base64
import binascii
import json
import pickletools
import re
import zlib
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from .code_suites import LEETCODE, NODES, Suite
from .code_syntax import statements
from .code_wire import Codec

_MAX_UNPACKED_MB = 512  # LiveCodeBench has rows of more than 100 MB.
_BATCH_CHARACTERS = 2**21  # Arguments count against the sandbox's output limit, which is for each process.
_ZLIB_IN_BASE64 = re.compile(r"e[AFJN][A-Za-z0-9+/]{14,}={0,2}")
_PICKLE_FRAMING = {"PROTO", "FRAME", "MEMOIZE", "PUT", "BINPUT", "LONG_BINPUT", "STOP"}
_PICKLE_TEXT = {"UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"}
_QUOTED = re.compile(r'".*"', re.S)
_BUILDERS = {"ListNode": "list_node", "TreeNode": "tree_node"}


@dataclass(frozen=True)
class Case:
    stdin: str
    stdout: str

    @classmethod
    def of(cls, stdin: Any, stdout: Any) -> "Case":
        return cls(_lines(stdin), _lines(stdout))


@dataclass(frozen=True)
class Call:
    """One call of a function. APPS and TACO wrap the result in a list in some rows, and do not say which."""

    function: str
    arguments: list[Any]
    result: Any
    may_be_wrapped: bool

    @classmethod
    def from_values(cls, function: str, arguments: list[Any], result: Any) -> "Call":
        is_single = isinstance(result, list) and len(result) == 1
        return cls(function, [_with_integer_keys(argument) for argument in arguments], result, is_single)

    @classmethod
    def from_text(cls, function: str, arguments: list[Any], result: Any) -> "Call":
        if not isinstance(result, str):
            return cls.from_values(function, arguments, result)
        return cls(function, arguments, _literal(result), may_be_wrapped=False)


def unpack(value: Any) -> Any:
    """Tables hold lists and mappings as text: JSON, as Python prints them, or compressed."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if _ZLIB_IN_BASE64.fullmatch(text):
        return unpack(_decompressed(text))
    if text.startswith(("[", "{")):
        return _literal(value)
    if text.startswith(('"[', '"{')) and isinstance(inner := _literal(text), str) and inner != text:
        return unpack(inner)
    return value


def json_lines(text: str) -> list[Any]:
    """LiveCodeBench gives one argument on each line."""
    arguments = []
    for line in filter(str.strip, text.split("\n")):
        arguments.append(_literal(line))
        if arguments[-1] == line:
            raise ValueError(f"a case calls a function, but its argument {line[:40]!r} is not JSON")
    return arguments


def call_suites(calls: list[Call], starter: str) -> list[Suite]:
    functions = {call.function for call in calls}
    function = calls[0].function
    if len(functions) > 1 or not str(function).isidentifier():
        raise ValueError(f"the cases must name one function, but they name: {', '.join(sorted(map(str, functions)))}")
    texts = [text for call in calls for text in _strings(call.arguments)]
    if "class Solution" in starter and texts and all(map(_QUOTED.fullmatch, texts)):
        calls = [replace(call, arguments=_unquoted(call.arguments), result=_unquoted(call.result)) for call in calls]
    is_wrapped = all(call.may_be_wrapped for call in calls)
    signature = _signature(function, starter)
    suites = []
    for batch in _batches(calls):
        cases = [(call.arguments, [call.result[0], call.result] if is_wrapped else [call.result]) for call in batch]
        packed = Codec("t").pack({"function": function, "cases": cases, **signature})
        wanted = [function, "Solution"]
        suites.append(
            Suite("", LEETCODE, cases=packed, case_count=len(batch), wanted=wanted, records=[*NODES], leetcode=True)
        )
    return suites


def _strings(value: Any) -> list[str]:
    if isinstance(value, list):
        return [text for item in value if isinstance(item, list | str) for text in _strings(item)]
    return [value]


def _unquoted(value: Any) -> Any:
    """Some of the LeetCode rows in APPS kept the quotation marks around each string."""
    if isinstance(value, list):
        return [_unquoted(item) for item in value]
    return value[1:-1] if isinstance(value, str) and _QUOTED.fullmatch(value) else value


def _batches(calls: list[Call]) -> list[list[Call]]:
    batches: list[list[Call]] = []
    size = _BATCH_CHARACTERS
    for call in calls:
        if size >= _BATCH_CHARACTERS:
            batches.append([])
            size = 0
        batches[-1].append(call)
        size += len(json.dumps(Codec("t").pack([call.arguments, call.result])))
    return batches


def _signature(function: str, starter: str) -> dict[str, Any]:
    """What the starter code's annotations say about linked lists, trees and changes in place."""
    body = statements(starter) or statements(f"{starter.rstrip()} pass")
    for node in (node for statement in body for node in ast.walk(statement)):
        if isinstance(node, ast.FunctionDef) and node.name == function:
            parameters = [argument for argument in node.args.args if argument.arg != "self"]
            return {
                "builders": [_builder(parameter.annotation) for parameter in parameters],
                "returns_node": bool(_builder(node.returns)),
                "in_place": isinstance(node.returns, ast.Constant) and node.returns.value is None,
            }
    return {"builders": [], "returns_node": False, "in_place": False}


def _builder(annotation: ast.expr | None) -> str | None:
    bare = re.sub(r"Optional|None|\W", "", ast.unparse(annotation)) if annotation else ""
    return _BUILDERS.get(bare)


def _literal(text: str) -> Any:
    with suppress(json.JSONDecodeError):  # Then it may be Python.
        return json.loads(text, parse_int=_integer)
    with suppress(ValueError, SyntaxError, TypeError):  # Then it is just text.
        return ast.literal_eval(text.strip())
    return text


def _integer(digits: str) -> int:
    """`int` refuses text of more than 4,300 digits, which APPS has."""
    return int(digits) if len(digits) < 4300 else int(Decimal(digits))


def _decompressed(text: str) -> str:
    """Reads a pickled string from its opcodes, since loading a pickle can run any code."""
    stream = zlib.decompressobj()
    try:
        data = stream.decompress(base64.b64decode(text), _MAX_UNPACKED_MB * 2**20)
    except (binascii.Error, zlib.error) as error:
        raise ValueError(f"the compressed cases are damaged ({error})") from error
    if not stream.eof:
        raise ValueError(f"the compressed cases are cut short, or hold more than {_MAX_UNPACKED_MB} MB")
    if data.startswith((b"[", b"{")):
        return data.decode()
    texts: list[str] = []
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name in _PICKLE_TEXT and not texts:
            texts.append(str(argument))
        elif opcode.name not in _PICKLE_FRAMING:
            raise ValueError("the compressed cases are a pickle of something other than one string")
    return "".join(texts)


def _with_integer_keys(value: Any) -> Any:
    """JSON turned them into text."""
    if isinstance(value, dict) and all(re.fullmatch(r"0|-?[1-9]\d*", str(key)) for key in value):
        return {int(key): item for key, item in value.items()}
    return value


def _lines(value: Any) -> str:
    if isinstance(value, list):
        return "\n".join(map(_lines, value))
    return str(Decimal(value)) if type(value) is int else str(value)
