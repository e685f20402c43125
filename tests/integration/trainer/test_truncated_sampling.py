"""Whole runs with top-p and top-k, under the local runtime."""

import shutil

import pytest

import rl
from rl.engine.engine import Engine
from rl.orchestrator.episode_store import PENDING_FILE
from tests.integration.workflows.test_serve_runs import serving
from tests.support.runs import assert_accounted, rows, train_here


@pytest.fixture
def requests(monkeypatch):
    """The sampling of each request that reaches an engine."""
    seen, submit = [], Engine.submit

    def watched(engine, client, requests):
        seen.extend(request.sampling for request in requests)
        submit(engine, client, requests)

    monkeypatch.setattr(Engine, "submit", watched)
    return seen


def test_a_synchronous_run_learns_with_no_gap_and_its_evaluation_records_nothing(project, requests):
    rollout = "rollout={top_p: 0.9, top_k: 100, temperature: {schedule: linear, value: 1.2, final: 0.8}}"
    algorithm = "algorithm={kl: 0.001, correction: truncated, minibatches: 2}"
    evaluation = "eval={temperature: 0.5, top_k: 7}"
    train_here(rollout, algorithm, evaluation, "rollout.max_staleness=0", "learner.lr=1e-3", "steps=12")
    metrics = rows(project / "run", "metrics")
    assert max(row["logprob_gap"] for row in metrics) < 1e-4
    assert sum(row["reward"] for row in metrics[-3:]) > 2 * sum(row["reward"] for row in metrics[:3])
    assert {(own.top_k, own.records_kept) for own in requests} == {(100, True), (7, False)}


@pytest.mark.parametrize(("before", "after"), [(0.5, 1), pytest.param(1, 0.5, marks=pytest.mark.long)])
def test_groups_in_a_checkpoint_keep_their_sets_when_the_run_resumes_with_another_top_p(project, before, after):
    """The weights hardly move, so a group that is scored over the wrong tokens is the only way to a gap."""
    run, same = project / "run", ("steps=6", "learner.lr=1e-9", "checkpoint={every: 1, keep: 9}", "envs.toy.eval=null")
    train_here(*same, f"rollout.top_p={before}")
    checkpoints = sorted((run / "checkpoints").glob("step-*"))
    last = next(index for index, folder in enumerate(checkpoints) if (folder / PENDING_FILE).exists())
    for folder in checkpoints[last + 1 :]:
        shutil.rmtree(folder)
    assert f"rollout.top_p: {before:.1f} -> {after:.1f}" in train_here(*same, f"rollout.top_p={after}")
    assert_accounted(run, 6)
    assert max(row["logprob_gap"] or 0 for row in rows(run, "metrics")) < 1e-4


def test_a_teacher_that_equals_the_student_has_no_lead(project, tiny):
    stage = f"stages.learn={{use: distill, teacher: {tiny}}}"
    train_here(stage, "envs.toy.graders=null", "steps=1", "rollout.top_k=20")
    assert rows(project / "run", "metrics")[0]["teacher_kl"] == pytest.approx(0, abs=1e-4)


@pytest.mark.long
def test_a_stage_without_a_learner_records_nothing(project, requests):
    train_here("stages.sample={use: rejection_sampling, samples: 2, tasks: 4}", "rollout.top_k=20")
    assert {(own.top_k, own.records_kept) for own in requests} == {(20, False)}


@pytest.mark.long
def test_the_cluster_check_samples_as_training_does(project, requests):
    rl.check("recipe.yaml", "runtime=local", "rollout={max_seq_len: 256, top_p: 0.5}", cluster=True)
    assert {(own.top_p, own.records_kept) for own in requests} == {(0.5, True)}


@pytest.mark.long
def test_served_replies_train_over_their_sets(project):
    with serving(project, "rollout.top_k=100") as client:
        client.ask(store=False, top_p=0.5)
        client.server.until(lambda: client.teach(1) or (client.run / "metrics.jsonl").exists())
        (first, *_) = client.server.until(lambda: rows(client.run, "metrics"))
    assert first["logprob_gap"] < 1e-4
