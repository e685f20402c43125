"""Reading the rows of a stage that trains on rows, without repeats and without what evaluation asks."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jinja2 import TemplateError

from rl.core.errors import UserError, describe
from rl.core.typed import Typed
from rl.core.types import Task, derive_seed
from rl.data.duplicates import remove_duplicates, remove_overlap, report_removed
from rl.data.likeness import column_name
from rl.data.rows import read_rows
from rl.data.tasks import TaskSet
from rl.methods.common.lengths import LengthCheck
from rl.models.chat.replies import PartlyRendered
from rl.models.rendering import Renderer
from rl.trainer.prepared import Example, Prepared

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_PROMPTS = ("prompt", "question", "instruction", "input")
_REPLIES = ("completion", "response", "answer", "output", "tools")

Read = Callable[[str, dict[str, Any]], Example | None]


class RowFiles(NamedTuple):
    """The options of a stage that say which rows it has."""

    stage: str
    train: list[str]
    eval: str | None
    eval_share: float
    dedupe: bool


def read_examples(
    prepared: Prepared, files: RowFiles, read: Read, renderer: Renderer, evaluated: Mapping[str, TaskSet]
) -> None:
    """Fills in `prepared`. If earlier stages have yet to write the training rows, it only checks the rest."""
    splits = {"train": TaskSet(), "eval": TaskSet()}
    examples: dict[str, dict[str, Example]] = {"train": {}, "eval": {}}
    for given, sources in (("train", files.train), ("eval", [files.eval] if files.eval else [])):
        lengths, garbled = LengthCheck(renderer, prepared.max_seq_len), list[str]()
        for place, raw in _rows(sources, given, all_sources=[*files.train, *sources]):
            row = _standard(raw)
            try:
                example = _example(read, place, row)
            except PartlyRendered as error:
                if row.get("labelled_by") != "model":
                    raise
                garbled.append(str(error))  # A sampled reply may misplace its tags, which must not end a pipeline.
                continue
            if not example:
                splits[given].removed["pairs of equal replies" if "chosen" in row else "rows that teach nothing"] += 1
            elif lengths.within(place, max(len(path.ids) for path in example.sequence.paths)):
                task = _as_task(place, example.about or row)
                example.prompt, example.about = _prompt_of(task), {}
                split = "eval" if example.prompt % 10_000 < 10_000 * files.eval_share else given
                examples[split][place] = example
                splits[split].add(task)
        if garbled and not examples[given]:
            raise UserError(garbled[0])
        if garbled:
            first = garbled[0].splitlines()[0]
            prepared.warnings.append(
                f"stages.{files.stage}: left out {len(garbled):,} model-labelled rows, such as {first}"
            )
        if lengths.count:
            prepared.settle_long(f"stages.{files.stage}: {lengths.report(given, 'row')}")
    if not files.train:
        return

    warnings = _remove_repeats(splits, examples, files, evaluated)
    prepared.warnings += [f"stages.{files.stage}: {warning}" for warning in warnings]
    prepared.examples = {place: examples["train"][place] for place in splits["train"].ids}
    if not prepared.examples:
        raise UserError(
            f"stages.{files.stage}.train: {', '.join(files.train)} has no rows to train on.\n"
            "Check the file. If a stage wrote it, give that more tasks or samples, or a lower min_reward."
        )
    held_out = splits["eval"].sample(prepared.recipe.eval.tasks)
    prepared.held_out_examples = [examples["eval"][task.id] for task in held_out]
    tokens = sum(len(example.sequence) for example in prepared.examples.values())
    prepared.notes.append(
        f"{files.stage}: {len(prepared.examples):,} examples with {tokens:,} targets to learn, "
        f"and {len(held_out):,} held out{report_removed(*splits.values())}"
    )


def _rows(sources: list[str], split: str, all_sources: list[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """A row's place is also its id. It begins with its file's name, and where that is shared, with its folders too."""
    for source in sources:
        name = Path(source).name.partition(":")[0]
        namesakes = {other for other in all_sources if Path(other).name.partition(":")[0] == name}
        label = _shortest_unique_ending(source, namesakes - {source})
        for place, row in read_rows(source, split, text_only=True):
            yield (label + place.removeprefix(name) if len(namesakes) > 1 else place), row


def _shortest_unique_ending(source: str, others: set[str]) -> str:
    """Not the whole path, which changes when a pipeline's folder is moved."""
    parts = Path(source).parts
    for count in range(1, len(parts)):
        if all(Path(other).parts[-count:] != parts[-count:] for other in others):
            return "/".join(parts[-count:])
    return source


def _remove_repeats(
    splits: dict[str, TaskSet],
    examples: dict[str, dict[str, Example]],
    files: RowFiles,
    evaluated: Mapping[str, TaskSet],
) -> list[str]:
    """Also removes the training rows that an evaluation asks. Returns a warning for each overlap that stays."""
    for tasks in splits.values():
        remove_duplicates(tasks, "exact" if files.dedupe else "none")
    held_out = {**evaluated, files.stage: splits["eval"]}
    warnings = remove_overlap(splits["train"], held_out, "near" if files.dedupe else "none")
    if files.dedupe:  # A prompt that several of an environment's tasks share does not identify one.
        counts = Counter(_prompt_of(task) for tasks in evaluated.values() for task in tasks)
        asked = {prompt for prompt in counts if counts[prompt] == 1} | {e.prompt for e in examples["eval"].values()}
        shared = np.array([examples["train"][place].prompt in asked for place in splits["train"].ids], bool)
        splits["train"].remove(shared, "with a held-out prompt")
    return warnings


def _prompt_of(task: Task) -> int:
    return derive_seed(json.dumps(task.messages, sort_keys=True, default=str))


def _example(read: Read, place: str, row: dict[str, Any]) -> Example | None:
    try:
        return read(place, row)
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
