"""A real Prometheus, and what the dashboard and the manual say of its metrics."""

import json
import re
import shutil
from contextlib import contextmanager

import httpx
import pytest

from tests.support.helpers import ROOT, write
from tests.support.runs import Started, free_port

MONITORING = ROOT / "launch/monitoring"
needs_prometheus = pytest.mark.skipif(not shutil.which("prometheus"), reason="Prometheus is not installed")


@contextmanager
def prometheus(folder, runs):
    """With the shipped files, but scraping faster. Gives a function from a query to its series."""
    config = (MONITORING / "prometheus.yml").read_text().replace("/runs", str(runs))
    write(folder / "prometheus.yml", re.sub(r"_interval: \d+s", "_interval: 1s", config))
    shutil.copy(MONITORING / "alerts.yml", folder)
    address = f"127.0.0.1:{free_port()}"
    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]

    def query(text):
        answer = httpx.get(f"http://{address}/api/v1/query", params={"query": text}, timeout=30).json()
        assert answer["status"] == "success", answer
        return answer["data"]["result"]

    with Started([*command, f"--web.listen-address={address}"], folder) as server:
        server.until(lambda: "Server is ready" in server.output)
        yield query


def dashboard_queries(serving):
    """Those of the row for `rl serve`, or all the others, for a run that is named `run`."""
    panels = json.loads((MONITORING / "grafana/dashboard.json").read_text())["panels"]
    queries = (target["expr"] for panel in panels for target in panel.get("targets", ()))
    return [text.replace("$run", "run") for text in queries if ("rl_serve" in text) == serving]


def documented_page(run):
    """The run's page of metrics, each of which must be in the manual."""
    page = httpx.get(json.loads((run / "run.json").read_text())["metrics_url"], timeout=30).text
    documented = (ROOT / "docs/monitoring.md").read_text()
    assert [name for name in re.findall(r"# TYPE (\w+)", page) if f"`{name}" not in documented] == []
    return page
