"""The candidate's sandbox: loads the reply's code, and does what the tests ask of it. Nothing here is trusted."""

from __future__ import annotations

import _signal  # The module that wraps it would slow every start.
import builtins
import io
import operator
import sys

from .code_wire import Channel, Codec, SitePackages, fields, new_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_LEETCODE_MODULES = ("string", "operator", "math", "bisect", "heapq", "itertools", "functools", "collections", "typing")
_RECURSION_LIMIT = 50_000


class _Server(Codec):
    """Keeps the reply's own objects, and gives the tests a number for each."""

    def __init__(self, channel: Channel, module: Any, given: dict[str, Any], job: dict[str, Any]) -> None:
        super().__init__("c")
        self._channel, self._module, self._given, self._job = channel, module, given, job
        self._assumed = vars(module)["__builtins__"]
        self._objects: dict[int, Any] = {0: module}
        self._record_names = set(job["records"])
        self.drains_iterators = not job["steps_iterators"]

    def encode_object(self, value: Any) -> Any:
        if type(value).__name__ in self._record_names:
            return self.encode_record(value)
        self._objects[id(value)] = value
        return ["object", id(value)]

    def decode_object(self, kind: str, parts: list[Any]) -> Any:
        if kind == "name":
            return self._look_up(parts[0])
        if kind == "function":
            return lambda *arguments, **keywords: self._call_back(parts[0], arguments, keywords)
        return self._objects[parts[0]]

    def record_class(self, name: str) -> type:
        self._record_names.add(name)
        for names in (vars(self._module), self._assumed):
            if isinstance(names.get(name), type):
                return names[name]
        self._assumed[name] = type(name, (), {})
        return self._assumed[name]

    def serve(self) -> Any:
        """Answers requests. It returns only with the result of a function that the tests passed in."""
        while True:
            operation, *content = self.unpack(self._channel.receive()[1])
            if operation == "resume":
                return content[0]
            self._answer(operation, *content)

    def _answer(self, operation: str, operands: list[Any], keywords: dict[str, Any], in_place: bool) -> None:
        function = _OPERATIONS.get(operation) or getattr(operator, operation, None) or getattr(builtins, operation)
        stdout, printed = sys.stdout, io.StringIO()
        if self._job["prints"]:
            sys.stdout = printed
        _signal.setitimer(_signal.ITIMER_REAL, self._job["call_limit_s"])
        try:
            result = function(*operands, **keywords)
            changed = [*operands[1:], *keywords.values()] if in_place else []
            kind, message = "returned", self.pack((result, changed, printed.getvalue()))
        except Exception as error:
            classes = [base.__name__ for base in type(error).__mro__]
            kind, message = "raised", self.pack((classes, str(error), printed.getvalue()))
        _signal.setitimer(_signal.ITIMER_REAL, 0)
        sys.stdout = stdout
        self._channel.send(kind, message)

    def _call_back(self, number: int, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        self._channel.send("callback", self.pack((number, arguments, keywords)))
        return self.serve()

    def _look_up(self, name: str) -> Any:
        """A missing name ends the process, since a test that expects an error would accept a raised one."""
        solution = getattr(self._module, "Solution", None)
        is_method = isinstance(solution, type) and hasattr(solution, name)
        if solution and is_method and (self._job["leetcode"] or name not in vars(self._module)):
            return getattr(solution(), name)
        if name in ("ListNode", "TreeNode"):
            return vars(self._module).get(name) or self._assumed[name]
        found = vars(self._module)[name]
        if name in self._given and found is self._given[name]:
            raise NameError(f"{name} comes from the prompt, and the reply does not define it")
        return found


def _state(value: Any) -> Any:
    """An object's fields, as plain data at every depth."""
    if isinstance(value, (list, tuple)):
        return [_state(item) for item in value]
    if isinstance(value, dict):
        return {key: _state(item) for key, item in value.items()}
    if type(value).__module__ == "solution":
        return [type(value).__name__, _state(fields(value))]
    return value


_OPERATIONS: dict[str, Any] = {
    "call": lambda function, /, *arguments, **keywords: function(*arguments, **keywords),
    "value": lambda value: value,
    "state": _state,
}


def _leetcode_builtins(helpers: str) -> dict[str, Any]:
    """LeetCode imports these for every program. As built-ins they cannot pass for the reply's own `gcd` or `add`."""
    names: dict[str, Any] = {"__name__": "solution"}
    exec(helpers, names)
    for name in _LEETCODE_MODULES:
        module = __import__(name)
        public = getattr(module, "__all__", dir(module))
        names.update({key: getattr(module, key) for key in public if key[0] != "_" and not hasattr(builtins, key)})
    # `bisect` is both a module and a function, and the module is the usual meaning.
    names.update({name: __import__(name) for name in (*_LEETCODE_MODULES, "re", "sys", "copy", "random")})
    return {**names, **vars(builtins)}


def main() -> None:
    channel, module = Channel(), new_module("solution")
    sys.meta_path.append(SitePackages())
    channel.send("ready")
    job = channel.receive()[1]
    if job["leetcode"]:
        module.__builtins__ = _leetcode_builtins(job["leetcode"])
        sys.setrecursionlimit(_RECURSION_LIMIT)
    _signal.setitimer(_signal.ITIMER_REAL, job["call_limit_s"])
    for source in job["sources"]:
        given = dict(vars(module))  # The reply is the last source.
        exec(compile(source, "solution.py", "exec", dont_inherit=True), vars(module))
    _signal.setitimer(_signal.ITIMER_REAL, 0)
    channel.send("loaded")
    _Server(channel, module, given, job).serve()
