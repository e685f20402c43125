"""Whole runs whose processes are killed, or compute wrongly."""

import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from rl.orchestrator.runtime.ray.cluster import loopback_environment
from rl.runs.folder import RunFolder
from tests.support.helpers import write
from tests.support.runs import BIN, Started, assert_accounted, episodes_of, events, rows, start_planted, strike, train

SAMPLING_SIDE = ("engine-0", "env-0", "grader-0")

SCRIPT = """
import dataclasses, pathlib, time
import rl

@dataclasses.dataclass
class Number:
    value: int

class Counting(rl.Env):
    def tasks(self, split):
        return [rl.Task(n, f"What is {n}?", {"n": Number(n)}) for n in range(20) if split == "train"]

def digits(episode):
    # Holds the run at its third version until the test has killed the actors.
    while 2 in episode.calls[0].versions and not pathlib.Path("killed").exists():
        time.sleep(0.05)
    return sum(map(str.isdigit, episode.completion)) + episode.task.data["n"].value

def loss(tokens):
    return -tokens.advantages * tokens.logprobs

env = {"use": Counting(), "graders": {"digits": {"use": digits, "timeout_s": 200}}}
objects = {"envs.toy": env, "algorithm.loss": loss}
run = rl.train("recipe.yaml", objects, "steps=6", "checkpoint.every=2", "rollout.max_staleness=0", "learner.lr=1e-5")
print("Ended at step", run.metrics[-1]["step"])
"""


def test_a_script_with_its_own_objects_outlives_an_engine_the_workers_and_the_learner(project):
    """The script has no main guard, and what it defines reaches Ray's actors and the graders' processes."""
    run = project / "run"
    with Started([sys.executable, write(project / "train.py", SCRIPT)], project) as script:
        script.until((run / "checkpoints/step-000002").exists)
        for actor in (*SAMPLING_SIDE, "learner-0"):
            strike(run, actor)
        (project / "killed").touch()
        assert script.process.wait(400) == 0 and "Ended at step 6" in script.output, script.output
        assert not script.processes()
    assert [line["outcome"] for line in assert_accounted(run, 6)] == ["trained"] * 12
    assert sorted(event["actor"] for event in events(run, "restart")) == sorted([*SAMPLING_SIDE, "learner"])
    assert "Starting the learner again from step 2" in script.output and not events(run, "weight_mismatch")


@pytest.mark.long
def test_every_actor_is_killed_in_every_phase_and_nothing_is_lost(project):
    phases = ("sampling", "training", "transfer", "save")
    # The first case keeps the worker, so that its generations can go on from their tokens.
    cases = [("sampling", ["engine-0"])] + [(p, actors) for p in phases for actors in (SAMPLING_SIDE, ["learner-0"])]
    plan, run = {1 + 6 * index: phase for index, (phase, _) in enumerate(cases)}, project / "run"
    overrides = ["steps=56", "checkpoint={every: 2, keep: 1}", "learner.lr=1e-5", "rollout.max_staleness=1"]
    with start_planted(project, plan, *overrides, "eval.every=20") as started:
        for phase, actors in cases:
            started.until((held := project / "plants" / f"{phase}.taken").exists)
            if (phase, actors) in (cases[0], cases[3]):
                time.sleep(1.5)  # Tokens are collected. With the learner held, sampling comes to its bound.
            for actor in actors:
                strike(run, actor)
            held.unlink()
        assert started.process.wait(200) == 0 and not started.processes(), started.output
    ledger, metrics = assert_accounted(run, 56), rows(run, "metrics")
    assert [line["outcome"] for line in ledger] == ["trained"] * 112
    expected = [actor.replace("learner-0", "learner") for _, actors in cases for actor in actors]
    assert sorted(event["actor"] for event in events(run, "restart")) == sorted(expected)
    assert [row["step"] for row in rows(run, "evals")] == [0, 20, 40, 56]
    assert max(row["staleness_max"] for row in metrics) == 1 and not events(run, "weight_mismatch")
    assert max(row["groups_running"] + row["groups_ready"] for row in metrics) <= 4
    assert "after 3 tokens" in (run / "logs/env-0.log").read_text()
    calls = [episode["calls"][0] for step in range(1, 57) for episode in episodes_of(run, step)]
    assert all(len(call["sampled_ids"]) == len(call["logprobs"]) <= 8 for call in calls)
    # No token of a version that was undone is trained.
    kept = {0, *(row["version"] for row in metrics)}
    undone = {row["version"] for path in run.glob("discarded/*") for row in rows(path, "metrics")} - kept
    assert undone and not undone & {version for call in calls for version in call["versions"]}


@pytest.mark.long
def test_planted_faults_are_caught_and_one_that_repeats_ends_the_run(project):
    """On two ranks, of which each fault strikes one. `letters` is the audit grader, which `digits` is gamed against."""
    key = "sk-planted-0123456789abcdef"
    write(
        project / "audit.py",
        """
        import rl

        def letters(episode, *, api_key):
            print("calling with", api_key)
            text = episode.completion
            return rl.Score(sum(c.isalpha() for c in text) / max(1, len(text)), parts={api_key: 1})
        """,
    )
    plan = {1: "ignore", 3: "flip", 5: "nan", 7: "miscompute", 21: "spike", 40: "always-ignore"}
    overrides = [
        f"envs.toy.graders.letters={{use: 'audit.py:letters', weight: 0, api_key: {key}}}",
        "learner={ranks: 2, lr: 1e-3}",
        "algorithm.groups_per_step=4",
        "guard={device: warn, device_every: 4, weights_every: 1}",
        "supervision.max_restarts=0",
        "checkpoint.every=10",
        "steps=1000",
    ]
    with start_planted(project, plan, *overrides) as started:
        assert started.process.wait(400) == 1 and not started.processes(), started.output
    run, output = project / "run", started.output
    assert "even after a full reload" in output and "Traceback" not in output, output
    mismatches = events(run, "weight_mismatch")
    assert [event["step"] < 40 for event in mismatches] == [True, False, False]
    assert len(events(run, "bad_chunk")) == len(events(run, "skip")) == len(events(run, "device")) == 1
    (rollback,) = events(run, "rollback")
    assert (rollback["cause"], rollback["to"], len(rollback["passed_over"])) == ("spike", 20, 4)
    saved = RunFolder(run).checkpoints.latest(pytest.fail)
    assert saved.step == len(rows(run, "metrics")) >= 40
    reasons = [line["reason"] for line in rows(run, "ledger") if line["reason"]]
    assert len(reasons) == 8
    assert sorted(set(reasons)) == ["passed over after a spike in step 22", "the gradient was not finite"]
    alarm = events(run, "gamed_reward")[0]
    assert "audit grader letters fell" in alarm["text"] and alarm["examples"][0]["scores"]["letters"] == 0

    assert "calling with <secret>" in (run / "logs/grader-0.log").read_text() and key not in output
    for path in filter(Path.is_file, run.rglob("*")):
        assert key.encode() not in (gzip.decompress if path.suffix == ".gz" else bytes)(path.read_bytes()), path


LOSE_A_NODE = """
import os, pathlib, subprocess, sys, time
import ray.cluster_utils

nodes = ray.cluster_utils.Cluster()
nodes.add_node(num_cpus=1, include_dashboard=False)
node = nodes.add_node(num_cpus=1, resources={"far": 2})
run = subprocess.Popen([sys.executable, "-m", "rl", *sys.argv[1:]], env=os.environ | {"RAY_ADDRESS": nodes.address})
while run.poll() is None and not pathlib.Path("run/checkpoints/step-000004").exists():
    time.sleep(0.02)
nodes.remove_node(node, allow_graceful=False)
nodes.add_node(num_cpus=1, resources={"far": 2})
sys.exit(run.wait())
"""


@pytest.mark.long
def test_the_node_with_engine_and_learner_is_lost_and_another_takes_its_place(project):
    overrides = ["steps=30", "checkpoint.every=4", "rollout.resources.far=1", "learner={lr: 1e-5, resources: {far: 1}}"]
    with (
        tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as home,
        Started(
            [sys.executable, "-c", LOSE_A_NODE, "train", "recipe.yaml", *overrides],
            project,
            os.environ | loopback_environment(Path(home)) | {"RAY_TMPDIR": home},
        ) as script,
    ):
        assert script.process.wait(400) == 0, script.output
    assert {"learner", "engine-0"} <= {event["actor"] for event in events(project / "run", "restart")}
    assert len(assert_accounted(project / "run", 30)) == 60


@pytest.mark.long
def test_a_stored_run_resumes_stops_cleanly_on_a_full_disk_and_finishes_once_there_is_room(project, stored):
    (project / "run").mkdir()
    if subprocess.run(
        ["unshare", "-rm", "mount", "-t", "tmpfs", "none", "run"], cwd=project, capture_output=True
    ).returncode:
        pytest.skip("a small file system cannot be mounted here")
    train = f"{BIN}/rl train recipe.yaml model=small steps=8 'checkpoint={{every: 2, keep: 9}}'"
    room = sum(-(-path.stat().st_size // 4096) for path in stored.rglob("*") if path.is_file()) * 4 + 260
    script = f"""
        mount -t tmpfs -o size={room}k none run && cp -r stored/. run
        {train}; echo "status $?"; cp -r run full
        mount -o remount,size=100m run && {train} && cp -r run finished
    """
    with Started(["unshare", "-rm", "sh", "-c", script], project) as started:
        assert started.process.wait(400) == 0, started.output
    first, _ = started.output.split("status 1")
    assert "Resuming from step 2" in first and "changed guard" not in first
    assert "is full. Step" in first and "Traceback" not in first, first
    assert json.loads((project / "full/run.json").read_text())["status"] == "stopped"
    assert not list((project / "full").rglob("*partial"))
    assert len(assert_accounted(project / "finished", 8)) == 16
    assert rows(project / "finished", "metrics")[:2] == rows(stored, "metrics")[:2]


@pytest.mark.long
def test_a_task_that_kills_its_worker_is_dropped_alone(project):
    write(
        project / "poison.py",
        """
        import asyncio, os
        import rl

        class Poison(rl.Env):
            def tasks(self, split):
                return [rl.Task(n, f"Say {n}", {"n": n}) for n in range(6) if split == "train"]

            async def run(self, task, policy):
                await policy.chat(task.messages)
                await asyncio.sleep(0.5 if task.data["n"] == 2 else 1)
                if task.data["n"] == 2:
                    os._exit(1)
                if task.data["n"] == 4:
                    raise asyncio.CancelledError
        """,
    )
    train(project, "envs.toy.use=poison.py:Poison", "envs.toy.graders.digits=my_graders.py:digits", "steps=2")
    dropped = {line["task"]: line["reason"] for line in assert_accounted(project / "run", 2, 6) if line["reason"]}
    assert dropped.keys() <= {"2", "4"} and "3 workers were lost" in dropped["2"]
