"""A real Prometheus, and what the dashboard and the manual say of its metrics."""

import inspect
import json
import re
import shutil
import subprocess
from contextlib import contextmanager

import httpx
import pytest
import yaml

import rl
from rl.config.recipe import EnvConfig, Recipe
from tests.support.helpers import ROOT, write
from tests.support.runs import Started, free_port

MONITORING = ROOT / "launch/monitoring"
needs_prometheus = pytest.mark.skipif(not shutil.which("prometheus"), reason="Prometheus is not installed")
# They need a critic, a mixture of experts, and a loss that returns metrics.
_ONLY_IN_SOME_RUNS = re.compile("rl_value_loss|rl_routing_mismatch_ratio|rl_loss_metric")


@contextmanager
def prometheus(folder, runs):
    """With the shipped files, but scraping faster. Gives a function from a query to its series."""
    config = (MONITORING / "prometheus.yml").read_text().replace("/runs", str(runs))
    write(folder / "prometheus.yml", re.sub(r"_interval: \d+s", "_interval: 1s", config))
    shutil.copy(MONITORING / "alerts.yml", folder)
    address = f"127.0.0.1:{free_port()}"
    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]

    def query(text):
        answer = client.get(f"http://{address}/api/v1/query", params={"query": text}).json()
        assert answer["status"] == "success", answer
        return answer["data"]["result"]

    with Started([*command, f"--web.listen-address={address}"], folder) as server, httpx.Client(timeout=30) as client:
        server.until(lambda: "Server is ready" in server.output)
        yield query


def promtool_test(folder, tests):
    """Runs Prometheus's own engine on made-up series, with the shipped alerts. It takes no real time."""
    if not shutil.which("promtool"):
        pytest.skip("promtool is not installed")
    write(folder / "test.yml", yaml.safe_dump({"rule_files": [str(MONITORING / "alerts.yml")], "tests": tests}))
    done = subprocess.run(["promtool", "test", "rules", folder / "test.yml"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def dashboard():
    return json.loads((MONITORING / "grafana/dashboard.json").read_text())


def dashboard_targets():
    return [target for panel in dashboard()["panels"] for target in panel.get("targets", ())]


def dashboard_queries(serving):
    """Those of the row for `rl serve`, or the others that any RL run with `algorithm.kl` answers, if named `run`."""
    queries = (target["expr"].replace("$run", "run") for target in dashboard_targets())
    return [text for text in queries if ("rl_serve" in text) == serving and not _ONLY_IN_SOME_RUNS.search(text)]


def recipe_keys(text):
    """The dotted keys that a text names in backticks, each of which must exist."""
    keys = re.findall(r"`(\w+(?:\.\w+)+)`", text)
    assert [key for key in keys if not _is_recipe_key(key)] == []
    return keys


def _is_recipe_key(key):
    section, *_, name = key.split(".")
    if section == "envs":
        return name in EnvConfig.model_fields or name in inspect.signature(rl.AgentEnv).parameters
    return section in Recipe.model_fields and name in Recipe.model_fields[section].annotation.model_fields


def documented_page(run):
    """The run's page of metrics, each of which must be in the manual."""
    page = httpx.get(json.loads((run / "run.json").read_text())["metrics_url"], timeout=30).text
    documented = (ROOT / "docs/monitoring.md").read_text()
    assert [name for name in re.findall(r"# TYPE (\w+)", page) if f"`{name}" not in documented] == []
    return page
