"""What a finished run shows: before and after, a sample reply, and where the model is."""

from collections import Counter
from typing import Any

from rl.core.errors import RunError, UserError
from rl.runs.analysis.diagnosis import diagnose, played_episodes
from rl.runs.folder import RunFolder
from rl.runs.monitoring.display import Display, duration, failure_texts, score_text, short
from rl.runs.storage.episodes import read_episodes

_ORDINARY_EVENTS = ("start", "scale", "branch", "stop")


def show_result(run: RunFolder, display: Display) -> None:
    metrics, evals = run.rows("metrics"), run.rows("evals")
    if metrics:
        elapsed_s = max(row.get("elapsed_s", 0) for row in (metrics[-1], *evals))
        display.say(f"\nFinished step {metrics[-1]['step']} after {duration(elapsed_s)}.", "bold")
    for env in dict.fromkeys(row["env"] for row in evals):
        own = [row for row in evals if row["env"] == env]
        if own[0]["step"]:  # The untrained model was not evaluated.
            display.say(f"Held-out {env}\n  after   {score_text(own[-1])}")
            continue
        display.say(f"Held-out {env}\n  before  {score_text(own[0])}\n  after   {score_text(own[-1])}")
        before, after = (_first_episode(run, row) for row in (own[0], own[-1]))
        if before and after and after["calls"] and before["task"] == after["task"]:
            display.say(f"  sample  {short(after['calls'][0]['messages'][-1]['content'])}")
            for label, episode in (("before", before), ("after", after)):
                display.say(f"    {label:<6}  {short(episode['completion'])}  (reward {episode['reward']:g})")
    if rows := run.info().get("rows"):
        display.say(
            f"From {rows['tasks']:,} tasks: {rows['sft']:,} rows for SFT and {rows['pairs']:,} pairs, model-labelled."
        )
    elif metrics and not evals and "reward" in metrics[0]:
        display.say(f"Training reward went from {metrics[0]['reward']:.3f} to {metrics[-1]['reward']:.3f}.")
        display.say("Nothing was held out. Give an environment evaluation tasks to measure the gain.")
    _show_failures(metrics, run.recipe(), display)
    if events := Counter(event["kind"] for event in run.rows("events") if event["kind"] not in _ORDINARY_EVENTS):
        counts = ", ".join(f"{count} {kind.replace('_', ' ')}" for kind, count in events.items())
        display.say(f"Events: {counts}. `rl report` shows them.", "yellow")
    show_diagnosis(run, display)
    display.say(f"Data: {run.address(run.data)}" if rows else f"Model: {run.address(run.model)}", "green")


def show_diagnosis(run: RunFolder, display: Display, with_time: bool = True) -> None:
    try:
        findings = diagnose(run, run.rows("metrics"))
    except (UserError, RunError) as error:  # A damaged log must not hide the run's result, or its own error.
        display.warn(f"There is no diagnosis. {error}")
        return
    for finding in (finding for finding in findings if finding.is_problem or with_time):
        style = "yellow" if finding.is_problem else None
        display.say(finding.text, style)
        if finding.remedy:
            display.say(f"  {finding.remedy}", style)


def _first_episode(run: RunFolder, row: dict[str, Any]) -> dict[str, Any] | None:
    episodes = read_episodes(run.episodes_path(row["step"], "eval_episodes"))
    return next((e for e in episodes if e["env"] == row["env"] and e["reward"] is not None), None)


def _show_failures(metrics: list[dict[str, Any]], recipe: dict[str, Any], display: Display) -> None:
    keys = ("failed_episodes", "env_errors", "grader_errors", "tool_calls", "tool_errors")
    totals = {key: sum(row.get(key, 0) for row in metrics) for key in keys}
    texts = failure_texts(totals)
    if totals["failed_episodes"]:
        texts.append(f"{totals['failed_episodes']} got no reward and were left out")
    if texts:
        played = played_episodes(metrics, recipe)
        display.say(f"Failures in {played:,} training episodes: {', '.join(texts)}.", "yellow")
