"""Finds and runs test functions and classes, as pytest and unittest would. This runs in the tests' sandbox."""

from __future__ import annotations

import collections
import contextlib
import io
import itertools
import sys
import types

from .code_pytest import Failed, Skipped, param

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from .code_tester import Session

_Captured = collections.namedtuple("_Captured", "out err")


class _Capture(io.StringIO):
    def readouterr(self) -> _Captured:
        printed = self.getvalue()
        self.seek(0)
        self.truncate()
        return _Captured(printed, "")


def run_tests(session: Session, names: dict[str, Any], already_called: list[str], helpers: list[str]) -> None:
    """`helpers` are mentioned elsewhere in the tests, so parameters that nothing supplies are their callers' job."""
    unittest = sys.modules.get("unittest")
    with contextlib.ExitStack() as cleanup:
        runner = _Runner(session, names, cleanup)
        runner.hooks(sys.modules["tests"], ("setup_module",), ("teardown_module",), cleanup)
        for name, value in list(names.items()):
            if not isinstance(value, (type, types.FunctionType)) or name in already_called:
                continue
            if isinstance(value, type) and value.__module__ == "tests":
                if unittest and issubclass(value, unittest.TestCase):
                    _run_unittest(session, unittest, value)
                elif _is_test_class(name, value):
                    runner.run_class(value)
            elif isinstance(value, types.FunctionType) and _is_test(name, value):
                runner.run(value, None, is_helper=name in helpers)


def _is_test(name: str, function: Any) -> bool:
    is_named = name.lower().startswith("test") or name.endswith(("_test", "_tests"))
    return is_named and callable(function) and not hasattr(function, "fixture_options")


def _is_test_class(name: str, value: type) -> bool:
    """Any other class with test methods counts too, unless it is a mixin or needs arguments."""
    has_tests = any(member.startswith("test") for member in dir(value))
    is_plain = not value.__subclasses__() and "__init__" not in vars(value)
    return name.startswith("Test") or (has_tests and is_plain)


def _run_unittest(session: Session, unittest: Any, case: type) -> None:
    result = unittest.TestResult()
    result.failfast = True
    unittest.defaultTestLoader.loadTestsFromTestCase(case).run(result)
    if not result.wasSuccessful():
        session.fail(f"{case.__name__} failed")


def _parameters(function: Any) -> list[str]:
    """Those without a default, less any that `mock.patch` fills."""
    bound = int(isinstance(function, types.MethodType))
    patched = sum(patch.new is sys.modules["unittest.mock"].DEFAULT for patch in getattr(function, "patchings", ()))
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    code = function.__code__
    return list(code.co_varnames[bound + patched : code.co_argcount - len(function.__defaults__ or ())])


def _combinations(marks: list[Any]) -> Iterator[dict[str, Any]]:
    axes = [_axis(*mark.arguments, **mark.keywords) for mark in marks if mark.name == "parametrize"]
    for combination in itertools.product(*axes):
        yield {name: value for part in combination for name, value in part.items()}


def _axis(argnames: Any, argvalues: Any, *unused: Any, **options: Any) -> list[dict[str, Any]]:
    names = argnames.replace(",", " ").split() if isinstance(argnames, str) else argnames
    is_bare = isinstance(argnames, str) and len(names) == 1
    axis = []
    for entry in argvalues:
        if not isinstance(entry, param):
            entry = param(entry) if is_bare else param(*entry)
        if not any(mark.skips for mark in entry.marks):
            axis.append({name: entry.values[index] for index, name in enumerate(names)})
    return axis


class _Runner:
    def __init__(self, session: Session, names: dict[str, Any], cleanup: contextlib.ExitStack) -> None:
        self._session, self._names, self._cleanup = session, names, cleanup
        self._shared: dict[str, Any] = {}  # Fixtures that outlive one test.

    def hooks(
        self, owner: Any, before: tuple[str, ...], after: tuple[str, ...], cleanup: Any, test: Any = None
    ) -> None:
        def call(hook: Any) -> None:
            hook(*[test or owner for _ in _parameters(hook)])

        for name in (*before, *after):
            hook = getattr(owner, name, None)
            if isinstance(hook, (types.FunctionType, types.MethodType)) and not hasattr(hook, "fixture_options"):
                if name in before:
                    call(hook)
                else:
                    cleanup.callback(call, hook)

    def run_class(self, owner: type) -> None:
        with contextlib.ExitStack() as cleanup:
            self.hooks(owner, ("setup_class",), ("teardown_class",), cleanup)
            for name in dict.fromkeys(name for base in reversed(owner.__mro__) for name in vars(base)):
                member = getattr(owner, name, None)
                if isinstance(member, type) and name.startswith("Test"):
                    self.run_class(member)
                elif _is_test(name, member):
                    self.run(getattr(owner(), name), owner)

    def run(self, test: Any, owner: type | None, is_helper: bool = False) -> None:
        marks = [*getattr(test, "pytestmark", ()), *getattr(owner, "pytestmark", ())]
        if any(mark.skips for mark in marks):
            return
        holder = getattr(test, "__self__", None)
        fixtures = self._fixtures(holder)
        if is_helper and not marks and not set(_parameters(test)) <= set(fixtures):
            return
        varied = {name: one.fixture_options["params"] for name, one in fixtures.items() if _is_varied(one)}
        for given, *choices in itertools.product(_combinations(marks), *varied.values()):
            requests = {f"request {name}": choices[index] for index, name in enumerate(varied)}
            with contextlib.ExitStack() as cleanup, contextlib.suppress(Skipped):
                self._run_once(test, holder, fixtures, {**given, **requests}, cleanup)

    def _run_once(self, test: Any, holder: Any, fixtures: Any, values: dict[str, Any], cleanup: Any) -> None:
        if holder is None:
            self.hooks(sys.modules["tests"], ("setup_function",), ("teardown_function",), cleanup, test)
        else:
            self.hooks(holder, ("setup_method", "setup", "setUp"), ("teardown_method", "teardown"), cleanup, test)
        for name, function in fixtures.items():
            if function.fixture_options.get("autouse"):
                self._value(name, fixtures, values, cleanup)
        result = test(**{name: self._value(name, fixtures, values, cleanup) for name in _parameters(test)})
        if isinstance(result, types.CoroutineType):
            result = __import__("asyncio").run(result)
        if isinstance(result, types.GeneratorType):
            self._session.channel.end("broken", f"{test.__name__} is a generator, so its body would not run")
        if result is False:
            raise Failed(f"{test.__name__} returned False")

    def _fixtures(self, holder: Any) -> dict[str, Any]:
        members = {**self._names, **{name: getattr(holder, name) for name in dir(type(holder)) if holder}}
        functions = {name: one for name, one in members.items() if type(one) in (types.FunctionType, types.MethodType)}
        fixtures = {name: one for name, one in functions.items() if hasattr(one, "fixture_options")}
        return {one.fixture_options.get("name", name): one for name, one in fixtures.items()}

    def _value(self, name: str, fixtures: dict[str, Any], values: dict[str, Any], cleanup: Any) -> Any:
        if name in values:
            return values[name]
        if name in self._shared:
            return self._shared[name]
        if name in fixtures:
            function = fixtures[name]
            is_shared = function.fixture_options.get("scope", "function") != "function" and not _is_varied(function)
            values["request"] = types.SimpleNamespace(param=values.get(f"request {name}"))
            value = function(**{key: self._value(key, fixtures, values, cleanup) for key in _parameters(function)})
            if isinstance(value, types.GeneratorType):
                (self._cleanup if is_shared else cleanup).callback(next, value, None)
                value = next(value)
            (self._shared if is_shared else values)[name] = value
            return value
        if name in ("capsys", "capfd"):
            values[name] = cleanup.enter_context(contextlib.redirect_stdout(_Capture()))
            return values[name]
        self._session.channel.end("broken", f"they need the fixture {name}, which the grader does not have")


def _is_varied(fixture: Any) -> bool:
    return bool(fixture.fixture_options.get("params"))
