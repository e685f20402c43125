"""Trying one candidate on a set of tasks."""

import asyncio
import itertools
from collections import Counter
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from rl.core.api import Env, Policy
from rl.core.concurrency import together
from rl.core.errors import INFRASTRUCTURE, RunError, describe
from rl.core.types import Episode, Rollout, Score, Task
from rl.rollout.runner import GroupRequest, play
from rl.trainer.evaluation import EvalSpec, evaluate
from rl.workflows.sampling import Grading, Policies
from rl.workflows.tuning.history import Candidate, Row

_HOPELESS = 8  # Episodes that fail before any has worked.


class _Watched(Env):
    """Tells a failure of the sandbox or the engine from the candidate's own."""

    def __init__(self, env: Env) -> None:
        self._env = env
        self.failure: Exception | None = None

    async def run(self, task: Task, policy: Policy) -> dict[str, Any] | None:
        try:
            return await self._env.run(task, policy)
        except INFRASTRUCTURE as error:
            self.failure = error
            raise


@dataclass
class Bench:
    """Plays a candidate's episodes in the environment `env`."""

    spec: EvalSpec
    concurrency: int
    env: str
    policies: Policies
    grading: Grading
    start: Candidate

    async def measure(self, candidate: Candidate, tasks: list[Task], with_data: bool) -> tuple[Row, list[Row]]:
        """Its scores and traces. An episode that fails scores the minimum, so no candidate can pass over a task."""
        harness, slots = self._harness(candidate), asyncio.Semaphore(self.concurrency)
        begun, worked, is_decided = itertools.count(), Counter[bool](), asyncio.Event()

        async def episode(request: GroupRequest, index: int) -> Rollout:
            if next(begun) >= _HOPELESS:
                await is_decided.wait()
                if not worked[True]:
                    return Rollout(Episode(request.task), f"not played, since the first {_HOPELESS} episodes failed")
            async with slots:
                rollout = await self._blamed(harness, request, index)
            worked[not rollout.error] += 1
            if worked[True] or worked[False] == _HOPELESS:
                is_decided.set()
            return rollout

        async def group(request: GroupRequest) -> list[Rollout]:
            rollouts = await self.grading.graded(lambda r: together(episode(r, n) for n in range(r.episodes)), request)
            graders = self.spec.envs[self.env].graders
            for scores in (rollout.scores for rollout in rollouts if candidate != self.start):
                scores |= {n: Score(graders[n].traits.minimum, s.error) for n, s in scores.items() if s.value is None}
            return rollouts

        result = await evaluate(self.spec, {self.env: tasks}, group)
        messages = {task.id: task.messages for task in tasks}
        traces = [_trace(record, messages[record["task"]], with_data) for record in result.episodes]
        errors = Counter(
            trace["error"] for trace in traces if trace["error"] and not trace["error"].startswith("not played")
        )
        scores = {
            "status": "scored" if worked[True] else "broken",
            **{key: result.rows[0][key] for key in ("score", "ci_low", "ci_high", "n", "graders")},
            "tokens": fmean(trace["tokens"] for trace in traces),
            "total_tokens": sum(trace["tokens"] for trace in traces),
            "failed": sum(bool(trace["error"]) for trace in traces),
            "error": errors.most_common(1)[0][0] if errors else None,
        }
        return scores, traces

    def _harness(self, candidate: Candidate) -> Env:
        return self.spec.envs[self.env].replace(files=list(map(str, candidate.files))).plugin.build()

    async def _blamed(self, harness: Env, request: GroupRequest, index: int) -> Rollout:
        """Even a failure of the sandbox is the candidate's, if the starting harness gets through."""
        rollout, failure = await self._play(harness, request, index)
        if failure:
            rollout, failure = await self._play(harness, request, index)
        if failure and (await self._play(self._harness(self.start), request, index))[1]:
            raise RunError(f"No harness can be run: {describe(failure)}\nCorrect that, and the same command resumes.")
        rollout.infrastructure_failed = False
        return rollout

    async def _play(self, harness: Env, request: GroupRequest, index: int) -> tuple[Rollout, Exception | None]:
        watched, timeout_s = _Watched(harness), self.spec.envs[self.env].timeout_s
        return await play(watched, request.task, self.policies(request)[index], timeout_s), watched.failure


def _trace(record: Row, messages: list[Row], with_data: bool) -> Row:
    """A grader's error may quote the answer, so only its score is shown."""
    kept = "messages", "tools", "text", "finish_reason", "context_tokens", "sampled_tokens"
    return {
        "env": record["env"],
        "task": record["task"],
        "messages": messages,
        "calls": [{key: call[key] for key in kept} for call in record["calls"]],
        "output": record["completion"],
        "log": record["info"].get("log", ""),
        "error": record["error"],
        "reward": record["reward"],
        "scores": {name: score["value"] for name, score in record["scores"].items()},
        "tokens": sum(call["context_tokens"] + call["sampled_tokens"] for call in record["calls"]),
    } | ({"data": record["data"]} if with_data else {})
