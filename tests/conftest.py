import os
import shutil

import pytest
import torch
from hypothesis import settings

from rl.weights.publisher import Publisher
from tests import DEVICE
from tests.support import helpers, models

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

for name in ("RAY_ADDRESS", "RL_HOME"):
    os.environ.pop(name, None)
os.environ.update(GLOO_SOCKET_IFNAME="lo", TOKENIZERS_PARALLELISM="false", OMP_NUM_THREADS="1")
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112  Or the test beside a cluster would starve its actors.


def pytest_sessionstart():
    if DEVICE == "cuda" and not torch.cuda.is_available():
        pytest.exit("torch finds no GPU here. `make test` runs the same tests on the CPU.", 2)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a two-layer Llama with a tied head, dropout and a misleading generation config."""
    return models.save(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def publisher():
    publisher = Publisher("127.0.0.1", helpers.SECRET)
    yield publisher
    publisher.close()


@pytest.fixture
def project(tmp_path, tiny, monkeypatch):
    """A user's folder, as the working directory: a recipe, data, a grader file and an `envs` package."""
    monkeypatch.chdir(tmp_path)
    helpers.write_rows(tmp_path / "train.jsonl", [{"question": f"What is {n}?", "answer": n} for n in range(20)])
    helpers.write_rows(tmp_path / "test.jsonl", [{"question": f"Guess {n}", "answer": n} for n in range(50, 62)])
    helpers.write(tmp_path / "envs" / "__init__.py", "raise RuntimeError('the envs of the user were imported')")
    helpers.write(
        tmp_path / "my_graders.py",
        """
        import rl

        @rl.grader
        def digits(episode: rl.Episode, *, scale: float = 1.0) -> float:
            text = episode.completion
            return scale * sum(character.isdigit() for character in text) / max(1, len(text))
        """,
    )
    helpers.write(
        tmp_path / "recipe.yaml",
        f"""
        model: {tiny}
        run_dir: run
        steps: 4
        envs:
          toy:
            use: dataset
            train: train.jsonl
            eval: test.jsonl
            prompt: "{{question}}"
            graders:
              digits: {{use: "my_graders.py:digits"}}
        algorithm: {{use: grpo, group_size: 8, groups_per_step: 2}}
        rollout: {{backend: transformers, max_new_tokens: 8, threads: 1}}
        learner: {{lr: 3e-3, threads: 1}}
        """,
    )
    return tmp_path


@pytest.fixture
def stored(project):
    """A run in format 1 with five steps and a checkpoint of the second, as a kill would leave it."""
    shutil.copytree(helpers.ROOT / "tests/compat/stored/format-1", project / "stored")
    config = project / "stored/config.yaml"
    config.write_text(config.read_text().replace("/project", str(project)))
    models.save(project / "small", **models.SMALL)
    return project / "stored"
