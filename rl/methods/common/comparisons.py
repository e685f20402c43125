"""From rows of preferences or step labels to sequences."""

import os
from typing import Any

import numpy as np

from rl.core.errors import UserError
from rl.core.sequences import Path, Sequence
from rl.core.typed import text_of
from rl.core.types import Message
from rl.data import chats
from rl.data.columns import COLUMNS
from rl.data.layouts import Layout
from rl.methods.common.demonstrations import Turns, as_messages, encode_demonstration, prompt_of
from rl.methods.common.records import layout_of
from rl.models.rendering import Renderer
from rl.rollout.classifier import RewardEncoder


def pair_of(place: str, row: dict[str, Any], as_text: bool = False) -> tuple[Turns, Turns, Turns]:
    """The prompt and both replies, each as text or messages. Whole conversations lose their common opening."""
    layout = layout_of(place, row)
    chosen, rejected = _side(layout, "chosen"), _side(layout, "rejected")
    prompt = _prompt(layout, as_text) if layout.column("prompt") else ""
    if not as_text and isinstance(chosen, str) and isinstance(rejected, str):
        chosen_turns, rejected_turns = chats.transcript_of(chosen), chats.transcript_of(rejected)
        if chosen_turns and rejected_turns:
            chosen, rejected = chosen_turns, rejected_turns

    if isinstance(chosen, list) and isinstance(rejected, list):
        shortest = min(len(chosen), len(rejected)) - 1
        shared = next((at for at in range(shortest) if chosen[at] != rejected[at]), shortest)
        if shared:
            continues = prompt and chosen[0]["role"] == "assistant"
            opening = as_messages(prompt, "user") if continues else layout.opening(chosen[:shared])
            prompt, chosen, rejected = opening + chosen[:shared], chosen[shared:], rejected[shared:]
    elif not prompt and isinstance(chosen, str) and isinstance(rejected, str):
        common = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
        opening_text, turn, _ = common.rpartition("\n\nAssistant:")  # As in Anthropic's hh-rlhf.
        prompt = opening_text + turn
        chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
    if not prompt:
        raise layout.lacks("this pair has no prompt. It needs the column `prompt`", "Add it.")
    return prompt, chosen, rejected


def _prompt(layout: Layout, as_text: bool) -> Turns:
    """A chat beside a pair or beside steps usually ends with the better reply, which is no part of the prompt."""
    if others := [name for name in layout.filled("prompt") if name not in COLUMNS["chat"]]:
        layout.prefer("prompt", others[0])
    prompt = prompt_of(layout, as_text)
    is_answered = layout.column("prompt") in COLUMNS["chat"] and isinstance(prompt, list) and len(prompt) > 1
    return prompt[:-1] if is_answered and isinstance(prompt, list) and prompt[-1]["role"] == "assistant" else prompt


def _side(layout: Layout, side: str) -> Turns:
    column = layout.column(side) or side  # An empty text is a reply too.
    value = layout.use(column, f"the {side} reply")
    if value is None or value == []:
        remedy = "Name their columns, as in `columns: {chosen: NAME, rejected: NAME}`."
        raise layout.lacks("a row needs `chosen` and `rejected`", remedy)
    if isinstance(value, list) or chats.is_chat(value):
        return layout.decode(column, f"the {side} reply", chats.messages_of)
    return text_of(value)


def _pair(chosen: Sequence, rejected: Sequence) -> Sequence:
    side = np.repeat(np.array([1, -1], np.float32), [len(chosen), len(rejected)])
    return Sequence(chosen.paths + rejected.paths, {"side": side})


def preference(place: str, row: dict[str, Any], renderer: Renderer, chat_template: bool) -> Sequence:
    tools, as_text = layout_of(place, row).tools(), not (chat_template and renderer.has_template)
    prompt, *replies = pair_of(place, row, as_text)
    return _pair(*(encode_demonstration(place, prompt, reply, tools, renderer, as_text) for reply in replies))


def _read_at(ids: list[int], positions: list[int]) -> Sequence:
    """A value belongs to the token that it would predict, so one more is added, which is never computed."""
    return Sequence([Path(np.array([*ids, 0], np.int32), np.array(positions, np.int32) + 1)])


def outcome_pair(place: str, row: dict[str, Any], encoder: RewardEncoder) -> Sequence:
    prompt, *replies = pair_of(place, row)
    sides = (encoder.outcome(as_messages(prompt, "user") + as_messages(reply, "assistant")) for reply in replies)
    return _pair(*(_read_at(ids, [len(ids) - 1]) for ids in sides))


def steps_of(place: str, row: dict[str, Any]) -> tuple[list[Message], list[str], list[bool]]:
    """The prompt, all steps, and whether each is right, up to the first that is not."""
    layout = layout_of(place, row)
    steps = layout.use(layout.column("steps") or "steps", "the steps")
    labels, first_wrong = layout.use("labels", "their labels"), layout.use("label", "their labels")
    if not layout.column("prompt") or not steps or not isinstance(steps, list) or labels is first_wrong is None:
        raise layout.lacks("a row needs `prompt`, a list of `steps`, and `labels` or `label`", "See docs/stages.md.")
    if labels is None and (wrong := str(first_wrong).removesuffix(".0")) in map(str, range(-1, len(steps))):
        labels = [at != int(wrong) for at in range(len(steps))]
    if not isinstance(labels, list) or len(labels) != len(steps) or not all(label in (0, 1) for label in labels):
        raise UserError(
            f"{place}: `labels` must be true or false for each of the {len(steps)} steps, or `label` the number of "
            "the first wrong one, from 0, or -1.\nCorrect the row."
        )
    known = labels[: labels.index(False) + 1] if False in labels else labels
    return as_messages(_prompt(layout, False), "user"), list(map(str, steps)), list(map(bool, known))


def labelled_steps(place: str, row: dict[str, Any], encoder: RewardEncoder) -> Sequence:
    prompt, steps, labels = steps_of(place, row)
    sequence = _read_at(*encoder.process(prompt, steps[: len(labels)]))
    sequence.fill("labels", np.array(labels))
    return sequence
