"""The benchmark's tasks in `rl train` itself, at a staleness that does not depend on the machine's speed."""

import functools
from typing import Any

import rl
from benchmarks.staleness.tasks import PROBLEMS, Problem
from rl.config.recipe import Recipe
from rl.methods.common.rollout_source import RolloutSource, new_dispatcher
from rl.methods.rl import Reinforcement
from rl.trainer.actors import RunActors
from rl.trainer.prepared import Prepared

EVAL_EVERY = 20


@functools.cache
def problem_named(name: str) -> Problem:
    return PROBLEMS[name]()


class Tasks(rl.Env):
    def __init__(self, problem: str) -> None:
        self._problem = problem_named(problem)

    def tasks(self, split: str) -> list[rl.Task]:
        return self._problem.train if split == "train" else self._problem.held_out


def reward(episode: rl.Episode, *, problem: str) -> float:
    return problem_named(problem).reward(episode.task, episode.completion.split())


class _SlowLearnersSource(RolloutSource):
    """Lets every group that may start finish first, so each waits in the queue for as long as the bound allows."""

    def __init__(self, prepared: Prepared, actors: RunActors) -> None:
        super().__init__(prepared, new_dispatcher(prepared, actors), actors.learner)
        self._background = actors.supervisor.background

    async def wait(self) -> None:
        scheduler = self._dispatcher.scheduler
        await self._background.until(lambda: not scheduler.running and not scheduler.room(scheduler.taken))
        await super().wait()


class ForcedStaleness(Reinforcement):
    def prepare(self, recipe: Recipe) -> Prepared:
        prepared = super().prepare(recipe)
        prepared.evaluates_on_learner = True  # Training then waits for evaluations, which would delay new weights.
        return prepared

    def batch_source(self, prepared: Prepared, actors: RunActors) -> RolloutSource:
        return _SlowLearnersSource(prepared, actors)


def recipe_of(problem: Problem) -> dict[str, Any]:
    own = {"problem": problem.name}
    graders = {"right": {"use": f"{__name__}:reward", **own}}
    return {
        "model": str(problem.model_folder()),
        "runtime": "local",
        "stages": {"rl": {"use": f"{__name__}:ForcedStaleness"}},
        "envs": {"task": {"use": f"{__name__}:Tasks", "graders": graders, "dedupe": "none", **own}},
        "algorithm": {"group_size": 8, "groups_per_step": 4},
        "rollout": {"max_new_tokens": problem.max_new_tokens, "threads": 1},
        "learner": {"threads": 1, "micro_batch_tokens": 300},
        "eval": {"every": EVAL_EVERY, "tasks": len(problem.held_out), "temperature": 1},
        "checkpoint": {"every": 0},
        "guard": {"spike": "off", "collapse": "off", "monitors": "off"},
    }
