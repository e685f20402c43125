"""Each alert, in Prometheus's own engine: it fires for a sick run, and not for similar runs that are well."""

import re
from typing import NamedTuple

import yaml

from tests.support.helpers import ROOT
from tests.support.monitoring import MONITORING, promtool_test, recipe_keys

RULES = {rule["alert"]: rule for rule in yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"][0]["rules"]}
# What these ask for is not a change to the recipe.
WITHOUT_A_KEY = {"RunDown", "RunStalled", "WeightMismatch", "GradersFailing", "RewardGamed", "LearningStopped"}


class Case(NamedTuple):
    """Half an hour of each metric in each run, with a value for every minute, in promtool's notation."""

    metrics: list[str]
    sick: list[str]
    well: list[list[str]]
    labels: dict[str, str] = {}  # noqa: RUF012


ENV = {"env": "math"}
JUST_ROSE, ROSE_LONG_AGO, NEVER_ROSE = ["0x25 1x5"], ["0 1x29"], ["0x30"]
CASES = {
    "RunDown": Case(["up"], ["1 0x30"], [["1 0 1x29"]], {"job": "inflight"}),
    "RunStalled": Case(
        ["rl_last_progress_timestamp_seconds", "rl_step_duration_seconds"],
        ["60x30", "20x30"],
        [["60x30", "600x30"], ["0+60x30", "20x30"]],
    ),
    "WeightMismatch": Case(["rl_weight_mismatches_total"], JUST_ROSE, [ROSE_LONG_AGO]),
    "GradersFailing": Case(
        ["rl_grader_calls_total", 'rl_grader_errors_total{cause="reply"}'],
        ["0+100x30", "0+20x30"],
        [["0+100x30", "0+5x30"]],
        ENV | {"grader": "exact"},
    ),
    "RewardGamed": Case(["rl_alarm"], JUST_ROSE, [["1x25 0x5"]], {"kind": "same_reply"}),
    "LearningStopped": Case(["rl_serve_learning"], ["1x25 0x5"], [["1x30"]]),
    "RepliesNotStored": Case(["rl_serve_unstored_replies_total"], JUST_ROSE, [ROSE_LONG_AGO]),
    # The second well run lost a node with eight engines.
    "RestartsLooping": Case(
        ["rl_restarts_total"], ["0x9 1x4 2x4 3x10"], [["0x9 1x9 2x10"], ["0x9 8x20"]], {"role": "engine"}
    ),
    "RanksDisagree": Case(["rl_device_mismatches_total"], JUST_ROSE, [ROSE_LONG_AGO]),
    # The second well run skipped all four minibatches of one step.
    "UpdatesSkipped": Case(["rl_skipped_updates_total"], ["0x9 1x9 2x10"], [JUST_ROSE, ["0x9 4x20"]]),
    "RolledBack": Case(["rl_rollbacks_total"], JUST_ROSE, [NEVER_ROSE, ["1x30"]]),
    "LogprobGapHigh": Case(["rl_logprob_gap_nats"], ["0.4x30"], [["0.15x30"], ["0.05x17 2 0.05x11"]]),
    # The well runs have some groups that differ, one slow step that tied, and no steps at all.
    "NothingToLearn": Case(
        ["rl_tied_groups_total", "rl_trained_tokens_total"],
        ["0+4x30", "500x30"],
        [["0+3x30", "0+100x30"], ["0x9 4x20", "500x30"], ["8x30", "500x30"]],
    ),
    "RepliesCutOff": Case(["rl_truncated_ratio"], ["0.8x30"], [["0.3x30"], ["0.1x26 1x3"]], ENV),
    # The second well run has no tools.
    "ToolCallsFailing": Case(
        ["rl_episode_tool_calls", "rl_episode_tool_errors"], ["4x30", "3x30"], [["4x30", "1x30"], ["0x30", "0x30"]], ENV
    ),
    "EnvironmentFailing": Case(
        ['rl_episode_ending_ratio{reason="error"}', 'rl_episode_ending_ratio{reason="stop"}'],
        ["0.2x30", "0.8x30"],
        [["0.05x30", "0.95x30"]],
        ENV,
    ),
    "ReplayNeverFits": Case(
        ["rl_fresh_starts_total", "rl_replayed_calls_total"],
        ["0x9 8x20", "0x30"],
        [["0x9 8x20", "0x9 40x20"], ["0x30", "0x30"]],
    ),
}


def series(case, run, values):
    labels = ",".join(f'{key}="{value}"' for key, value in {"run": run, **case.labels}.items())
    for metric, minutes in zip(case.metrics, values, strict=True):
        name, _, own_labels = metric.removesuffix("}").partition("{")
        yield {"series": f"{name}{{{labels},{own_labels}}}", "values": minutes}


def filled_in(text, labels):
    return re.sub(r"{{ \$labels.(\w+) }}", lambda name: labels[name[1]], text)


def test_each_alert_fires_for_the_sick_run_only(tmp_path):
    assert RULES.keys() == CASES.keys()
    tests = []
    for name, rule in RULES.items():
        case = CASES[name]
        inputs = [*series(case, "sick", case.sick)]
        for number, values in enumerate(case.well):
            inputs += series(case, f"well-{number}", values)
        matched = dict(re.findall(r'(\w+)="(\w+)"', rule["expr"]))
        labels = {"run": "sick", **case.labels, **matched, **rule["labels"]}
        texts = {key: filled_in(text, labels) for key, text in rule["annotations"].items()}
        assert "sick" in texts["summary"]
        expected = [{"exp_labels": labels, "exp_annotations": texts}]
        check = {"eval_time": "30m", "alertname": name, "exp_alerts": expected}
        tests.append({"interval": "1m", "input_series": inputs, "alert_rule_test": [check]})
    promtool_test(tmp_path, tests)


def test_each_alert_is_in_the_manual_reads_documented_metrics_and_has_a_remedy():
    manual = (ROOT / "docs/monitoring.md").read_text()
    assert re.findall(r"^\| `([A-Z]\w+)` \|", manual, re.MULTILINE) == list(RULES)
    for name, rule in RULES.items():
        assert set(re.findall(r"rl_\w+", rule["expr"])) <= set(re.findall(r"rl_\w+", manual)), name
        remedy = filled_in(rule["annotations"]["description"], ENV)
        assert recipe_keys(remedy) or (remedy and name in WITHOUT_A_KEY), name
