"""Means of a set of episodes, for metrics and evaluations."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from rl.core.groups import ENDINGS, Played, RolloutSummary, summarise
from rl.core.types import Outcome


def score_means(rollouts: Iterable[Outcome]) -> dict[str, dict[str, float]]:
    """The mean of each grader's score, and of each named part as `grader/part`."""
    graders, parts = defaultdict(list), defaultdict(list)
    for rollout in rollouts:
        for name, score in rollout.scores.items():
            if score.value is not None and score.applies:
                graders[name].append(score.value)
            for part, value in score.parts.items():
                parts[f"{name}/{part}"].append(value)
    return {
        "graders": {name: fmean(values) for name, values in graders.items()},
        "parts": {name: fmean(values) for name, values in parts.items()},
    }


def behaviour(rollouts: Sequence[Played]) -> dict[str, Any]:
    """Means for each episode, and the share of them that ended for each reason."""
    summaries = [r if isinstance(r, RolloutSummary) else summarise([r])[0] for r in rollouts]
    endings = Counter(summary.ending for summary in summaries)
    return {
        "mean_turns": fmean(summary.turns for summary in summaries),
        "mean_tool_calls": fmean(summary.tool_counts[0] for summary in summaries),
        "mean_tool_errors": fmean(summary.tool_counts[1] for summary in summaries),
        "endings": {ending: endings[ending] / len(summaries) for ending in ENDINGS},
    }


def task_scores(episodes: Iterable[dict[str, Any]]) -> dict[str, dict[str, float]]:
    """Each task's mean reward, by environment, from stored episodes."""
    rewards: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for episode in episodes:
        if episode["reward"] is not None:
            rewards[episode["env"]][episode["task"]].append(episode["reward"])
    return {env: {task: fmean(values) for task, values in tasks.items()} for env, tasks in rewards.items()}
