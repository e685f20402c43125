"""Grades Python against a row's tests, which the candidate never sees."""

import functools
import json
import marshal
import sys
from pathlib import Path
from typing import Any

import rl

from .code_cases import Case
from .code_outputs import Leeway
from .code_replies import find_code, sources
from .code_rows import Program, image, read_tests, reference_reply
from .code_suites import LEETCODE, Suite

# The sandbox sees none of our files, so modules arrive on standard input, and the last one is run. Reading is
# unbuffered, to leave the messages that follow for that module. Bytecode saves time where the versions match.
_LOAD = """
import marshal, os, sys
data, size = b"", int(sys.argv[1])
while len(data) < size:
    data += os.read(0, size - len(data)) or sys.exit(1)
sys.modules["harness"] = type(sys)("harness")
for name, source, version, bytecode in marshal.loads(data):
    module = sys.modules["harness." + name] = type(sys)("harness." + name)
    module.__package__ = "harness"
    exec(marshal.loads(bytecode) if version == sys.version else source, vars(module))
module.main()
"""
# open-r1/codeforces calls a checker with these three files, and reads a score from its last line.
_CHECK = """
import json, runpy, sys
sys.argv = ["checker.py", "input.txt", "correct_output.txt", "solution_output.txt"]
for name, text in zip(sys.argv, json.load(sys.stdin)):
    with open(name, "w", errors="replace") as file:
        file.write(text)
runpy.run_path("checker.py", run_name="__main__")
"""
_SAVE = ["python3", "-I", "-S", "-c", "import sys; open('main.py', 'wb').write(sys.stdin.buffer.read())"]
_PORTABLE_MARSHAL = 2  # A version of the format that every Python 3 reads.
_START_S = 60
_LONGEST_SUITE_S = 600


# The outer deadline is far above the sandbox's longest queue, so that waiting is never taken for stalling.
@rl.grader(timeout_s=1800)
class Code:
    """Scores 1 if the reply's code passes every test. `time_limit_s` is for all assertions, or for each case."""

    reference = staticmethod(reference_reply)
    empty_reply = "```python\npass\n```"
    """What `rl check` tries, to find tests that any program passes."""

    def __init__(self, sandbox: str | dict[str, Any] = "bubblewrap", time_limit_s: float = 10.0) -> None:
        if not time_limit_s > 0:
            raise rl.UserError(f"time_limit_s is {time_limit_s}, but it must be above 0.")
        self._sandbox = rl.Sandbox.load(sandbox)
        self._time_limit_s = time_limit_s

    def __call__(self, episode: rl.Episode) -> rl.Score:
        tests = read_tests(episode.task)
        try:
            if isinstance(tests, Program):
                return rl.Score(float(self._passes_cases(episode, tests)))
            return rl.Score(float(all(self._passes_suite(episode, suite) for suite in tests)))
        except rl.LimitExceeded as limit:
            return rl.Score(0.0, str(limit))

    def _passes_suite(self, episode: rl.Episode, suite: Suite) -> bool:
        task, limit_s = episode.task, self._time_limit_s
        # The candidate's process times each call itself. This total holds even if the reply stops that timer.
        total_s = max(limit_s, min(limit_s * suite.case_count, _LONGEST_SUITE_S))
        job = {
            "sources": sources(episode.completion, suite.stub, suite.wanted),
            "call_limit_s": limit_s if suite.cases else 0,
            "records": suite.records,
            "leetcode": LEETCODE if suite.leetcode else "",
            "prints": suite.prints,
            "steps_iterators": suite.steps_iterators,
        }
        with self._sandbox.open(image(task), count=2) as (ours, theirs):
            tests = _start(ours, _tester_modules(suite), _START_S + total_s)
            candidate = _start(theirs, ["code_candidate"], total_s)
            tests.write(_message(vars(suite)))
            _await_ready(tests, task)
            _await_ready(candidate, task)
            candidate.write(_message(job))
            passed = candidate.readline().startswith(b"loaded ") and _relay(tests, candidate, task)
        # An empty reply is run all the same, since only that shows whether the row's tests work.
        return passed and bool(find_code(episode.completion, suite.wanted).strip())

    def _passes_cases(self, episode: rl.Episode, tests: Program) -> bool:
        task, program = episode.task, _bytes(find_code(episode.completion).lstrip(" "))
        if not program.strip():
            return False
        leeway = Leeway.of(tests.statement)
        with self._sandbox.open(image(task), count=2 if tests.checker else 1) as (workspace, *ours):
            _save(workspace, program)

            def passes(case: Case) -> bool:
                printed = self._output(workspace, case)
                if printed is None:
                    return False
                if leeway.accepts(printed, _bytes(case.stdout)):
                    return True
                return bool(tests.checker and _checker_accepts(ours[0], tests.checker, case, printed))

            try:
                return all(map(passes, tests.cases))
            except rl.InfrastructureError:
                # Breaking the workspace must not spare a reply its 0, so it is at fault if a new one works.
                pass
        with self._sandbox.open(image(task)) as (workspace,):
            _save(workspace, b"")
        return False

    def _output(self, workspace: Any, case: Case) -> bytes | None:
        """None if the program did not end cleanly."""
        stdin = _bytes(case.stdin.replace("\r\n", "\n"))
        result = workspace.run(["python3", "-I", "main.py"], stdin=stdin, timeout_s=self._time_limit_s)
        return None if result.returncode else result.stdout


@functools.cache
def _bundle(*modules: str) -> bytes:
    entries = []
    for name in modules:
        source = Path(__file__).with_name(f"{name}.py").read_text()
        entries.append((name, source, sys.version, marshal.dumps(compile(source, name, "exec"))))
    return marshal.dumps(entries, _PORTABLE_MARSHAL)


def _start(workspace: Any, modules: list[str], timeout_s: float) -> Any:
    bundle = _bundle("code_wire", *modules)
    process = workspace.start(["python3", "-I", "-S", "-c", _LOAD, str(len(bundle))], timeout_s=timeout_s)
    process.write(bundle)
    return process


def _tester_modules(suite: Suite) -> list[str]:
    """Only those that the suite needs, since each slows every start."""
    if suite.cases:
        return ["code_calls", "code_tester"]
    if suite.collects:
        return ["code_pytest", "code_collect", "code_tester"]
    return ["code_tester"]


def _checker_accepts(workspace: Any, checker: str, case: Case, printed: bytes) -> bool:
    """A checker that crashes has met output that it cannot read, which is a wrong answer."""
    files = [checker, case.stdin, case.stdout, printed.decode(errors="replace")]
    stdin = json.dumps([text.replace("\r\n", "\n") for text in files]).encode()
    result = workspace.run(["python3", "-I", "-c", _CHECK], stdin=stdin, timeout_s=_START_S)
    return not result.returncode and result.stdout.split()[-1:] in ([b"1"], [b"1.0"], [b"100"], [b"100.0"])


def _relay(tests: Any, candidate: Any, task: rl.Task) -> bool:
    """Carries calls one way and results the other. Only the tests' own process can give the verdict."""
    calls = 0
    while (line := tests.readline()).startswith(b"call "):
        calls += 1
        candidate.write(line)
        if not (answer := candidate.readline()):
            return False
        tests.write(answer)
    _refuse_broken(line, task)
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
        line = process.readline()
        _refuse_broken(line, task)
        if not line.startswith(b"ready "):
            raise _no_python(process.finish()[2].decode(errors="replace"))
    except rl.LimitExceeded as limit:
        raise _no_python(str(limit)) from limit


def _refuse_broken(line: bytes, task: rl.Task) -> None:
    if line.startswith(b"broken "):
        raise rl.UserError(
            f"{task.place}: setting up its tests failed: {json.loads(line.partition(b' ')[2])}.\n"
            "Correct the row, or install what it imports."
        )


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
