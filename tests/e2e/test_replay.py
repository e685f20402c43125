"""SIGKILL in the middle of ten-turn episodes, on Ray."""

import os
import signal

import pytest

from tests.support import ten_turns
from tests.support.runs import ROOT, assert_accounted, events, rows, start_training, strike, train, wait_for
from tests.support.ten_turns import EPISODES_PER_STEP, HELD_AFTER, TURNS, calls_when_held, seen, total, trained

pytestmark = pytest.mark.long
VARIABLES = os.environ | {"PYTHONPATH": str(ROOT)}


def test_a_worker_that_is_killed_replays_its_episodes_without_the_engine(project):
    """The engine is frozen meanwhile, so the new worker's replies can only come from the journal."""
    run, halves = project / "run", 2 * EPISODES_PER_STEP * HELD_AFTER
    (project / "hold").write_text(str(2 * EPISODES_PER_STEP))
    with start_training(project, *ten_turns.settings(project, "steps=4"), env=VARIABLES) as job:
        job.until(lambda: seen(project).total() == calls_when_held(2))
        before = seen(project)
        strike(run, "engine-0", signal.SIGSTOP)
        strike(run, "env-0")
        job.until(lambda: seen(project).total() == before.total() + halves)
        assert seen(project) - before <= before
        strike(run, "engine-0", signal.SIGCONT)
        (project / "hold").unlink()
        assert job.process.wait(400) == 0, job.output
    assert [event["actor"] for event in events(run, "restart")] == ["env-0"]
    assert before <= trained(run) and seen(project).total() == trained(run).total() + halves
    assert (total(run, "replayed_calls"), total(run, "fresh_starts")) == (halves, 0)
    assert [line["outcome"] for line in assert_accounted(run, 4)] == ["trained"] * 8


def test_a_job_that_is_killed_at_full_speed_loses_only_the_calls_in_flight(project):
    """Nothing is held, so the kill comes wherever the run happens to be, some steps after a checkpoint."""
    run, settings = project / "run", ten_turns.settings(project, "steps=14", "checkpoint.every=4")
    with start_training(project, *settings, env=VARIABLES) as job:
        job.until(lambda: len(rows(run, "metrics")) >= 6 and seen(project).total() % (EPISODES_PER_STEP * TURNS) > 8)
        os.kill(job.process.pid, signal.SIGKILL)
    wait_for(lambda: not job.processes())
    before, last_version = seen(project), rows(run, "versions")[-1]["version"]
    assert len(rows(run, "metrics")) < 14

    output = train(project, *settings, env=VARIABLES)
    assert "The journal holds" in output and "gets other episodes" not in output
    # New version numbers mark what was sampled after the kill. A call is journalled just before it is seen.
    kept = trained(run, last_version)
    assert before <= kept and kept.total() - before.total() <= 2 * EPISODES_PER_STEP
    assert trained(run).total() == 14 * EPISODES_PER_STEP * TURNS and total(run, "fresh_starts") == 0
    assert [line["outcome"] for line in assert_accounted(run, 14)] == ["trained"] * 28
    assert max(row["staleness_max"] for row in rows(run, "metrics")) <= 1
