"""Reading the rows of a stage that trains on rows, without repeats and without what evaluation asks."""

import json
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from jinja2 import TemplateError

from rl.config.stage import RowStage
from rl.core.errors import UserError, describe
from rl.core.typed import Typed
from rl.core.types import Task, derive_seed
from rl.data.duplicates import remove_duplicates, remove_overlap, report_removed
from rl.data.likeness import column_name
from rl.data.rows import read_rows
from rl.data.tasks import TaskSet
from rl.methods.common.demonstrations import PartlyRendered
from rl.methods.common.lengths import LengthCheck
from rl.methods.common.row_method import Example, Method, method_of
from rl.models.rendering import Renderer
from rl.trainer.prepared import Examples, Prepared

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_PROMPTS = ("prompt", "question", "instruction", "input")
_REPLIES = ("completion", "response", "answer", "output", "tools")


def read_examples(prepared: Prepared, renderer: Renderer, evaluated: Mapping[str, TaskSet]) -> Examples | None:
    """None if earlier stages have yet to write the training rows. The rest has then been checked."""
    recipe, name, stage = prepared.recipe, prepared.recipe.stage_name, prepared.recipe.stage
    assert isinstance(stage, RowStage)
    method, splits = method_of(stage, prepared.model, renderer), {"train": TaskSet(), "eval": TaskSet()}
    examples: dict[str, dict[str, Example]] = {"train": {}, "eval": {}}
    for given, sources in (("train", stage.train), ("eval", filter(None, [stage.eval]))):
        lengths, garbled = LengthCheck(renderer, prepared.max_seq_len), list[str]()
        for place, row in (found for source in sources for found in read_rows(source, given)):
            try:
                example = _example(method, place, row := _standard(row))
            except PartlyRendered as error:
                if row.get("labelled_by") != "model":
                    raise
                garbled.append(str(error))  # A sampled reply may misplace its tags, which must not end a pipeline.
                continue
            if not example:
                splits[given].removed["pairs of equal replies"] += 1
            elif lengths.within(place, max(len(path.ids) for path in example.sequence.paths)):
                task = _as_task(place, example.about or row)
                example.prompt, example.about = _prompt_of(task), {}
                split = "eval" if example.prompt % 10_000 < 10_000 * stage.eval_share else given
                examples[split][place] = example
                splits[split].add(task)
        if garbled and not examples[given]:
            raise UserError(garbled[0])
        if garbled:
            first = garbled[0].splitlines()[0]
            prepared.warnings.append(f"stages.{name}: left out {len(garbled):,} model-labelled rows, such as {first}")
        if lengths.count:
            prepared.settle_long(f"stages.{name}: {lengths.report(given, 'row')}")
    if not stage.train:
        return None
    for tasks in splits.values():
        remove_duplicates(tasks, "exact" if stage.dedupe else "none")
    kept = remove_overlap(splits["train"], {**evaluated, name: splits["eval"]}, "near" if stage.dedupe else "none")
    prepared.warnings += [f"stages.{name}: {warning}" for warning in kept]
    if stage.dedupe:  # A prompt that several of an environment's tasks share does not identify one.
        counts = Counter(_prompt_of(task) for tasks in evaluated.values() for task in tasks)
        asked = {prompt for prompt in counts if counts[prompt] == 1} | {e.prompt for e in examples["eval"].values()}
        shared = np.array([examples["train"][place].prompt in asked for place in splits["train"].ids], bool)
        splits["train"].remove(shared, "with a held-out prompt")
    if not (train := {place: examples["train"][place] for place in splits["train"].ids}):
        raise UserError(
            f"stages.{name}.train: {', '.join(stage.train)} has no rows to train on.\n"
            "Check the file. If a stage wrote it, give that more tasks or samples, or a lower min_reward."
        )
    if "steps" not in recipe.model_fields_set:
        recipe.steps = math.ceil(stage.epochs * len(train) / min(stage.batch_size, len(train)))
    held_out = [examples["eval"][task.id] for task in splits["eval"].sample(recipe.eval.tasks)]
    tokens = sum(len(example.sequence) for example in train.values())
    prepared.notes.append(
        f"{name}: {len(train):,} examples with {tokens:,} targets to learn, "
        f"and {len(held_out):,} held out{report_removed(*splits.values())}"
    )
    return Examples(name, method, train, held_out)


def _prompt_of(task: Task) -> int:
    return derive_seed(json.dumps(task.messages, sort_keys=True, default=str))


def _example(method: Method, place: str, row: dict[str, Any]) -> Example | None:
    try:
        return method.read(place, row)
    except (TemplateError, TypeError, KeyError, AttributeError, UnicodeError) as error:
        raise UserError(
            f"{place}: the model's chat template cannot render this row: {describe(error)}\n"
            'Give text, or a list of messages such as {"role": "user", "content": "text"}.'
        ) from error


def _standard(row: dict[str, Any]) -> dict[str, Any]:
    """The row under plain column names, with ShareGPT's turns as messages."""
    row = {column_name(name): value for name, value in row.items()} | row
    for name in (*_PROMPTS, *_REPLIES[:-1], "chosen", "rejected"):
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
