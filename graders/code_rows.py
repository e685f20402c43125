"""Reading a row's tests and reference solution, under the column names that public data sets use."""

import ast
import re
from dataclasses import dataclass
from typing import Any

import rl

from .code_cases import Call, Case, call_suites, json_lines, unpack
from .code_suites import LEETCODE_HELPERS, NODES, Suite, build_suite, is_tests
from .code_syntax import defined, statements

_TESTS, _CASES, _SETUP = (rl.COLUMNS[part] for part in ("tests", "cases", "test_setup"))
_STARTERS, _ENTRY_POINTS, _SOLUTIONS = (rl.COLUMNS[part] for part in ("starter_code", "entry_point", "program"))
# These are read only if the row has no other tests, since they may as well hold a solution or a sample.
_GROUND_TRUTHS = ("reward_model.ground_truth", "ground_truth", "answer")
_EXAMPLES = ("examples",)
_PAIRS = (
    *(("inputs", "outputs"), ("input", "output"), ("stdin", "stdout")),
    *(("input", "expected_output"), ("stdin", "expected_output")),
)
_STUBS = ("prompt", "import_prefix")
_FUNCTION_NAMES = ("fn_name", "func_name", "metadata.func_name", "metadata.fn_name")
_CASE_TYPES = ("testtype", "type")
_POSSIBLE_SOLUTIONS = ("answer", "ground_truth", "completion")
_STATEMENTS = (*rl.COLUMNS["prompt"], "output_format")
_CHECKERS = ("generated_checker",)
_INTERACTIONS = ("interaction_format",)
_INPUT_MODES = ("input_mode",)
_IMAGES = ("image",)

_PYTHON_3 = 3  # In CodeContests' numbering of languages.

Row = dict[str, Any]


@dataclass(frozen=True)
class Program:
    """Cases for a whole program. `checker` is Python that judges an output, where several are right."""

    cases: list[Case]
    statement: str
    checker: str | None


def read_tests(task: rl.Task) -> list[Suite] | Program:
    try:
        found = _tests(task.data, task)
    except (SyntaxError, ValueError, RecursionError) as error:
        raise rl.UserError(f"{task.place}: its tests cannot be read: {error}.\nCorrect or remove the row.") from error
    if not found:
        raise rl.UserError(
            f"{task.place}: the code grader found no tests in this row, which has: {', '.join(task.data) or 'none'}.\n"
            "Give it test and entry_point, or test_list, or inputs and outputs."
        )
    return found


def image(task: rl.Task) -> str | None:
    return _first(task.data, _IMAGES)


def reference_reply(task: rl.Task) -> str | None:
    """A reply made of the row's own solution, if it has one."""
    code = _solution(task.data) or _possible_solution(task.data)
    return code if code is None or "```" in code else f"```python\n{code}\n```"


def _get(row: Row, column: str) -> Any:
    if column in row:
        return row[column]
    outer, dot, inner = column.partition(".")
    nested = unpack(row.get(outer)) if dot else None
    return nested.get(inner) if isinstance(nested, dict) else None


def _first(row: Row, columns: tuple[str, ...]) -> Any:
    return next(filter(None, (_get(row, column) for column in columns)), None)


def _texts(value: Any) -> list[str]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, str) and item.strip()]


def _unfenced(text: str) -> str:
    fenced = re.fullmatch(r"\s*```\w*\n(.*)```\s*", text, re.S)
    return fenced[1] if fenced else text


def _source(row: Row, columns: tuple[str, ...]) -> str:
    texts = []
    for column in columns:
        value = unpack(row.get(column))
        texts += _texts(_source(value, columns) if isinstance(value, dict) else value)
    return "\n".join(map(_unfenced, texts))


def _solution(row: Row) -> str | None:
    for column in _SOLUTIONS:
        value = unpack(row.get(column))
        if isinstance(value, dict):
            pairs = zip(value.get("language", ()), value.get("solution", ()), strict=False)
            value = [code for language, code in pairs if language == _PYTHON_3]
        if pieces := _texts(value):
            # Lists of solutions mix in Python 2.
            return next((piece for piece in pieces if statements(_unfenced(piece))), pieces[0])
    return None


def _possible_solution(row: Row) -> str | None:
    for column in _POSSIBLE_SOLUTIONS:
        text = row.get(column)
        if isinstance(text, str) and not text.lstrip().startswith(("[", "{", '"[', '"{')):
            code = _unfenced(text)
            is_program = bool(statements(code)) and re.search(r"\b(def |print\(|stdout)", code)
            if is_program and not is_tests(code):
                return text
    return None


def _tests(row: Row, task: rl.Task) -> list[Suite] | Program | None:
    function = _first(row, _FUNCTION_NAMES)
    if source := _source(row, _TESTS):
        beside = [case for column in _CASES if function for case in _cases(row.get(column), column, function)]
        calls = [case for case in beside if isinstance(case, Call)]
        return [_suite(row, source), *(call_suites(calls, _first(row, _STARTERS) or "") if calls else [])]
    cases = [case for column in (*_TESTS, *_CASES) for case in _cases(row.get(column), column, function)]
    if cases:
        return _from_cases(row, cases, task)
    for column in _GROUND_TRUTHS:
        if found := _ground_truth(row, column, task):
            return found
    cases = _paired(row, function) or [one for name in _EXAMPLES for one in _cases(row.get(name), name, function)]
    return _from_cases(row, cases, task) if cases else None


def _ground_truth(row: Row, column: str, task: rl.Task) -> list[Suite] | Program | None:
    value = unpack(_get(row, column))
    if isinstance(value, dict):
        spent = {*_GROUND_TRUTHS, *(name.partition(".")[0] for name in _GROUND_TRUTHS)}
        context = {name: item for name, item in row.items() if name not in spent}
        return _tests({**context, **value}, task)
    source = "\n".join(map(_unfenced, _texts(value)))
    if is_tests(source) or source.lstrip().startswith("assert "):
        return [_suite(row, source)]
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        return _from_cases(row, _cases(value, column, _first(row, _FUNCTION_NAMES)), task)
    return None


def _suite(row: Row, tests: str) -> Suite:
    entry = _first(row, _ENTRY_POINTS)
    if entry is not None and not isinstance(entry, str):
        raise ValueError(f"entry_point is {entry!r}, and not the name of a function")
    return build_suite(tests, _source(row, _SETUP), _stub(row, entry), entry, _unfenced(_solution(row) or ""))


def _stub(row: Row, entry: str | None) -> str:
    """The start of the function, as in HumanEval, or imports and helpers, as in LeetCodeDataset."""
    for text in (text.rstrip() for column in _STUBS for text in _texts(row.get(column))):
        for stub in (f"{text}\n", f"{text}\n    pass\n"):
            has_imports = any(isinstance(node, ast.Import | ast.ImportFrom) for node in statements(stub))
            # Without an entry point, a function in the prompt may be the one under test.
            is_preamble = has_imports and (entry or defined(stub) <= {*LEETCODE_HELPERS, *NODES})
            if is_preamble or entry in defined(stub) or (entry and defined(stub) & set(NODES)):
                return stub
    return ""


def _from_cases(row: Row, cases: list[Case | Call], task: rl.Task) -> list[Suite] | Program:
    calls = [case for case in cases if isinstance(case, Call)]
    runs = [case for case in cases if isinstance(case, Case)]
    if calls and runs:
        raise ValueError("some cases call a function, and others use standard input")
    if calls:
        return call_suites(calls, _first(row, _STARTERS) or "")
    if _first(row, _INTERACTIONS):
        raise ValueError("the problem is interactive, which the grader does not support")
    if _first(row, _INPUT_MODES) == "file":
        raise ValueError("the problem reads and writes files, and the grader uses standard input and output")
    if not any(case.stdout.strip() for case in runs):
        raise ValueError("no case expects any output, so a program that does nothing would pass")
    texts = [message.get("content") for message in task.messages] + [row.get(column) for column in _STATEMENTS]
    parts = [part for text in texts for part in (text if isinstance(text, list) else [text])]
    statement = "\n".join(_texts([part.get("content") if isinstance(part, dict) else part for part in parts]))
    return Program(list(dict.fromkeys(runs)), statement, _first(row, _CHECKERS))


def _cases(value: Any, column: str, function: str | None) -> list[Case | Call]:
    value = unpack(value)
    # open-r1/codeforces has a count in generated_tests, and keeps the cases in other files.
    if not value or isinstance(value, int | float) or (isinstance(value, str) and not value.strip()):
        return []
    if isinstance(value, list):
        return [case for item in value for case in _cases(item, column, function)]
    if isinstance(value, dict):
        function = _first(value, _FUNCTION_NAMES) or function
        if any(first in value and second in value for first, second in _PAIRS):
            return _paired(value, function)
        if nested := [name for name in _TESTS if name in value]:
            return [case for name in nested for case in _cases(value[name], column, function)]
    raise ValueError(f"{column} must hold cases that each have an input and an output")


def _paired(record: Row, function: str | None) -> list[Case | Call]:
    kind = _first(record, _CASE_TYPES)
    if kind in ("functional", "function_call") and not function:
        raise ValueError("its cases call a function, but neither fn_name nor metadata.func_name names it")
    if kind in ("stdin", "stdin_stdout"):
        function = None
    for first, second in _PAIRS:
        inputs, outputs = record.get(first), record.get(second)
        is_plural = first == "inputs"
        returns_none = function and not is_plural and second in record
        if inputs is None or (outputs is None and not returns_none):
            continue
        if is_plural:
            inputs, outputs = unpack(inputs), unpack(outputs)
        are_lists = isinstance(inputs, list) and isinstance(outputs, list)
        pairs: list[tuple[Any, Any]] = [(inputs, outputs)]
        if are_lists and (is_plural or not function):
            pairs = _zipped(inputs, outputs)
        if function:
            return [_call(function, *pair) for pair in pairs]
        return [Case.of(*pair) for pair in pairs]
    return []


def _zipped(inputs: Any, outputs: Any) -> list[tuple[Any, Any]]:
    if len(inputs) != len(outputs):
        raise ValueError(f"there are {len(inputs)} inputs but {len(outputs)} outputs")
    return list(zip(inputs, outputs, strict=True))


def _call(function: str, arguments: Any, result: Any) -> Call:
    if isinstance(arguments, str):
        return Call.from_text(function, json_lines(arguments), result)
    return Call.from_values(function, arguments if isinstance(arguments, list) else [arguments], result)
