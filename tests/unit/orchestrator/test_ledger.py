"""The real scheduler, ledger and their glue, under any order of results, losses, saves and rollbacks."""

import asyncio
import json
from types import SimpleNamespace

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import rl
from rl.core.groups import RolloutGroup
from rl.core.types import Draw, Rollout
from rl.data.mixture import Mixture
from rl.orchestrator.background import BackgroundTasks
from rl.orchestrator.dispatcher import DispatchConfig, Dispatcher
from rl.rollout.grading.failures import FailureLog
from rl.workflows.loading import load_recipe
from tests.support.helpers import call

STEPS = 8


class Tasks(dict):
    @property
    def ids(self):
        return list(self)


TASKS = {"arithmetic": Tasks({name: rl.Task(name, "?") for name in "abcde"})}


class Run(RuleBasedStateMachine):
    @initialize(size=st.integers(1, 3), staleness=st.integers(0, 2))
    def start(self, size, staleness):
        self.size, self.staleness, self.loop = size, staleness, asyncio.new_event_loop()
        overrides = [f"algorithm.groups_per_step={size}", f"rollout.max_staleness={staleness}", f"steps={STEPS}"]
        self.steps_of, self.playing, self.ledger, self.passed_over = {}, [], [], {}
        self.step, self.saved, self.background = 0, (None, 0), BackgroundTasks()
        self.engines = SimpleNamespace(versions={}, count=1, update_s=0)
        store = SimpleNamespace(set_aside=lambda group: asyncio.sleep(0))
        workers = SimpleNamespace(run=self.play, store=store, take_idle_s=lambda: 0, failures=FailureLog(print))
        recipe = load_recipe("quickstart", overrides)
        config = DispatchConfig(recipe.envs, recipe.algorithm, recipe.rollout, 0.5, recipe.steps, recipe.seed)
        self.dispatcher = Dispatcher(config, TASKS, self.steps_of, self.engines, workers, self.background)
        self.publish()

    async def play(self, request, version, draw):
        self.playing.append((request, version, result := self.loop.create_future()))
        return RolloutGroup.of(draw, request.task, await result)

    def do(self, work=lambda: None):
        async def settle():
            result = work()
            for _ in range(5):
                await asyncio.sleep(0)
            await self.background.until(lambda: True)
            return result

        return self.loop.run_until_complete(settle())

    def publish(self):
        self.steps_of[len(self.steps_of)] = self.step

    @rule()
    def engine_loads_the_newest_version(self):
        self.engines.versions["engine"] = len(self.steps_of) - 1
        self.do(self.engines.on_update)

    @rule()
    def engine_is_lost(self):
        self.engines.versions.clear()

    @precondition(lambda self: self.playing)
    @rule(index=st.integers(0, 99), lost=st.sampled_from([False, False, False, True]), late=st.booleans())
    def group_ends(self, index, lost, late):
        request, version, result = self.playing.pop(index % len(self.playing))
        sampled = call([1], [2])
        sampled.versions = [max([version, *self.engines.versions.values()]) if late else version]
        rollout = Rollout(rl.Episode(request.task, [sampled]), scores={"correct": rl.Score(1.0)})
        self.do(lambda: result.set_result([Rollout(rollout.episode, "lost", True, lost=True) if lost else rollout]))

    @precondition(lambda self: self.step < STEPS)
    @rule(sampled_batchs=st.sampled_from([True, True, False]))
    def learner_asks(self, sampled_batchs):
        waiting = self.do(lambda: self.loop.create_task(self.dispatcher.wait()))
        if not waiting.done() or not sampled_batchs:  # As when a signal comes.
            self.do(waiting.cancel)
            return
        sampled_batch = self.dispatcher.take_batch()
        assert len(sampled_batch.groups) == self.size
        assert all(
            0 <= self.step - self.dispatcher.oldest_step(group) <= self.staleness for group in sampled_batch.groups
        )
        self.step += 1
        self.ledger += [line | {"step": self.step} for line in sampled_batch.ledger]
        self.publish()

    @rule()
    def save(self):
        state = self.dispatcher.state()
        self.saved = state | {"ledger": json.loads(json.dumps(state["ledger"]))}, self.step

    @rule(blames=st.booleans())
    def go_back(self, blames):
        state, step = self.saved
        for line in self.ledger if blames else ():
            if line["step"] == self.step > step:
                self.passed_over[self.draw(line)] = "passed over"
        self.engines.versions.clear()
        self.loop.run_until_complete(self.dispatcher.halt())
        assert all(result.cancelled() for _, _, result in self.playing)
        self.playing, self.step, self.ledger = [], step, [line for line in self.ledger if line["step"] <= step]
        self.dispatcher.restore(state, step, self.passed_over)
        self.publish()

    @staticmethod
    def draw(line):
        return Draw(line["env"], line["task"], line["epoch"])

    @invariant()
    def every_draw_is_open_or_closed_exactly_once(self):
        known = [*map(self.draw, self.ledger), *self.dispatcher.state()["ledger"]["open"]]
        order = Mixture({"arithmetic": list("abcde")}, seed=0)
        assert sorted(known) == sorted(order.draw({"arithmetic": 1}) for _ in known)
        assert not any(line["outcome"] == "trained" and self.draw(line) in self.passed_over for line in self.ledger)

    @invariant()
    def a_slow_learner_fills_no_queue(self):
        assert len(self.playing) + self.dispatcher.scheduler.ready <= (self.staleness + 1) * self.size

    def teardown(self):
        """From any state, the run can finish."""
        if not hasattr(self, "loop"):
            return
        for _ in range(4 * STEPS * self.size):
            self.engine_loads_the_newest_version()
            if self.playing:
                self.group_ends(0, False, False)
            if self.step < STEPS:
                self.learner_asks(True)
        self.loop.run_until_complete(self.background.close())
        self.loop.close()
        assert sum(line["outcome"] == "trained" for line in self.ledger) == STEPS * self.size
        self.every_draw_is_open_or_closed_exactly_once()


TestRun = Run.TestCase
TestRun.settings = settings(settings.get_profile("seeded"), max_examples=60, stateful_step_count=80)
