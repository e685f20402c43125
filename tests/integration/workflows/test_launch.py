"""The files in launch/, each against its own schema or linter; and what `rl submit` ships."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.runtime_env import RuntimeEnv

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


def read(name):
    return yaml.safe_load((LAUNCH / name).read_text())


def test_the_cluster_file_fits_rays_schema():
    cluster = read("ray-cluster.yaml")
    validate_config(prepare_config(cluster))
    with pytest.raises(jsonschema.ValidationError, match="head_start_commands"):
        validate_config(prepare_config(cluster | {"head_start_commands": []}))


def test_the_kuberay_job_names_the_ray_that_is_pinned():
    version = read("kuberay-job.yaml")["spec"]["rayClusterSpec"]["rayVersion"]
    assert f"ray=={version}" in (LAUNCH / "requirements/gpu.txt").read_text()


def test_the_kuberay_jobs_pods_fit_kubernetes_schema():
    def validate(template):
        kubernetes_validate.validate({"apiVersion": "v1", "kind": "Pod", **template}, "1.37", strict=True)

    cluster = read("kuberay-job.yaml")["spec"]["rayClusterSpec"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        validate(group["template"])
    group["template"]["spec"]["containers"][0]["volumeMount"] = []
    with pytest.raises(kubernetes_validate.ValidationError, match="volumeMount"):
        validate(group["template"])


def test_ray_reads_the_kuberay_job_and_finds_the_gpus_that_its_recipe_needs():
    job = read("kuberay-job.yaml")["spec"]
    assert RuntimeEnv(**yaml.safe_load(job["runtimeEnvYAML"])).env_vars()
    cluster = {"metadata": {"name": "inflight", "namespace": "default"}, "spec": job["rayClusterSpec"]}
    nodes = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"].values()
    gpus = sum(node["resources"].get("GPU", 0) * node["min_workers"] for node in nodes)
    recipe = load_recipe(job["entrypoint"].removeprefix("rl train "))
    assert gpus == recipe.learner.ranks + recipe.rollout.engines * recipe.rollout.tensor_parallel


def test_scripts_pass_shellcheck():
    lint("shellcheck", *LAUNCH.rglob("*.sh"), *ROOT.glob("benchmarks/*.sh"), ROOT / ".ci/run")


def test_compose_mounts_files_that_exist():
    for name in re.findall(r"- \./([^:]+):", (MONITORING / "compose.yaml").read_text()):
        assert (MONITORING / name).is_file()
    lint("promtool", "check", "config", MONITORING / "prometheus.yml")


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
