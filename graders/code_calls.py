"""Runs cases that give a function's arguments and its result as JSON. This runs in the tests' sandbox."""

from __future__ import annotations

import math

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .code_tester import Session

_TOLERANCE = 1e-6


def run_cases(
    session: Session,
    names: dict[str, Any],
    function: str,
    cases: list[tuple[list[Any], list[Any]]],
    builders: list[str | None],
    returns_node: bool,
    in_place: bool,
) -> None:
    """Each case has one result for each reading of the row. One reading must fit every case."""
    readings = list(range(len(cases[0][1])))
    for arguments, expected in cases:
        for index, builder in enumerate(builders[: len(arguments)]):
            if builder and isinstance(arguments[index], list):
                arguments[index] = names[builder](arguments[index])
        if in_place and expected[0] is not None:
            with session:
                session.name(function)(*arguments)
            result = arguments[0]
        else:
            result = session.name(function)(*arguments)
        if returns_node and result is None and [] in expected:
            result = []
        session.checked()
        readings = [reading for reading in readings if _same(_plain(result), expected[reading])]
        if not readings:
            session.fail()


def _plain(value: Any) -> Any:
    """Writes a linked list or a tree as LeetCode does. A cycle runs into the limit on time or memory."""
    kind, values = type(value).__name__, []
    if kind == "ListNode":
        while value is not None:
            values.append(value.val)
            value = value.next
        return values
    if kind == "TreeNode":
        nodes = [value]
        for node in nodes:
            values.append(None if node is None else node.val)
            if node is not None:
                nodes.extend((node.left, node.right))
        while values and values[-1] is None:
            values.pop()
        return values
    return list(value) if kind in ("list_iterator", "deque") else value


def _same(result: Any, expected: Any) -> bool:
    """JSON has no tuples, and only text for keys."""
    result = _plain(result)
    if isinstance(expected, (list, tuple)):
        return isinstance(result, (list, tuple)) and len(result) == len(expected) and all(map(_same, result, expected))
    if isinstance(expected, dict):
        if not isinstance(result, dict) or len(result) != len(expected):
            return False
        by_text = {str(key): value for key, value in result.items()}
        return all(str(key) in by_text and _same(by_text[str(key)], value) for key, value in expected.items())
    if isinstance(expected, float) and type(result) in (int, float):
        # A whole number may be a count, where being one off is wrong however large it is.
        relative = 1e-12 if expected.is_integer() else _TOLERANCE
        return math.isclose(result, expected, rel_tol=relative, abs_tol=_TOLERANCE)
    return bool(result == expected)
