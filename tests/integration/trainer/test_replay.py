"""Resuming in the middle of episodes, under the local runtime. tests/e2e/test_replay.py kills real processes."""

import asyncio
import errno
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

import rl
from rl.engine.failover import FailoverClient
from rl.methods.recipes import method_of
from rl.orchestrator import call_journal
from rl.rollout import journal
from rl.runs.analysis.incidents import Incident
from rl.trainer.guards import Damaged
from rl.workflows.loading import load_training
from tests.integration.trainer.test_recovery import before_steps, killing
from tests.support import ten_turns
from tests.support.helpers import write
from tests.support.runs import assert_accounted, events, rows, train_here
from tests.support.ten_turns import EPISODES_PER_STEP, HELD_AFTER, TURNS, calls_when_held, seen, total, trained

STEPS = 4
ALL_CALLS = STEPS * EPISODES_PER_STEP * TURNS


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.fixture
def sampled(monkeypatch):
    """The outputs of the calls that reached an engine."""
    outputs, generate = [], FailoverClient.generate

    async def counting(*arguments, **options):
        outputs.append(await generate(*arguments, **options))
        return outputs[-1]

    monkeypatch.setattr(FailoverClient, "generate", counting)
    return outputs


def train(project, *more, status=0):
    return train_here(*ten_turns.settings(project, f"steps={STEPS}", *more), status=status)


def when_held(project, monkeypatch, act, steps=2, staleness=1):
    """Calls `act` with the loop once `steps` are trained and every later episode is halfway, then lets those go on."""
    (project / "hold").write_text(str(steps * EPISODES_PER_STEP))

    async def wait_and_act(loop):
        async with asyncio.timeout(120):
            while seen(project).total() < calls_when_held(steps, staleness):
                await asyncio.sleep(0.02)
        await loop._finish_saving()
        try:
            await act(loop)
        finally:
            (project / "hold").unlink()

    before_steps(monkeypatch, {steps: wait_and_act})


def crash(project, monkeypatch, *more, steps=2, staleness=1):
    """Leaves the run's folder as a kill would. Returns the replies so far, and the last version."""

    async def copy_and_stop(loop):
        shutil.copytree(project / "run", project / "killed")
        loop.stop.set()
        await loop.source.halt()
        await loop.supervisor.runtime.actors["env-0"].call("abandon", timeout_s=10)

    when_held(project, monkeypatch, copy_and_stop, steps, staleness)
    train(project, *more, status=1)
    shutil.rmtree(project / "run")
    (project / "killed").rename(project / "run")
    return seen(project), max((row["version"] for row in rows(project / "run", "versions")), default=0)


def assert_within_bound(run, bound):
    assert_accounted(run, STEPS)
    step_of = {row["version"]: row["step"] for row in rows(run, "versions")}
    for episode in rl.load_run(run).episodes():
        ages = {episode["step"] - 1 - step_of[version] for call in episode["calls"] for version in call["versions"]}
        assert 0 <= min(ages) <= max(ages) <= bound


@pytest.mark.parametrize(("every", "repeated_steps"), [(50, 2), long(1, 0)])
def test_after_a_crash_no_finished_call_is_sampled_again(project, monkeypatch, sampled, every, repeated_steps):
    """With no checkpoint, two steps are trained again from the journal. Kept sets and a schedule come through too."""
    run, warming = project / "run", "{schedule: linear, value: 1.0, final: 1.5}"
    recipe = f"checkpoint.every={every}", f"rollout={{top_k: 50, temperature: {warming}}}"
    before, last_version = crash(project, monkeypatch, *recipe)
    first_try, old_outputs = rows(run, "metrics"), list(sampled)
    for path in run.glob(".journal/*.calls"):
        with path.open("ab") as file:
            file.write(b'0123456789abcdef {"episode":0,"ke')
    sampled.clear()

    output = train(project, *recipe)
    replayed = EPISODES_PER_STEP * (repeated_steps * TURNS + 2 * HELD_AFTER)
    assert f"The journal holds {replayed} finished calls of {2 * repeated_steps + 4} groups" in output
    assert trained(run, last_version) == before and len(sampled) == ALL_CALLS - before.total()
    assert (total(run, "replayed_calls"), total(run, "fresh_starts")) == (replayed, 0)
    calls = [call for episode in rl.load_run(run).episodes() for call in episode["calls"]]
    assert sorted((call["sampled_ids"], call["logprobs"], call["versions"]) for call in calls) == sorted(
        (output.ids, output.logprobs, output.versions) for output in (*old_outputs, *sampled)
    )
    for key in ("loss", "grad_norm", "logprob_gap"):
        assert [row[key] for row in rows(run, "metrics")[:2]] == [row[key] for row in first_try]
    assert_within_bound(run, 1)
    assert not (run / ".journal").exists()


@pytest.mark.long
def test_retraced_steps_arrive_at_the_weights_that_sampled_the_replayed_calls(project, monkeypatch):
    recipe = "rollout.max_staleness=0", "steps=3"
    crash(project, monkeypatch, *recipe, staleness=0)
    train(project, *recipe)
    last = rows(project / "run", "metrics")[-1]
    assert last["replayed_calls"] == EPISODES_PER_STEP * HELD_AFTER and last["logprob_gap"] < 1e-4

    train(project, *recipe, "run_dir=whole")
    resumed, whole = (load_file(project / name / "model/model.safetensors") for name in ("run", "whole"))
    torch.testing.assert_close(resumed, whole, atol=1e-3, rtol=0)


@pytest.mark.parametrize("actors", [long(["env-0"]), ["writer-0", "env-0"], long(["learner-0"])], ids=" and ".join)
def test_a_lost_actor_costs_no_finished_call(project, monkeypatch, sampled, actors):
    async def kill(loop):
        loops.append(loop)
        for name in actors:
            await killing(name)(loop)
        await asyncio.sleep(60 if actors == ["learner-0"] else 0)  # Until the run goes back.

    loops = []
    when_held(project, monkeypatch, kill)
    train(project)
    registry = loops[0].callbacks[0].registry
    assert registry.get_sample_value("rl_replayed_tokens_total") == total(project / "run", "replayed_tokens") > 0
    assert len(events(project / "run", "restart")) == len(actors)
    assert len(sampled) == trained(project / "run").total() == ALL_CALLS
    assert total(project / "run", "replayed_calls") >= 2 * EPISODES_PER_STEP * HELD_AFTER
    assert_within_bound(project / "run", 1)


@pytest.mark.long
def test_episodes_whose_world_has_changed_start_afresh(project, monkeypatch):
    run = project / "run"
    _, last_version = crash(project, monkeypatch, "checkpoint.every=1")
    (project / "weather").write_text("rain")
    train(project, "checkpoint.every=1")
    assert (total(run, "replayed_calls"), total(run, "fresh_starts")) == (0, 2 * EPISODES_PER_STEP)
    assert trained(run, last_version).total() == 2 * EPISODES_PER_STEP * TURNS and total(run, "env_errors") == 0


@pytest.mark.long
def test_calls_beyond_a_lowered_bound_start_afresh(project, monkeypatch):
    crash(project, monkeypatch, "checkpoint.every=1", "rollout.max_staleness=1")
    train(project, "checkpoint.every=1", "rollout.max_staleness=0")
    third, fourth = rows(project / "run", "metrics")[2:]
    assert (fourth["fresh_starts"], fourth["replayed_calls"]) == (EPISODES_PER_STEP, 0)  # Those of step 2's weights.
    assert third["staleness_max"] == fourth["staleness_max"] == 0


@pytest.mark.long
def test_calls_of_weights_that_are_not_reached_again_never_train(project, monkeypatch):
    """A grader outside the recipe scores differently, so only what the first weights sampled is still good."""
    run = project / "run"
    write(
        project / "moody.py",
        "import os\ndef grade(episode): return len(episode.completion) + os.path.exists('happy')",
    )
    grader = "envs.talk.graders.digits=moody.py:grade"
    _, last_version = crash(project, monkeypatch, grader)
    (project / "happy").touch()
    assert "Step 1 cannot be repeated, because its episodes or scores now differ" in train(project, grader)
    assert trained(run, last_version) == trained(run, 0) and total(run, "replayed_calls") == trained(run, 0).total()
    assert trained(run, 0) and total(run, "fresh_starts") >= EPISODES_PER_STEP
    assert_within_bound(run, 1)


@pytest.mark.long
@pytest.mark.parametrize("change", ["learner.lr=1e-4", "envs.talk.replayable=false", "the model's file"])
def test_before_the_first_checkpoint_nothing_is_replayed_after_a_change(project, tiny, monkeypatch, change):
    shutil.copytree(tiny, project / "own")
    _, last_version = crash(project, monkeypatch, "model=./own", "steps=2", steps=0)
    if "=" not in change:
        os.utime(project / "own/model.safetensors")
    train(project, "model=./own", "steps=2", *[change] * ("=" in change))
    assert not events(project / "run", "replay")
    assert not trained(project / "run", last_version) and not (project / "run/.journal").exists()


@pytest.mark.long
def test_a_stage_that_only_samples_replays_too(project, monkeypatch, sampled):
    stage = "stages={data: {use: rejection_sampling, samples: 2, tasks: 8, tasks_per_step: 2}}"
    crash(project, monkeypatch, stage)
    train(project, stage)
    assert len(sampled) == trained(project / "run").total() == ALL_CALLS
    assert total(project / "run", "replayed_calls") == 2 * EPISODES_PER_STEP * HELD_AFTER


@pytest.mark.long
def test_a_rollback_replays_nothing(project, monkeypatch):
    async def find_damage(loop):
        raise Damaged(Incident("spike", "A spike", 2), [])

    when_held(project, monkeypatch, find_damage)
    train(project)
    assert [event["to"] for event in events(project / "run", "rollback")] == [0]
    assert total(project / "run", "replayed_calls") == 0 and not trained(project / "run", 2)


@pytest.mark.long
@pytest.mark.parametrize("failing", ["write_at", "carry_over"])
def test_the_run_goes_on_when_the_journal_finds_the_disk_full(project, monkeypatch, failing):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(journal, failing, full)
    output = train(project, "steps=2")
    assert "No space left on device" in output and "The run goes on without it" in output
    assert len(events(project / "run", "journal")) == 1 and not events(project / "run", "restart")
    assert trained(project / "run").total() == 2 * EPISODES_PER_STEP * TURNS


@pytest.mark.long
@pytest.mark.parametrize("every", [2, 0])
def test_the_journal_levels_off_and_holds_no_evaluation_or_single_call(project, monkeypatch, every):
    monkeypatch.setattr(call_journal, "RETRACED_STEPS", 2)
    listed = []

    async def look(loop):
        await loop._finish_saving()
        listed.append([file.header.draw for file in journal.survey(copy_of_journal(loop.step))])

    def copy_of_journal(step):
        ignored = shutil.ignore_patterns(".*")
        return shutil.copytree(project / "run/.journal", project / f"copy-{step}", ignore=ignored)

    before_steps(monkeypatch, dict.fromkeys(range(14), look))
    trail = "envs.trail={use: trail, max_turns: 2, max_tasks: 50, graders: {digits: 'my_graders.py:digits'}}"
    train_here(trail, "steps=14", f"checkpoint.every={every}", "algorithm.group_size=2", "rollout.max_staleness=1")
    draws = {draw for held in listed for draw in held}
    assert draws <= {(line["env"], line["task"], line["epoch"]) for line in rows(project / "run", "ledger")}
    assert {draw.env for draw in draws} == {"trail"} and len(draws) >= 12
    assert max(map(len, listed)) <= 8


@pytest.mark.parametrize(
    ("env", "is_journalled"),
    [
        ("use: trail", True),
        ("use: trail, replayable: false", False),
        ("use: arithmetic, replayable: true", False),
        ("use: fanout", False),
        ("use: fanout, replayable: true", True),
        ("use: workspace, max_turns: 2", True),
        ("use: workspace, tools: ['my_tools.py:order']", False),
        ("use: workspace, tools: ['my_tools.py:order'], replayable: true", True),
    ],
)
def test_the_class_decides_unless_the_recipe_does_or_adds_tools(project, env, is_journalled):
    write(project / "my_tools.py", 'def order(item: str) -> str:\n    "Orders an item."\n    return "Done."')
    entry = f"envs={{toy: null, x: {{{env}, max_tasks: 8, graders: {{digits: 'my_graders.py:digits'}}}}}}"
    recipe = load_training("recipe.yaml", [entry])
    assert method_of(recipe).prepare(recipe).replayable == ({"x"} if is_journalled else set())
