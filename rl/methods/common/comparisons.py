"""From rows of preferences or step labels to sequences."""

import os
from typing import Any

import numpy as np

from rl.core.errors import UserError
from rl.core.sequences import Path, Sequence
from rl.core.types import Message
from rl.methods.common.demonstrations import as_messages, demonstration
from rl.models.rendering import Renderer
from rl.rollout.classifier import RewardEncoder

_PROMPTS = ("prompt", "question", "problem", "instruction", "input")


def _columns(row: dict[str, Any]) -> str:
    return ", ".join(column for column, value in row.items() if value not in (None, ""))


def _value(value: Any) -> Any:
    return value if isinstance(value, list) else [value] if isinstance(value, dict) and "role" in value else str(value)


def _prompt(row: dict[str, Any]) -> Any:
    column = next(filter(row.get, _PROMPTS), None)
    if column == "instruction" and row.get("input"):
        return f"{row[column]}\n\n{row['input']}"
    return _value(row[column]) if column else ""


def pair_of(place: str, row: dict[str, Any]) -> tuple[Any, Any, Any]:
    """The prompt and both replies, each as text or messages. Whole conversations lose their common opening."""
    if row.get("chosen") is None or row.get("rejected") is None:
        raise UserError(f"{place}: a row needs `chosen` and `rejected`, but this has: {_columns(row)}.\nRename them.")
    chosen, rejected = _value(row["chosen"]), _value(row["rejected"])
    prompt = _prompt(row)
    if isinstance(chosen, list) and isinstance(rejected, list):
        if not chosen or not rejected or not all(isinstance(m, dict) and "role" in m for m in (*chosen, *rejected)):
            raise UserError(
                f'{place}: each message must be such as {{"role": "user", "content": "text"}}.\nCorrect it.'
            )
        shortest = min(len(chosen), len(rejected)) - 1
        shared = next((at for at in range(shortest) if chosen[at] != rejected[at]), shortest)
        if shared:
            opening = as_messages(prompt, "user") if prompt and chosen[0]["role"] == "assistant" else []
            prompt, chosen, rejected = opening + chosen[:shared], chosen[shared:], rejected[shared:]
    elif not prompt and isinstance(chosen, str) and isinstance(rejected, str):
        common = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
        opening_text, turn, _ = common.rpartition("\n\nAssistant:")  # As in Anthropic's hh-rlhf.
        prompt = opening_text + turn
        chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
    if not prompt:
        raise UserError(f"{place}: this pair has no prompt. It has: {_columns(row)}.\nAdd the column `prompt`.")
    return prompt, chosen, rejected


def _pair(chosen: Sequence, rejected: Sequence) -> Sequence:
    side = np.repeat(np.array([1, -1], np.float32), [len(chosen), len(rejected)])
    return Sequence(chosen.paths + rejected.paths, {"side": side})


def preference(place: str, row: dict[str, Any], renderer: Renderer, chat_template: bool) -> Sequence:
    prompt, *replies = pair_of(place, row)
    rows = ({"prompt": prompt, "completion": reply, "tools": row.get("tools")} for reply in replies)
    return _pair(*(demonstration(place, one, renderer, chat_template) for one in rows))


def _read_at(ids: list[int], positions: list[int]) -> Sequence:
    """A value belongs to the token that it would predict, so one more is added, which is never computed."""
    return Sequence([Path(np.array([*ids, 0], np.int32), np.array(positions, np.int32) + 1)])


def outcome_pair(place: str, row: dict[str, Any], encoder: RewardEncoder) -> Sequence:
    prompt, *replies = pair_of(place, row)
    sides = (encoder.outcome(as_messages(prompt, "user") + as_messages(reply, "assistant")) for reply in replies)
    return _pair(*(_read_at(ids, [len(ids) - 1]) for ids in sides))


def steps_of(place: str, row: dict[str, Any]) -> tuple[list[Message], list[str], list[bool]]:
    """The prompt, all steps, and whether each is right, up to the first that is not."""
    prompt, steps = _prompt(row), row.get("steps", row.get("completions"))
    if not prompt or not steps or not isinstance(steps, list) or row.get("labels", row.get("label")) is None:
        raise UserError(
            f"{place}: a row needs `prompt`, a list of `steps`, and `labels` or `label`, but this has: "
            f"{_columns(row)}.\nSee docs/stages.md."
        )
    labels = row.get("labels")
    if labels is None and (wrong := str(row["label"]).removesuffix(".0")) in map(str, range(-1, len(steps))):
        labels = [at != int(wrong) for at in range(len(steps))]
    if not isinstance(labels, list) or len(labels) != len(steps) or not all(label in (0, 1) for label in labels):
        raise UserError(
            f"{place}: `labels` must be true or false for each of the {len(steps)} steps, or `label` the number of "
            "the first wrong one, from 0, or -1.\nCorrect the row."
        )
    known = labels[: labels.index(False) + 1] if False in labels else labels
    return as_messages(prompt, "user"), list(map(str, steps)), list(map(bool, known))


def labelled_steps(place: str, row: dict[str, Any], encoder: RewardEncoder) -> Sequence:
    prompt, steps, labels = steps_of(place, row)
    sequence = _read_at(*encoder.process(prompt, steps[: len(labels)]))
    sequence.fill("labels", np.array(labels))
    return sequence
