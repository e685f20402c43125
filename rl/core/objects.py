"""Functions, classes and instances that a recipe is given from Python, in place of a plugin's name."""

import io
import pickle
import types
from typing import Any, TypeVar

from pydantic import ValidatorFunctionWrapHandler, WrapValidator

T = TypeVar("T")


class Uncopied:
    """A base for handles, which `copy_by_pickle` passes on as they are."""


class ObjectName(Uncopied, str):
    """Text such as `<__main__.shortness>`, which is what the run folder stores, with the object attached."""

    target: Any

    @classmethod
    def of(cls, target: Any) -> "ObjectName":
        named = getattr(target, "func", target)  # Of a `functools.partial`.
        if not hasattr(named, "__qualname__"):
            named = type(named)
        name = cls(f"<{named.__module__}.{named.__qualname__}>")
        name.target = target
        return name

    def __deepcopy__(self, memo: dict[int, Any]) -> "ObjectName":
        return self


def _keep_attached(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    return value if isinstance(value, ObjectName) else validate(value)


KEEP_OBJECT = WrapValidator(_keep_attached)
"""For a field of text, of which pydantic would keep only the characters."""

_in_transit: dict[object, Any] = {}


def _arrive(ticket: object) -> Any:
    return _in_transit.pop(ticket)


class _InProcessPickler(pickle.Pickler):
    """Pickles a ticket in place of code and handles, and hands over the object itself on loading."""

    def reducer_override(self, value: Any) -> Any:
        if value is _arrive or not isinstance(value, type | types.FunctionType | Uncopied):
            return NotImplemented
        ticket = (id(self), id(value))
        _in_transit[ticket] = value
        return _arrive, (ticket,)


def copy_by_pickle(value: T) -> T:
    """What another process would receive, except that code stays the same object, with its globals and breakpoints."""
    file = io.BytesIO()
    pickler = _InProcessPickler(file)
    pickler.dump(value)
    return pickle.loads(file.getvalue())
