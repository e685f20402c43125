"""Turning a row's Python tests into a program for the tests' sandbox, in which no test can be passed over."""

import ast
import builtins
import functools
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .code_rewrite import Rewriter
from .code_syntax import (
    FUNCTIONS,
    called_names,
    callee,
    defined,
    imports_solution,
    is_check,
    names_of,
    parse,
    statements,
    unbound_names,
)

LEETCODE = Path(__file__).with_name("code_leetcode.py").read_text()
NODES = ("ListNode", "TreeNode")
LEETCODE_HELPERS = {"list_node", "tree_node", "is_same_list", "is_same_tree"}
_LIBRARIES = {"np": "numpy", "numpy": "numpy", "pd": "pandas", "pytest": "pytest"}
_EXPECTS_ERROR = re.compile(r"raises|assertRaises(Regex)?")
_COLLECTS = re.compile(r"(?i)\b(def|class) \w*test|\b(pytest|unittest)\b")
_COLLECTED = re.compile(r"(?i)test.*|.*_tests?|(setup|teardown)_?(module|function)")
_LOCAL_FIXTURES = {"tmp_path", "tmp_path_factory", "tmpdir", "monkeypatch", "mocker", "caplog"}


@dataclass(frozen=True)
class Suite:
    """A job for `code_tester`. `stub` is the code that the prompt showed, which the candidate gets too."""

    stub: str
    setup: str
    tests: str = ""
    cases: list[Any] = field(default_factory=list)
    """In place of `tests`, the packed arguments of `code_calls.run_cases`."""
    case_count: int = 0
    functions: list[str] = field(default_factory=list)
    """The global names that stand for the candidate's. Those in `certain` replace whatever the setup defined."""
    certain: list[str] = field(default_factory=list)
    wanted: list[str] = field(default_factory=list)
    """All that the reply should define, imported names included."""
    classes: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    records: list[str] = field(default_factory=list)
    already_called: list[str] = field(default_factory=list)
    helpers: list[str] = field(default_factory=list)
    collects: bool = False
    prints: bool = False
    steps_iterators: bool = False
    """Whether the tests take items one by one, so that an iterator may be endless."""
    leetcode: bool = False


def is_tests(source: str) -> bool:
    """Whether it checks code that it lacks. A solution may have assertions too, but it defines what they call."""
    nodes = [node for statement in statements(source) for node in ast.walk(statement)]
    if not any(map(is_check, nodes)):
        return False
    lacking = (unbound_names(source) & called_names(nodes)) - set(vars(builtins))
    return bool(lacking) or "check" in defined(source) or any(map(imports_solution, nodes))


@functools.lru_cache(maxsize=16)  # The replies of a group share a row.
def build_suite(tests: str, setup: str, stub: str, entry: str | None, solution: str) -> Suite:
    """The row alone decides which names are the candidate's. Otherwise a reply could redefine `abs` or `math`."""
    if _needs_candidate(f"{stub}\n{setup}", setup):
        tests, setup = f"{setup}\n{tests}", ""
    tree = parse(tests)
    _call_check(tree, entry)
    nodes = list(ast.walk(tree))
    _refuse_unrunnable(tree, nodes)
    rewriter = Rewriter(tree, called_names(nodes))
    tree = rewriter.visit(tree)
    if not rewriter.checks:
        raise ValueError("they assert nothing, so any program would pass")
    tests = ast.unparse(ast.fix_missing_locations(tree))

    unbound = unbound_names(f"{stub}\n{setup}\n{tests}") - {"__session__"}
    uses_helpers = bool(unbound & LEETCODE_HELPERS - defined(solution))
    if uses_helpers:
        unbound -= {*LEETCODE_HELPERS, *NODES}
    certain = unbound & defined(solution)
    if entry:
        certain = {re.split(r"\W", entry)[0]}
    errors = _expected_errors(nodes) - set(vars(builtins))
    functions = certain | (unbound & (_used_as_code(nodes) | errors)) - set(vars(builtins)) - set(_LIBRARIES)
    wanted = functions | rewriter.imported
    if rewriter.imports_module:
        wanted |= {node.attr for node in nodes if isinstance(node, ast.Attribute)}

    own_classes = defined(f"{stub}\n{setup}\n{tests}", ast.ClassDef) | (set(NODES) if uses_helpers else set())
    lines = [_exec(LEETCODE) if uses_helpers else "", _exec(stub), setup, *_imports(tree, unbound - functions)]
    return Suite(
        stub=stub,
        setup="\n".join(lines),
        tests=tests,
        functions=sorted(functions),
        certain=sorted(certain),
        wanted=sorted(wanted),
        classes=sorted(name for name in wanted - defined(solution, FUNCTIONS) if re.fullmatch(r"[A-Z][^_]*", name)),
        errors=sorted(errors & wanted),
        records=sorted(name for name in own_classes - wanted if name.endswith("Node")),
        already_called=sorted(_called_at_top(tree.body)),
        helpers=sorted({node.id for node in nodes if isinstance(node, ast.Name)}),
        collects=bool(_COLLECTS.search(f"{setup}\n{tests}")),
        steps_iterators=bool(re.search(r"\b(next|islice)\(", tests)),
        prints=bool(re.search(r"capsys|capfd|stdout", tests)),
        leetcode="Solution" in wanted or not (wanted | own_classes).isdisjoint(NODES),
    )


def _exec(source: str) -> str:
    """Compiled on its own, since a `__future__` import must come first."""
    return f"exec({source!r})" if source else ""


def _needs_candidate(context: str, setup: str) -> bool:
    """Some setups build their inputs from the candidate's classes."""
    nodes = list(ast.walk(parse(setup)))
    if any(map(imports_solution, nodes)):
        return True
    return bool(called_names(nodes)) and bool(unbound_names(context) & called_names(nodes) - set(vars(builtins)))


def _call_check(tree: ast.Module, entry: str | None) -> None:
    """HumanEval defines `check(candidate)`, and leaves the call to the grader."""
    mentioned = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    for node in list(tree.body):
        if not isinstance(node, ast.FunctionDef) or node.name in mentioned:
            continue
        parameters = [argument.arg for argument in node.args.args]
        if node.name == "check" and not parameters:
            tree.body += parse("check()").body
        elif node.name == "check" or parameters == ["candidate"]:
            if not entry:
                raise ValueError(
                    f"they define {node.name}, but there is no entry_point column to name the function for it"
                )
            tree.body += parse(f"{node.name}({entry})").body


def _refuse_unrunnable(tree: ast.Module, nodes: list[ast.AST]) -> None:
    mentioned = names_of(nodes)
    for node in tree.body:
        if isinstance(node, FUNCTIONS) and not (node.args.args or node.decorator_list or node.name in mentioned):
            asserts = any(map(is_check, ast.walk(node)))
            if asserts and not _COLLECTED.fullmatch(node.name):
                raise ValueError(f"they define {node.name} without calling it, so its assertions would not run")
    functions = [node for node in nodes if isinstance(node, FUNCTIONS)]
    parameters = {argument.arg for function in functions for argument in function.args.args}
    if fixtures := parameters & _LOCAL_FIXTURES - {function.name for function in functions}:
        raise ValueError(f"they use the fixture {min(fixtures)}, which cannot reach the reply's sandbox")


def _imports(tree: ast.Module, unbound: set[str]) -> list[str]:
    """These run with the setup, so that a missing library is the row's fault and not a wrong answer."""
    written = [ast.unparse(node) for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    assumed = [f"import {name}" for name in sorted(unbound & sys.stdlib_module_names)]
    assumed += [f"import {_LIBRARIES[name]} as {name}" for name in sorted(unbound & set(_LIBRARIES))]
    return [line for line in written if "__future__" not in line] + assumed


def _used_as_code(nodes: list[ast.AST]) -> set[str]:
    """Names that are called, used as a class or a decorator, or handed to something that will call them."""
    own = {node.name for node in nodes if isinstance(node, FUNCTIONS)} | {"map", "isinstance"}
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    takers = [call for call in calls if callee(call) in own or _EXPECTS_ERROR.fullmatch(callee(call))]
    handed = names_of(argument for call in takers for argument in call.args)
    decorators = names_of(one for node in nodes if isinstance(node, FUNCTIONS) for one in node.decorator_list)
    owners = names_of(node.value for node in nodes if isinstance(node, ast.Attribute))
    return called_names(nodes) | handed | decorators | {name for name in owners if name[0].isupper()}


def _expected_errors(nodes: list[ast.AST]) -> set[str]:
    places = [node.type for node in nodes if isinstance(node, ast.ExceptHandler) and node.type]
    calls = [node for node in nodes if isinstance(node, ast.Call) and _EXPECTS_ERROR.fullmatch(callee(node))]
    places += [call.args[0] for call in calls if call.args]
    classes = [part for place in places for part in getattr(place, "elts", [place])]
    return names_of(classes) | {part.attr for part in classes if isinstance(part, ast.Attribute)}


def _called_at_top(body: list[ast.stmt]) -> set[str]:
    """Test functions that are sure to have run, unless something before them exits."""
    called = set()
    for statement in body:
        if any(callee(node) in ("exit", "quit") for node in ast.walk(statement)):
            break
        if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
            called |= names_of([statement.value.func])
        elif isinstance(statement, ast.If) and ast.unparse(statement.test) == "'__main__' == '__main__'":
            called |= _called_at_top(statement.body)
    return called
