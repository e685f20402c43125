"""Driving real runs and real Ray clusters from outside, as a user does."""

import os
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from rl.orchestrator.cluster import loopback_environment
from rl.runs.files import read_lines

BIN = Path(sys.executable).parent


def rows(run, name):
    return list(read_lines(run / f"{name}.jsonl"))


def wait_for(condition, timeout_s=240):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


class Started:
    """A command whose descendants carry a mark, so that they can be found even as orphans."""

    def __init__(self, command, cwd, env=None):
        self.mark = uuid.uuid4().hex
        self._log = Path(cwd) / f"output-{self.mark}.txt"
        variables = {**(env or os.environ), "TEST_MARK": self.mark, "SPT_NOENV": "1"}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, command)),
                cwd=cwd,
                env=variables,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def output(self):
        return self._log.read_text()

    def until(self, condition):
        def met():
            running = self.process.poll() is None
            result = condition()
            assert result or running, self.output
            return result

        return wait_for(met)

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TEST_MARK") == self.mark:
                    found.append(process)
        return found

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait(30)


def start_training(cwd, *overrides, env=None):
    return Started([BIN / "rl", "train", "recipe.yaml", *overrides], cwd, env)


def train(cwd, *overrides, status=0, env=None):
    with start_training(cwd, *overrides, env=env) as run:
        assert run.process.wait(400) == status, run.output
        assert not run.processes()
        return run.output


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def ray_head(*options):
    """A head on loopback, with a home of its own. Gives the variables that its clients need."""
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as home:
        port, dashboard = free_port(), free_port()
        env = {**os.environ, "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))}
        env |= loopback_environment(Path(home)) | {"PATH": f"{BIN}:{os.environ['PATH']}"}
        command = [
            *(BIN / "ray", "start", "--head", "--block", "--node-ip-address=127.0.0.1", f"--port={port}"),
            *(
                f"--dashboard-port={dashboard}",
                "--dashboard-agent-listen-port=0",
                f"--ray-client-server-port={free_port()}",
            ),
            *(f"--temp-dir={home}", "--object-store-memory=200000000", "--disable-usage-stats", *options),
        ]
        with Started(command, home, env) as head:
            head.until(lambda: "Ray runtime started" in head.output)
            yield env | {
                "RAY_ADDRESS": f"127.0.0.1:{port}",
                "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{dashboard}",
            }
