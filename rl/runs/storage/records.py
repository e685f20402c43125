"""Episodes as JSON. These are stored formats: add keys, but never change or remove one."""

from typing import Any

from rl.core.groups import RolloutSummary
from rl.core.secrets import generated_secrets, scrub_data
from rl.core.types import Call, Draw, Episode, Reply, Rollout, Score, Span, Task
from rl.runs.storage.calls import full_calls


def score_to_json(score: Score) -> dict[str, Any]:
    spans = [vars(span) for span in score.spans]
    return {"value": score.value, "error": score.error, "parts": score.parts, "spans": spans, "applies": score.applies}


def score_from_json(saved: dict[str, Any]) -> Score:
    spans = [Span(**span) for span in saved["spans"]]
    return Score(saved["value"], saved["error"], saved["parts"], spans, saved.get("applies", True))


def reply_of(call: dict[str, Any]) -> Reply:
    """From one of a stored episode's `calls`."""
    opened, tools = call["opened_reasoning"], call.get("tools")
    return Reply(call["text"], call["finish_reason"], opened, tools, parsed=call.get("parsed"))


def _head(draw: Draw, index: int, scores: dict[str, Score], outcome: dict[str, Any]) -> dict[str, Any]:
    named = {name: score_to_json(score) for name, score in scores.items()}
    return {"env": draw.env, "task": draw.task, "epoch": draw.epoch, "episode": index, **outcome, "scores": named}


def stored_data(task: Task) -> dict[str, Any]:
    """Its data, less any key. The policy never sees this, so it is not trained on."""
    return scrub_data(task.data, generated_secrets())


def episode_body(rollout: Rollout) -> dict[str, Any]:
    """The part of a line of `episodes/` that only the episode itself can give, less its calls."""
    episode = rollout.episode
    return {
        "completion": episode.completion,
        "truncated": episode.truncated,
        "data": episode.task.data,
        "error": rollout.error,
        "infrastructure_failed": rollout.infrastructure_failed,
        "out_of_context": episode.out_of_context,
        "info": episode.info,
    }


def episode_record(draw: Draw, index: int, rollout: Rollout | RolloutSummary, **outcome: Any) -> dict[str, Any]:
    """A line of `episodes/`. `outcome` is what the step made of it, such as its reward.

    Of a summary it is only the line's start, with the key `summary` in place of the rest, which the writer adds.
    """
    head = _head(draw, index, rollout.scores, outcome)
    if isinstance(rollout, RolloutSummary):
        return head | {"summary": rollout}
    own = {"data": stored_data(rollout.episode.task), "calls": list(full_calls(rollout.episode.calls))}
    return head | episode_body(rollout) | own


def rollout_from_json(saved: dict[str, Any], task: Task) -> Rollout:
    """From an earlier release's checkpoint, which held its pending episodes as JSON."""
    episode = Episode(task, [Call(**call) for call in saved["calls"]], saved["info"], saved["out_of_context"])
    scores = {name: score_from_json(score) for name, score in saved["scores"].items()}
    return Rollout(episode, saved["error"], saved["infrastructure_failed"], scores)
