"""The Grafana dashboard: against Grafana's models, the metrics that exist, and Prometheus's query engine."""

import itertools
import json
import re

import pytest

from rl.core.types import Score
from rl.runs.monitoring import prometheus
from rl.workflows.serving.metrics import ServeMetrics
from tests.support.grafana import faults
from tests.support.helpers import ROOT
from tests.support.monitoring import dashboard, dashboard_targets, promtool_test, recipe_keys


@pytest.fixture(scope="module")
def families():
    """Every metric, from a real exporter that has been told of everything."""
    exporter = prometheus.Exporter(10, {"math": ["exact"]})
    env = dict.fromkeys(prometheus._ENV_GAUGES, 1) | {"graders": {"exact": 1}, "endings": {"stop": 1}}
    row = dict.fromkeys([*prometheus._GAUGES, *prometheus._COUNTERS], 1)
    exporter.step(row | {"envs": {"math": env}, "loss_metrics": {"own": 1}})
    exporter.evaluation(dict.fromkeys(prometheus._EVAL_GAUGES, 1) | {"env": "math"})
    exporter.graded("math", [{"exact": Score(1.0)}])
    exporter.queues(dict.fromkeys(prometheus._QUEUE_GAUGES, 1))
    exporter.engines({"engine-0": dict.fromkeys(prometheus._ENGINE_GAUGES, 1)})
    exporter.alarms({"same_reply": False})
    serving = ServeMetrics(exporter.registry)
    serving.requests.labels("chat", 200).inc()
    serving.in_hand.labels("chat").set(1)
    serving.replies.labels("waiting").set(1)
    serving.score.labels("math").set(1)
    serving.duration.observe(0.2)
    found = list(exporter.registry.collect())
    # A gauge appears only with its first value, so a new one could escape the calls above.
    in_source = re.findall(r'"(rl_\w+)"', (ROOT / "rl/runs/monitoring/prometheus.py").read_text())
    assert set(in_source) <= {family.name for family in found}
    return found


@pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")  # The SDK says so when it is imported.
def test_the_committed_dashboard_is_what_the_generator_writes():
    from launch.monitoring.grafana.generate import DASHBOARD, render

    assert DASHBOARD.read_text() == render(), "Run: python -m launch.monitoring.grafana.generate"


def test_grafanas_models_accept_the_dashboard():
    assert dashboard()["uid"] == "inflight"
    assert faults(dashboard()) == []


@pytest.mark.parametrize(
    ("right", "wrong", "said"),
    [
        ('"unit": "percentunit"', '"unit": "percentage"', "no unit is called percentage"),
        ('"type": "timeseries"', '"type": "linechart"', "no panel has the type linechart"),
        ('"graphMode": "none"', '"graphMode": "off"', "graph_mode: 'off'"),
        ('"showLegend"', '"showLegends"', "unknown field showLegends"),
        ('"legendFormat"', '"legend"', "unknown field legend"),
        ('"includeAll"', '"all"', "unknown field all"),
        ('"w": 8', '"w": "8"', "w: '8'"),
        ('"fill": "dot"', '"fill": "dotted"', "fill: 'dotted'"),
        ("custom.lineStyle", "custom.line", "unknown field line"),
    ],
)
def test_grafanas_models_refuse_a_planted_mistake(right, wrong, said):
    (fault,) = faults(json.loads(json.dumps(dashboard()).replace(right, wrong, 1)))
    assert said in fault


def test_panels_do_not_overlap_and_name_only_real_recipe_keys():
    panels, cells = dashboard()["panels"], []
    for panel in panels:
        x, y, width, height = (panel["gridPos"][key] for key in "xywh")
        cells += itertools.product(range(x, x + width), range(y, y + height))
    assert len(set(cells)) == len(cells) and max(x for x, _ in cells) < 24
    assert len({panel["id"] for panel in panels}) == len(panels)
    assert recipe_keys(" ".join(panel.get("description", "") for panel in panels))


def test_every_metric_has_a_panel_and_is_in_the_manual(families):
    shown = set(re.findall(r"rl_\w+", " ".join(target["expr"] for target in dashboard_targets())))
    assert [family.name for family in families if not shown & {sample.name for sample in family.samples}] == []
    documented = re.findall(r"`(rl_\w+?)(?:_total)?[`{]", (ROOT / "docs/monitoring.md").read_text())
    assert set(documented) == {family.name for family in families}


def test_every_query_gives_numbers_with_the_labels_of_its_legend_for_the_selected_run_only(families, tmp_path):
    series = []
    for run in ("chosen", "other"):
        series.append({"series": f'up{{job="inflight",run="{run}"}}', "values": "1x10"})
        for sample in (sample for family in families for sample in family.samples):
            labels = ",".join(f'{key}="{value}"' for key, value in {**sample.labels, "run": run}.items())
            series.append({"series": f"{sample.name}{{{labels}}}", "values": f"0+{sample.value}x10"})
    checks = []
    for target in dashboard_targets():
        numbers = f"({target['expr'].replace('$run', 'chosen')}) > -Inf"  # This leaves out NaN.
        for label in re.findall(r"{{(\w+)}}", target["legendFormat"]):
            labelled = f'group by (run, has) (label_replace({numbers}, "has", "{label}", "{label}", ".+"))'
            expected = [{"labels": f'{{run="chosen",has="{label}"}}', "value": 1}]
            checks.append({"expr": labelled, "eval_time": "10m", "exp_samples": expected})
    assert len(checks) >= len(dashboard_targets())
    promtool_test(tmp_path, [{"interval": "1m", "input_series": series, "promql_expr_test": checks}])
