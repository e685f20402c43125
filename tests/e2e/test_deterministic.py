"""A synchronous, deterministic run on vLLM: unbroken, and with its engine and its driver killed."""

import json
import time

import pytest
import torch
import transformers

from rl.runs.storage.files import read_lines
from tests.integration.engine.test_engine import needs_vllm
from tests.support import models
from tests.support.helpers import rl_command
from tests.support.runs import assert_accounted, events, rows, start_planted, strike, train, wait_for

OVERRIDES = [
    "rollout.backend=auto",
    "deterministic=true",
    "rollout.temperature=0.8",
    "steps=12",
    "eval.samples=4",
    "eval.every=6",
    "checkpoint.every=4",
    "dtype=float32",
]


def assert_learns_and_agrees(project):
    """The model has a tied head, which vLLM's own reload leaves stale."""
    output, run = train(project, *OVERRIDES), project / "run"
    metrics, evals = rows(run, "metrics"), rows(run, "evals")
    assert "1 vLLM engine" in output and str(run / "model") in output
    assert "INFO" not in output and "Warning" not in output
    info = json.loads((run / "run.json").read_text())
    assert info.items() >= {"format": 1, "status": "finished", "backend": "vllm"}.items()
    assert [(row["step"], row["staleness_max"], row["inflight_episodes"]) for row in metrics] == [
        (step, 0, 0) for step in range(1, 13)
    ]
    gaps = [row["logprob_gap"] for row in metrics if row["logprob_gap"] is not None]
    assert len(gaps) >= 6 and max(gaps) < 1e-3
    assert [(row["step"], row["n"]) for row in evals] == [(0, 12), (6, 12), (12, 12)]
    assert evals[-1]["ci_low"] > evals[0]["ci_high"] and "pass@4" in evals[0]

    # The exported model is the one that the engine held at the end.
    first = next(read_lines(run / "eval_episodes/step-000012.jsonl.gz"))["calls"][0]
    assert set(first["versions"]) == {12}
    expected = models.logprobs(models.load(run / "model"), first["context_ids"], first["sampled_ids"], 0.8)
    torch.testing.assert_close(torch.tensor(first["logprobs"]), expected, atol=1e-3, rtol=0)
    assert transformers.AutoTokenizer.from_pretrained(run / "model").chat_template == models.TEMPLATE

    again = rl_command("train", "recipe.yaml", *OVERRIDES, cwd=project)
    assert again.returncode == 0 and "already finished" in again.stdout and rows(run, "metrics") == metrics


@needs_vllm
def test_a_run_on_vllm_learns(project):
    assert_learns_and_agrees(project)


@needs_vllm
@pytest.mark.long
def test_a_run_on_vllm_learns_and_ends_with_the_same_weights_if_it_is_interrupted(project):
    assert_learns_and_agrees(project)
    run, overrides = project / "broken", [*OVERRIDES, "run_dir=broken"]
    with start_planted(project, {2: "sampling", 7: "training"}, *overrides) as started:
        started.until((project / "plants/sampling.taken").exists)
        time.sleep(1.5)  # For the first tokens to be collected.
        strike(run, "engine-0")
        started.until((project / "plants/training.taken").exists)
        started.process.kill()
        wait_for(lambda: not started.processes(), timeout_s=90)
    assert [event["actor"] for event in events(run, "restart")] == ["engine-0"]
    assert len(rows(run, "metrics")) >= 7 and "Resuming from step 4" in train(project, *overrides)
    assert assert_accounted(run, 12) == rows(project / "run", "ledger")
    assert (run / "model/model.safetensors").read_bytes() == (project / "run/model/model.safetensors").read_bytes()
