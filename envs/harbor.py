"""Harbor's tasks, played by our terminal agent or by any harness, and scored by their own tests."""

import asyncio
import copy
import inspect
import json
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import PositiveFloat, PositiveInt

import rl

from .harbor_tasks import HarborTask, Unsupported, find_tasks, read_task
from .harbor_trial import Outcome, Rules, Trial, trial
from .harness_program import HarnessCommand, HarnessFunction, Info, through_gateway
from .shell import SYSTEM, Shell
from .skills import read_skills, with_system
from .terminal_tasks import check_image

log = logging.getLogger(__name__)

SHIPPED = Path(__file__).with_name("harbor-tasks")
# Their Dockerfiles are valid for Harbor itself. Here they need only a shell, and so no download.
_SHIPPED_IMAGES = {"debian:bookworm-slim": "host-tools"}
_UNSTATED_LIMITS = {"memory_mb": 2048, "disk_mb": 2048, "processes": 512}
_AGENT_S = 1800.0
_HARNESS_AT = "/harness"
_PROTECTED = "bash sh env cat chmod cmp cut diff find grep head ls mkdir rm sed sha256sum sort tail tee timeout tr wc"


@dataclass
class Harbor(rl.AgentEnv):
    """Harbor task folders, each in its own image. Without `train` and `eval`, it has three small tasks of its own."""

    train: Path | None = None
    eval: Path | None = None
    exclude: list[str] = field(default_factory=list)
    skip_unsupported: bool = False
    sandbox: str | dict[str, Any] = "bubblewrap"
    pass_env: list[str] = field(default_factory=list)
    protected: list[str] = field(default_factory=_PROTECTED.split)
    keep_running: list[str] = field(default_factory=list)
    reward_key: str = "reward"
    timeout_multiplier: PositiveFloat = 1.0
    snapshot: bool = False
    skills: list[Path] | Path | None = None
    function: rl.Function | None = None
    command: str | None = None
    files: list[Path] = field(default_factory=list)
    max_calls: PositiveInt = 200

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.function and self.command:
            raise rl.UserError("a harness is either a `function` or a `command`.\nGive one, or none for our own agent.")
        if self.function:
            self._function = HarnessFunction(self.function, ("shell",))
            if "shell" not in self._function.wanted:
                raise rl.UserError("the function must take `shell`, which runs a command in the task's sandbox.")
        if self.command:
            self._command = HarnessCommand(self.command, self.files)
        self._chosen = {} if isinstance(self.sandbox, str) else self.sandbox
        self._sandbox = rl.Sandbox.load(self.sandbox)
        self._folders = {"train": self.train, "eval": self.eval}
        if not (self.train or self.eval):
            self._folders = {"train": SHIPPED, "eval": SHIPPED}
            self._sandbox = self._sandbox.with_options(images=_SHIPPED_IMAGES | self._chosen.get("images", {}))
        own_system = "" if self.function or self.command else SYSTEM
        self._system = f"{own_system}\n\n{read_skills(self.skills)}".strip()

    def tasks(self, split: str) -> Iterator[rl.Task]:
        root = self._folders[split]
        if root is None:
            return
        for folder in find_tasks(root):
            path = str(folder.relative_to(root))
            name = folder.resolve().name if path == "." else path
            if _matches(name, self.exclude):
                continue
            try:
                found = self._playable(folder)
            except Unsupported as error:
                if not self.skip_unsupported:
                    raise
                log.warning("The task %s is left out: %s", name, str(error).partition("\n")[0])
                continue
            metadata = json.loads(json.dumps(found.config.metadata, default=str))  # TOML has dates.
            messages = with_system([{"role": "user", "content": found.instruction}], self._system)
            yield rl.Task(name, messages, {"split": split, "path": path, "metadata": metadata}, str(folder))

    async def run(self, task: rl.Task, policy: rl.Policy) -> Info:
        rules = self._rules(task)
        if not (self.function or self.command):
            agent = copy.copy(self)  # Episodes share this object, and each task has its own time.
            agent.time_limit_s = self._time_limit_s(rules.task)
            return await rl.AgentEnv.run(agent, task, policy)
        async with trial(rules) as attempt:
            play = partial(self._play_harness, task, attempt, self._time_limit_s(rules.task))
            info = await through_gateway(policy, play, self.max_calls, needs_calls=True)
        return info | attempt.outcome.info

    @asynccontextmanager
    async def setup(self, scene: rl.Scene) -> AsyncIterator[None]:
        async with trial(self._rules(scene.task)) as attempt:
            await attempt.shell.offer(scene, self.snapshot)
            yield
        scene.info |= attempt.outcome.info

    async def play_nothing(self, task: rl.Task) -> Outcome:
        """What an agent that does nothing would score."""
        async with trial(self._rules(task)) as attempt:
            pass
        return attempt.outcome

    async def play_solution(self, task: rl.Task) -> Outcome | None:
        """What the task's reference solution scores, if it has one."""
        rules = self._rules(task)
        if not (rules.task.folder / "solution/solve.sh").is_file():
            return None
        async with trial(rules) as attempt:
            problem = await attempt.solve(self._time_limit_s(rules.task))
        attempt.outcome.problem = attempt.outcome.problem or problem
        return attempt.outcome

    def _playable(self, folder: Path) -> HarborTask:
        found = read_task(folder)
        for key, known in found.config.near_misses():
            log.warning("%s: the key %s has no effect. Did you mean %s?", folder / "task.toml", key, known)
        self._has_network(found)
        found.variables("agent", self.pass_env)
        found.variables("verifier", self.pass_env)
        try:
            check_image(self._sandbox, found.image, str(found.folder))
        except rl.UserError as error:
            raise Unsupported(str(error)) from error
        return found

    def _has_network(self, task: HarborTask) -> bool:
        """Only the recipe can allow it. A task that would fail for want of it is refused, unless the recipe says no."""
        modes, allowed = task.network_modes, getattr(self._sandbox, "network", False)
        if "network" not in self._chosen and modes & {"public", "allowlist"}:
            raise Unsupported(
                f"{task.folder} asks for the internet. Set the sandbox's `network`: true to allow it, or false to "
                "play the task without."
            )
        if allowed and ("allowlist" in modes or ("no-network" in modes and len(modes) > 1)):
            raise Unsupported(f"{task.folder} limits its network by host or by phase, but a sandbox has all or none.")
        return allowed and "no-network" not in modes

    def _rules(self, task: rl.Task) -> Rules:
        root = self._folders[task.data["split"]]
        assert root, "a task comes from its split's folder"
        found = read_task(root / task.data["path"])
        limits = {name: value for name, value in (_UNSTATED_LIMITS | found.limits).items() if name not in self._chosen}
        sandbox = self._sandbox.with_options(**limits, network=self._has_network(found))
        return Rules(
            task=found,
            sandbox=sandbox,
            pass_env=self.pass_env,
            protected=self.protected,
            reward_key=self.reward_key,
            timeout_multiplier=self.timeout_multiplier,
            tool_timeout_s=self.tool_timeout_s,
            keep_running=_matches(task.id, self.keep_running),
        )

    def _time_limit_s(self, task: HarborTask) -> float:
        return self.time_limit_s or (task.config.agent.timeout_sec or _AGENT_S) * self.timeout_multiplier

    async def _play_harness(self, task: rl.Task, attempt: Trial, limit_s: float, gateway: rl.Gateway) -> Info:
        """Once the policy has had a say, the tests decide, however the harness ends. A command can crash it."""
        deadline = asyncio.timeout(limit_s)
        try:
            async with deadline:
                if self.function:
                    return await self._call(task, attempt.shell, gateway)
                command = await self._command.install(task, gateway, attempt.session, _HARNESS_AT, attempt.opening)
                return await self._command.execute(task, attempt.session, command, 2 * limit_s)
        except Exception as error:
            if not gateway.calls or isinstance(error, rl.InfrastructureError):
                raise
            ended = "time" if deadline.expired() else gateway.refused or "error"
            return {"completion": "", "ended": ended, "log": f"{type(error).__name__}: {error}"[-2000:]}

    async def _call(self, task: rl.Task, shell: Shell, gateway: rl.Gateway) -> Info:
        loop = asyncio.get_running_loop()

        def blocking(command: str) -> str:
            return asyncio.run_coroutine_threadsafe(shell.answer(command), loop).result()

        is_async = inspect.iscoroutinefunction(self._function.function)
        try:
            return await self._function.call(task, gateway, shell=shell.answer if is_async else blocking)
        finally:
            shell.close()  # A thread cannot be stopped, and must not act while the tests run.


def _matches(name: str, patterns: list[str]) -> bool:
    """A task goes by its path below `train` or `eval`, and by the name of its own folder."""
    return any(fnmatch(name, pattern) or fnmatch(Path(name).name, pattern) for pattern in patterns)
