"""Tasksets written for verifiers' v1 API: their tasks, and their own rewards on our episodes."""

import asyncio
import inspect
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import pydantic

import rl

_NO_ENDPOINT = "unset:give-the-judge-a-base_url"
_REMEDY = "Only tasks that one chat reply answers are supported. Port this one to an rl.Env."


def _library() -> Any:
    # Otherwise a judge with no base_url would send transcripts to the library's hosted service.
    os.environ["PRIME_INFERENCE_URL"] = os.environ.get("PRIME_INFERENCE_URL") or _NO_ENDPOINT
    try:
        import verifiers.v1
    except ImportError as error:
        raise rl.UserError(
            f"verifiers' v1 API cannot be imported: {error}.\n"
            "Install verifiers 0.4 as docs/bring-your-own.md describes, since its own pins may clash with vLLM's."
        ) from error
    return verifiers.v1


def _find(name: str) -> tuple[Any, ModuleType]:
    """A taskset's class, and the module that exports it."""
    vf = _library()
    if ":" in name:
        found = rl.load_function(name)
        if not (inspect.isclass(found) and issubclass(found, vf.Taskset)):
            raise rl.UserError(f"{name} is not a verifiers.v1.Taskset.\nName a subclass of it.")
        return found, sys.modules[found.__module__]
    try:
        return vf.utils.loaders.taskset_class(name), vf.utils.loaders.import_taskset(name)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise rl.UserError(f"envs.*.taskset: {error}\nInstall its package, or write file.py:Class.") from error


def _validated(model: Any, values: dict[str, Any]) -> Any:
    try:
        return model.model_validate(values)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise rl.UserError(
            f"{model.__name__}, {'.'.join(map(str, first['loc']))}: {first['msg']}.\n"
            f"Its options are: {', '.join(model.model_fields)}."
        ) from error


def _config(taskset: Any, name: str, options: dict[str, Any]) -> Any:
    vf = _library()
    model = vf.utils.generic.concrete_type(taskset, vf.TasksetConfig, origin=vf.Taskset) or vf.TasksetConfig
    return _validated(model, options if ":" in name else {"id": name} | options)


def _lacks_endpoint(value: Any) -> bool:
    if isinstance(value, pydantic.BaseModel):
        value = dict(value)
    if isinstance(value, dict):
        value = list(value.values())
    return any(map(_lacks_endpoint, value)) if isinstance(value, list | tuple) else value == _NO_ENDPOINT


def _taskset_needs(taskset: Any, module: ModuleType) -> Iterator[str]:
    from verifiers.v1.harnesses.null import NullHarness

    vf = _library()
    if taskset.toolsets(taskset.config):
        yield "tools"
    own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
    found: Any
    for found in filter(inspect.isclass, (getattr(module, name) for name in getattr(module, "__all__", own))):
        if issubclass(found, vf.Env) and found is not vf.SingleAgentEnv:
            yield f"its own Env ({found.__name__})"
        if issubclass(found, vf.Harness) and found.launch is not NullHarness.launch:
            yield f"its own harness ({found.__name__})"


def _task_needs(task: Any) -> Iterator[str]:
    """What a task's class and config need that `policy.chat` cannot give."""
    from verifiers.v1.session import hook_boundary

    vf = _library()
    if task.toolsets(task.config):
        yield "tools"
    if task.NEEDS_CONTAINER:
        yield "a container"
    # With no runtime, the library would skip these without an error.
    for hook in (*task.hooks("reward"), *task.hooks("metric"), *(judge.score for judge in task.plugged_judges())):
        runtime = inspect.signature(hook).parameters.get("runtime")
        if runtime and runtime.default is runtime.empty:
            yield f"a runtime (for {hook.__name__})"
    stops = [hook for hook in task.hooks("stop") if hook_boundary(hook, allow_trace=True) is not vf.Trace]
    for hook in (*vf.utils.decorators.discover_decorated(task, "intercept"), *stops):
        yield f"requests or responses intercepted (by {hook.__name__})"


def _data_needs(data: Any) -> Iterator[str]:
    if data.image or data.skills or data.artifacts:
        yield "a container"
    if not data.prompt:
        yield "a simulated user, since it has no prompt"
    elif not isinstance(data.prompt, str):
        parts = [part for message in data.prompt if isinstance(message.content, list) for part in message.content]
        if any(part.type != "text" for part in parts):
            yield "images"


def _refuse(place: str, needs: Iterator[str]) -> None:
    if listed := ", ".join(dict.fromkeys(needs)):
        raise rl.UserError(f"{place} needs {listed}.\n{_REMEDY}")


def _messages(data: Any) -> list[rl.Message]:
    from verifiers.v1.dialects.chat import message_to_wire
    from verifiers.v1.types import content_text

    system = [{"role": "system", "content": data.system_prompt}] if data.system_prompt else []
    if isinstance(data.prompt, str):
        return [*system, {"role": "user", "content": data.prompt}]
    return [*system, *(message_to_wire(m) | {"content": content_text(m.content)} for m in data.prompt)]


class Verifiers(rl.Env):
    """One reply to each task of a verifiers taskset. Further options are its config.

    `train` and `eval` change that config for one split, and may hold the library's `select`.
    """

    def __init__(
        self,
        taskset: rl.Function,
        train: dict[str, Any] | None = None,
        eval: dict[str, Any] | None = None,
        system_prompt: Path | None = None,
        **options: Any,
    ) -> None:
        self._name, self._splits = taskset, {"train": train or {}, "eval": eval}
        self._options = options | ({"system_prompt": str(system_prompt)} if system_prompt else {})

    def tasks(self, split: str) -> Iterator[rl.Task]:
        if (own := self._splits[split]) is None:
            return
        options: dict[str, Any] = self._options | own
        taskset = self._load(split, options, select=options.pop("select", {}))
        standard = set(_library().TaskData.model_fields)
        source = {"taskset": self._name, "options": options}
        for count, task in enumerate(taskset):
            place = f"{self._name}, task {task.data.idx}"
            if type(task) is not taskset.task_type():
                raise rl.UserError(
                    f"{place} is a {type(task).__name__}, but its taskset declares {taskset.task_type().__name__}.\n"
                    f"Subclass Taskset[{type(task).__name__}, ...]."
                )
            if count == 0:
                _refuse(place, _task_needs(type(task)(task.data, taskset.config.task)))
            _refuse(place, _data_needs(task.data))
            row = task.data.model_dump(exclude=standard - task.data.model_fields_set)
            yield rl.Task(task.key, _messages(task.data), row | {"verifiers": source}, place)

    def _load(self, split: str, options: dict[str, Any], select: dict[str, Any]) -> Any:
        found, module = _find(self._name)
        config = _config(found, self._name, options)
        if _lacks_endpoint(config):
            raise rl.UserError(f"{self._name} has a judge with no endpoint.\nGive it a base_url, under envs.*.task.")
        taskset = found(config)
        _refuse(self._name, _taskset_needs(taskset, module))
        taskset = taskset.select(_validated(_library().SelectConfig, select))
        if not taskset.bounded:
            raise rl.UserError(f"{self._name} has no end.\nSet envs.*.{split}.select.limit.")
        return taskset


class _NoRuntime:
    """Handed to `setup` and `finalize`, whose signature has a runtime whether or not they use it."""

    def __getattr__(self, name: str) -> NoReturn:
        raise rl.UserError(f"the task needs a runtime (it uses runtime.{name}). {_REMEDY.removesuffix('.')}")


def _record(trace: Any, call: rl.Call) -> None:
    from verifiers.v1.dialects.chat import parse_message

    vf = _library()
    outcome = {
        "finish_reason": call.finish_reason,
        "usage": vf.Usage(prompt_tokens=len(call.context_ids), completion_tokens=len(call.sampled_ids)),
    }
    message = vf.AssistantMessage(content=call.completion or None, reasoning_content=call.reasoning or None)
    turn = vf.graph.prepare_turn(trace, [parse_message(earlier) for earlier in call.messages])
    node = turn.commit(vf.Response(id="", created=0, model="policy", message=message, **outcome))
    trace.calls.append(vf.ModelCall(node=node, **outcome))


async def _scored_trace(task: Any, episode: rl.Episode) -> Any:
    vf = _library()
    trace = vf.Trace(
        task=vf.TraceTask(type=type(task).__name__, data=task.data, key=task.key, hash=task.hash),
        state=vf.state.state_cls(type(task))(),
        agent=vf.AgentInfo(config=vf.AgentConfig(runtime=vf.SubprocessConfig())),
    )
    available = {"trace": trace, "runtime": _NoRuntime()}
    await vf.utils.decorators.invoke(task.setup, available)
    for call in episode.calls:
        _record(trace, call)
    trace.stop("max_total_tokens" if episode.out_of_context else "agent_completed")
    await vf.utils.decorators.invoke(task.finalize, available)
    await task.score(trace)
    return trace


@rl.grader
class Rewards:
    """The weighted sum of the task's own rewards. Each reward and metric is a part."""

    def __init__(self) -> None:
        self._vf = _library()
        self._runner = asyncio.Runner()
        self._kinds: dict[str, tuple[Any, Any]] = {}

    def __call__(self, episode: rl.Episode) -> rl.Score:
        from openai import APIError

        try:
            trace = self._runner.run(_scored_trace(self._rebuild(episode.task), episode))
        except self._vf.RolloutError as error:
            # The library wraps every error alike, but a judge's outage is not the reply's fault.
            cause = error.__cause__ or error
            if isinstance(error, self._vf.ProviderError) or isinstance(cause, APIError):
                raise rl.InfrastructureError(f"{error} ({cause.__cause__ or type(cause).__name__})") from error
            raise cause from None
        if not trace.rewards:
            raise rl.UserError("the task has no rewards. Give it a @vf.reward method, or use another grader")
        parts = {name: value for name, value in trace.metrics.items() if value is not None}
        return rl.Score(trace.reward, parts=parts | {name: r.score for name, r in trace.rewards.items() if r})

    def _rebuild(self, task: rl.Task) -> Any:
        """The library's task, from its data. Workers never load the taskset's rows."""
        source = task.data["verifiers"]
        if (key := json.dumps(source, default=str)) not in self._kinds:
            taskset, _ = _find(source["taskset"])
            self._kinds[key] = taskset.task_type(), _config(taskset, source["taskset"], source["options"]).task
        kind, config = self._kinds[key]
        row = {name: value for name, value in task.data.items() if name != "verifiers"}
        return kind(_validated(kind.data_type(), row), config)


score = Rewards  # A class, so that importing the library does not count against the first reply's deadline.
