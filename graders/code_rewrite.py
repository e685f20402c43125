"""Rewriting tests so that they reach the candidate, and so that none can fail unnoticed."""

import ast
import re
from typing import Any

from .code_syntax import (
    FUNCTIONS,
    SOLUTION_MODULES,
    callee,
    imports_solution,
    is_check,
    names_of,
    parse,
)

_TEST_RUNNER = re.compile(r"\b(unittest|pytest)\.main\(|\bTextTestRunner\(")


def _can_fail(node: ast.AST) -> bool:
    return any(
        is_check(part) or isinstance(part, ast.Raise) or callee(part) in ("exit", "quit") for part in ast.walk(node)
    )


def _swallows(handler: ast.ExceptHandler) -> bool:
    caught = names_of(ast.walk(handler.type)) if handler.type else {"Exception"}
    return bool(caught & {"AssertionError", "Exception", "BaseException"}) and not _can_fail(handler)


def _subjects(node: ast.AST) -> set[str]:
    """The variables whose contents an assertion examines: `items` in `assert items[:2] == [1, 2]`."""
    subject = None
    if isinstance(node, ast.Assert) and isinstance(node.test, ast.Compare):
        subject = node.test.left
    elif isinstance(node, ast.Call) and callee(node).startswith("assert") and node.args:
        subject = node.args[0]
    while isinstance(subject, ast.Subscript | ast.Attribute):
        subject = subject.value
    return names_of([subject])


class Rewriter(ast.NodeTransformer):
    """Points imports at the candidate, runs what is under `__main__`, and counts the checks that run."""

    def __init__(self, tree: ast.Module, called: set[str]) -> None:
        self.checks = 0
        self.imported: set[str] = set()
        self.imports_module = False
        self._called = called
        self._scope: ast.AST = tree
        self._subjects: dict[ast.AST, dict[str, int]] = {}
        self._swallowed = False
        self._checkers = {node.name for node in ast.walk(tree) if isinstance(node, FUNCTIONS) and _can_fail(node)}

    def visit_Name(self, node: ast.Name) -> ast.expr:
        is_read = node.id == "__name__" and isinstance(node.ctx, ast.Load)
        return ast.Constant("__main__") if is_read else node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> Any:
        runners = [alias for alias in node.names if alias.name == "main" and node.module in ("unittest", "pytest")]
        if runners:
            node.names = [alias for alias in node.names if alias not in runners]
            idle = parse(f"{runners[0].asname or 'main'} = lambda *arguments, **options: 0").body
            return [node, *idle] if node.names else idle
        if not imports_solution(node):
            return node
        lines = ["pass"]
        for alias in node.names:
            if alias.name != "*":
                self.imported.add(alias.name)
                local = alias.asname or alias.name
                is_constant = alias.name.isupper() and local not in self._called
                lines.append(f"{local} = __session__.{'value' if is_constant else 'name'}({alias.name!r})")
        return parse("\n".join(lines)).body

    def visit_Import(self, node: ast.Import) -> list[ast.stmt]:
        replaced: list[ast.stmt] = []
        for alias in node.names:
            if alias.name in SOLUTION_MODULES:
                self.imports_module = True
                replaced += parse(f"{alias.asname or alias.name} = __session__.module()").body
            else:
                replaced.append(ast.Import([alias]))
        return replaced

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        outer, self._scope = self._scope, node
        self.generic_visit(node)
        self._scope = outer
        return node

    def visit_Try(self, node: ast.Try) -> Any:
        outer, is_check = self._swallowed, _can_fail(node)
        self._swallowed = outer or any(map(_swallows, node.handlers))
        self.generic_visit(node)
        self._swallowed = outer
        return self._counted(node) if is_check else node

    def visit_If(self, node: ast.If) -> Any:
        branches = [*node.body, *node.orelse]
        fails = any(isinstance(one, ast.Raise | ast.Expr | ast.Assert) and _can_fail(one) for one in branches)
        is_check = fails and "__name__" not in names_of(ast.walk(node.test)) and not isinstance(node.test, ast.Constant)
        self.generic_visit(node)
        return self._counted(node) if is_check else node

    def visit_With(self, node: ast.With) -> Any:
        self.generic_visit(node)
        return self._counted(node) if any(is_check(item.context_expr) for item in node.items) else node

    def visit_Return(self, node: ast.Return) -> Any:
        is_verdict = getattr(self._scope, "name", "").startswith("test") and isinstance(node.value, ast.Compare)
        return self._check(ast.Assert(node.value), node) if is_verdict and node.value else node

    def visit_Raise(self, node: ast.Raise) -> ast.stmt:
        return ast.Pass() if _runs_tests(node) else node

    def visit_Assign(self, node: ast.Assign) -> ast.stmt:
        return self._with_changes(node, node)

    def visit_Assert(self, node: ast.Assert) -> list[ast.stmt]:
        if isinstance(node.test, ast.Tuple) and node.test.elts:  # `assert (check, "message")` would always pass.
            node.test = node.test.elts[0]
        return self._check(node, node)

    def visit_Expr(self, node: ast.Expr) -> Any:
        if _runs_tests(node):
            return ast.Pass()
        if isinstance(node.value, ast.Compare):  # A bare `f(1) == 2` is meant as an assertion.
            return self._check(ast.Assert(node.value), node)
        if self._swallowed and callee(node.value) in self._checkers:
            return _guarded(node)
        if is_check(node.value):
            return self._check(node, node)
        return self._with_changes(node, node)

    def _check(self, node: ast.stmt, place: ast.stmt) -> list[ast.stmt]:
        statement = self._with_changes(node, place)
        return self._counted(_guarded(statement) if self._swallowed else statement)

    def _counted(self, node: ast.stmt) -> list[ast.stmt]:
        self.checks += 1
        return [ast.Expr(ast.Call(ast.Attribute(ast.Name("__session__"), "checked"), [], [])), node]

    def _with_changes(self, node: ast.stmt, place: ast.stmt) -> ast.stmt:
        """Copies back changed arguments only where the test looks for them.

        Elsewhere a reply could empty `items` to pass `assert f(items) == sorted(items)`.
        """
        for call in (part for part in ast.walk(node) if isinstance(part, ast.Call) and not is_check(part)):
            arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
            if not (passed := names_of(arguments)):
                continue
            is_bare = isinstance(node, ast.Expr) and node.value is call and callee(call) != "check"
            is_procedure = is_bare and not any(isinstance(argument, ast.Call) for argument in arguments)
            if is_procedure or any(self._last_examined(name) > (place.end_lineno or 0) for name in passed):
                return ast.With([ast.withitem(ast.Name("__session__"))], [node])
        return node

    def _last_examined(self, name: str) -> int:
        if self._scope not in self._subjects:
            lines = [(getattr(node, "lineno", 0), one) for node in ast.walk(self._scope) for one in _subjects(node)]
            self._subjects[self._scope] = {subject: line for line, subject in sorted(lines)}
        return self._subjects[self._scope].get(name, 0)


def _guarded(node: ast.stmt) -> ast.stmt:
    """Its failure ends the run, before a handler in the tests can reduce that to a printed message."""
    guard: Any = parse("try: pass\nexcept Exception: __session__.fail()").body[0]
    guard.body = [node]
    return guard


def _runs_tests(node: ast.stmt) -> bool:
    """The grader collects the tests itself, and a runner would exit before it does."""
    is_candidate = any(callee(part) in ("main", "TextTestRunner") for part in ast.walk(node))
    return is_candidate and bool(_TEST_RUNNER.search(ast.unparse(node)))
