"""Driving real runs and real Ray clusters from outside, as a user does."""

import io
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path

import psutil

from rl.cli import main
from rl.orchestrator.runtime.ray.cluster import loopback_environment
from rl.runs.storage.files import read_lines

BIN, ROOT = Path(sys.executable).parent, Path(__file__).parents[2]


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


def start_planted(cwd, plan, *overrides):
    (cwd / "plants").mkdir(exist_ok=True)
    variables = {"TEST_PLAN": json.dumps(plan), "TEST_PLANTS": str(cwd / "plants"), "PYTHONPATH": str(ROOT)}
    return Started(
        [sys.executable, "-c", "from tests.support.planted import main; main()", *overrides],
        cwd,
        os.environ | variables,
    )


def events(run, kind):
    return [event for event in rows(run, "events") if event["kind"] == kind]


def strike(run, actor, number=signal.SIGKILL):
    os.kill(next(event["pid"] for event in reversed(events(run, "start")) if event["actor"] == actor), number)


def episodes_of(run, step):
    return list(read_lines(run / "episodes" / f"step-{step:06d}.jsonl.gz"))


def token_metrics_of(run, step):
    return list(read_lines(run / "token_metrics" / f"step-{step:06d}.jsonl.gz"))


def assert_accounted(run, steps, tasks=20):
    """Each step is there once. So is each draw, and none was skipped. Each evaluation is of its step's version."""
    assert [row["step"] for row in rows(run, "metrics")] == list(range(1, steps + 1))
    ledger = rows(run, "ledger")
    assert len({(line["task"], line["epoch"]) for line in ledger}) == len(ledger)
    assert all((line["outcome"], bool(line["reason"])) in (("trained", False), ("dropped", True)) for line in ledger)
    epochs = Counter(line["epoch"] for line in ledger)
    assert [epochs[epoch] for epoch in range(len(ledger) // tasks)] == [tasks] * (len(ledger) // tasks)
    for step in range(1, steps + 1):
        trained = {(e["task"], e["epoch"]) for e in episodes_of(run, step) if not e["dropped"]}
        assert trained == {(x["task"], x["epoch"]) for x in ledger if x["step"] == step and x["outcome"] == "trained"}
    step_of = {row["version"]: row["step"] for row in rows(run, "versions")}
    for step in {row["step"] for row in rows(run, "evals")}:
        episodes = read_lines(run / "eval_episodes" / f"step-{step:06d}.jsonl.gz")
        versions = {version for episode in episodes for call in episode["calls"] for version in call["versions"]}
        assert [step_of[version] for version in versions] == [step]
    return ledger


def train(cwd, *overrides, status=0, env=None):
    with start_training(cwd, *overrides, env=env) as run:
        assert run.process.wait(400) == status, run.output
        assert not run.processes()
        return run.output


def train_here(*overrides, status=0):
    """`rl train recipe.yaml` under the local runtime, in the test's own process and working folder."""
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(output):
        ended = main(["train", "recipe.yaml", "runtime=local", *overrides])
    assert ended == status, output.getvalue()
    return output.getvalue()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def ray_head(*options, **variables):
    """A head on loopback, with a home of its own. Gives the variables that its clients need."""
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as home:
        port, dashboard = free_port(), free_port()
        env = {**os.environ, "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))}
        env |= loopback_environment(Path(home)) | {"PATH": f"{BIN}:{os.environ['PATH']}"} | variables
        command = [
            *(BIN / "ray", "start", "--head", "--block", "--node-ip-address=127.0.0.1", f"--port={port}"),
            *(
                f"--dashboard-port={dashboard}",
                f"--ray-client-server-port={free_port()}",
            ),
            *(
                f"--temp-dir={home}",
                "--disable-usage-stats",
                "--object-store-memory=200000000",
                "--dashboard-agent-listen-port=0",
                *options,
            ),
        ]
        with Started(command, home, env) as head:
            head.until(lambda: "Ray runtime started" in head.output)
            yield env | {
                "RAY_ADDRESS": f"127.0.0.1:{port}",
                "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{dashboard}",
            }


# `ray start` refuses to add a node to a cluster that is held to loopback.
_JOIN = """
import json, os, signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

ports = {"dashboard_agent_listen_port": 0, "min_worker_port": 0, "max_worker_port": 0}
place = {"gcs_address": os.environ["RAY_ADDRESS"], "node_ip_address": "127.0.0.1"}
place["temp_dir"] = os.environ["HOME"] + "/2"  # So that it unpacks a job's files for itself.
node = Node(RayParams(num_cpus=1, resources=json.loads(sys.argv[1]), object_store_memory=200_000_000, **ports, **place))
print("Joined", flush=True)
signal.pause()
"""


@contextmanager
def ray_node(env, resources):
    """One more node for the head that gave `env`."""
    with Started([sys.executable, "-c", _JOIN, json.dumps(resources)], env["HOME"], env) as node:
        node.until(lambda: "Joined" in node.output)
        yield
