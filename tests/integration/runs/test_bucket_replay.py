"""The journal of a run in a bucket, which stays on the driver's machine."""

import os

import pytest

import rl
from rl.runs.storage.opening import working_folder
from tests.integration.runs import test_buckets
from tests.support import s3, ten_turns
from tests.support.runs import ROOT, start_training, train_here
from tests.support.ten_turns import EPISODES_PER_STEP, calls_when_held, seen, total, trained

pytestmark = [s3.needs_server, pytest.mark.long]
server, relay, url = test_buckets.server, test_buckets.relay, test_buckets.url


@pytest.mark.parametrize("is_same_machine", [True, False])
def test_a_killed_run_replays_on_the_same_machine_and_starts_afresh_on_another(
    project, url, monkeypatch, is_same_machine
):
    settings = ten_turns.settings(project, "steps=4", "runtime=local", f"run_dir={url}")
    (project / "hold").write_text(str(2 * EPISODES_PER_STEP))
    with start_training(project, *settings, env=os.environ | {"PYTHONPATH": str(ROOT)}) as job:
        job.until(lambda: seen(project).total() == calls_when_held(2))
        job.until(lambda: len(rl.load_run(url).metrics) == 2)
    before = seen(project)
    (project / "hold").unlink()
    cache = working_folder(url).parent
    assert list(cache.glob("*.journal/*.calls")) and not any("calls" in name for name in test_buckets.stored(url))

    if not is_same_machine:
        monkeypatch.setenv("RL_CACHE", str(project / "other-cache"))
    train_here(*settings)
    assert total(url, "replayed_calls") == trained(url, 2).total() == before.total() * is_same_machine
    assert bool(list(cache.glob("*.journal"))) != is_same_machine
