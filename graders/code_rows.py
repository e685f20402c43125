"""Reading a row's tests and reference solution, under the column names that public data sets use."""

import ast
import builtins
import json
import re
import symtable
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import rl

_ASSERTIONS = ("test", "test_list", "challenge_test_list", "tests")
_SETUP = ("test_imports", "test_setup_code")
_CASES = (
    *("input_output", "test_cases", "tests", "verification_info", "official_tests"),
    *("public_tests", "private_tests", "generated_tests", "public_test_cases", "private_test_cases"),
)
_PAIRS = (
    *(("inputs", "outputs"), ("input", "output"), ("stdin", "stdout")),
    *(("input", "expected_output"), ("stdin", "expected_output")),
)
_SOLUTIONS = ("canonical_solution", "code", "solution", "solutions")
_PYTHON_3 = 3  # In CodeContests' numbering of languages.


@dataclass(frozen=True)
class Suite:
    """Python that calls the candidate's `functions`. `stub` is the code that the prompt showed."""

    stub: str
    setup: str
    tests: str
    functions: list[str]


@dataclass(frozen=True)
class Case:
    stdin: str
    stdout: str


def read_tests(task: rl.Task) -> Suite | list[Case]:
    try:
        found = _suite(task.data) or _all_cases(task.data)
    except (SyntaxError, ValueError) as error:
        raise rl.UserError(f"{task.place}: its tests cannot be read: {error}.\nCorrect or remove the row.") from error
    if not found:
        raise rl.UserError(
            f"{task.place}: the code grader found no tests in this row, which has: {', '.join(task.data) or 'none'}.\n"
            "Give it test and entry_point, or test_list, or inputs and outputs."
        )
    return found


def reference_reply(task: rl.Task) -> str | None:
    """A reply made of the row's own solution, if it has one."""
    code = _solution(task.data)
    return code if code is None or "```" in code else f"```python\n{code}\n```"


def _solution(row: dict[str, Any]) -> str | None:
    for column in _SOLUTIONS:
        value = _unpack(row.get(column))
        if isinstance(value, dict):
            pairs = zip(value.get("language", ()), value.get("solution", ()), strict=False)
            value = [code for language, code in pairs if language == _PYTHON_3]
        if pieces := _texts(value):
            return pieces[0]
    return None


def _unpack(value: Any) -> Any:
    """Tables hold lists and mappings as text: JSON, or as Python prints them."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError):  # Then it is just text.
                return parse(value)
    return value


def _texts(value: Any) -> list[str]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, str) and item.strip()]


def _source(row: dict[str, Any], columns: tuple[str, ...]) -> str:
    return "\n".join(text for column in columns for text in _texts(_unpack(row.get(column))))


def _statements(source: str) -> list[ast.stmt]:
    """None if it is not Python, as a prompt or a solution need not be."""
    try:
        return ast.parse(source).body
    except (SyntaxError, ValueError):
        return []


def _defined(source: str) -> set[str]:
    return {node.name for node in _statements(source) if isinstance(node, ast.FunctionDef)}


def _stub(row: dict[str, Any], entry: str | None) -> str:
    prompt = row.get("prompt")
    endings = (f"{prompt.rstrip()}\n", f"{prompt.rstrip()}\n    pass\n") if isinstance(prompt, str) else ()
    return next((stub for stub in endings if entry in _defined(stub)), "")


def _symbols(table: symtable.SymbolTable) -> Iterator[symtable.Symbol]:
    yield from table.get_symbols()
    for child in table.get_children():
        yield from _symbols(child)


def _unbound(source: str) -> set[str]:
    """The global names that the source reads and never defines."""
    table = symtable.symtable(source, "tests", "exec")
    bound = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_local()}
    return {symbol.get_name() for symbol in _symbols(table) if symbol.is_global()} - bound


def _suite(row: dict[str, Any]) -> Suite | None:
    if not (tests := _source(row, _ASSERTIONS)):
        return None
    entry, tree = row.get("entry_point") or None, ast.parse(tests, "tests")
    stub, setup = _stub(row, entry), _source(row, _SETUP)
    nodes = list(ast.walk(tree))
    called = {node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}
    if "check" in _defined(tests) - called:
        if not entry:
            raise ValueError("they define check, but there is no entry_point column to name the function for it")
        tests += f"\ncheck({entry})"
    if idle := sorted(name for name in _defined(tests) - called if name.startswith("test")):
        tests += "".join(f"\n{name}()" for name in idle)
    if re.search(r"\bTestCase\b", tests):
        raise ValueError("they use unittest, whose failures raise nothing. Write plain assertions")
    # The row alone decides which names are the candidate's. Otherwise a reply could redefine `abs` or `math`.
    unbound = _unbound(f"{stub}\n{setup}\n{tests}")
    modules = (unbound - called - {entry}) & sys.stdlib_module_names
    functions = {entry} if entry else unbound & _defined(_solution(row) or "")
    functions |= (unbound & called) - set(vars(builtins))
    # Imports run with the setup, so that a missing library is the row's fault and not a wrong answer.
    imports = [ast.unparse(node) for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    imports += [f"import {module}" for module in sorted(modules)]
    lines = [stub, setup, *(line for line in imports if "__future__" not in line)]
    return Suite(stub, "\n".join(lines), tests, sorted(functions))


def _all_cases(row: dict[str, Any]) -> list[Case]:
    cases = [case for column in _CASES for case in _cases(row.get(column), column)]
    return cases or _paired(row)


def _cases(value: Any, column: str) -> list[Case]:
    value = _unpack(value)
    if not value:
        return []
    if isinstance(value, list):
        return [case for item in value for case in _cases(item, column)]
    if isinstance(value, dict):
        if value.get("fn_name") or value.get("testtype") == "functional":
            raise ValueError(f"{column} calls a function, so write its cases as assertions in test_list")
        if "test_cases" in value:
            return _cases(value["test_cases"], column)
        if any(first in value and second in value for first, second in _PAIRS):
            return _paired(value)
    raise ValueError(f"{column} must hold cases that each have an input and an output")


def _paired(record: dict[str, Any]) -> list[Case]:
    for first, second in _PAIRS:
        inputs, outputs = record.get(first), record.get(second)
        if inputs is None or outputs is None:
            continue
        if first == "inputs":
            inputs, outputs = _unpack(inputs), _unpack(outputs)
        if not (isinstance(inputs, list) and isinstance(outputs, list)):
            inputs, outputs = [inputs], [outputs]
        if len(inputs) != len(outputs):
            raise ValueError(f"there are {len(inputs)} inputs but {len(outputs)} outputs")
        return [Case(_lines(stdin), _lines(stdout)) for stdin, stdout in zip(inputs, outputs, strict=True)]
    return []


def _lines(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)
