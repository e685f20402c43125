"""Sweeps over values and seeds."""

import csv
import json
import shutil
import signal
from statistics import fmean

import pytest

import rl
from rl.cli import main
from rl.core.errors import UserError
from rl.runs.analysis.statistics import student_interval
from rl.workflows.loading import load_training
from rl.workflows.sweep_grid import read_axes, settings_of
from tests.support import helpers
from tests.support.runs import BIN, Started, rows, train_here

SMALL = ("runtime=local", "steps=1", "eval.tasks=4", "algorithm.group_size=4")


@pytest.mark.parametrize(
    ("listed", "values"),
    [
        ("1e-5, 2e-5", ["1e-5", "2e-5"]),
        ("[0.9,0.99],[0.9,0.999]", ["[0.9,0.99]", "[0.9,0.999]"]),
        ("null,{rank: 8, targets: [a, b]}", ["null", "{rank: 8, targets: [a, b]}"]),
        ("""'a, it''s, b',"c \\", d",it's""", ["'a, it''s, b'", '"c \\", d"', "it's"]),
        ("org/a,org-a,../a@2,s3://b/r?region=x@2", ["org/a", "org-a", "../a@2", "s3://b/r?region=x@2"]),
        (f"{'x' * 300}a,a{'x' * 300},b{'x' * 300}", [f"{'x' * 300}a", f"a{'x' * 300}", f"b{'x' * 300}"]),
    ],
)
def test_each_value_is_kept_whole_and_gets_a_folder_of_its_own(listed, values):
    settings = settings_of(read_axes([f"key={listed}"]))
    assert [setting.values[0].override for setting in settings] == [f"key={value}" for value in values]
    folders = {setting.folder(0) for setting in settings}
    assert len(folders) == len(values) and all(len(name) < 150 and "/" not in name for name in folders)


def test_options_apply_to_each_plugin_that_is_varied(project):
    for setting in settings_of(read_axes(["algorithm.kl=0.5", "algorithm.use=grpo,dapo"])):
        recipe = load_training("recipe.yaml", setting.over(["algorithm.entropy=0.25"]))
        assert (recipe.algorithm.kl.value, recipe.algorithm.entropy.value) == (0.5, 0.25)
        assert recipe.algorithm.use == setting.values[1].text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--vary", "learner.lrr=1,2"], "Did you mean lr?"),
        (["--vary", "algorithm.use=grpo,dpao"], "With algorithm.use=dpao:"),
        (["--vary", "envs.toy.prompt={question},{problem}"], "With envs.toy.prompt={problem}:"),
        (["--vary", "learner.ranks=1,2"], "With learner.ranks=2:"),
        (["--vary", "learner.lr=1e-5,0.00001"], "would share a folder"),
        (["--vary", "learner.lr=1,"], "is empty"),
        (["--vary", "learner.betas=[0.9,0.99"], "never closed"),
        (["--vary", "learner.lr"], "give a key and its values"),
        (["--vary", "run_dir=a,b"], "cannot be varied"),
        (["--vary", "frozen.judge.api_key=hunter2hunter2,other"], "holds a secret"),
        (["--vary", "seed=1,2", "--seeds", "2"], "Use one of them"),
        (["--seeds", "0"], "--seeds is 0"),
        (["rollout.backend=vllm"], "vLLM"),
    ],
)
def test_a_wrong_sweep_is_refused_before_anything_is_written(project, capsys, arguments, words):
    assert main(["sweep", "recipe.yaml", *SMALL, *arguments]) == 2
    assert words in capsys.readouterr().err and not (project / "run").exists()


@pytest.mark.long
def test_a_sweep_survives_a_failure_and_ctrl_c_and_ends_in_one_table(project, capsys):
    helpers.write(
        project / "moody.py",
        """
        import os, signal, rl
        from pathlib import Path

        def loss(tokens, *, scale: float):
            is_training = tokens.logprobs.shape != (2, 3)  # And not the check before it.
            if is_training and scale == 1 and Path("broken").exists():
                raise ValueError("planted")
            return -scale * tokens.advantages * tokens.logprobs

        class Interrupt(rl.Callback):
            def checkpoint(self, step, path):
                os.kill(os.getpid(), signal.SIGINT)
        """,
    )
    fixed = (*SMALL, "algorithm.loss.use=moody.py:loss", "supervision.max_restarts=0")
    command = ["sweep", "recipe.yaml", *fixed, "--vary", "algorithm.loss.scale=1,2"]
    (project / "broken").touch()
    assert main(command) == 1
    shown = capsys.readouterr().out
    assert "1 failed" in shown and "1 finished" in shown and "planted" in shown.rpartition("seed=0 failed:")[2]

    # At the last checkpoint, a signal comes too late to stop its own run.
    (project / "broken").unlink()
    assert main([*command, "eval.tasks=0", "run_dir=unscored", "callbacks.stop.use=moody.py:Interrupt"]) == 1
    first, second = json.loads((project / "unscored/sweep.json").read_text())["settings"]
    assert [first["runs"][0]["status"], second["runs"][0]["status"]] == ["finished", "waiting"]
    assert first["scores"]["training reward"]["mean"] == rl.load_run(first["runs"][0]["path"]).metrics[-1]["reward"]

    kept = project / "run/algorithm.loss.scale=2_seed=0/run.json"
    before = kept.read_text()
    table = rl.sweep("recipe.yaml", *fixed, vary={"algorithm.loss.scale": [1, 2]}, seeds=2)
    assert kept.read_text() == before
    for row, line in zip(table, csv.DictReader((project / "run/sweep.csv").open()), strict=True):
        runs = [rl.load_run(run["path"]) for run in row["runs"]]
        assert [run.recipe["seed"] for run in runs] == [0, 1]
        assert {str(run.recipe["algorithm"]["loss"]["scale"]) for run in runs} == {line["algorithm.loss.scale"]}
        scores = [run.evals[-1]["score"] for run in runs]
        assert float(line["toy"]) == row["scores"]["toy"]["mean"] == fmean(scores)
        assert (float(line["toy ci_low"]), float(line["toy ci_high"])) == student_interval(scores, 0, 1)

    with pytest.raises(UserError, match=r"began under another recipe:\n  learner\.lr"):
        rl.sweep("recipe.yaml", *fixed, "learner.lr=1", vary={"algorithm.loss.scale": [1, 2]})
    assert "would be overwritten" in train_here(status=2)
    assert main(["report", "run"]) == 0
    assert (project / "run/report.html").read_text().count('"name":"algorithm.loss.scale=') == 4


@pytest.mark.long
def test_a_sweep_of_branches_shares_one_ray_cluster_and_resumes(project):
    fixed = ("eval.tasks=4", "checkpoint.every=2", "deterministic=true")
    train_here(*fixed)
    command = [BIN / "rl", "sweep", "recipe.yaml", *fixed, "branch=run@2", "run_dir=s", "--vary", "learner.lr=3e-3,0"]
    with Started(command, project) as first:
        first.until(lambda: "step 3/4" in first.output)
        first.process.send_signal(signal.SIGINT)
        assert first.process.wait(120) == 1 and "1 waiting" in first.output and not first.processes()
    expected = [row["reward"] for row in rows(project / "run", "metrics")]
    shutil.rmtree(project / "run")
    with Started(command, project) as second:
        assert second.process.wait(300) == 0, second.output
        assert second.output.count("Starting Ray") == 1 and not second.processes()
    assert [row["reward"] for row in rows(project / "s/learner.lr=0.003_seed=0", "metrics")] == expected
    assert [row["lr"] for row in rows(project / "s/learner.lr=0_seed=0", "metrics")] == [3e-3, 3e-3, 0, 0]
