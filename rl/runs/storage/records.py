"""Episodes as JSON. These are stored formats: add keys, but never change or remove one."""

from collections.abc import Mapping
from typing import Any

from rl.core.types import Attempt, Call, Draw, Episode, Group, Score, Span
from rl.data.tasks import TaskSet


def score_to_json(score: Score) -> dict[str, Any]:
    return vars(score) | {"spans": [vars(span) for span in score.spans]}


def _attempt_to_json(attempt: Attempt) -> dict[str, Any]:
    return {
        "scores": {name: score_to_json(score) for name, score in attempt.scores.items()},
        "error": attempt.error,
        "infrastructure_failed": attempt.infrastructure_failed,
        "out_of_context": attempt.episode.out_of_context,
        "info": attempt.episode.info,
        "calls": [vars(call) for call in attempt.episode.calls],
    }


def episode_record(draw: Draw, index: int, attempt: Attempt, **outcome: Any) -> dict[str, Any]:
    """A line of `episodes/`. `outcome` is what the step made of it, such as its reward."""
    episode = attempt.episode
    head = {**draw._asdict(), "episode": index, **outcome}
    summary = {"completion": episode.completion, "truncated": episode.truncated, "data": episode.task.data}
    return head | summary | _attempt_to_json(attempt)


def group_to_json(group: Group) -> dict[str, Any]:
    return {"draw": group.draw, "attempts": [_attempt_to_json(attempt) for attempt in group.attempts]}


def group_from_json(saved: dict[str, Any], tasks: Mapping[str, TaskSet]) -> Group:
    draw = Draw(*saved["draw"])
    task = tasks[draw.env][draw.task]
    attempts = [
        Attempt(
            Episode(task, [Call(**call) for call in item["calls"]], item["info"], item["out_of_context"]),
            item["error"],
            item["infrastructure_failed"],
            {
                name: Score(**score | {"spans": [Span(**span) for span in score["spans"]]})
                for name, score in item["scores"].items()
            },
        )
        for item in saved["attempts"]
    ]
    return Group(draw, attempts)
