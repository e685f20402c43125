"""The real scheduler and router in simulated time, with up to 1,024 engines and long-tailed episodes.

python -m benchmarks.simulation
"""

import heapq
import itertools
import math
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from rl.engine.router import Router
from rl.orchestrator.scheduler import Scheduler


@dataclass(frozen=True)
class World:
    engines: int = 1024
    max_staleness: int = 8
    learner_speed: float = 1.5
    """The learner's tokens a second, over those of all the engines when they are full."""
    slots: int = 32
    tokens_a_second: float = 50.0
    """Of each sequence, however many of an engine's slots are in use."""
    group_size: int = 16
    groups_per_engine: int = 2
    """In each step's batch."""
    median_tokens: int = 4096
    task_sigma: float = 0.6
    episode_sigma: float = 0.5
    max_tokens: int = 32768
    transfer_s: float = 10.0
    pause_s: float = 2.0
    warm_up: int = 12
    steps: int = 32


@dataclass
class _Group:
    engine: str
    left: int
    tokens: int
    oldest: int | None = None


class Simulation:
    def __init__(self, world: World, seed: int = 0) -> None:
        self._world, self._random = world, random.Random(seed)
        self._scheduler: Scheduler[int] = Scheduler(
            world.engines * world.groups_per_engine, world.max_staleness, 1 << 30
        )
        self._router, self._serial = Router(), itertools.count()
        self._free = {str(engine): world.slots for engine in range(world.engines)}
        self._queues: dict[str, deque[tuple[int, int]]] = {engine: deque() for engine in self._free}
        self._groups: dict[int, _Group] = {}
        self._events: list[tuple[float, int, Callable[..., None], tuple[object, ...]]] = []
        self._now = self._busy_slots = self._slot_seconds = self._train_s = 0.0
        self._policy_step, self._training = 0, False
        self._marks: list[tuple[float, float, float]] = []
        self.worst_staleness = 0

    def run(self) -> tuple[float, float]:
        """The share of engines' slots, and of the learner's time, in use after the warm-up. No token is dropped."""
        world = self._world
        self._updated(0)
        while len(self._marks) <= world.steps:
            at, _, event, arguments = heapq.heappop(self._events)
            self._slot_seconds += self._busy_slots * (at - self._now)
            self._now = at
            event(*arguments)
        seconds, used, trained = (b - a for a, b in zip(self._marks[world.warm_up], self._marks[-1], strict=True))
        # A pause stops every engine at once, so it stretches time for sampling and adds nothing to it.
        paused = world.pause_s * (world.steps - world.warm_up)
        return used / (seconds + paused) / (world.engines * world.slots), trained / (seconds + paused)

    def _after(self, seconds: float, event: Callable[..., None], *arguments: object) -> None:
        heapq.heappush(self._events, (self._now + seconds, next(self._serial), event, arguments))

    def _updated(self, step: int) -> None:
        world, self._policy_step = self._world, step
        for engine, free in self._free.items():
            self._router.observe(engine, world.slots - free + len(self._queues[engine]))
        for _ in range(self._scheduler.room(step)):
            self._scheduler.start(name := next(self._serial), step)
            centre = self._random.gauss(math.log(world.median_tokens), world.task_sigma)
            draws = (self._random.lognormvariate(centre, world.episode_sigma) for _ in range(world.group_size))
            lengths = [min(world.max_tokens, math.ceil(draw)) for draw in draws]
            engine = self._router.assign(self._free, world.group_size)
            self._groups[name] = _Group(engine, world.group_size, sum(lengths))
            self._queues[engine].extend((name, length) for length in lengths)
            self._fill(engine)

    def _fill(self, engine: str) -> None:
        while self._free[engine] and self._queues[engine]:
            name, length = self._queues[engine].popleft()
            self._free[engine] -= 1
            self._busy_slots += 1
            if self._groups[name].oldest is None:
                self._groups[name].oldest = self._policy_step
            self._after(length / self._world.tokens_a_second, self._sampled, name)

    def _sampled(self, name: int) -> None:
        group = self._groups[name]
        self._free[group.engine] += 1
        self._busy_slots -= 1
        self._fill(group.engine)
        group.left -= 1
        if not group.left:
            self._router.release(group.engine, self._world.group_size)
            self._scheduler.finish(name, group.oldest or 0)
            self._train()

    def _train(self) -> None:
        world = self._world
        if self._training or not (batch := self._scheduler.take()):
            return
        groups = [self._groups.pop(name) for name in batch]
        self.worst_staleness = max(self.worst_staleness, *(self._scheduler.taken - 1 - (g.oldest or 0) for g in groups))
        speed = world.learner_speed * world.engines * world.slots * world.tokens_a_second
        self._training, seconds = True, sum(group.tokens for group in groups) / speed
        self._after(seconds, self._trained, seconds)

    def _trained(self, seconds: float) -> None:
        self._training, self._train_s = False, self._train_s + seconds
        self._marks.append((self._now, self._slot_seconds, self._train_s))
        self._after(self._world.transfer_s, self._updated, self._scheduler.taken)
        self._train()


def main() -> None:
    worlds = [World(engines) for engines in (8, 128, 1024)]
    worlds += [World(128, staleness) for staleness in (0, 2, 4)]
    worlds += [World(128, learner_speed=speed) for speed in (0.75, 1.0)]
    for world in worlds:
        engines, learner = Simulation(world).run()
        print(
            f"simulation: {world.engines:4} engines, max_staleness {world.max_staleness}, learner at "
            f"{world.learner_speed:.2f}: engines {engines:.0%} in use, learner {learner:.0%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
