"""Runs that the last release began go on, and seeded runs give the losses that it gave.

That release ran the recipes in `project/` on Ray. `stored/466f00b` holds three of them as SIGKILL left them, in their
fourth step. `losses.json` holds the figures of all of them, run to the end.
"""

import json
import shutil
from pathlib import Path

import pytest

import rl
from rl.runs.folder import RunFolder
from tests.support import models
from tests.support.runs import assert_accounted

HERE = Path(__file__).parent
RECORDED = json.loads((HERE / "losses.json").read_text())


@pytest.fixture
def released(tmp_path, monkeypatch):
    shutil.copytree(HERE / "project", tmp_path, dirs_exist_ok=True)
    models.save(tmp_path / "small", **models.SMALL)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def restore(name, project):
    shutil.copytree(HERE / "stored" / "466f00b" / name, project / name)
    for path in (project / name).rglob("config.yaml"):
        path.write_text(path.read_text().replace("/project", str(project)))


def assert_as_recorded(run, project):
    for own in run.stages.values() or [run]:
        figures = {key: [row.get(key) for row in own.metrics] for key in ("loss", "grad_norm", "reward")}
        figures["score"] = [row["score"] for row in own.evals]
        name = str(own.path.relative_to(project))
        for key, values in RECORDED[name].items():
            # Processors round differently, and so may a faster kernel.
            expected = [None if value is None else pytest.approx(value, rel=1e-3, abs=1e-5) for value in values]
            assert figures[key] == expected, (name, key)


@pytest.mark.parametrize("name", ["rl", "lora", "seeded"])
def test_a_seeded_run_gives_the_losses_of_the_release(released, name):
    assert_as_recorded(rl.train(f"{name}.yaml", "runtime=local"), released)


@pytest.mark.parametrize("name", ["rl", "lora"])
def test_an_unfinished_run_resumes_and_ends_as_it_would_have(released, name, capsys):
    restore(name, released)
    before = rl.load_run(name)
    assert (before.status, len(before.metrics), len(list(before.episodes()))) == ("running", 3, 24)
    kept = before.metrics[:2]
    run = rl.train(f"{name}.yaml", "runtime=local")
    assert "Resuming from step 2\n  changed runtime: 'ray' -> 'local'\n[" in capsys.readouterr().out
    assert run.metrics[:2] == kept and len(assert_accounted(run.path, 6)) == 12
    assert_as_recorded(run, released)


def test_a_pipeline_keeps_its_constitution_stage_and_resumes_its_last(released, capsys):
    restore("pipeline", released)
    data = (released / "pipeline/stages/revise/data/sft.jsonl").read_bytes()
    run = rl.train("pipeline.yaml", "runtime=local")
    output = capsys.readouterr().out
    assert output.count("It has already finished.") == 2 and "Resuming from step 2" in output, output
    assert (released / "pipeline/stages/revise/data/sft.jsonl").read_bytes() == data
    assert_as_recorded(run, released)


def test_stages_whose_rows_now_give_other_tokens_are_kept_and_resume(released, capsys):
    """Under some templates the release trained other tokens, and so recorded other fingerprints."""
    restore("pipeline", released)
    stages = [RunFolder(released / "pipeline/stages" / name) for name in ("imitate", "tune")]
    for stage in stages:
        stage.update_info(
            data={key: "other" if key.startswith("stages.") else was for key, was in stage.info()["data"].items()}
        )
    rl.train("pipeline.yaml", "runtime=local")
    output = capsys.readouterr().out
    assert output.count("It has already finished.") == 2 and "Resuming from step 2" in output, output
    assert "An earlier release made other tokens" in output

    stages[0].update_info(data={"stages.imitate": "edited"})
    rl.train("pipeline.yaml", "runtime=local")
    assert "because its data has changed" in capsys.readouterr().out


def test_a_constitution_stage_writes_the_data_that_the_release_wrote(released):
    run = rl.train("pipeline.yaml", "runtime=local", "stages={imitate: null, tune: null}")
    stored = HERE / "stored/466f00b/pipeline/stages/revise/data/sft.jsonl"
    assert (run.path / "data/sft.jsonl").read_text() == stored.read_text()


def test_the_environment_that_a_stored_constitution_stage_names_still_loads(released):
    restore("pipeline", released)
    (env,) = rl.load_run("pipeline").stages["revise"].recipe["envs"].values()
    assert issubclass(rl.load_function(env["use"]), rl.Env)


def test_a_stored_run_opens(stored):
    run = RunFolder(stored)
    assert run.info()["format"] == 1 and run.recipe()["steps"] == 5
    assert len(assert_accounted(stored, 5)) == 10 and run.rows("evals")[0]["n"] == 12
    assert run.checkpoints.latest(pytest.fail).state()["source"]["ledger"]["open"]
