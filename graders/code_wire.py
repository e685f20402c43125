"""How values pass between the two sandboxes: as lines of JSON, which are rebuilt as data and never run.

This runs on whichever Python an image has, so it imports only the standard library, and as little as it can.
"""

from __future__ import annotations

import collections
import json
import os
import sys

TYPE_CHECKING = False  # Importing typing would slow every start.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque)}
_TYPES = {**_COLLECTIONS, **{kind.__name__: kind for kind in (bool, int, float, str, bytes, dict)}}
_BUILDERS: dict[str, Callable[[Any], Any]] = {
    **_COLLECTIONS,
    "dict": dict,
    "iterator": iter,
    "type": lambda parts: _TYPES[parts[0]],
    "int": lambda parts: int(parts[0], 16),
    "bytes": lambda parts: bytes.fromhex(*parts),
    "bytearray": lambda parts: bytearray.fromhex(*parts),
    "complex": lambda parts: complex(*parts),
    "range": lambda parts: range(*parts),
    "slice": lambda parts: slice(*parts),
    "Decimal": lambda parts: __import__("decimal").Decimal(*parts),
    "Fraction": lambda parts: __import__("fractions").Fraction(*parts),
    "date": lambda parts: __import__("datetime").date.fromisoformat(*parts),
    "time": lambda parts: __import__("datetime").time.fromisoformat(*parts),
    "datetime": lambda parts: __import__("datetime").datetime.fromisoformat(*parts),
    "timedelta": lambda parts: __import__("datetime").timedelta(*parts),
}


class Codec:
    """Plain data, and records: instances of the tests' classes, such as the nodes of a list or tree.

    Records travel in a flat table, so that cycles and long chains survive. Each keeps its number on both sides.
    """

    drains_iterators = True

    def __init__(self, side: str) -> None:
        self._side = side
        self._records: dict[str, Any] = {}
        self._keys: dict[int, str] = {}
        self._pending: list[Any] = []

    def encode_object(self, value: Any) -> Any:
        raise TypeError(f"{type(value).__name__} cannot pass between the tests and the code")

    def decode_object(self, kind: str, parts: list[Any]) -> Any:
        raise TypeError(f"{kind} cannot pass between the tests and the code")

    def record_class(self, name: str) -> type:
        raise TypeError(f"{name} cannot pass between the tests and the code")

    def pack(self, value: Any) -> list[Any]:
        self._pending = []
        root, table = self._encode(value), {}
        while self._pending:
            record = self._pending.pop()
            key = self._keys[id(record)]
            if key not in table:
                table[key] = [type(record).__name__, self._encode(fields(record))]
        return [root, table]

    def unpack(self, message: list[Any]) -> Any:
        root, table = message
        for key, (name, _) in table.items():
            if key not in self._records:
                self._register(key, object.__new__(self.record_class(name)))
        for key, (_, encoded) in table.items():
            record = self._records[key]
            for name, value in self._decode(encoded).items():
                # A field must not replace a method that the tests rely on.
                if not name.startswith("__") and not callable(getattr(type(record), name, None)):
                    object.__setattr__(record, name, value)
        return self._decode(root)

    def encode_record(self, value: Any) -> list[str]:
        if id(value) not in self._keys:
            self._register(f"{self._side}{len(self._records)}", value)
        self._pending.append(value)
        return ["record", self._keys[id(value)]]

    def _register(self, key: str, record: Any) -> None:
        self._records[key], self._keys[id(record)] = record, key

    def _encode(self, value: Any) -> Any:
        """JSON's own scalars stay as they are. Any other value becomes a list of its kind and its parts."""
        if isinstance(value, int) and value.bit_length() > 64:  # Python refuses to print long decimal numbers.
            return ["int", hex(value)]
        if value is None or isinstance(value, (int, float, str)):
            return value
        if isinstance(value, dict):
            return ["dict", *map(self._encode, value.items())]
        for name, collection in _COLLECTIONS.items():
            if isinstance(value, collection):
                return [name, *map(self._encode, value)]
        kind, module = type(value).__name__, type(value).__module__
        if isinstance(value, (bytes, bytearray)):
            return [kind, value.hex()]
        if isinstance(value, complex):
            return ["complex", value.real, value.imag]
        if isinstance(value, (range, slice)):
            return [kind, value.start, value.stop, value.step]
        if isinstance(value, type) and value in _TYPES.values():
            return ["type", value.__name__]
        if module == "datetime" and kind == "timedelta":
            return [kind, value.days, value.seconds, value.microseconds]
        if module in ("decimal", "fractions", "datetime") and kind in _BUILDERS:
            return [kind, str(value)]
        if module == "numpy" and hasattr(value, "tolist"):
            return self._encode(value.tolist())
        if kind in ("dict_keys", "dict_values", "dict_items"):
            return self._encode(list(value))
        if self.drains_iterators and module in ("builtins", "itertools") and hasattr(type(value), "__next__"):
            return ["iterator", *map(self._encode, value)]
        return self.encode_object(value)

    def _decode(self, data: Any) -> Any:
        if not isinstance(data, list):
            return data
        kind, parts = data[0], [self._decode(part) for part in data[1:]]
        if kind == "record":
            return self._records[parts[0]]
        if kind in _BUILDERS:
            return _BUILDERS[kind](parts)
        return self.decode_object(kind, parts)


def fields(value: Any) -> dict[str, Any]:
    slots = [name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ())]
    slotted = {name: getattr(value, name) for name in slots if not name.startswith("__") and hasattr(value, name)}
    return {**slotted, **getattr(value, "__dict__", {})}


class Channel:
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

    def end(self, kind: str, content: Any = None) -> NoReturn:
        """Unlike an exception, this cannot be caught by a test."""
        self.send(kind, content)
        os._exit(0)


class SitePackages:
    """Finds installed packages when one is first missed. Doing so at every start would double its time."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        import importlib.util
        import site

        sys.meta_path.remove(self)
        site.main()
        return importlib.util.find_spec(name) if path is None else None


def new_module(name: str) -> Any:
    sys.modules[name] = module = type(sys)(name)
    vars(module).update(exit=sys.exit, quit=sys.exit)
    return module


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:300]
