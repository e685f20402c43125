"""Episodes as JSON. These are stored formats: add keys, but never change or remove one."""

from collections.abc import Mapping
from typing import Any

from rl.core.secrets import generated_secrets, scrub_data
from rl.core.types import Call, Draw, Episode, Reply, Rollout, RolloutGroup, Score, Span
from rl.data.tasks import TaskSet


def score_to_json(score: Score) -> dict[str, Any]:
    spans = [vars(span) for span in score.spans]
    return {"value": score.value, "error": score.error, "parts": score.parts, "spans": spans, "applies": score.applies}


def reply_of(call: dict[str, Any]) -> Reply:
    """From one of a stored episode's `calls`."""
    opened, tools = call["opened_reasoning"], call.get("tools")
    return Reply(call["text"], call["finish_reason"], opened, tools, parsed=call.get("parsed"))


def _rollout_to_json(rollout: Rollout) -> dict[str, Any]:
    return {
        "scores": {name: score_to_json(score) for name, score in rollout.scores.items()},
        "error": rollout.error,
        "infrastructure_failed": rollout.infrastructure_failed,
        "out_of_context": rollout.episode.out_of_context,
        "info": rollout.episode.info,
        "calls": [vars(call) for call in rollout.episode.calls],
    }


def episode_record(draw: Draw, index: int, rollout: Rollout, **outcome: Any) -> dict[str, Any]:
    """A line of `episodes/`. `outcome` is what the step made of it, such as its reward."""
    episode = rollout.episode
    head = {**draw._asdict(), "episode": index, **outcome}
    data = scrub_data(episode.task.data, generated_secrets())  # The policy never sees this, so it is not trained on.
    summary = {"completion": episode.completion, "truncated": episode.truncated, "data": data}
    return head | summary | _rollout_to_json(rollout)


def group_to_json(group: RolloutGroup) -> dict[str, Any]:
    return {"draw": group.draw, "attempts": [_rollout_to_json(rollout) for rollout in group.rollouts]}


def group_from_json(saved: dict[str, Any], tasks: Mapping[str, TaskSet]) -> RolloutGroup:
    draw = Draw(*saved["draw"])
    task = tasks[draw.env][draw.task]
    rollouts = [
        Rollout(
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
    return RolloutGroup(draw, rollouts)
