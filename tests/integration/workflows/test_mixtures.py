"""Whole runs of tiny mixtures of experts."""

from statistics import fmean

import pytest

from rl.runs.folder import RunFolder
from rl.trainer.extraction import extract
from tests.integration.engine.test_engine import TOLERANCE, needs_vllm
from tests.integration.workflows.test_recent_families import SYNCHRONOUS, assert_engine_followed, exported, gap_at
from tests.support import models
from tests.support.runs import rows, train, train_here

REPLAY = "learner.replay_routing=true"
LORA = ["learner.lora={rank: 4, experts: true}", "learner.lr=1e-2"]


def column(project, name):
    return [row[name] for row in rows(project / "run", "metrics")]


@pytest.mark.long
def test_an_adapter_on_experts_trains_with_replay_resumes_and_exports(project):
    models.save(project / "model", "glm4_moe")
    train_here(*SYNCHRONOUS, *LORA, REPLAY, "steps=2")
    after_two, run = exported(project, is_adapter=True), RunFolder(project / "run")
    extract(run, 2, project / "from adapter", merged=True)
    train_here(*SYNCHRONOUS, *LORA, REPLAY, "steps=3")
    extract(run, 2, project / "from checkpoint", merged=True)
    assert_engine_followed(project, 3, TOLERANCE)
    assert max(column(project, "routing_mismatch")) < 0.01
    for model in (after_two, models.load(project / "from adapter"), models.load(project / "from checkpoint")):
        assert gap_at(run.path, 3, model) < TOLERANCE


def test_a_mixture_learns_from_stale_samples_with_its_routing_replayed(project):
    models.save(project / "model", "qwen3_moe")
    train_here("model=model", "eval.tasks=0", "rollout.max_staleness=1", REPLAY, "steps=30")
    rewards = column(project, "reward")
    assert fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.2, rewards
    mismatches = [row["routing_mismatch"] for row in rows(project / "run", "metrics") if row["updates"]]
    assert mismatches[0] < 0.01 < max(mismatches), mismatches


@pytest.mark.long
@needs_vllm
@pytest.mark.parametrize(
    ("family", "settings"),
    [("glm4_moe", ["learner.ranks=2", "learner.zero_stage=3"]), ("qwen3_moe", LORA)],
    ids=["zero3", "lora"],
)
def test_three_steps_on_vllm_and_ray(project, family, settings):
    models.save(project / "model", family)
    train(project, *SYNCHRONOUS, *settings, REPLAY, "steps=3", "rollout.backend=vllm")
    assert_engine_followed(project, 3, TOLERANCE)
    assert max(column(project, "routing_mismatch")) < 0.01
