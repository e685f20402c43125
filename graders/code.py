"""Grades Python against a row's tests, which the candidate never sees."""

import json
from pathlib import Path
from typing import Any

import rl

from .code_replies import find_code, sources
from .code_rows import Case, Suite, read_tests, reference_reply

_HARNESS = ["python3", "-I", "-S", "-c", Path(__file__).with_name("code_harness.py").read_text()]
_SAVE = ["python3", "-I", "-S", "-c", "import sys; open('main.py', 'wb').write(sys.stdin.buffer.read())"]
_START_S = 60


# The outer deadline is far above the sandbox's longest queue, so that waiting is never taken for stalling.
@rl.grader(timeout_s=1800)
class Code:
    """Scores 1 if the reply's code passes every test. `time_limit_s` is for all assertions, or for each case."""

    reference = staticmethod(reference_reply)

    def __init__(self, sandbox: str | dict[str, Any] = "bubblewrap", time_limit_s: float = 10.0) -> None:
        if not time_limit_s > 0:
            raise rl.UserError(f"time_limit_s is {time_limit_s}, but it must be above 0.")
        self._sandbox = rl.Sandbox.load(sandbox)
        self._time_limit_s = time_limit_s

    def __call__(self, episode: rl.Episode) -> rl.Score:
        tests = read_tests(episode.task)
        try:
            if isinstance(tests, Suite):
                return rl.Score(float(self._passes_suite(episode, tests)))
            return rl.Score(float(self._passes_cases(episode, tests)))
        except rl.LimitExceeded as limit:
            return rl.Score(0.0, str(limit))

    def _passes_suite(self, episode: rl.Episode, suite: Suite) -> bool:
        task = episode.task
        with self._sandbox.open(task.data.get("image") or None, count=2) as (ours, theirs):
            tests = ours.start([*_HARNESS, "test"], timeout_s=_START_S + self._time_limit_s)
            candidate = theirs.start([*_HARNESS, "serve"], timeout_s=self._time_limit_s)
            tests.write(_message([suite.setup, suite.functions, suite.tests]))
            _await_ready(tests, task)
            _await_ready(candidate, task)
            candidate.write(_message(sources(episode.completion, suite.stub, suite.functions)))
            return candidate.readline().startswith(b"loaded ") and _relay(tests, candidate, task)

    def _passes_cases(self, episode: rl.Episode, cases: list[Case]) -> bool:
        program = _bytes(find_code(episode.completion).lstrip(" "))
        if not program.strip():
            return False
        with self._sandbox.open(episode.task.data.get("image") or None) as (workspace,):
            _save(workspace, program)
            try:
                return all(self._passes_case(workspace, case) for case in cases)
            except rl.InfrastructureError:
                # Breaking the workspace must not spare a reply its 0, so it is at fault if a new one works.
                pass
        with self._sandbox.open(episode.task.data.get("image") or None) as (workspace,):
            _save(workspace, b"")
        return False

    def _passes_case(self, workspace: Any, case: Case) -> bool:
        stdin = _bytes(case.stdin.replace("\r\n", "\n"))
        result = workspace.run(["python3", "-I", "main.py"], stdin=stdin, timeout_s=self._time_limit_s)
        return bool(result.returncode == 0 and _trimmed(result.stdout) == _trimmed(_bytes(case.stdout)))


def _relay(tests: Any, candidate: Any, task: rl.Task) -> bool:
    """Carries calls one way and results the other. Only the tests' own process can give the verdict."""
    calls = 0
    while (line := tests.readline()).startswith(b"call "):
        calls += 1
        candidate.write(line)
        if not (answer := candidate.readline()):
            return False
        tests.write(answer)
    if not calls and not line:
        raise rl.InfrastructureError("The tests' process ended before it called the reply's code.")
    if not calls:
        reason = json.loads(line.partition(b" ")[2])
        raise rl.UserError(
            f"{task.place}: its tests ended without calling the reply's code{f' ({reason})' if reason else ''}.\n"
            "Write them as assertions that call a function, and name it in the column entry_point."
        )
    return line.startswith(b"passed ")


def _await_ready(process: Any, task: rl.Task) -> None:
    """None of the reply's code has run yet, so it cannot be the cause of a failure here."""
    try:
        kind, _, content = process.readline().partition(b" ")
        if kind == b"broken":
            raise rl.UserError(
                f"{task.place}: setting up its tests failed: {json.loads(content)}.\n"
                "Correct the row, or install what it imports."
            )
        if kind != b"ready":
            raise _no_python(process.finish()[2].decode(errors="replace"))
    except rl.LimitExceeded as limit:
        raise _no_python(str(limit)) from limit


def _save(workspace: Any, program: bytes) -> None:
    try:
        result = workspace.run(_SAVE, stdin=program, timeout_s=_START_S)
    except rl.LimitExceeded as limit:
        raise _no_python(str(limit)) from limit
    if result.returncode:
        raise _no_python(result.stderr.decode(errors="replace"))


def _no_python(reason: str) -> rl.InfrastructureError:
    return rl.InfrastructureError(f"python3 did not start in the sandbox: {reason.strip()[-300:] or 'it just ended'}")


def _message(content: Any) -> bytes:
    return f"load {json.dumps(content)}\n".encode()


def _bytes(text: str) -> bytes:
    return text.encode(errors="replace")


def _trimmed(output: bytes) -> list[bytes]:
    return [line.rstrip() for line in output.rstrip().splitlines()]
