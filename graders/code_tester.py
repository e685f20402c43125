"""The tests' sandbox, which alone gives the verdict. The candidate's functions and objects appear here as stand-ins."""

from __future__ import annotations

import builtins
import collections
import sys

from .code_wire import Channel, Codec, SitePackages, describe, new_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

# On a function's result these would show the candidate what is expected, and let it say whether that holds.
_QUESTIONS = (
    *("startswith", "endswith", "count", "index", "find", "equals"),
    *("issubset", "issuperset", "isdisjoint", "difference", "symmetric_difference", "intersection"),
)


class StandIn:
    """One of the candidate's objects. It equals no plain value, and is never shown one to compare itself with."""

    _rl_session: Session
    _rl_address: list[Any]
    _rl_built: bool  # Whether the tests made it, by calling one of the candidate's classes.

    def __init__(self, session: Session, address: list[Any]) -> None:
        vars(self).update(_rl_session=session, _rl_address=address, _rl_built=False)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        result = self._rl_session.request("call", self, *arguments, **keywords)
        if isinstance(result, StandIn) and self._rl_address[1] in self._rl_session.classes:
            vars(result)["_rl_built"] = True
        return result

    def __getattr__(self, name: str) -> Any:
        is_protocol = name.startswith("__") and name not in ("__name__", "__doc__")
        if is_protocol or (name in _QUESTIONS and not self._rl_built):
            raise AttributeError(name)
        return self._rl_session.request("getattr", self, name)

    def __eq__(self, other: object) -> bool:
        if self is other or not isinstance(other, StandIn):
            return self is other
        ask = self._rl_session.request
        if ask("eq", self, other) is not True:
            return False
        mine, theirs = ask("state", self), ask("state", other)
        return isinstance(mine, list) and mine == theirs

    def __hash__(self) -> int:
        return 0

    def __contains__(self, item: Any) -> bool:
        if self._rl_built:
            return bool(self._rl_session.request("contains", self, item))
        return any(item == member for member in self._rl_session.request("list", self))

    def __instancecheck__(self, instance: Any) -> bool:
        return bool(self._rl_session.request("isinstance", instance, self))

    def __enter__(self) -> Any:
        return self._rl_session.request("getattr", self, "__enter__")()

    def __exit__(self, *error: object) -> None:
        """Its result is dropped, so that the candidate cannot suppress a failed assertion."""
        self._rl_session.request("getattr", self, "__exit__")(None, None, None)


def _forward(operation: str, plain_operands: bool) -> Callable[..., Any]:
    def method(self: StandIn, *operands: Any) -> Any:
        if not plain_operands and not all(isinstance(operand, StandIn) for operand in operands):
            return NotImplemented
        return self._rl_session.request(operation, self, *operands)

    return method


for _name in ("setattr", "getitem", "setitem", "delitem", "len", "bool", "str", "repr", "iter", "next", "neg", "mul"):
    setattr(StandIn, f"__{_name}__", _forward(_name, plain_operands=True))
for _name in ("add", "sub", "truediv", "matmul", "lt", "le", "gt", "ge"):
    setattr(StandIn, f"__{_name}__", _forward(_name, plain_operands=False))


class Session(Codec):
    """The link to the candidate. Prepared tests know it as `__session__`."""

    def __init__(self, channel: Channel, names: dict[str, Any], job: dict[str, Any]) -> None:
        super().__init__("t")
        self.channel, self.classes, self.checks = channel, job["classes"], 0
        self._names = names
        self._in_place: list[Any] = []  # The frames that are inside `with __session__`.
        self._stand_ins: dict[tuple[str, Any], StandIn] = {}
        self._functions: list[Callable[..., Any]] = []
        self._record_classes: dict[str, type] = {}
        self._record_names = job["records"]
        self._errors = {name: type(name, (Exception,), {"__module__": "tests"}) for name in job["errors"]}

    def name(self, name: str) -> Any:
        return self._errors.get(name) or self._stand_in("name", name)

    def value(self, name: str) -> Any:
        return self.request("value", self.name(name))

    def module(self) -> StandIn:
        module = self._stand_in("object", 0)
        vars(module).update({name: self.name(name) for name in (*self._errors, *self.classes)})
        return module

    def checked(self) -> None:
        self.checks += 1

    def fail(self, reason: str = "a test failed") -> NoReturn:
        self.channel.end("failed", reason)

    def __enter__(self) -> None:
        """What the candidate does to the arguments of calls that are made directly within this is copied back."""
        self._in_place.append(sys._getframe(1))

    def __exit__(self, *error: object) -> None:
        self._in_place.pop()

    def request(self, operation: str, /, *operands: Any, **keywords: Any) -> Any:
        in_place = operation == "call" and sys._getframe(2) in self._in_place
        try:
            kind, (outcome, detail, printed) = self._exchange((operation, operands, keywords, in_place))
            sys.stdout.write(printed)
            if kind == "returned":
                if in_place:
                    for index, argument in enumerate([*operands[1:], *keywords.values()]):
                        _update(argument, detail[index])
                return outcome
            error = self._error(outcome, detail, operation)
        except Exception as problem:
            self.fail(describe(problem))
        raise error

    def encode_object(self, value: Any) -> Any:
        if type(value) is StandIn:
            return value._rl_address
        if callable(value):
            self._functions.append(value)
            return ["function", len(self._functions) - 1]
        if type(value).__module__ not in ("tests", "types") and type(value) is not object:
            return super().encode_object(value)
        self._record_classes[type(value).__name__] = type(value)
        return self.encode_record(value)

    def decode_object(self, kind: str, parts: list[Any]) -> Any:
        return self._stand_in("object", int(parts[0]))

    def record_class(self, name: str) -> type:
        if name in self._record_names:
            return self._names[name]
        return self._record_classes[name]

    def _stand_in(self, kind: str, key: Any) -> StandIn:
        return self._stand_ins.setdefault((kind, key), StandIn(self, [kind, key]))

    def _exchange(self, message: tuple[Any, ...]) -> tuple[str, Any]:
        while True:
            self.channel.send("call", self.pack(message))
            kind, packed = self.channel.receive()
            content = self.unpack(packed)
            if kind != "callback":
                return kind, content
            number, arguments, keywords = content
            message = ("resume", self._functions[number](*arguments, **keywords))

    def _error(self, classes: list[str], message: str, operation: str) -> BaseException:
        """The nearest built-in type, joined with any of the error's classes that the tests name."""
        known = {**self._names, **self._errors}
        named = [known[name] for name in classes if _is_error(known.get(name)) and known[name].__module__ == "tests"]
        built_in = next(getattr(builtins, name) for name in classes if _is_error(getattr(builtins, name, None)))
        # These two would quietly end a loop over the cases.
        if built_in in (StopIteration, StopAsyncIteration) and operation != "next":
            built_in = RuntimeError
        raised: Any = type(built_in.__name__, (*named, built_in), {"__str__": lambda _: str(message)})
        error = raised.__new__(raised)
        error.args = (message,)
        return error


def _is_error(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Exception)


def _update(original: Any, changed: Any) -> None:
    if isinstance(original, (list, bytearray, collections.deque)):
        original.clear()
        original.extend(changed)
    elif isinstance(original, (dict, set)):
        original.clear()
        original.update(changed)


def _bind(session: Session, names: dict[str, Any], job: dict[str, Any]) -> None:
    """A name that came from `import *` is the row's, unless that would leave the candidate with none."""
    free = [name for name in job["functions"] if name in job["certain"] or name not in names]
    names.update({name: session.name(name) for name in free or job["functions"]})


def _run(session: Session, names: dict[str, Any], job: dict[str, Any]) -> None:
    if job["cases"]:
        from .code_calls import run_cases

        run_cases(session, names, **Codec("t").unpack(job["cases"]))
        return
    try:
        exec(compile(job["tests"], "tests.py", "exec", dont_inherit=True), names)
    except SystemExit as stop:
        if stop.code:
            raise
    if job["collects"]:
        from .code_collect import run_tests

        run_tests(session, names, job["already_called"], job["helpers"])


def main() -> None:
    """Reports a broken row before the candidate has had any say."""
    channel, names = Channel(), vars(new_module("tests"))
    sys.meta_path.append(SitePackages())
    job = channel.receive()[1]
    if job["collects"]:
        sys.modules["pytest"] = sys.modules[f"{__package__}.code_pytest"]
    try:
        exec(compile(job["setup"], "setup.py", "exec", dont_inherit=True), names)
    except Exception as error:
        channel.end("broken", describe(error))
    names["__session__"] = session = Session(channel, names, job)
    _bind(session, names, job)
    if "random" in job["tests"]:  # Every reply to a task must meet the same cases.
        __import__("random").seed(0)
    channel.send("ready")
    try:
        _run(session, names, job)
    except BaseException as error:
        session.fail(describe(error))
    if not session.checks:
        session.fail("no assertion ran")
    channel.end("passed")
