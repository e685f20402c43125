"""The real dispatcher, journal and files, under any order of calls, steps, checkpoints and crashes."""

import asyncio
import json
import random
from collections import Counter
from types import SimpleNamespace

import pytest

import rl
from rl.core.groups import RolloutGroup
from rl.core.types import Rollout
from rl.engine.protocol import Output
from rl.orchestrator import call_journal
from rl.orchestrator.background import BackgroundTasks
from rl.orchestrator.call_journal import CallJournal, JournalSpec
from rl.orchestrator.dispatcher import DispatchConfig, Dispatcher
from rl.rollout import journal
from rl.rollout.grading.failures import FailureLog
from rl.workflows.loading import load_recipe
from tests.support.helpers import call
from tests.unit.orchestrator.test_ledger import TASKS

STEPS, TURNS = 7, 3


async def at_once(work, *arguments):
    return work(*arguments)


class Run:
    """Each group is one episode, and each call one token that no other call has. Weights are the tokens trained."""

    def __init__(self, folder, recipe, rng):
        self.folder, self.recipe, self.rng = folder, recipe, rng
        self.bound = recipe.rollout.max_staleness
        self.steps_of, self.weights_of, self.sampled = {}, {}, Counter()
        self.saved, self.score, self.background = (None, (), None), 1.0, BackgroundTasks()

    async def start(self):
        """From the checkpoint, with nothing in memory."""
        await self.background.close()
        state, self.weights, digest = self.saved
        recipe, self.background, self.turns = self.recipe, BackgroundTasks(), []
        self.engines = SimpleNamespace(versions={}, count=1, update_s=0)
        store = SimpleNamespace(
            set_aside=lambda group: asyncio.sleep(0),
            call=lambda _, folder: at_once(journal.survey, folder),
            call_storing=lambda _, *arguments: at_once(journal.carry_over, *arguments),
        )
        spec = JournalSpec(self.folder, TASKS, self.bound, "same")
        self.journal = CallJournal(spec, store, self.steps_of, lambda *_, **__: None)
        workers = SimpleNamespace(run=self.play, store=store, take_idle_s=lambda: 0, failures=FailureLog(print))
        config = DispatchConfig(recipe.envs, recipe.algorithm, recipe.rollout, 1.0, STEPS, recipe.seed)
        self.dispatcher = Dispatcher(config, TASKS, self.steps_of, self.engines, workers, self.background, self.journal)
        await self.journal.recover(len(self.weights), digest, has_checkpoint=state is not None)
        self.dispatcher.restore(state, len(self.weights), {})
        await self.publish()

    async def publish(self):
        version = len(self.steps_of)
        self.steps_of[version], self.weights_of[version] = len(self.weights), self.weights
        await self.journal.add_version(version)

    async def play(self, request, version, draw):
        file, content = await self.journal.open(draw)
        outputs, size = [own.to_output() for own in journal.calls_by_episode(content).get(0, [])], file.size
        while True:
            self.turns.append(turn := asyncio.Event())
            await turn.wait()
            if len(outputs) == TURNS:
                break
            self.sampled[draw] += 1
            token = self.sampled.total()
            assert self.engines.versions["engine"] >= version
            outputs.append(Output("", [token], [-token], [self.engines.versions["engine"]], "stop"))
            line = journal.JournalledCall.of(0, str(len(outputs)), 0, False, outputs[-1]).to_line()
            assert journal.write_at(file.path, size, line)
            size += len(line)
        calls = [call([1], output.ids) for output in outputs]
        for own, output in zip(calls, outputs, strict=True):
            own.versions, own.logprobs = output.versions, output.logprobs
        rollout = Rollout(rl.Episode(request.task, calls), scores={"correct": rl.Score(self.score)})
        if outputs[-1].ids[0] % 7 == 0:  # It is dropped, and another draw takes its place.
            rollout = Rollout(rollout.episode, "lost", True, lost=True)
        return RolloutGroup.of(draw, request.task, [rollout])

    async def settle(self):
        for _ in range(4):
            await asyncio.sleep(0)
        self.background.raise_failure()

    async def learn(self):
        waiting = asyncio.create_task(self.dispatcher.wait())
        await self.settle()
        if not waiting.done():
            waiting.cancel()
            return
        rollouts = [group.rollouts[0] for group in self.dispatcher.take_batch().groups]
        for version in {version for rollout in rollouts for version in rollout.versions}:
            step = self.steps_of[version]
            assert self.weights_of[version] == self.weights[:step], "a token of weights that were undone"
            assert 0 <= len(self.weights) - step <= self.bound
        self.weights += (tuple((rollout.surprise, rollout.scores["correct"].value) for rollout in rollouts),)
        await self.publish()
        if self.rng.random() < 0.2:
            state = self.dispatcher.state()
            state["ledger"] = json.loads(json.dumps(state["ledger"]))
            self.saved = state, self.weights, self.journal.begin_checkpoint()
            await self.journal.checkpoint_saved(len(self.weights))

    async def finish(self, crash):
        """Returns the most calls that were sampled for one draw. `crash` is called before each new start."""
        await self.start()
        crashes = 0
        for _ in range(5000):
            event = self.rng.choices(["call", "load", "learn", "crash"], [30, 3, 6, crashes < 4])[0]
            if event == "call" and self.turns:
                self.turns.pop(self.rng.randrange(len(self.turns))).set()
            elif event == "load":
                self.engines.versions["engine"] = len(self.steps_of) - 1
                self.engines.on_update()
            elif event == "learn":
                await self.learn()
            elif event == "crash":
                crashes += 1
                crash(self)
                await self.start()
            await self.settle()
            if len(self.weights) == STEPS:
                return max(self.sampled.values())
        pytest.fail("the run is stuck")


@pytest.fixture(
    params=[(1, 0), (2, 2), *(pytest.param(own, marks=pytest.mark.long) for own in [(2, 1), (3, 3)])], ids=str
)
def runs(request, tmp_path, monkeypatch):
    monkeypatch.setattr(call_journal, "in_thread", at_once)
    monkeypatch.setattr("rl.core.disk.sync", lambda path: None)
    size, staleness = request.param
    recipe = load_recipe("quickstart", [f"algorithm.groups_per_step={size}", f"rollout.max_staleness={staleness}"])
    return [Run(tmp_path / str(seed), recipe, random.Random(seed)) for seed in range(12)]


def test_crashes_cost_no_finished_call(runs):
    for run in runs:
        assert asyncio.run(run.finish(lambda _: None)) == TURNS


def test_whatever_changes_at_a_crash_only_tokens_of_the_runs_own_weights_train_and_in_time(runs):
    def disturb(run):
        run.score = run.rng.choice([0.0, 1.0, 1.0])
        for path in sorted(run.folder.glob("*.calls"), key=lambda path: path.read_bytes()):
            if run.rng.random() < 0.1:
                path.write_bytes(path.read_bytes()[: run.rng.randrange(path.stat().st_size + 1)])

    sampled = [asyncio.run(run.finish(disturb)) for run in runs]
    assert max(sampled) > TURNS
