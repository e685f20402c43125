"""The part of pytest that data sets use. Tests import this in its place, so an image needs no pytest."""

from __future__ import annotations

import math
import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn


class Failed(BaseException):
    """Not an `Exception`, so that a test's own handlers let it through."""


class Skipped(BaseException):
    pass


def fail(reason: str = "", **options: Any) -> NoReturn:
    raise Failed(reason)


def skip(reason: str = "", **options: Any) -> NoReturn:
    raise Skipped(reason)


def importorskip(name: str, **options: Any) -> Any:
    return __import__("importlib").import_module(name)


class _Raises:
    def __init__(self, expected: Any, pattern: Any) -> None:
        self._expected, self._pattern = expected, pattern

    def __enter__(self) -> _Raises:
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> bool:
        if kind is None:
            fail(f"did not raise {self._expected}")
        if not issubclass(kind, self._expected) or kind is Failed:
            return False
        self.type, self.value = kind.__bases__[0] if kind.__module__.endswith("code_tester") else kind, error
        return self._pattern is None or self.match(self._pattern)

    def match(self, pattern: Any) -> bool:
        if not re.search(pattern, str(self.value)):
            fail(f"the error does not match {pattern}")
        return True


def raises(expected: Any, *call: Any, **keywords: Any) -> _Raises:
    if not call:
        return _Raises(expected, keywords.get("match"))
    with _Raises(expected, None) as caught:
        call[0](*call[1:], **keywords)
    return caught


class approx:
    __array_ufunc__ = None  # NumPy then leaves the comparison to this class.

    def __init__(self, expected: Any, rel: Any = None, abs: Any = None, nan_ok: bool = False) -> None:
        self._expected, self._nan_ok = expected, nan_ok
        self._absolute = 1e-12 if abs is None else abs
        default = 1e-6 if abs is None else 0
        self._relative = default if rel is None else rel

    def __eq__(self, actual: object) -> bool:
        return self._close(actual, self._expected)

    def _close(self, actual: Any, expected: Any) -> bool:
        actual, expected = (item.tolist() if type(item).__module__ == "numpy" else item for item in (actual, expected))
        if isinstance(expected, dict):
            same_keys = isinstance(actual, dict) and actual.keys() == expected.keys()
            return same_keys and all(self._close(actual[key], expected[key]) for key in expected)
        if isinstance(expected, (list, tuple)):
            same_length = isinstance(actual, (list, tuple)) and len(actual) == len(expected)
            return same_length and all(map(self._close, actual, expected))
        if actual == expected:
            return True
        if isinstance(expected, bool) or not all(hasattr(type(item), "__abs__") for item in (actual, expected)):
            return False
        if not math.isfinite(abs(expected)):
            return self._nan_ok and math.isnan(abs(expected)) and math.isnan(abs(actual))
        return bool(abs(actual - expected) <= max(self._absolute, self._relative * float(abs(expected))))


class Mark:
    def __init__(self, name: str, *arguments: Any, **keywords: Any) -> None:
        self.name, self.arguments, self.keywords = name, arguments, keywords

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) == 1 and not keywords and callable(arguments[0]):
            target = arguments[0]
            target.pytestmark = [*getattr(target, "pytestmark", ()), self]
            return target
        return Mark(self.name, *arguments, **keywords)

    @property
    def skips(self) -> bool:
        conditions = self.arguments[:1] or (self.keywords.get("condition", True),)
        return self.name == "skip" or (self.name in ("skipif", "xfail") and bool(conditions[0]))


class _Marks:
    def __getattr__(self, name: str) -> Mark:
        return Mark(name)


mark = _Marks()


class param:
    def __init__(self, *values: Any, marks: Any = (), id: str | None = None) -> None:
        self.values, self.marks = values, [marks] if isinstance(marks, Mark) else list(marks)


def fixture(function: Any = None, **options: Any) -> Callable[..., Any]:
    if function is None:
        return lambda decorated: fixture(decorated, **options)
    function.fixture_options = options
    return function
