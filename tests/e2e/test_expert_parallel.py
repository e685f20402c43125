"""A whole run whose experts are divided among two ranks."""

import pytest

from rl.runs.folder import RunFolder
from rl.trainer.extraction import extract
from tests.integration.engine.test_engine import TOLERANCE
from tests.integration.workflows.test_recent_families import SYNCHRONOUS, assert_engine_followed, exported, gap_at
from tests.support import models
from tests.support.runs import train, train_here


@pytest.mark.long
def test_it_trains_with_replay_and_a_reference_and_resumes_on_one_rank(project):
    models.save(project / "model", "qwen3_moe")
    settings = [*SYNCHRONOUS, "learner.replay_routing=true", "algorithm.kl=0.01"]
    train(project, *settings, "learner.ranks=2", "learner.expert_parallel=2", "steps=2")
    after_two, run = exported(project, is_adapter=False), RunFolder(project / "run")
    train_here(*settings, "steps=3")
    extract(run, 2, project / "from checkpoint", merged=True)
    assert_engine_followed(project, 3, TOLERANCE)
    for model in (after_two, models.load(project / "from checkpoint")):
        assert gap_at(run.path, 3, model) < TOLERANCE
