"""Whole runs, on real Ray, DeepSpeed and engines."""

import ipaddress
import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import urllib.request
from statistics import fmean

import psutil
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import load_file

from rl.runs.folder import RunFolder
from rl.trainer.extraction import extract
from tests.integration.engine.test_engine import needs_vllm
from tests.support.helpers import ROOT, rl_command, write
from tests.support.runs import (
    Started,
    assert_accounted,
    episodes_of,
    events,
    rows,
    start_training,
    strike,
    train,
)


def _engines_in_service(run):
    return rows(run, "metrics")[-1]["engines"]


@pytest.mark.long
def test_an_asynchronous_run_outlives_a_stuck_engine_scales_stops_on_a_signal_and_resumes(project):
    """Two engines, and a grader that fails now and then."""
    write(
        project / "flaky.py",
        """
        def flaky(episode):
            return None if episode.task.data["answer"] < 50 and sum(episode.completion.encode()) % 9 == 0 else 0.0
        """,
    )
    overrides = [
        "rollout.engines=2",
        "rollout.max_new_tokens=48",
        "envs.toy.graders.flaky=flaky.py:flaky",
        "learner.lr=1e-5",
        "supervision.stuck_s=10",
    ]
    run = project / "run"
    with start_training(project, *overrides, "steps=10000") as started:
        started.until(lambda: len(rows(run, "metrics")) >= 6)
        with urllib.request.urlopen(json.loads((run / "run.json").read_text())["metrics_url"], timeout=30) as page:
            served = {
                s.name: s.value
                for family in text_string_to_metric_families(page.read().decode())
                for s in family.samples
            }
        assert served["rl_step"] >= 5 and served["rl_episodes_total"] > 50 and "rl_reward" in served

        ours = {process.pid for process in started.processes()}
        sockets = [c for c in psutil.net_connections("inet") if c.pid in ours]
        addresses = {ipaddress.ip_address(a.ip) for c in sockets for a in (c.laddr, c.raddr) if a}
        assert addresses and all((getattr(a, "ipv4_mapped", None) or a).is_loopback for a in addresses), sockets

        second = rl_command("train", "recipe.yaml", *overrides, cwd=project)
        assert second.returncode == 2 and "another run" in second.stderr

        strike(run, "engine-1", signal.SIGSTOP)
        started.until(lambda: len(events(run, "start")) == 7)
        assert "engine-1 gave no sign of life for 10 s" in events(run, "restart")[0]["text"]
        # Engine 1 is back, one more joins, and then those two leave.
        for count in (3, 1):
            assert rl_command("scale", run, "--engines", count, cwd=project).returncode == 0
            started.until(lambda count=count: _engines_in_service(run) == count)
        reached = len(rows(run, "metrics"))
        started.until(lambda: len(rows(run, "metrics")) > reached + 3)

        os.killpg(started.process.pid, signal.SIGINT)
        assert started.process.wait(120) == 1 and "the same command resumes" in started.output, started.output
        assert not started.processes()
    stopped = len(rows(run, "metrics"))
    assert json.loads((run / "run.json").read_text())["status"] == "stopped"

    refused = rl_command("train", "recipe.yaml", *overrides, "steps=10000", "seed=1", cwd=project)
    assert refused.returncode == 2 and "seed: 0 -> 1" in refused.stderr
    assert f"Resuming from step {stopped}" in train(project, *overrides, f"steps={stopped + 4}")
    metrics = rows(run, "metrics")
    assert len(assert_accounted(run, stopped + 4)) == 2 * len(metrics)
    assert "No run is going on" in rl_command("scale", run, "--engines", 2, cwd=project).stderr
    assert 0 < max(row["staleness_max"] for row in metrics) <= 2
    assert sum(row["failed_episodes"] for row in metrics) > 0
    assert len({row["version"] for row in metrics}) == len(metrics)
    replies = [tuple(e["calls"][0]["sampled_ids"]) for step in (1, 2, 3) for e in episodes_of(run, step)]
    assert len(set(replies)) >= len(replies) - 1


@pytest.mark.long
def test_a_broken_vllm_is_an_error_and_not_a_fallback(project):
    write(project / "shadow/vllm/__init__.py", "raise ImportError('undefined symbol: kernel')")
    output = train(project, "rollout.backend=auto", status=1, env={**os.environ, "PYTHONPATH": str(project / "shadow")})
    assert "vLLM is installed but did not start" in output and "undefined symbol" in output
    assert not rows(project / "run", "metrics")


def test_the_wheel_trains_outside_the_checkout_beside_a_users_envs_folder(project, tiny, tmp_path_factory):
    """The new environment borrows this one's libraries, but not its copy of Inflight."""
    scratch = tmp_path_factory.mktemp("wheel")
    python = scratch / "venv/bin/python"

    def do(*command):
        return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True, timeout=300).stdout

    do(sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check", "--outdir", scratch, ROOT)
    do(sys.executable, "-m", "venv", "--without-pip", scratch / "venv")
    do(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", *scratch.glob("*.whl"))
    write(next(scratch.glob("venv/lib/*/site-packages")) / "libraries.pth", sysconfig.get_path("purelib"))
    assert str(scratch) in do(python, "-c", "import rl; print(rl.__file__)")
    command = [
        python,
        "-m",
        "rl",
        "train",
        "quickstart",
        f"model={tiny}",
        "steps=2",
        "eval.tasks=4",
        "runtime=local",
    ]
    with Started(command, project) as run:
        assert run.process.wait(400) == 0, run.output
    assert len(rows(project / "runs/quickstart", "metrics")) == 2


@needs_vllm
@pytest.mark.long
def test_ppo_with_lora_learns_while_engine_and_learner_take_turns(project):
    algorithm = (
        "algorithm={use: ppo, group_size: 2, groups_per_step: 16, minibatches: 2, kl: 0.001, critic: {warmup: 2}}"
    )
    (scratch := project / "tmp").mkdir()
    overrides = [
        "learner.lora=true",
        "share_gpu=turns",
        "rollout.backend=vllm",
        "steps=40",
        "checkpoint.evaluated=true",
    ]
    train(project, algorithm, *overrides, env=os.environ | {"TMPDIR": str(scratch)})
    assert not list(scratch.glob("rl-adapter-*")) and not events(project / "run", "weight_mismatch")
    metrics = rows(project / "run", "metrics")
    assert [row["lr"] for row in metrics[:3]] == [0, 0, 3e-3] and metrics[1]["kl"] < 1e-6 < metrics[-1]["kl"]
    assert {row["updates"] for row in metrics} == {2} and "value_loss" in metrics[0]
    assert fmean(row["reward"] for row in metrics[-3:]) > fmean(row["reward"] for row in metrics[:3]) + 0.1

    # The adapter is the same from the run's end, its evaluation and its checkpoint, and merges alike.
    run, adapter = RunFolder(project / "run"), "adapter_model.safetensors"
    expected = load_file(run.model / adapter)
    torch.testing.assert_close(load_file(run.evaluated(40) / adapter), expected)
    extract(run, 40, project / "merged", merged=True)
    for folder in (run.model, run.evaluated(40)):
        shutil.rmtree(folder)
    extract(run, 40, project / "adapter")
    extract(run, 40, project / "merged again", merged=True)
    torch.testing.assert_close(load_file(project / "adapter" / adapter), expected)
    torch.testing.assert_close(
        *(load_file(project / name / "model.safetensors") for name in ("merged", "merged again"))
    )


@pytest.mark.long
def test_two_ranks_broadcast_to_two_engines(project):
    overrides = ["rollout={transport: collective, engines: 2, max_staleness: 0}", "learner.ranks=2", "eval.tasks=0"]
    output, metrics = train(project, *overrides, "steps=12"), rows(project / "run", "metrics")
    assert "Warning" not in output and "The learner waited" in output
    assert max(row["logprob_gap"] or 0 for row in metrics) < 1e-3 and metrics[-1]["weight_bytes"]
