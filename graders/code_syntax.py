"""Questions about the Python in a row."""

import ast
import re
import symtable
import warnings
from collections.abc import Iterator
from typing import Any

SOLUTION_MODULES = ("solution", "solutions", "main", "candidate", "submission", "program", "your_module", "my_module")
_CHECKING_CALL = re.compile(r"(?i)assert|^(raises|fail)$")
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def parse(source: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # Data sets are full of escapes such as "\d".
        return ast.parse(source, "tests")


def statements(source: str) -> list[ast.stmt]:
    """Empty if it is not Python, as a prompt or a solution need not be."""
    try:
        return parse(source).body
    except (SyntaxError, ValueError):
        return []


def defined(source: str, kinds: Any = (*FUNCTIONS, ast.ClassDef)) -> set[str]:
    return {node.name for node in statements(source) if isinstance(node, kinds)}


def _symbols(table: symtable.SymbolTable) -> Iterator[symtable.Symbol]:
    yield from table.get_symbols()
    for child in table.get_children():
        yield from _symbols(child)


def unbound_names(source: str) -> set[str]:
    """The global names that the source reads and never defines."""
    with warnings.catch_warnings(action="ignore"):
        table = symtable.symtable(re.sub(r"(?m)^from __future__ .*", "", source), "tests", "exec")
    bound = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_local()}
    bound |= {symbol.get_name() for symbol in _symbols(table) if symbol.is_declared_global() and symbol.is_assigned()}
    return {symbol.get_name() for symbol in _symbols(table) if symbol.is_global()} - bound


def names_of(nodes: Any) -> set[str]:
    return {node.id for node in nodes if isinstance(node, ast.Name)}


def called_names(nodes: list[ast.AST]) -> set[str]:
    return names_of(node.func for node in nodes if isinstance(node, ast.Call))


def callee(node: ast.AST) -> str:
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "id", "") or getattr(function, "attr", "")


def imports_solution(node: ast.AST) -> bool:
    if isinstance(node, ast.ImportFrom):
        return node.module in SOLUTION_MODULES
    return isinstance(node, ast.Import) and any(alias.name in SOLUTION_MODULES for alias in node.names)


def is_check(node: ast.AST) -> bool:
    return isinstance(node, ast.Assert) or bool(_CHECKING_CALL.search(callee(node)))
