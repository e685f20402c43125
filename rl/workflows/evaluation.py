"""`rl eval`: evaluating models, a run's steps and variants of a recipe, each against the first."""

import json
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl.config.load import load_recipe
from rl.config.paths import output
from rl.core.errors import RunError, UserError
from rl.models.files import ModelFiles
from rl.rollout.frozen import declared
from rl.runs.analysis.statistics import paired
from rl.runs.analysis.summary import task_scores
from rl.runs.folder import RunFolder
from rl.runs.monitoring.display import Display, difference_text, score_text
from rl.runs.storage.files import to_lines
from rl.runs.storage.lineage import Lineage
from rl.trainer.evaluation import Evaluation
from rl.trainer.extraction import extract, is_adapter, kept_steps, require_kept
from rl.workflows.result import short
from rl.workflows.sampling import evaluate_once

Row = dict[str, Any]


@dataclass(frozen=True)
class Trial:
    """What all subjects have in common."""

    recipe: str
    url: str | None
    key_variable: str


@dataclass(frozen=True)
class Subject:
    name: str
    overrides: tuple[str, ...]
    step_of: tuple[Path, int] | None = None
    """A run's step that has to be made into a model first."""


def subjects(trial: Trial, overrides: Sequence[str], models: list[str], variants: list[list[str]]) -> list[Subject]:
    """Every model under the recipe as it is, and under each variant. Each is checked here, before any is played."""
    for name, *changes in variants:
        if "=" in name or not changes:
            raise UserError(
                f"--variant {name}: give a name, and then what it changes.\nAs in: --variant warm eval.temperature=1"
            )
    found = []
    for model in [_model(name, trial) for name in models] or [Subject("", ())]:
        for name, *changes in [[""], *variants]:
            label = ", ".join(filter(None, (model.name, name))) or "recipe"
            found.append(Subject(label, (*overrides, *model.overrides, *changes), model.step_of))
            recipe = load_recipe(trial.recipe, found[-1].overrides)
            with declared(recipe.frozen, load=False):
                for env in recipe.envs.values():
                    env.plugin.build()
            if not trial.url and not model.step_of:
                ModelFiles.find(recipe.model)
    if len({subject.name for subject in found}) < len(found):
        raise UserError("A model or a variant is given twice.\nGive each once.")
    return found


def _model(name: str, trial: Trial) -> Subject:
    folder, _, number = name.rpartition("@")
    if folder and not number.isdigit() and (output(folder) / "run.json").is_file():
        raise UserError(f"--model {name}: after @ comes a step's number.\n`rl select {folder}` finds the best.")
    folder, step = (folder, int(number)) if folder and number.isdigit() else (name, None)
    if trial.url or (step is None and not (output(folder) / "run.json").is_file()):
        return Subject(name, (_use(name),))
    run = RunFolder.open(output(folder))
    if run.stages():
        if step is not None or not run.model.is_dir():
            raise UserError(f"--model {name}: this pipeline has no such model.\nName one of its stages' folders.")
        return Subject(name, (_use(run.model),))
    if step is None and (lineage := Lineage.read(run)).versions:
        step = lineage.step  # A later checkpoint may have failed the gate.
    if step == 0:
        return Subject(name, (_use(run.base_model().folder()),))
    step = require_kept(run, step)
    source, name = kept_steps(run)[step], f"{folder.rstrip('/')}@{step}"
    if isinstance(source, Path) and not is_adapter(source):
        return Subject(name, (_use(source),))
    return Subject(name, (), (run.path, step))


def _use(model: str | Path) -> str:
    return f"model={json.dumps(str(model), ensure_ascii=False)}"


def _evaluate(trial: Trial, subject: Subject) -> Evaluation:
    with tempfile.TemporaryDirectory(prefix="rl-model-") as folder:
        if subject.step_of:
            extract(RunFolder(subject.step_of[0]), subject.step_of[1], Path(folder), merged=True)
        recipe = load_recipe(trial.recipe, [*subject.overrides, *[_use(folder)] * bool(subject.step_of)])
        return evaluate_once(recipe, trial.url, trial.key_variable)


def _evaluate_apart(trial: Trial, subject: Subject) -> Evaluation:
    """vLLM starts only once in a process, and only its end is sure to free the GPU."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(_evaluate, trial, subject).result()  # Each episode has a deadline.
        except BrokenProcessPool as error:
            raise RunError(f"The process that evaluated {subject.name} died, perhaps for lack of memory.") from error


def compare(trial: Trial, everyone: list[Subject], episodes: Path | None, as_json: bool) -> None:
    if episodes and (episodes.is_dir() or not os.access(episodes.parent, os.W_OK)):
        raise UserError(f"--episodes: {episodes} cannot be written.\nChoose another file.")
    results: dict[str, Evaluation] = {}
    try:
        for subject in everyone:
            if len(everyone) > 1 or subject.step_of:
                print(f"Evaluating {subject.name}", file=sys.stderr)
            evaluate = _evaluate if trial.url or len(everyone) == 1 else _evaluate_apart
            results[subject.name] = evaluate(trial, subject)
    finally:  # What was finished before a failure is still shown.
        rows = _with_differences(results)
        if episodes and results:
            episodes.write_text(to_lines({"subject": n, **e} for n, result in results.items() for e in result.episodes))
        if as_json:
            print(to_lines(rows), end="")
        else:
            _show(rows, results, Display())


def _with_differences(results: dict[str, Evaluation]) -> list[Row]:
    scores = {name: task_scores(result.episodes) for name, result in results.items()}
    rows = [{"subject": name, **row} for name, result in results.items() for row in result.rows]
    first = next(iter(results), "")
    pairs = [
        (row, paired(scores[row["subject"]][row["env"]], scores[first].get(row["env"], {})))
        for row in rows
        if row["subject"] != first
    ]
    count = sum(found is not None for _, found in pairs)
    for row, found in pairs:
        row["difference"] = found and {"against": first, **found.to_json(count)}
    return rows


def _show(rows: list[Row], results: dict[str, Evaluation], display: Display) -> None:
    for row in sorted(rows, key=lambda row: row["env"]):
        who = f", {row['subject']}" if len(results) > 1 else ""
        display.say(f"{row['env']}{who}: {score_text(row)}", "bold")
        if "difference" in row:
            found = row["difference"]
            display.say(f"  against {found['against']}: {difference_text(found)}" if found else "  no tasks to pair")
        display.say("  " + ", ".join(f"{name} {mean:.3f}" for name, mean in (row["graders"] | row["parts"]).items()))
        if passes := [key for key in row if key.startswith("pass@") and not key.endswith("_ci")]:
            display.say("  " + ", ".join(f"{key} {_with_ends(row, key, 3)}" for key in passes))
        length = f"{_with_ends(row, 'mean_tokens', 1)} tokens an episode; " if row["mean_tokens"] else ""
        display.say(f"  {length}{row['truncated']:.0%} of replies were cut off")
        if len(results) == 1:
            _show_examples([e for e in results[row["subject"]].episodes if e["env"] == row["env"]], display)
    if (count := sum(bool(row.get("difference")) for row in rows)) > 1:
        display.say(f"Differences are paired by task, and corrected for {count} comparisons.", "dim")


def _with_ends(row: Row, key: str, digits: int) -> str:
    ends = row[f"{key}_ci"]
    return f"{row[key]:.{digits}f}" + (f" ({ends[0]:.{digits}f} to {ends[1]:.{digits}f})" if ends else "")


def _show_examples(episodes: list[Row], display: Display) -> None:
    graded = [episode for episode in episodes if episode["reward"] is not None and episode["calls"]]
    picks = (("best", max), ("worst", min)) if len({episode["reward"] for episode in graded}) > 1 else (("one", max),)
    for label, pick in picks if graded else ():
        episode = pick(graded, key=lambda episode: episode["reward"])
        asked = short(episode["calls"][0]["messages"][-1]["content"])
        display.say(f"  {label:<6}{asked}\n        {short(episode['completion'])}  (reward {episode['reward']:g})")
