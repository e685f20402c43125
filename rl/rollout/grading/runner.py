"""Scoring episodes with their environment's graders, and deciding who is to blame for a failure."""

import asyncio
import dataclasses
import inspect
from pathlib import Path
from typing import Any

from rl.config.grader import GraderConfig
from rl.core.errors import NotLoaded
from rl.core.types import Episode, Rollout, Score
from rl.rollout.grading.inline import InlinePool
from rl.rollout.grading.pool import ProcessPool
from rl.rollout.grading.verdict import Fault, Verdict, read_scores

_QUICK_S = 1e-3

Key = tuple[str, str]  # The environment's name, and the grader's.


def _is_async(target: Any) -> bool:
    return inspect.iscoroutinefunction(target) or inspect.iscoroutinefunction(target.__call__)


def _with_reply(episode: Episode, text: str) -> Episode:
    """The same episode with another last reply."""
    if not episode.calls:
        return Episode.from_text(episode.task, text)
    last = dataclasses.replace(episode.calls[-1], text=text, opened_reasoning=False, parsed=None, train=True)
    info = episode.info | {"completion": text} if "completion" in episode.info else episode.info
    return dataclasses.replace(episode, calls=[*episode.calls[:-1], last], info=info)


class GraderRunner:
    """Synchronous graders run in processes that can be killed, and async ones on the caller's loop."""

    def __init__(
        self,
        graders: dict[str, dict[str, GraderConfig]],
        processes: int,
        log: Path | None = None,
        in_process: bool = False,
    ) -> None:
        """With `in_process`, the synchronous ones run on the caller's thread instead, for debugging."""
        self._graders = graders
        plugins = {(env, name): c.plugin for env, named in graders.items() for name, c in named.items()}
        targets = {key: plugin.load() for key, plugin in plugins.items()}
        self._traits = {(env, name): graders[env][name].traits for env, name in plugins}
        self._async = {key: plugins.pop(key).build() for key, target in targets.items() if _is_async(target)}
        self._pool = InlinePool(plugins) if in_process else ProcessPool(plugins, processes, log)
        self._gradable: dict[Key, str] = {}
        self._worst = {key: traits.minimum for key, traits in self._traits.items()}

    async def grade(self, env: str, rollouts: list[Rollout]) -> list[dict[str, Score]]:
        """Each rollout's scores, by grader. One whose reply broke the environment gets every minimum."""
        whole = [rollout.episode for rollout in rollouts if not rollout.error]
        if not (names := list(self._graders[env])):
            return [{} for _ in rollouts]
        columns = await asyncio.gather(*(self._grade((env, name), whole) for name in names))
        rows = (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))
        return [self._ungraded(env, rollout) if rollout.error else next(rows) for rollout in rollouts]

    def _ungraded(self, env: str, rollout: Rollout) -> dict[str, Score]:
        if rollout.infrastructure_failed:
            return {}
        error = f"the reply broke the environment: {rollout.error}"
        return {name: Score(self._worst[env, name], error) for name in self._graders[env]}

    async def call(self, key: Key, episodes: list[Episode]) -> Verdict:
        """One call of one grader, under its deadline."""
        verdict = await self._call(key, episodes)
        if not isinstance(verdict, Fault):  # Breaking a grader must never pay better than an answer did.
            weight = self._graders[key[0]][key[1]].weight
            pick = max if min(weight.value, weight.final) < 0 else min
            self._worst[key] = pick([self._worst[key], *(s.value for s in verdict if s.value is not None)])
        return verdict

    def synchronous(self, env: str) -> list[str]:
        """The graders that run in processes. The others tend to call a model, which costs time or money."""
        return [name for name in self._graders[env] if (env, name) not in self._async]

    async def call_each(self, key: Key, episodes: list[Episode]) -> list[Verdict]:
        """A verdict for each of several unrelated episodes."""
        if len(episodes) > 1 and not self._traits[key].group and self._pool.mean_s.get(key, 1) < _QUICK_S:
            together = await self.call(key, episodes)
            if not isinstance(together, Fault):
                return [[score] for score in together]
        return await asyncio.gather(*(self.call(key, [episode]) for episode in episodes))

    async def _call(self, key: Key, episodes: list[Episode]) -> Verdict:
        timeout_s, group = self._traits[key].timeout_s, self._traits[key].group
        if key not in self._async:
            return await self._pool.call(key, episodes, timeout_s)
        deadline = asyncio.timeout(timeout_s)
        try:
            async with deadline:
                return read_scores(await self._async[key](episodes if group else episodes[0]), len(episodes), group)
        except NotLoaded:
            return [Score.not_applicable()] * len(episodes)
        except Exception as error:
            if deadline.expired():
                return Fault.stall(timeout_s)
            return Fault.of(error)

    async def _grade(self, key: Key, episodes: list[Episode]) -> list[Score]:
        if self._traits[key].group and len(episodes) > 1:
            return await self._grade_together(key, episodes)
        if len(episodes) > 1 and self._pool.mean_s.get(key, 1) < _QUICK_S:
            # A message costs more than such a grader, so the group goes in one. Any fault is then sought singly.
            if not isinstance(verdict := await self.call(key, episodes), Fault):
                return verdict
            self._pool.mean_s.pop(key, None)
        verdicts = await asyncio.gather(*(self._persist(key, [episode]) for episode in episodes))
        return await self._settle(key, episodes, verdicts)

    async def _grade_together(self, key: Key, episodes: list[Episode]) -> list[Score]:
        verdict = await self._persist(key, episodes)
        if not isinstance(verdict, Fault):
            return verdict
        if verdict.kind not in ("crash", "stall"):
            return [verdict.unscored()] * len(episodes)
        # One reply must not void its group: find the replies at fault, and grade the rest without them.
        alone = await asyncio.gather(*(self.call(key, [episode]) for episode in episodes))
        scores = await self._settle(key, episodes, alone)
        sound = [index for index, single in enumerate(alone) if not isinstance(single, Fault)]
        rest = await self.call(key, [episodes[i] for i in sound]) if 0 < len(sound) < len(alone) else verdict
        for position, index in enumerate(sound):
            scores[index] = rest.unscored() if isinstance(rest, Fault) else rest[position]
        return scores

    async def _persist(self, key: Key, episodes: list[Episode]) -> Verdict:
        """A crash counts only if it happens twice, since a process can also be killed from outside."""
        verdict = await self.call(key, episodes)
        if isinstance(verdict, Fault) and verdict.kind in ("crash", "infrastructure"):
            again = await self.call(key, episodes)
            # Retried on its own, a request that a service cannot handle would look like an outage.
            alone = verdict.kind == "infrastructure" and isinstance(again, Fault) and again.kind == "outage"
            return verdict if alone else again
        return verdict

    async def _settle(self, key: Key, episodes: list[Episode], verdicts: list[Verdict]) -> list[Score]:
        """A crash or stall is the reply's fault if the grader can score another reply to the same task."""
        works = False
        for episode, verdict in zip(episodes, verdicts, strict=True):
            if not isinstance(verdict, Fault) and verdict[0].value is not None:
                works, self._gradable[key] = True, episode.completion
        suspects = [isinstance(v, Fault) and v.kind in ("crash", "stall") for v in verdicts]
        if any(suspects) and not works:
            works = await self._passes_control(key, episodes[suspects.index(True)])
        scores = []
        for verdict, is_suspect in zip(verdicts, suspects, strict=True):
            if not isinstance(verdict, Fault):
                scores.append(verdict[0])
            elif is_suspect and works:
                scores.append(Score(self._worst[key], verdict.error, crash=verdict.crash))
            else:
                scores.append(verdict.unscored())
        return scores

    async def _passes_control(self, key: Key, episode: Episode) -> bool:
        # No empty reply among them: many graders return early on one, which shows nothing.
        controls = [str(episode.task.data.get("answer", "0")), self._gradable.get(key)]
        for text in filter(None, dict.fromkeys(controls)):
            verdict = await self.call(key, [_with_reply(episode, text)])
            if not isinstance(verdict, Fault) and verdict[0].value is not None:
                return True
        return False

    def close(self) -> None:
        self._pool.close()
