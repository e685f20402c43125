"""Writes dashboard.json from panels.py, with Grafana's SDK: `python -m launch.monitoring.grafana.generate`."""

import itertools
import json
import re
import string
from pathlib import Path

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as models

from launch.monitoring.grafana.panels import FIGURES, ROWS, Chart, Figure, Panel

DASHBOARD = Path(__file__).with_name("dashboard.json")
_SOURCE = options.DataSourceRef("prometheus", "${source}")
_GRID_WIDTH = 24
# The SDK would write a version that is newer than the Grafana of compose.yaml. Grafana upgrades an older one itself.
_SCHEMA_VERSION = 39


def _queries(panel: Panel, *, instant: bool) -> list[prometheus.Dataquery]:
    queries = []
    for letter, (legend, text) in zip(string.ascii_uppercase, panel.queries.items(), strict=False):
        of_selected_runs = re.sub(r"\brl_\w+", r'\g<0>{run=~"$run"}', text)
        query = prometheus.Dataquery().ref_id(letter).expr(of_selected_runs)
        query.legend_format(("{{run}} " + legend).strip())
        queries.append(query.instant() if instant else query.range())
    return queries


def _thresholds(red_from: float | None) -> dashboard.ThresholdsConfig:
    # Without steps of its own, a figure would turn red from 80.
    steps = [models.Threshold(color="text")]
    if red_from is not None:
        steps = [models.Threshold(color="green"), models.Threshold(red_from, "red")]
    return dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps)


def _figure(figure: Figure) -> stat.Panel:
    panel = stat.Panel().span(_GRID_WIDTH // len(FIGURES)).height(4)
    panel.title(figure.title).description(figure.description).unit(figure.unit)
    panel.datasource(_SOURCE).targets([*_queries(figure, instant=not figure.outlasts_run)])
    panel.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    panel.graph_mode(options.BigValueGraphMode.NONE).thresholds(_thresholds(figure.red_from))
    if figure.states:
        words = {str(value): models.ValueMappingResult(*state) for value, state in figure.states.items()}
        panel.mappings([models.ValueMap(words)])
    return panel


def _chart(chart: Chart) -> timeseries.Panel:
    panel = timeseries.Panel().span(_GRID_WIDTH // 3).height(8)
    panel.title(chart.title).description(chart.description).unit(chart.unit)
    panel.datasource(_SOURCE).targets([*_queries(chart, instant=False)])
    # The SDK's default hides the legend, where Grafana's shows it.
    panel.legend(common.VizLegendOptions().show_legend(True))
    panel.tooltip(common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI).sort(options.SortOrder.DESCENDING))
    if chart.dotted:
        dots = models.DynamicConfigValue("custom.lineStyle", options.LineStyle("dot", [0, 10]))
        panel.override_by_regexp(chart.dotted, [dots])
    return panel


def _run_selector() -> dashboard.QueryVariable:
    selector = dashboard.QueryVariable("run").label("Run").datasource(_SOURCE).query("label_values(rl_step, run)")
    selector.refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED).sort(models.VariableSort.ALPHABETICAL_ASC)
    return selector.multi(True).include_all(True)


def build() -> models.Dashboard:
    board = dashboard.Dashboard("Inflight").uid("inflight").refresh("30s").time("now-6h", "now")
    board.tooltip(models.DashboardCursorSync.CROSSHAIR)
    board.with_variable(dashboard.DatasourceVariable("source").label("Source").type("prometheus"))
    board.with_variable(_run_selector())
    ids = itertools.count(1)
    for figure in FIGURES:
        board.with_panel(_figure(figure).id(next(ids)))
    for title, charts in ROWS.items():
        board.with_row(dashboard.Row(title).id(next(ids)))
        for chart in charts:
            board.with_panel(_chart(chart).id(next(ids)))
    built = board.build()
    built.schema_version = _SCHEMA_VERSION
    return built


def render() -> str:
    """JSON with a line for each panel, so that a diff shows which panels changed."""
    settings = build().to_json()
    panels = settings.pop("panels")
    assert isinstance(panels, list)
    encode = JSONEncoder().encode
    lines = [f"  {json.dumps(key)}: {encode(value)}," for key, value in settings.items()]
    lines += ['  "panels": [', ",\n".join(f"    {encode(panel)}" for panel in panels), "  ]"]
    return "\n".join(["{", *lines, "}\n"])


if __name__ == "__main__":
    DASHBOARD.write_text(render())
