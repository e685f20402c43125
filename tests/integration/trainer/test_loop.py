"""The loop, with a real engine and DeepSpeed, under the local runtime."""

import json

import pytest

import rl
from rl.runs.folder import RunFolder
from tests.support.helpers import ROOT, write
from tests.support.runs import assert_accounted, rows, start_planted, train_here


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
    output = train_here(
        "envs.toy.graders.digits=tiring.py:tiring",
        "envs.toy.eval=null",
        "steps=50",
        "rollout.max_staleness=0",
        status=1,
    )
    assert "grader digits failed: ConnectionError: the judge went away" in output and output.count("Traceback") == 1
    assert "staleness 0  nothing to learn from" in output
    metrics = rows(project / "run", "metrics")
    assert [(row["updates"], row["logprob_gap"]) for row in metrics] == [(0, None)] * 3
    assert json.loads((project / "run/run.json").read_text())["status"] == "failed"
    assert (project / "run/checkpoints/step-000003").is_dir()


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
    output = train_here(*overrides, "rollout.max_staleness=0", status=1)
    assert "too hard or too easy" in output and "Traceback" not in output
    metrics, ledger = rows(project / "run", "metrics"), rows(project / "run", "ledger")
    assert [(row["episodes"], row["tied_groups"]) for row in metrics] == [(16, 0)] * 4
    assert {line["reason"] for line in ledger} == {None, "no signal: every episode scored 0 on digits"}


# Held-out episodes wait for the file `open`.
GATED = """
import asyncio, pathlib

async def gated(episode):
    while "Guess" in str(episode.task.messages) and episode.calls[0].versions and not pathlib.Path("open").exists():
        await asyncio.sleep(0.05)
    return len(episode.completion)
"""


def test_training_goes_on_beside_an_evaluation_and_a_save_and_a_stop_loses_neither(project):
    write(project / "gated.py", GATED)
    overrides = [
        "envs.toy.graders.digits={use: 'gated.py:gated', timeout_s: 200}",
        "runtime=local",
        "eval={every: 4, tasks: 2}",
    ]
    run = project / "run"
    with start_planted(
        project, {1: "save"}, *overrides, "steps=50", "checkpoint.every=2", "rollout.max_staleness=2"
    ) as started:
        # Three batches may come from version 0. The third trains while the checkpoint of the second is being written.
        started.until(lambda: len(rows(run, "metrics")) == 3)
        assert not rows(run, "evals") and not list(run.glob("checkpoints/step-*"))
        started.until((held := project / "plants/save.taken").exists)
        held.unlink()
        started.process.terminate()
        started.until(lambda: "Finishing the evaluation of step 0" in started.output)
        assert RunFolder(run).checkpoints.latest(pytest.fail).step == 3
        (project / "open").touch()
        assert started.process.wait(100) == 1 and [row["step"] for row in rows(run, "evals")] == [0], started.output
    assert_accounted(run, 3)


def test_the_cluster_check_tries_an_update_in_flight(project, capsys):
    rl.check("recipe.yaml", "runtime=local", "rollout.max_seq_len=256", cluster=True)
    output = capsys.readouterr().out
    assert "FAILED" not in output
    for line in (
        "transport, after updates",
        "probe of engine-0",
        "sampling on engine-0",
        "1 of 1 engines",
        "peak memory",
    ):
        assert line in output
    assert not list(project.glob("cluster-check-*")) and not (project / "run").exists()


def test_a_recipe_names_a_transport_of_its_own_with_its_options(project):
    (project / "through").mkdir()
    transport = (
        f"rollout.transport={{use: '{ROOT}/tests/support/folder_transport.py:FolderTransport', folder: through}}"
    )
    output = train_here(transport, "rollout.max_staleness=0")
    assert "Warning" not in output and list(project.glob("through/share-*.pt"))
    assert max(row["logprob_gap"] for row in rows(project / "run", "metrics")) < 1e-3
    assert "Use zeromq or collective" in train_here("rollout.transport=zmq", status=2)


def test_in_one_process_an_engine_loads_only_once_the_learner_has_set_its_variables(project):
    printed = train_here("steps=1", "eval.tasks=0")
    assert printed.index("Learner ready") < printed.index("Engines ready")


def test_the_first_evaluation_can_be_left_out_unless_a_gate_needs_it(project):
    output = train_here("eval={at_start: false, every: 2, tasks: 2}")
    assert [row["step"] for row in rows(project / "run", "evals")] == [2, 4] and "before" not in output
    refusal = train_here("eval.at_start=false", "stages.x={use: rl, gate: {min_gain: 0}}", "run_dir=other", status=2)
    assert "min_gain needs the first score" in refusal


def test_deepspeed_prints_no_memory_figures_in_bfloat16(project):
    printed = train_here("steps=1", "eval.tasks=0", "dtype=bfloat16")
    assert "in bfloat16" in printed and "Virtual Memory" not in printed
