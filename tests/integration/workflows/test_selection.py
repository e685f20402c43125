"""Intervals, `rl eval` on several subjects, and `rl select`."""

import json
import shutil

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file

from rl.cli import main
from rl.runs.analysis.statistics import interval
from rl.runs.folder import RunFolder
from tests.support import models
from tests.support.endpoints import endpoint
from tests.support.helpers import write
from tests.support.pages import add_evaluation, made_run
from tests.support.simulated import SETTINGS, coverage, winners


@pytest.mark.parametrize("setting", SETTINGS)
def test_intervals_cover_and_equal_steps_rarely_have_a_winner(setting):
    means, differences = coverage(setting, 600)
    assert 0.925 < means < 0.98 and differences > 0.925
    assert winners(setting, [0, 0], 300).sum() < 0.07 and winners(setting, [0] * 5, 100).sum() < 0.03


@pytest.mark.parametrize("outcomes", [(0.1, 1.1), (-1, 1), (0.9999999999999999, 1)])
def test_intervals_cover_rewards_of_two_values_of_which_one_is_rare(outcomes):
    draws = np.random.default_rng(0).choice(outcomes, (1000, 30), p=(0.95, 0.05)).tolist()
    truth = 0.95 * outcomes[0] + 0.05 * outcomes[1]
    assert sum(low <= truth <= high for low, high in map(interval, draws)) > 925


def test_a_step_that_is_better_wins():
    assert winners(SETTINGS[4], [0, 0.2, 0, 0], 50)[1] > 0.9


def solved(count):
    return [float(task < count) for task in range(100)]


@pytest.fixture
def run(tmp_path, tiny):
    """Step 4 is the best at maths but forgot how to chat, step 3 is wordy, and step 5 was not kept."""
    run = made_run(tmp_path / "run", 5, 0)
    for step, maths, chat in [(0, 10, 80), (1, 30, 80), (2, 58, 79), (3, 60, 80), (4, 95, 60), (5, 96, 80)]:
        add_evaluation(run, step, {"maths": solved(maths), "chat": solved(chat)}, tokens=50 if step == 3 else 8)
        if 0 < step < 5:
            write(shutil.copytree(tiny, run.evaluated(step)) / "which", str(step))
    return run


@pytest.mark.parametrize(
    ("flags", "step", "said"),
    [
        ("--objective maths", 4, "Step 4 is the winner"),
        ("--max-regression 0.05", 3, "cannot be told apart from step 2."),
        ("--max-regression chat=0.05 --max-tokens 20", 2, "Step 2 is the winner"),
        ("--max-regression 0 --max-tokens 20", 1, "the only one"),
        ("--objective chat", 3, "not clearly better than the untrained"),
    ],
)
def test_select_keeps_to_its_limits_and_says_how_sure_it_is(run, capsys, flags, step, said):
    assert main(["select", str(run.path), *flags.split()]) == 0
    folder, output = run.path / "selected", capsys.readouterr().out
    card = (folder / "README.md").read_text()
    assert (
        (folder / "which").read_text() == str(step) == str(json.loads((folder / "selection.json").read_text())["step"])
    )
    assert said in output and said in card and ("Step 5 scored higher" in output) == (flags != "--objective chat")
    assert yaml.safe_load(card.split("---")[1])["library_name"] == "transformers" and "/project" not in card
    assert main(["select", str(run.path)]) == 0
    assert main(["select", str(write(folder / "LICENSE", "").parent.parent)]) == 2 and (folder / "LICENSE").exists()


@pytest.mark.parametrize(
    ("flags", "status", "said"),
    [
        ("--objective math", 2, "Did you mean maths?"),
        ("--max-regression chat=5%", 2, "not a number"),
        ("--to ..", 2, "not from an earlier selection"),
        ("--max-tokens 1", 1, "No trained step is both kept and within the limits"),
    ],
)
def test_select_explains_what_it_cannot_do(run, capsys, monkeypatch, flags, status, said):
    monkeypatch.chdir(run.path)
    assert main(["select", ".", *flags.split()]) == status and said in capsys.readouterr().err
    assert not (run.path / "selected").exists()


def test_select_exports_a_checkpoint_as_a_model(stored):
    add_evaluation(RunFolder(stored), 2, {"toy": solved(50)})
    assert main(["select", str(stored)]) == 0
    saved = load_file(stored / "checkpoints/step-000002/learner/weights-000-000.safetensors")
    exported = dict(models.load(stored / "selected").named_parameters())
    assert len(exported) == len(saved)
    assert all(torch.equal(tensor.cpu(), saved[f"policy.model.{name}"]) for name, tensor in exported.items())


def test_eval_compares_a_checkpoint_with_the_start(stored, capsys):
    assert main(["eval", "recipe.yaml", "--model", "stored@3"]) == 2 and "of steps 2." in capsys.readouterr().err
    assert main(["eval", "recipe.yaml", "eval.samples=4", "--model", "stored@0", "--model", "stored"]) == 0
    output = capsys.readouterr().out
    assert all(text in output for text in ("toy, stored@2: 0.", "against stored@0: ", "pass@4", "tokens an episode"))


def test_eval_pairs_variants_with_and_without_skill_files(project, capsys):
    (project / "skills").mkdir()
    (project / "skills/echo.md").write_bytes("\ufeffRepeat the {number}.\r\n".encode())

    def answer(body):
        skilled = body["messages"][0] == {"role": "system", "content": "Repeat the {number}."}
        return body["messages"][-1]["content"].split()[-1] if skilled else "50"

    with endpoint(answer) as (url, _):
        variants = ["--variant", "skills", "envs.toy.skills=skills", "--variant", "polite", "envs.toy.system=Be polite"]
        assert main(["eval", "recipe.yaml", "envs.toy.graders.digits=exact", "--url", url, "--json", *variants]) == 0
    plain, skills, polite = map(json.loads, capsys.readouterr().out.splitlines())
    assert (plain["subject"], skills["subject"], skills["score"]) == ("recipe", "skills", 1)
    assert skills["difference"]["mean"] == pytest.approx(11 / 12) and skills["difference"]["ci_low"] > 0
    assert polite["difference"]["p"] == 1 and polite["difference"]["ci_high"] > 0.1
