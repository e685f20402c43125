"""Reading the rows of a stage that trains on rows, without repeats and without what evaluation asks."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jinja2 import TemplateError

from rl.core.errors import UserError, describe
from rl.data.duplicates import remove_duplicates, remove_overlap, report_removed
from rl.data.layouts import Layout
from rl.data.media import require_text_only
from rl.data.progress import with_progress
from rl.data.reading import Chores, Reading
from rl.data.row_env import is_held_out, prompt_hash
from rl.data.tasks import TaskSet
from rl.methods.common.lengths import LengthCheck
from rl.methods.common.records import Record, as_task, is_labelled_false
from rl.models.chat.replies import PartlyRendered
from rl.models.rendering import Renderer
from rl.trainer.prepared import Example, Prepared

Read = Callable[[str, dict[str, Any]], Example | None]


class RowFiles(NamedTuple):
    """The options of a stage that say which rows it has."""

    stage: str
    train: list[str]
    eval: list[str]
    eval_share: float
    dedupe: bool
    chores: Chores


def read_examples(
    prepared: Prepared, files: RowFiles, read: Read, renderer: Renderer, evaluated: Mapping[str, TaskSet]
) -> None:
    """Fills in `prepared`. If earlier stages have yet to write the training rows, it only checks the rest."""
    splits = {"train": TaskSet(), "eval": TaskSet()}
    examples: dict[str, dict[str, Example]] = {"train": {}, "eval": {}}
    reports: list[str] = []
    for given, sources in (("train", files.train), ("eval", files.eval)):
        lengths, garbled, reading = LengthCheck(renderer, prepared.max_seq_len), list[str](), Reading(files.chores)
        for layout in with_progress(reading.layouts(sources, given, beside=files.train), f"Reading {files.stage}"):
            place = layout.place
            try:
                example = _example(read, layout)
            except UserError as error:
                # A sampled reply may misplace its tags, which must not end a pipeline.
                if isinstance(error, PartlyRendered) and layout.data.get("labelled_by") == "model":
                    garbled.append(str(error))
                else:
                    reading.skip(place, error)
                continue
            if not example:
                splits[given].removed[_why_useless(layout)] += 1
            elif lengths.within(place, max(len(path.ids) for path in example.sequence.paths)):
                task = as_task(Layout(place, example.about) if example.about else layout)
                reading.note_prompt(layout, task.messages)
                example.prompt, example.about = prompt_hash(task.messages), {}
                split = "eval" if is_held_out(example.prompt, files.eval_share) else given
                examples[split][place] = example
                splits[split].add(task)
        if garbled and not examples[given]:
            raise UserError(garbled[0])
        _warn_of_left_out(prepared, files.stage, reading, garbled)
        reports += [f"Columns of {files.stage}: {reading.columns_report()}"] if reading.rows else []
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
    if files.eval_share and not splits["eval"]:
        prepared.warnings.append(f"stages.{files.stage}.eval_share holds out no row. Raise it.")
    held_out = splits["eval"].sample(prepared.recipe.eval.tasks)
    prepared.held_out_examples = [examples["eval"][task.id] for task in held_out]
    tokens = sum(len(example.sequence) for example in prepared.examples.values())
    prepared.notes.append(
        f"{files.stage}: {len(prepared.examples):,} examples with {tokens:,} targets to learn, "
        f"and {len(held_out):,} held out{report_removed(*splits.values())}"
    )
    prepared.notes += dict.fromkeys(reports)


def _why_useless(layout: Layout) -> str:
    if layout.column("chosen"):
        return "pairs of equal replies"
    return "rows labelled false" if is_labelled_false(layout) else "rows that teach nothing"


def _warn_of_left_out(prepared: Prepared, stage: str, reading: Reading, garbled: list[str]) -> None:
    reading.require_few_skipped()
    prepared.warnings += reading.warnings()
    if garbled:
        first = garbled[0].splitlines()[0]
        prepared.warnings.append(f"stages.{stage}: left out {len(garbled):,} model-labelled rows, such as {first}")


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
        counts = Counter(prompt_hash(task.messages) for tasks in evaluated.values() for task in tasks)
        asked = {prompt for prompt in counts if counts[prompt] == 1} | {e.prompt for e in examples["eval"].values()}
        shared = np.array([examples["train"][place].prompt in asked for place in splits["train"].ids], bool)
        splits["train"].remove(shared, "with a held-out prompt")
    return warnings


def _example(read: Read, layout: Layout) -> Example | None:
    require_text_only(layout)
    try:
        return read(layout.place, Record(layout))
    except (TemplateError, TypeError, KeyError, AttributeError, UnicodeError) as error:
        raise UserError(
            f"{layout.place}: the model's chat template cannot render this row: {describe(error)}\n"
            'Give text, or a list of messages such as {"role": "user", "content": "text"}.'
        ) from error
