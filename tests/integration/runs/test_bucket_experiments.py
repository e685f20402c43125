"""Steps, branches and sweeps between buckets and disks, against a real S3 server."""

import pytest

import rl
from rl.cli import main
from rl.core.buckets import Url
from rl.core.transfers import delete_folder
from tests.integration.runs.test_buckets import relay, server, url  # noqa: F401
from tests.integration.workflows.test_experiments import SOURCE, assert_same_weights
from tests.support import s3
from tests.support.runs import train_here

pytestmark = [s3.needs_server, pytest.mark.long]


def test_a_step_travels_between_buckets_and_disks(project, url):  # noqa: F811
    train_here(*SOURCE, f"run_dir={url}/first")
    begun = (*SOURCE, f"model={url}/first@2")
    train_here(*begun, f"run_dir={url}/second")
    assert_same_weights(rl.export(f"{url}/second@0", "start"), rl.export(f"{url}/first@2", "two"))
    delete_folder(Url.parse(f"{url}/first"))

    expected = rl.load_run(f"{url}/second").model
    train_here(*begun, f"branch={url}/second@2", "run_dir=down")
    train_here(*begun, "branch=down@2", f"run_dir={url}/up")
    (row,) = rl.sweep("recipe.yaml", "runtime=local", *begun, f"branch={url}/up@2", f"run_dir={url}/sweep", seeds=2)
    for run in ("down", f"{url}/up", row["runs"][0]["path"]):
        assert_same_weights(rl.load_run(run).model, expected)
    assert row["scores"]["toy"]["seeds"] == 2 and main(["report", f"{url}/sweep"]) == 0
    assert "Resuming from step 4" in train_here(*begun, f"run_dir={url}/second", "steps=5")
