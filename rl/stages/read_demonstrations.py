"""Reading a supervised stage's examples, without repeats and without what evaluation asks."""

import math
from collections.abc import Mapping
from typing import Any

from rl.core.errors import UserError
from rl.core.sequences import Sequence
from rl.core.typed import Typed
from rl.core.types import Task
from rl.data.duplicates import remove_duplicates, remove_overlap, report_removed
from rl.data.likeness import column_name
from rl.data.rows import read_rows
from rl.data.tasks import TaskSet
from rl.rollout.demonstrations import demonstration
from rl.rollout.lengths import LengthCheck
from rl.rollout.rendering import Renderer
from rl.stages.prepared import Demonstrations, Prepared

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_PROMPTS = ("prompt", "question", "instruction", "input")
_REPLIES = ("completion", "response", "answer", "output", "tools")


def read_demonstrations(prepared: Prepared, renderer: Renderer, evaluated: Mapping[str, TaskSet]) -> Demonstrations:
    recipe, (name,) = prepared.recipe, prepared.recipe.stages
    stage = recipe.sft
    assert stage

    splits = {"train": TaskSet(), "eval": TaskSet()}
    sequences: dict[str, dict[str, Sequence]] = {"train": {}, "eval": {}}
    for split, source in (("train", stage.train), ("eval", stage.eval)):
        lengths = LengthCheck(renderer, prepared.max_seq_len)
        for place, row in read_rows(source, split) if source else ():
            row = _standard(row)
            sequence = demonstration(place, row, renderer, stage.chat_template)
            if lengths.within(place, max(len(path.ids) for path in sequence.paths)):
                sequences[split][place] = sequence
                splits[split].add(_as_task(place, row))
        if lengths.count:
            prepared.settle_long(f"stages.{name}: {lengths.report(split, 'row')}")
        remove_duplicates(splits[split], "exact" if stage.dedupe else "none")
    kept = remove_overlap(splits["train"], {**evaluated, name: splits["eval"]}, "near" if stage.dedupe else "none")
    prepared.warnings += [f"stages.{name}: {warning}" for warning in kept]
    if not (train := {place: sequences["train"][place] for place in splits["train"].ids}):
        raise UserError(f"stages.{name}.train: {stage.train} has no rows to train on.\nCheck the file.")
    if "steps" not in recipe.model_fields_set:
        recipe.steps = math.ceil(stage.epochs * len(train) / min(stage.batch_size, len(train)))
    held_out = [sequences["eval"][task.id] for task in splits["eval"].sample(recipe.eval.tasks)]
    prepared.notes.append(
        f"{name}: {len(train):,} examples with {sum(map(len, train.values())):,} tokens to learn, "
        f"and {len(held_out):,} held out{report_removed(*splits.values())}"
    )
    return Demonstrations(name, train, held_out)


def _standard(row: dict[str, Any]) -> dict[str, Any]:
    """The row under plain column names, with ShareGPT's turns as messages."""
    row = {column_name(name): value for name, value in row.items()} | row
    for name in (*_PROMPTS, *_REPLIES[:-1]):
        value = row.get(name)
        if isinstance(value, Typed) and not _has_turns(value, "role"):  # A CSV cell with JSON in it, to learn as text.
            row[name] = str(value)
    if "messages" not in row and _has_turns(turns := row.get("conversations", []), "from", "value"):
        row["messages"] = [{"role": _SHAREGPT_ROLES.get(t["from"], t["from"]), "content": t["value"]} for t in turns]
    return row


def _has_turns(value: Any, *keys: str) -> bool:
    return isinstance(value, list) and all(isinstance(turn, dict) and turn.keys() >= set(keys) for turn in value)


def _as_task(place: str, row: dict[str, Any]) -> Task:
    """For comparison only. The reply is not called `answer`: any reply to an evaluation's question gives it away."""
    replies = {"reply": [row.get(name) for name in _REPLIES]}
    if (chat := row.get("messages")) and isinstance(chat, list):
        return Task(place, chat[:-1], replies | {"last": [str(chat[-1])]})
    if isinstance(prompt := row.get("prompt"), list) and not chat:
        return Task(place, prompt, replies)
    text = "\n\n".join(str(row[name]) for name in ("messages", *_PROMPTS) if row.get(name))
    return Task(place, [{"role": "user", "content": text}], replies | {"prompt": text})
