"""The files in launch/, each against its own schema or linter; and what `rl submit` ships."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from rl.cli import main
from rl.config.load import read_job, read_layers
from rl.core.errors import UserError
from rl.workflows.bundle import bundle
from rl.workflows.loading import load_recipe
from tests.support.helpers import ROOT, write
from tests.support.monitoring import MONITORING
from tests.support.runs import free_port

LAUNCH = ROOT / "launch"


def lint(program, *arguments, **options):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    done = subprocess.run([program, *arguments], capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_cluster_file_fits_rays_schema():
    validate_config(prepare_config(yaml.safe_load((LAUNCH / "ray-cluster.yaml").read_text())))


def test_the_kuberay_job_names_the_ray_that_is_pinned():
    job = yaml.safe_load((LAUNCH / "kuberay-job.yaml").read_text())
    assert f"ray=={job['spec']['rayClusterSpec']['rayVersion']}" in (LAUNCH / "requirements/gpu.txt").read_text()


def test_scripts_pass_shellcheck():
    lint("shellcheck", *LAUNCH.rglob("*.sh"), *ROOT.glob("benchmarks/*.sh"), ROOT / ".ci/run")


def test_compose_mounts_files_that_exist():
    for name in re.findall(r"- \./([^:]+):", (MONITORING / "compose.yaml").read_text()):
        assert (MONITORING / name).is_file()
    lint("promtool", "check", "config", MONITORING / "prometheus.yml")


# For each alert: its labels, series that must fire it within half an hour, and like ones that must not.
GRADER = {"env": "e", "grader": "g"}
CALLS, ERRORS = 'rl_grader_calls_total{env="e",grader="g",', 'rl_grader_errors_total{env="e",grader="g",cause="reply",'
PROGRESS, DURATION = "rl_last_progress_timestamp_seconds{", "rl_step_duration_seconds{"
CASES = {
    "RunDown": ({"job": "inflight"}, {'up{job="inflight",': "1 0x30"}, {'up{job="inflight",': "1 0 1x29"}),
    "RunStalled": ({}, {PROGRESS: "60x30", DURATION: "20x30"}, {PROGRESS: "60x30", DURATION: "600x30"}),
    "WeightMismatch": ({}, {"rl_weight_mismatches_total{": "0x25 1x5"}, {"rl_weight_mismatches_total{": "0 1x29"}),
    "GradersFailing": (GRADER, {CALLS: "0+100x30", ERRORS: "0+20x30"}, {CALLS: "0+100x30", ERRORS: "0+5x30"}),
    "LearningStopped": ({}, {"rl_serve_learning{": "1x25 0x5"}, {"rl_serve_learning{": "1x30"}),
    "RewardGamed": ({"kind": "k"}, {'rl_alarm{kind="k",': "0x25 1x5"}, {'rl_alarm{kind="k",': "1x25 0x5"}),
}


def test_each_alert_fires_and_says_what_to_do(tmp_path):
    tests = []
    for rule in yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"][0]["rules"]:
        labels, sick, well = CASES[rule["alert"]]
        labels = {"run": "sick", **labels, **rule["labels"]}
        texts = {
            key: re.sub(r"{{ \$labels.(\w+) }}", lambda name, labels=labels: labels[name[1]], text)
            for key, text in rule["annotations"].items()
        }
        assert "sick" in texts["summary"] and texts["description"]
        runs = {"sick": sick, "well": well}
        series = [{"series": f'{s}run="{run}"}}', "values": v} for run in runs for s, v in runs[run].items()]
        expected = [{"exp_labels": labels, "exp_annotations": texts}]
        check = {"eval_time": "30m", "alertname": rule["alert"], "exp_alerts": expected}
        tests.append({"interval": "1m", "input_series": series, "alert_rule_test": [check]})
    assert len(tests) == len(CASES)
    write(tmp_path / "test.yml", yaml.safe_dump({"rule_files": [str(MONITORING / "alerts.yml")], "tests": tests}))
    lint("promtool", "test", "rules", tmp_path / "test.yml")


def shipped(*overrides):
    layers = read_layers("recipe.yaml", overrides)
    return bundle(layers, read_job(layers.interpolated()), set())


def test_a_job_gets_its_sources_and_what_its_recipe_names_but_no_runs_or_stray_files(project, tiny):
    for name in (".env", "notes.txt", "runs/old/run.json", "runs/old/model/code.py", "words/a.txt", "own-1-any.whl"):
        write(project / name, "")
    write(project / "needs.txt", "# Ours\r\nregex>=2024  # Why\r\n\r\n")
    found = shipped("job={files: words, pip: [needs.txt, own-1-any.whl, nltk]}", "rollout.stop=['.', /]")
    sources = {"recipe.yaml", "my_graders.py", "envs/__init__.py"}
    assert set(map(str, found.files)) == sources | {"train.jsonl", "test.jsonl", "words/a.txt", "own-1-any.whl"}
    assert found.pip == ["regex>=2024", "${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}/own-1-any.whl", "nltk"]
    assert found.elsewhere == {str(tiny)}
    with pytest.raises(UserError, match="outside the working folder"):
        shipped(f"model=../{tiny.name}")


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("steps=1", "cannot be used"),
        ("job.secrets=NOT_SET_ANYWHERE", "NOT_SET_ANYWHERE is not set"),
        ("job.files=gone", "gone does not exist"),
        ("frozen.j.api_key=sk-0123456789abcdef", "An override holds a key"),
    ],
)
def test_submit_refuses_early(project, capsys, override, said):
    assert main(["submit", "recipe.yaml", override, "--address", f"127.0.0.1:{free_port()}"]) == 2
    assert said in capsys.readouterr().err


def test_in_a_job_nothing_is_written_to_the_working_folder(project, monkeypatch):
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", json.dumps({"runtime_env": {"working_dir": "gcs://a.zip"}}))
    monkeypatch.setenv("RL_HOME", "relative")
    assert load_recipe("recipe.yaml").run_dir == str(Path.home() / "inflight/relative/run")
    with pytest.raises(UserError, match="which Ray deletes"):
        load_recipe("recipe.yaml", [f"run_dir={project}/run"])
