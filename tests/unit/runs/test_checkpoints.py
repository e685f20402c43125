"""Checkpoints, killed at every moment of saving, and damaged afterwards."""

import itertools
import os
import signal
import sys

import pytest

from rl.core.errors import UserError
from rl.runs.folder import RunFolder
from rl.runs.storage.checkpoints import Checkpoints


def save(checkpoints, step, keep):
    partial = checkpoints.begin(step)
    for name in "ab":
        (partial.learner / name).write_text(f"{name} of {step}")
    checkpoints.commit(partial, {"step": step}, keep)


def killed_at(moment, work):
    """Whether `work` got as far as its file operation of that number."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    operations = itertools.count()

    def count(event, _):
        if event in ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir") and next(operations) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.addaudithook(count)
        work()
    finally:
        os._exit(0)


def test_with_one_kept_a_whole_checkpoint_survives_a_kill_at_any_moment(tmp_path):
    found = []
    for moment in itertools.count():
        checkpoints = Checkpoints(tmp_path / str(moment))
        save(checkpoints, 1, keep=1)
        was_killed = killed_at(moment, lambda checkpoints=checkpoints: save(checkpoints, 2, keep=1))
        whole = checkpoints.latest(pytest.fail)
        assert whole.state() == {"step": whole.step} and (whole.learner / "b").read_text() == f"b of {whole.step}"
        found.append(whole.step)
        save(checkpoints, 3, keep=1)
        assert os.listdir(tmp_path / str(moment)) == ["step-000003"]
        if not was_killed:
            break
    assert found == sorted(found) and found.count(1) > 10 and found.count(2) > 5


@pytest.mark.parametrize("name", ["learner/a", "state.json.gz", "manifest.json"])
@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 3)])
def test_a_damaged_checkpoint_falls_back_to_the_one_before_and_says_so(tmp_path, name, damage):
    checkpoints, warnings = Checkpoints(tmp_path), []
    for step in (1, 2):
        save(checkpoints, step, keep=2)
    damage(tmp_path / "step-000002" / name)
    assert checkpoints.latest(warnings.append).step == 1 and "step-000002 is damaged" in warnings[0]
    damage(tmp_path / "step-000001" / name)
    with pytest.raises(UserError, match="Every checkpoint"):
        checkpoints.latest(warnings.append)


def test_a_rewind_moves_later_episodes_and_models_and_leaves_a_users_copies(tmp_path):
    run = RunFolder(tmp_path)
    for step in (1, 2):
        run.write_episodes(step, [])
        run.evaluated(step).mkdir(parents=True)
    (tmp_path / "evaluated/step-000002-best").mkdir()
    run.rewind(1)
    undone = RunFolder(tmp_path / "discarded/001")
    assert [(list(r.episode_steps("episodes")), list(r.evaluated_steps())) for r in (run, undone)] == [
        ([1], [1]),
        ([2], [2]),
    ]
    assert (tmp_path / "evaluated/step-000002-best").is_dir()
