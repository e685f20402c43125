"""Whole runs, on real Ray, DeepSpeed and engines."""

import ipaddress
import json
import os
import signal
import subprocess
import sys
import sysconfig
import urllib.request
from collections import Counter
from pathlib import Path
from statistics import fmean

import psutil
import torch
import transformers
from prometheus_client.parser import text_string_to_metric_families

from rl.runs.files import read_lines
from tests import models
from tests.helpers import ROOT, rl_command, write
from tests.runs import BIN, Started, ray_head, rows, start_training, train
from tests.test_engine import needs_vllm


def episodes_of(run, step):
    return list(read_lines(run / "episodes" / f"step-{step:06d}.jsonl.gz"))


@needs_vllm
def test_a_synchronous_run_on_vllm_learns_and_its_engine_agrees_with_its_learner(project, tiny):
    """The model has a tied head, which vLLM's own reload leaves stale."""
    overrides = [
        "rollout.backend=auto",
        "rollout.max_staleness=0",
        "rollout.temperature=0.8",
        "steps=12",
        "eval.samples=4",
        "eval.every=6",
        "dtype=float32",
    ]
    output, run = train(project, *overrides), project / "run"
    metrics, evals = rows(run, "metrics"), rows(run, "evals")
    assert "1 vLLM engine" in output and str(run / "model") in output and "INFO" not in output
    assert (
        json.loads((run / "run.json").read_text()).items()
        >= {"format": 1, "status": "finished", "backend": "vllm"}.items()
    )
    assert [(row["step"], row["staleness_max"], row["inflight_episodes"]) for row in metrics] == [
        (step, 0, 0) for step in range(1, 13)
    ]
    gaps = [row["logprob_gap"] for row in metrics if row["logprob_gap"] is not None]
    assert len(gaps) >= 6 and max(gaps) < 1e-3
    assert [(row["step"], row["n"]) for row in evals] == [(0, 12), (6, 12), (12, 12)]
    assert evals[-1]["ci_low"] > evals[0]["ci_high"] and "pass@4" in evals[0]

    # The exported model is the one that the engine held at the end.
    trained, first = (
        models.load(run / "model"),
        next(read_lines(run / "eval_episodes/step-000012.jsonl.gz"))["calls"][0],
    )
    assert set(first["versions"]) == {12}
    expected = models.logprobs(trained, first["context_ids"], first["sampled_ids"], 0.8)
    torch.testing.assert_close(torch.tensor(first["logprobs"]), expected, atol=1e-3, rtol=0)
    assert transformers.AutoTokenizer.from_pretrained(run / "model").chat_template == models.TEMPLATE

    again = rl_command("train", "recipe.yaml", *overrides, cwd=project)
    assert again.returncode == 0 and "already finished" in again.stdout and rows(run, "metrics") == metrics


def test_an_asynchronous_run_serves_metrics_stops_on_a_signal_and_resumes(project):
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
        "learner.lr=3e-4",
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

        os.killpg(started.process.pid, signal.SIGTERM)
        assert started.process.wait(120) == 1 and "the same command resumes" in started.output, started.output
        assert not started.processes()
    stopped = len(rows(run, "metrics"))
    assert json.loads((run / "run.json").read_text())["status"] == "stopped"

    refused = rl_command("train", "recipe.yaml", *overrides, "steps=10000", "seed=1", cwd=project)
    assert refused.returncode == 2 and "seed: 0 -> 1" in refused.stderr
    assert f"Resuming from step {stopped}" in train(project, *overrides, f"steps={stopped + 4}")
    metrics, ledger = rows(run, "metrics"), rows(run, "ledger")
    assert [row["step"] for row in metrics] == list(range(1, stopped + 5))
    assert 0 < max(row["staleness_max"] for row in metrics) <= 2
    assert sum(row["failed_episodes"] for row in metrics) > 0
    assert len({row["version"] for row in metrics}) == len(metrics)
    # No draw was skipped or repeated, and the data ran out more than once or not at all.
    assert len({(line["task"], line["epoch"]) for line in ledger}) == len(ledger) == 2 * len(metrics)
    assert all(
        count == 20
        for epoch, count in Counter(line["epoch"] for line in ledger).items()
        if 20 * (epoch + 1) + 6 <= len(ledger)
    )
    replies = [tuple(e["calls"][0]["sampled_ids"]) for step in (1, 2, 3) for e in episodes_of(run, step)]
    assert len(set(replies)) >= len(replies) - 1


def test_steps_without_signal_skip_cleanly_and_a_failing_grader_ends_the_run_with_its_cause(project):
    write(
        project / "tiring.py",
        """
        import itertools
        calls = itertools.count()

        async def tiring(episode):
            if next(calls) >= 48:
                raise ConnectionError("the judge went away")
            return 0.35
        """,
    )
    output = train(
        project,
        "envs.toy.graders.digits=tiring.py:tiring",
        "envs.toy.eval=null",
        "steps=50",
        "rollout.max_staleness=0",
        status=1,
    )
    assert "grader digits failed: ConnectionError: the judge went away" in output and "Traceback" not in output
    metrics = rows(project / "run", "metrics")
    assert [(row["updates"], row["logprob_gap"]) for row in metrics] == [(0, None)] * 3
    assert json.loads((project / "run/run.json").read_text())["status"] == "failed"
    assert (project / "run/checkpoints/step-000003").is_dir()


def test_a_broken_vllm_is_an_error_and_not_a_fallback(project):
    write(project / "shadow/vllm/__init__.py", "raise ImportError('undefined symbol: kernel')")
    output = train(project, "rollout.backend=auto", status=1, env={**os.environ, "PYTHONPATH": str(project / "shadow")})
    assert "vLLM is installed but did not start" in output and "undefined symbol" in output
    assert not rows(project / "run", "metrics")


def test_a_ray_job_trains_with_a_plugin_from_its_working_folder(project):
    with ray_head("--num-cpus=2") as env:
        submit = [
            BIN / "ray",
            "job",
            "submit",
            "--working-dir",
            ".",
            "--",
            "rl",
            "train",
            "recipe.yaml",
            "steps=10",
        ]
        done = subprocess.run(submit, cwd=project, env=env, capture_output=True, text=True, timeout=400)
        assert done.returncode == 0, done.stdout + done.stderr
        run = Path(env["HOME"]) / "inflight" / "run"
        assert f"Run folder: {run}" in done.stdout and "Joining Ray" in done.stdout
        rewards = [row["reward"] for row in rows(run, "metrics")]
        assert len(rewards) == 10 and fmean(rewards[-3:]) > fmean(rewards[:3])
        assert (run / "model/model.safetensors").is_file()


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
        "rollout.backend=transformers",
    ]
    with Started(command, project) as run:
        assert run.process.wait(400) == 0, run.output
    assert len(rows(project / "runs/quickstart", "metrics")) == 2


@needs_vllm
def test_ppo_with_lora_learns_while_engine_and_learner_take_turns(project):
    algorithm = (
        "algorithm={use: ppo, group_size: 2, groups_per_step: 16, minibatches: 2, kl: 0.001, critic: {warmup: 2}}"
    )
    train(project, algorithm, "learner.lora=true", "share_gpu=turns", "rollout.backend=vllm", "steps=40")
    metrics = rows(project / "run", "metrics")
    assert [row["lr"] for row in metrics[:3]] == [0, 0, 3e-3] and metrics[1]["kl"] < 1e-6 < metrics[-1]["kl"]
    assert {row["updates"] for row in metrics} == {2} and "value_loss" in metrics[0]
    assert fmean(row["reward"] for row in metrics[-3:]) > fmean(row["reward"] for row in metrics[:3]) + 0.1
    assert (project / "run/model/adapter_model.safetensors").is_file()


def test_dapo_refills_groups_without_signal_and_explains_when_none_has_any(project):
    write(
        project / "picky.py",
        """
        import itertools
        calls = itertools.count()

        async def picky(episode):
            return len(episode.completion) * (episode.task.data["answer"] % 2 and next(calls) < 64)
        """,
    )
    overrides = ["algorithm.use=dapo", "envs.toy.graders.digits=picky.py:picky", "envs.toy.eval=null", "steps=50"]
    output = train(project, *overrides, "rollout.max_staleness=0", status=1)
    assert "too hard or too easy" in output and "Traceback" not in output
    metrics, ledger = rows(project / "run", "metrics"), rows(project / "run", "ledger")
    assert [(row["episodes"], row["tied_groups"]) for row in metrics] == [(16, 0)] * 4
    assert {line["reason"] for line in ledger} == {None, "no signal: every episode scored 0 on digits"}


def test_two_ranks_broadcast_to_two_engines(project):
    overrides = ["rollout={transport: collective, engines: 2, max_staleness: 0}", "learner.ranks=2", "eval.tasks=0"]
    output, metrics = train(project, *overrides, "steps=12"), rows(project / "run", "metrics")
    assert "Warning" not in output and "The learner waited" in output
    assert max(row["logprob_gap"] or 0 for row in metrics) < 1e-3 and metrics[-1]["weight_bytes"]
