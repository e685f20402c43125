"""The grader that gives a verifiers task's own rewards."""

import asyncio
from collections import defaultdict
from statistics import fmean
from typing import Any, NoReturn

import rl

from .taskset_loading import TaskBuilder, library


class _NoRuntime:
    """Handed to `setup` and `finalize`, whose signature has a runtime whether or not they use it."""

    def __getattr__(self, name: str) -> NoReturn:
        raise rl.UserError(
            f"the task needs a runtime (it uses runtime.{name}). To give it one, set envs.*.play to {{}}"
        )


def _record(trace: Any, call: rl.Call) -> None:
    from verifiers.v1.dialects.chat import parse_message

    vf = library()
    outcome = {
        "finish_reason": call.finish_reason,
        "usage": vf.Usage(prompt_tokens=len(call.context_ids), completion_tokens=len(call.sampled_ids)),
    }
    message = vf.AssistantMessage(content=call.completion or None, reasoning_content=call.reasoning or None)
    turn = vf.graph.prepare_turn(trace, [parse_message(earlier) for earlier in call.messages])
    node = turn.commit(vf.Response(id="", created=0, model="policy", message=message, **outcome))
    trace.calls.append(vf.ModelCall(node=node, **outcome))


async def _scored_trace(task: Any, episode: rl.Episode) -> Any:
    vf = library()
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
        self._vf = library()
        self._runner = asyncio.Runner()
        self._rebuild = TaskBuilder()

    def __call__(self, episode: rl.Episode) -> rl.Score:
        from openai import APIError

        if episode.task.data["verifiers"].get("is_played"):
            return self._recorded(episode)
        try:
            trace = self._runner.run(_scored_trace(self._rebuild(episode.task), episode))
        except self._vf.RolloutError as error:
            # The library wraps every error alike, but a judge's outage is not the reply's fault.
            cause = error.__cause__ or error
            if isinstance(error, self._vf.ProviderError) or isinstance(cause, APIError):
                raise rl.InfrastructureError(f"{error} ({cause.__cause__ or type(cause).__name__})") from error
            raise cause from None
        return _score(**outcome_of([trace]))

    @staticmethod
    def _recorded(episode: rl.Episode) -> rl.Score:
        """A task that the library played was scored then, while its runtime and state still existed."""
        if "verifiers" not in episode.info:  # Its harness ran out of context, or this reply was never played.
            return rl.Score(0.0)
        return _score(**episode.info["verifiers"])


def _score(reward: float, parts: dict[str, float], has_rewards: bool) -> rl.Score:
    if not has_rewards:
        raise rl.UserError("the task has no rewards. Give it a @vf.reward method, or use another grader")
    return rl.Score(reward, parts=parts)


def outcome_of(traces: list[Any]) -> dict[str, Any]:
    """The mean reward of some scored traces, and the mean of each of their metrics and rewards, as JSON."""
    values = defaultdict(list)
    for trace in traces:
        for name, value in _parts(trace).items():
            values[name].append(value)
    return {
        "reward": fmean(trace.reward for trace in traces),
        "parts": {name: fmean(numbers) for name, numbers in values.items()},
        "has_rewards": any(trace.rewards for trace in traces),
    }


def _parts(trace: Any) -> dict[str, float]:
    metrics = {name: value for name, value in trace.metrics.items() if value is not None}
    return metrics | {name: reward.score for name, reward in trace.rewards.items() if reward}
