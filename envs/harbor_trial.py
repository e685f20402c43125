"""One attempt at a Harbor task: its workspace, and afterwards its tests."""

import json
import logging
import math
import shlex
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import rl

from .harbor_tasks import HarborTask, Phase
from .shell import Shell, exports

log = logging.getLogger(__name__)

_SCRIPT = "/tests/test.sh"
_LOGS = "/logs/verifier"
_OUTPUT = f"{_LOGS}/test-stdout.txt"
_PRELOAD = "/etc/ld.so.preload"  # It puts a library into every program.
_TESTS_S = 600.0  # Harbor's default.
_START_S = 120.0
_MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class Rules:
    """How a recipe wants one task played and scored."""

    task: HarborTask
    sandbox: rl.Sandbox
    pass_env: Sequence[str]
    protected: Sequence[str]
    reward_key: str
    timeout_multiplier: float
    tool_timeout_s: float
    keep_running: bool


@dataclass
class Outcome:
    """The verdict on an attempt. `problem` says why it scores 0 without the tests having said so."""

    reward: float = 0.0
    rewards: dict[str, float] = field(default_factory=dict)
    tampering: list[str] = field(default_factory=list)
    test_output: str = ""
    problem: str = ""

    @property
    def info(self) -> dict[str, Any]:
        return {"success": self.reward >= 1, "tampered": bool(self.tampering)} | vars(self)


class Trial:
    """A task's workspace, as an agent finds it. `outcome` is set once the agent has finished."""

    def __init__(self, rules: Rules, session: rl.Session) -> None:
        self._rules, self._task, self.session = rules, rules.task, session
        self.opening = self._opening(rules.task.variables("agent", rules.pass_env))
        self.shell = Shell(session, rules.tool_timeout_s, self.opening)
        self.outcome = Outcome()
        self._tests = rules.task.files("tests")  # Now, so that a failure to read them is not the policy's.
        self._watched: list[str] = []
        self._digests: dict[str, str] = {}

    async def arrange(self) -> None:
        task, session = self._task, self.session
        await session.write({"logs/agent/": b"", "logs/artifacts/": b"", "logs/verifier/": b""}, "/")
        if not task.dockerfile.exists():  # Then Harbor takes that folder for the files to work on.
            await session.write(task.files("environment"), task.config.environment.workdir or ".")
        script = f'{self._opening(task.variables("verifier", self._rules.pass_env))} echo "$PATH"'
        search_path = await session.run(["bash"], stdin=script.encode(), timeout_s=_START_S)
        if search_path.returncode:
            cause = search_path.stderr.decode(errors="replace").strip()[-300:]
            raise rl.UserError(f"{task.folder}: bash does not run in its image: {cause}\nAdd bash to the image.")
        folders = dict.fromkeys([*search_path.stdout.decode().strip().split(":"), "/bin", "/usr/bin"])
        places = {
            name: [f"{folder}/{name}" for folder in folders if folder.startswith("/")] for name in self._rules.protected
        }
        self._digests = await session.digests([_PRELOAD, *(path for paths in places.values() for path in paths)])
        # To install a program that the image lacks is no offence.
        present = (paths for paths in places.values() if any(path in self._digests for path in paths))
        self._watched = [_PRELOAD, *(path for paths in present for path in paths)]

    async def solve(self, timeout_s: float) -> str:
        """Plays the reference solution. Gives what went wrong with it, if anything did."""
        await self.session.write(self._task.files("solution"), "/solution")
        output = "/logs/agent/oracle.txt"
        try:
            status = await self._run("solution", "/solution/solve.sh", output, timeout_s)
        except rl.LimitExceeded as limit:
            return f"solve.sh was stopped: {limit}"
        return f"solve.sh exited with status {status}: {await self._end_of(output)}" if status else ""

    async def verify(self) -> Outcome:
        """Raises `InfrastructureError` if the workspace no longer works."""
        session = self.session
        if self._rules.keep_running:
            await session.close()  # Only the way to the gateway.
        else:
            await session.stop_processes()
        digests = await session.digests(self._watched)
        changed = [path for path in self._watched if digests.get(path) != self._digests.get(path)]
        if changed:
            return Outcome(tampering=changed, problem=f"it changed {changed[0]}, which the tests rely on")
        for folder in ("/tests", _LOGS):
            await session.clear(folder)
        await session.write(self._tests, "/tests")
        timeout_s = (self._task.config.verifier.timeout_sec or _TESTS_S) * self._rules.timeout_multiplier
        script = await session.digests([_SCRIPT])
        try:
            status = await self._run("verifier", _SCRIPT, _OUTPUT, timeout_s)
        except rl.LimitExceeded as limit:
            return Outcome(problem=f"test.sh was stopped: {limit}")
        await session.stop_processes()  # What the tests ran of the agent's code must not write afterwards.
        if await session.digests([_SCRIPT]) != script:
            return Outcome(tampering=[_SCRIPT], problem="test.sh was changed while it ran")
        if status < 0:
            return Outcome(problem="test.sh was killed, by another process or for passing memory_mb")
        text, as_json = [await session.read_file(f"{_LOGS}/reward.{kind}", _MAX_BYTES) for kind in ("txt", "json")]
        output = await self._end_of(_OUTPUT)
        try:
            reward, rewards = _read_reward(text, as_json, self._rules.reward_key)
        except (ValueError, OverflowError, RecursionError) as error:
            log.warning("%s: the tests left no reward. harbor_check tells whether they ever do", self._task.folder)
            return Outcome(test_output=output, problem=f"the tests left no reward: {error}"[:300])
        return Outcome(reward, rewards, test_output=output)

    async def _run(self, phase: Phase, script: str, output: str, timeout_s: float) -> int:
        opening = self._opening(self._task.variables(phase, self._rules.pass_env))
        code = f"{opening} exec {script} </dev/null >{output} 2>&1"
        return (await self.session.run(["bash"], stdin=code.encode(), timeout_s=timeout_s)).returncode

    async def _end_of(self, path: str) -> str:
        return (await self.session.read_file(path, _MAX_BYTES) or b"").decode(errors="replace").strip()[-1000:]

    def _opening(self, variables: dict[str, str]) -> str:
        workdir = self._task.config.environment.workdir  # A plugin's sandbox may have no option for it.
        return exports(variables) + (f"cd {shlex.quote(workdir)} || exit;" if workdir else "")


@asynccontextmanager
async def trial(rules: Rules) -> AsyncIterator[Trial]:
    """The agent acts inside the block. The tests run when it ends."""
    async with rules.sandbox.session(rules.task.image) as session:
        attempt = Trial(rules, session)
        await attempt.arrange()
        yield attempt
        try:
            attempt.outcome = await attempt.verify()
            return
        except rl.InfrastructureError as error:
            broken = str(error)
    # Breaking the sandbox must not spare an episode its score. So it is to blame, unless a new one fails without it.
    async with rules.sandbox.session(rules.task.image) as session:
        control = Trial(rules, session)
        await control.arrange()
        await control.verify()
    attempt.outcome = Outcome(tampering=["the sandbox"], problem=f"it broke the sandbox: {broken}")


def _read_reward(text: bytes | None, as_json: bytes | None, key: str) -> tuple[float, dict[str, float]]:
    """The episode's reward, and all that the tests reported."""
    if as_json is None:
        if text is None:
            raise ValueError(f"{_LOGS} has neither reward.txt nor reward.json")
        reward = _number_in(text)
        return reward, {"reward": reward}
    written = json.loads(as_json)
    if not isinstance(written, dict):
        raise ValueError("reward.json must hold an object of names and numbers")
    rewards = {name: _finite(value) for name, value in written.items()}
    if key not in rewards and len(rewards) != 1:
        raise ValueError(f"reward.json has no {key!r}. Set reward_key to one of: {', '.join(rewards)}")
    reward = rewards[key] if key in rewards else next(iter(rewards.values()))
    # Harbor prefers reward.json. But tests that run the agent's code, and then write reward.txt, must not be overruled.
    return reward if text is None else min(reward, _number_in(text)), rewards


def _number_in(text: bytes) -> float:
    try:
        number = float(text)
    except ValueError as error:
        raise ValueError(f"reward.txt must hold a number, not {text.decode(errors='replace').strip()!r}") from error
    return _finite(number)


def _finite(value: Any) -> float:
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError(f"{value!r} is not a finite number")
    return float(value)
