"""Actors that die, and recipes that change between two starts, under the local runtime."""

import asyncio
import gzip
import json

import pytest

import rl
from rl.orchestrator.runtime.actor import ActorLost
from rl.trainer.loop import Loop
from tests.support.runs import assert_accounted, events, train_here


def before_steps(monkeypatch, plan):
    """`plan` maps a number of completed steps to a function of the loop, which is called once."""
    step = Loop._step

    async def planted(loop):
        if loop.step in plan:
            await plan.pop(loop.step)(loop)
        await step(loop)

    monkeypatch.setattr(Loop, "_step", planted)


def killing(name):
    async def kill(loop):
        runtime = loop.supervisor.runtime
        runtime.kill(actor := runtime.actors[name])
        with pytest.raises(ActorLost, match=f"{name} died"):
            await actor.call("check", 1, timeout_s=10)

    return kill


def test_each_kind_of_actor_is_killed_and_nothing_is_lost(project, monkeypatch):
    names = ["engine-0", "env-0", "grader-0", "learner-0"]
    plan = {1 + 4 * index: killing(name) for index, name in enumerate(names)}

    async def kill_learner_once_saved(loop):
        async with asyncio.timeout(60):  # Checkpoints are written beside training.
            while not (project / "run/checkpoints/step-000012").exists():
                await asyncio.sleep(0.05)
        await plan[13](loop)

    before_steps(monkeypatch, plan | {13: kill_learner_once_saved})
    output = train_here("steps=16", "checkpoint.every=4", "rollout.max_staleness=1", "learner.lr=1e-5")
    assert [line["outcome"] for line in assert_accounted(project / "run", 16)] == ["trained"] * 32
    restarted = [event["actor"] for event in events(project / "run", "restart")]
    assert restarted == ["engine-0", "env-0", "grader-0", "learner"]
    assert "Starting the learner again from step 12" in output and not events(project / "run", "weight_mismatch")


def test_an_actor_that_keeps_dying_ends_the_run(project, monkeypatch):
    before_steps(monkeypatch, {1: killing("env-0")})
    output = train_here("steps=50", "supervision.max_restarts=0", status=1)
    assert "env-0 failed once, so the run ends" in output and "Traceback" not in output


@pytest.mark.parametrize(
    "change",
    [
        "envs.toy.graders={digits: null, renamed: 'my_graders.py:digits'}",
        pytest.param("envs.toy.graders.added={use: 'my_graders.py:digits', scale: 5}", marks=pytest.mark.long),
        pytest.param("envs.toy.graders.second=null", marks=pytest.mark.long),
    ],
)
def test_a_run_resumes_after_a_grader_was_renamed_added_or_removed(project, monkeypatch, change):
    async def stop_with_graded_groups(loop):
        await loop.supervisor.background.until(lambda: loop.source.queues()["ready"] >= 2)
        loop.stop.set()

    start = ["steps=6", "envs.toy.graders.second=my_graders.py:digits", "algorithm.refill=true", "learner.lr=1e-5"]
    before_steps(monkeypatch, {2: stop_with_graded_groups})
    train_here(*start, status=1)
    saved = json.loads(gzip.decompress(next(project.glob("run/checkpoints/step-*/state.json.gz")).read_bytes()))
    assert sum(not group["dropped"] for group in saved["source"]["groups"]) >= 2

    assert "Resuming from step 2" in train_here(*start, change)
    run = rl.load_run("run")
    assert_accounted(run.path, 6)
    graders = set(run.recipe["envs"]["toy"]["graders"])
    assert all(set(episode["scores"]) == graders for episode in run.episodes() if episode["step"] > 2)


def test_an_environment_fades_out_of_the_mixture(project):
    fading = "envs.early={use: arithmetic, graders: {right: math}, weight: {schedule: linear, value: 9, steps: 2}}"
    train_here(fading, "rollout.max_staleness=0", "eval.tasks=0")
    envs = [set(row["envs"]) for row in rl.load_run("run").metrics]
    assert "early" in envs[0] and envs[2:] == [{"toy"}] * 2


@pytest.mark.parametrize(
    "schedule", ["{schedule: linear, value: 1, steps: 2}", "{schedule: linear, value: 0, final: 1}"]
)
def test_weights_that_would_all_be_zero_are_refused_before_the_run(project, schedule):
    output = train_here(f"envs.toy.weight={schedule}", "steps=10", status=2)
    assert "envs.toy.weight: every weight is 0 after" in output and "engine" not in output
    assert not (project / "run").exists()
