"""An outside program that plays each task through the gateway."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import PositiveFloat, PositiveInt

import rl

from .dataset import Dataset
from .harness_program import HarnessCommand, HarnessFunction, through_gateway


@dataclass
class Harness(Dataset):
    """Tasks as in `dataset`, played by a `function`, or by a `command` in the sandbox. It needs nothing from `rl`."""

    function: rl.Function | None = None
    command: str | None = None
    files: list[Path] = field(default_factory=list)
    sandbox: str | dict[str, Any] = "bubblewrap"
    time_limit_s: PositiveFloat = 1800.0
    max_calls: PositiveInt = 200
    needs_calls: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.function) == bool(self.command):
            raise rl.UserError("a harness is either a `function` or a `command`.\nGive one of them.")
        if self.function:
            self._function = HarnessFunction(self.function)
        if self.command:
            self._sandbox, self._command = rl.Sandbox.load(self.sandbox), HarnessCommand(self.command, self.files)

    async def run(self, task: rl.Task, policy: rl.Policy) -> dict[str, Any]:
        play = partial(self._function.call if self.function else self._execute, task)
        return await through_gateway(policy, play, self.max_calls, self.needs_calls)

    async def _execute(self, task: rl.Task, gateway: rl.Gateway) -> dict[str, Any]:
        async with self._sandbox.session(task.data.get("image")) as session:
            command = await self._command.install(task, gateway, session)
            return await self._command.execute(task, session, command, self.time_limit_s)
