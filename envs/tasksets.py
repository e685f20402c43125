"""Tasksets written for verifiers' v1 API: their tasks, played and scored as the library would."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import rl

from .taskset_loading import (
    TaskBuilder,
    exported,
    find_taskset,
    lacks_endpoint,
    library,
    source_key,
    taskset_config,
    validated,
)
from .taskset_rewards import Rewards

if TYPE_CHECKING:
    from .taskset_play import Player

score = Rewards  # A class, so that importing the library does not count against the first reply's deadline.


class Verifiers(rl.Env):
    """The tasks of a verifiers taskset. Further options are its config.

    `train` and `eval` change that config for one split, and may hold the library's `select`. `play` is the config of
    the library's Env, for tasks that take more than one reply.
    """

    def __init__(
        self,
        taskset: rl.Function,
        train: dict[str, Any] | None = None,
        eval: dict[str, Any] | None = None,
        system_prompt: Path | None = None,
        *,
        play: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self._name, self._splits, self._play = taskset, {"train": train or {}, "eval": eval}, play
        self._options = options | ({"system_prompt": str(system_prompt)} if system_prompt else {})
        self._rebuild = TaskBuilder()
        self._players: dict[str, Player] = {}

    def tasks(self, split: str) -> Iterator[rl.Task]:
        if (own := self._splits[split]) is None:
            return
        options: dict[str, Any] = self._options | own
        taskset, module = self._load(split, options, select=options.pop("select", {}))
        standard = set(library().TaskData.model_fields)
        source: dict[str, Any] = {"taskset": self._name, "options": options}
        for count, task in enumerate(taskset):
            place = f"{self._name}, task {task.data.idx}"
            if type(task) is not taskset.task_type():
                raise rl.UserError(
                    f"{place} is a {type(task).__name__}, but its taskset declares {taskset.task_type().__name__}.\n"
                    f"Subclass Taskset[{type(task).__name__}, ...]."
                )
            _require_supported(place, task)
            if count == 0:
                configured = type(task)(task.data, taskset.config.task)
                if self._play is not None or _has_own_parts(taskset, module) or _needs_playing(configured):
                    source["is_played"] = True
                    self._player(source)  # So that a mistake in `play` is found before a run starts.
            if not task.data.prompt and not ("is_played" in source and self._player(source).has_own_env):
                raise rl.UserError(
                    f"{place} has no prompt, so it needs a simulated user.\n"
                    "Export an Env that opens the conversation, or name one as envs.*.play.id."
                )
            row = task.data.model_dump(exclude=standard - task.data.model_fields_set)
            yield rl.Task(task.key, _messages(task), row | {"verifiers": source}, place)

    async def run(self, task: rl.Task, policy: rl.Policy) -> dict[str, Any] | None:
        if self.is_one_call(task):  # One reply needs none of the library's servers, and is graded afterwards.
            return await super().run(task, policy)
        return await self._player(task.data["verifiers"]).play(self._rebuild(task), policy)

    def is_one_call(self, task: rl.Task) -> bool:
        return not task.data["verifiers"].get("is_played")

    def _player(self, source: dict[str, Any]) -> "Player":
        key = source_key(source)
        if key not in self._players:
            library()  # It explains a missing library, and must set it up before anything else imports it.
            from .taskset_play import Player

            self._players[key] = Player(source["taskset"], source["options"], self._play or {})
        return self._players[key]

    def _load(self, split: str, options: dict[str, Any], select: dict[str, Any]) -> tuple[Any, ModuleType]:
        found, module = find_taskset(self._name)
        config = taskset_config(found, self._name, options)
        if lacks_endpoint(config):
            raise rl.UserError(f"{self._name} has a judge with no endpoint.\nGive it a base_url, under envs.*.task.")
        taskset = found(config).select(validated(library().SelectConfig, select))
        if not taskset.bounded:
            raise rl.UserError(f"{self._name} has no end.\nSet envs.*.{split}.select.limit.")
        return taskset, module


def _has_own_parts(taskset: Any, module: ModuleType) -> bool:
    from verifiers.v1.harnesses.null import NullHarness

    vf = library()
    has_env = any(env is not vf.SingleAgentEnv for env in exported(module, vf.Env))
    has_harness = any(harness.launch is not NullHarness.launch for harness in exported(module, vf.Harness))
    return has_env or has_harness or bool(taskset.toolsets(taskset.config))


def _needs_playing(task: Any) -> bool:
    """Whether a task's class and config need more than one reply and a grader can give."""
    from verifiers.v1.session import hook_boundary

    vf = library()
    # With no runtime, the library would skip these without an error.
    for hook in (*task.hooks("reward"), *task.hooks("metric"), *(judge.score for judge in task.plugged_judges())):
        runtime = inspect.signature(hook).parameters.get("runtime")
        if runtime and runtime.default is runtime.empty:
            return True
    stops_midway = any(hook_boundary(hook, allow_trace=True) is not vf.Trace for hook in task.hooks("stop"))
    return bool(stops_midway or vf.utils.decorators.discover_decorated(task, "intercept") or task.toolsets(task.config))


def _require_supported(place: str, task: Any) -> None:
    data = task.data
    if task.NEEDS_CONTAINER or data.image or data.skills or data.artifacts:
        raise rl.UserError(
            f"{place} needs a container, which this environment does not provide.\n"
            "For Harbor tasks, use the environment harbor. Port others to an rl.Env."
        )
    messages = data.prompt if isinstance(data.prompt, list) else []
    parts = [part for message in messages if isinstance(message.content, list) for part in message.content]
    if any(part.type != "text" for part in parts):
        raise rl.UserError(f"{place} needs images, and the policy reads only text.\nLeave it out with `select`.")


def _messages(task: Any) -> list[rl.Message]:
    from verifiers.v1.dialects.chat import message_to_wire
    from verifiers.v1.types import content_text

    data = task.data
    system = [{"role": "system", "content": data.system_prompt}] if data.system_prompt else []
    if not data.prompt:  # The policy never sees this. It tells tasks apart in logs, and in the check for duplicates.
        return [{"role": "user", "content": task.key}]
    if isinstance(data.prompt, str):
        return [*system, {"role": "user", "content": data.prompt}]
    return [*system, *(message_to_wire(m) | {"content": content_text(m.content)} for m in data.prompt)]
