"""The command that checks a GPU, and the checks of a machine at set-up."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.helpers import ROOT, write

ABSENT = ("ray", "vllm", "deepspeed", "omegaconf", "pydantic", "zmq", "zstandard", "blake3", "xxhash")
NEEDS_MORE = {"deepspeed", "speed-deepspeed", "vllm", "vllm-fp8"}


def gpu_check(out, *parts, env=None):
    command = [sys.executable, "-m", "benchmarks.gpu_check", *parts, "--out", str(out)]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=580)
    return done, {path.stem: json.loads(path.read_text())["status"] for path in out.glob("*.json")}


def without(folder, modules):
    write(folder / "sitecustomize.py", f"import sys; sys.modules.update(dict.fromkeys({modules!r}))")
    return os.environ | {"PYTHONPATH": str(folder)}


def test_it_passes_with_only_torch_transformers_and_peft(tmp_path):
    done, statuses = gpu_check(tmp_path / "out", env=without(tmp_path, ABSENT))
    assert done.returncode == 0, done.stdout + done.stderr
    assert {part for part, status in statuses.items() if status != "ok"} == NEEDS_MORE and len(statuses) == 19
    assert "There is no GPU" in done.stdout and "tokens/s  MFU" in done.stdout and "(estimate" in done.stdout


@pytest.mark.long
def test_it_adds_deepspeed_and_vllm_where_they_are_installed(tmp_path):
    from tests.integration.engine.test_engine import needs_vllm

    parts = ["deepspeed", "speed-deepspeed", *["vllm"] * (not needs_vllm.args[0])]
    done, statuses = gpu_check(tmp_path, *parts)
    assert done.returncode == 0 and statuses == dict.fromkeys(parts, "ok"), done.stdout + done.stderr


def test_a_part_that_crashes_fails_the_command_and_loses_no_result_before_it(tmp_path):
    write(tmp_path / "transformers.py", "import os; os.abort()")
    done, statuses = gpu_check(tmp_path / "out", "deltas", "engine", env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert (done.returncode, statuses) == (1, {"deltas": "ok", "engine": "FAILED"}) and "status -6" in done.stdout


@pytest.mark.parametrize(
    ("driver", "settings", "cause"),
    [
        ("550.54.15", {}, "driver is 550.54.15"),
        ("580.65.06", {"CC": "/no/such/cc"}, "/no/such/cc cannot compile"),
        ("580.65.06", {"CC": "true"}, None),
        ("550.54.15", {"GPU_CHECKS": "off"}, None),
    ],
)
def test_set_up_checks_the_driver_and_the_compiler_before_it_installs(tmp_path, driver, settings, cause):
    (tmp_path / "launch").mkdir()
    shutil.copy(ROOT / "launch/setup.sh", tmp_path / "launch")
    programs = {
        "bin/nvidia-smi": f'[ "$1" = -L ] && echo "GPU 0: a card" || echo {driver}',
        ".venv/bin/pip": "",
        ".venv/bin/python": "touch installed",
    }
    for name, script in programs.items():
        write(tmp_path / name, f"#!/bin/sh\n{script}\n").chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "PYTHON": sys.executable, "DEVICE": ""}
    done = subprocess.run(["sh", "launch/setup.sh"], cwd=tmp_path, env=env | settings, capture_output=True, text=True)
    assert (done.returncode, (tmp_path / "installed").exists()) == ((2, False) if cause else (0, True)), done.stderr
    assert (cause or "") in done.stderr


def test_tests_see_no_gpu_unless_they_are_asked_to():
    show = [sys.executable, "-c", "import os, tests; print(repr(os.environ['CUDA_VISIBLE_DEVICES']))"]
    for device, seen in (("cpu", "''"), ("cuda", "'0'")):
        env = os.environ | {"CUDA_VISIBLE_DEVICES": "0", "RL_TEST_DEVICE": device}
        assert subprocess.check_output(show, cwd=ROOT, env=env, text=True).strip() == seen
