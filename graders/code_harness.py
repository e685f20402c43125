"""What runs inside the sandboxes: the tests in one, and the candidate in another.

Its source is run with `python -c`, on whichever Python an image has, so it imports nothing of ours. Each side reads
and writes lines of JSON. Whatever the candidate sends is rebuilt as built-in values, and never run.
"""

from __future__ import annotations

import builtins
import collections
import json
import os
import sys

TYPE_CHECKING = False  # Importing typing would slow every start.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque)}
_BUILDERS: dict[str, Callable[[Any], Any]] = {
    **_COLLECTIONS,
    "dict": dict,
    "iterator": iter,
    "int": lambda parts: int(parts[0], 16),
    "bytes": lambda parts: bytes.fromhex(*parts),
    "bytearray": lambda parts: bytearray.fromhex(*parts),
    "complex": lambda parts: complex(*parts),
    "range": lambda parts: range(*parts),
    "Decimal": lambda parts: __import__("decimal").Decimal(*parts),
    "Fraction": lambda parts: __import__("fractions").Fraction(*parts),
    "Match": lambda parts: object(),  # True, and equal to nothing.
}


def encode(value: Any) -> Any:
    """JSON's own scalars stay as they are. Any other value becomes a list of its kind and its parts."""
    kind, module = type(value).__name__, type(value).__module__
    if isinstance(value, int) and value.bit_length() > 64:  # Python refuses to print long decimal numbers.
        return ["int", hex(value)]
    if value is None or isinstance(value, (int, float, str)):
        return value
    if isinstance(value, dict):
        return ["dict", *map(encode, value.items())]
    for name, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            return [name, *map(encode, value)]
    if isinstance(value, (bytes, bytearray)):
        return [kind, value.hex()]
    if isinstance(value, complex):
        return ["complex", value.real, value.imag]
    if isinstance(value, range):
        return ["range", value.start, value.stop, value.step]
    if kind in ("Decimal", "Fraction", "Match"):
        return [kind, str(value)]
    if module == "numpy":
        return encode(value.tolist())
    if kind in ("dict_keys", "dict_values", "dict_items"):
        return encode(list(value))
    if hasattr(value, "__next__"):
        return ["iterator", *map(encode, value)]
    raise TypeError(f"only plain data passes between the tests and the code, and {kind} is not")


def decode(data: Any) -> Any:
    return _BUILDERS[data[0]]([decode(part) for part in data[1:]]) if isinstance(data, list) else data


class _Channel:
    """Takes over standard input and output, so that ordinary reading and printing cannot disturb it."""

    def __init__(self) -> None:
        self._input, self._output = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)

    def send(self, kind: str, content: Any = None) -> None:
        self._output.write(f"{kind} {json.dumps(content)}\n")
        self._output.flush()

    def receive(self) -> tuple[str, Any]:
        kind, _, content = self._input.readline().partition(" ")
        return kind, json.loads(content)

    def end(self, kind: str, content: Any = None) -> None:
        """Unlike an exception, this cannot be caught by a test."""
        self.send(kind, content)
        os._exit(0)


class _SitePackages:
    """Finds installed packages when one is first missed. Doing so at every start would double its time."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        import importlib.util
        import site

        sys.meta_path.remove(self)
        site.main()
        return importlib.util.find_spec(name) if path is None else None


def _module(name: str) -> dict[str, Any]:
    sys.modules[name] = module = type(sys)(name)
    vars(module).update(exit=sys.exit, quit=sys.exit)
    return vars(module)


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:300]


def serve(channel: _Channel) -> None:
    """The candidate's side. Nothing that it does from here on is trusted."""
    names = _module("solution")
    channel.send("ready")
    for source in channel.receive()[1]:
        exec(compile(source, "solution.py", "exec", dont_inherit=True), names)
    channel.send("loaded")
    while True:
        name, arguments, keywords = decode(channel.receive()[1])
        function = names[name]
        try:
            result = function(*arguments, **keywords)
        except Exception as error:
            channel.send("raised", next(k.__name__ for k in type(error).__mro__ if k.__module__ == "builtins"))
        else:
            channel.send("returned", encode(result))


def _stand_in(channel: _Channel, name: str) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            channel.send("call", encode((name, arguments, keywords)))
            kind, content = channel.receive()
            if kind == "returned":
                return decode(content)
            raised = getattr(builtins, content)
            # These two would quietly end a loop over the cases.
            if not issubclass(raised, Exception) or raised in (StopIteration, StopAsyncIteration):
                raised = RuntimeError
            error = raised.__new__(raised)
        except Exception as problem:
            channel.end("failed", _describe(problem))
        raise error

    return call


def test(channel: _Channel) -> None:
    """The tests' side. It reports a broken row before the candidate has had any say."""
    names, (setup, functions, tests) = _module("tests"), channel.receive()[1]
    try:
        exec(compile(setup, "setup.py", "exec", dont_inherit=True), names)
    except Exception as error:
        channel.end("broken", _describe(error))
    names.update({name: _stand_in(channel, name) for name in functions})
    if "random" in tests:  # Every reply to a task must meet the same cases.
        __import__("random").seed(0)
    channel.send("ready")
    try:
        exec(compile(tests, "tests.py", "exec", dont_inherit=True), names)
    except BaseException as error:
        channel.end("failed", _describe(error))
    channel.end("passed")


if __name__ == "__main__":
    sys.meta_path.append(_SitePackages())
    {"serve": serve, "test": test}[sys.argv[1]](_Channel())
