"""`rl.evaluate` and `rl eval`: evaluating models, a run's steps and variants of a recipe, each against the first."""

import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from rl.config.load import Override, RecipeSource
from rl.config.paths import output, split_step
from rl.core.buckets import is_url
from rl.core.environment import called_from, is_users_process
from rl.core.errors import UserError
from rl.core.heap import free_unused
from rl.core.new_process import in_new_process
from rl.models.files import ModelFiles
from rl.orchestrator.placement import choose_backend
from rl.rollout.frozen import declared
from rl.runs.analysis.statistics import paired
from rl.runs.analysis.summary import task_scores
from rl.runs.monitoring.display import Display, difference_text, score_text, short
from rl.runs.storage.files import to_lines
from rl.trainer.evaluation import Evaluation
from rl.workflows.inputs import with_models, with_temporary_models
from rl.workflows.kept_steps import KeptStep, names_a_run
from rl.workflows.loading import load_recipe
from rl.workflows.sampling import evaluate_once

Row = dict[str, Any]


@dataclass(frozen=True)
class _Common:
    """What all subjects have in common."""

    recipe: RecipeSource
    url: str | None
    key_variable: str


@dataclass(frozen=True)
class Subject:
    """One model under one variant of the recipe."""

    name: str
    overrides: tuple[Override, ...]
    is_step: bool = False
    """A run's step, which may have to be made into a model first."""


def evaluate(
    recipe: RecipeSource,
    *overrides: Override,
    models: Sequence[str | os.PathLike[str]] = (),
    variants: Mapping[str, Override | Sequence[Override]] | Iterable[tuple[str, Sequence[Override]]] = (),
    url: str | None = None,
    key_variable: str = "OPENAI_API_KEY",
    episodes: str | os.PathLike[str] | None = None,
    show: Literal["text", "json"] | None = "text",
) -> list[dict[str, Any]]:
    """Scores models on a recipe's held-out tasks, as `rl eval` does. Returns a dict for each model and environment.

    `models` are hub names, folders, runs, or a run's steps as "RUN@STEP". The default is the recipe's model. Each is
    also evaluated under each of `variants`, which maps a name to overrides. All are compared with the first. With
    `url`, an OpenAI-compatible endpoint is asked instead, with the key in `key_variable`. `episodes` is a file to
    write them all to. Raises `RunError` if every episode of an environment fails.
    """
    with called_from("python"):
        common = _Common(recipe, url, key_variable)
        names = [models] if isinstance(models, str | os.PathLike) else models
        pairs = variants.items() if isinstance(variants, Mapping) else variants
        changes = [(name, [given] if isinstance(given, str | Mapping) else list(given)) for name, given in pairs]
        everyone = _subjects(common, overrides, list(map(str, names)), changes)
        return _compare(common, everyone, output(Path(episodes)) if episodes else None, show)


def _subjects(
    common: _Common, overrides: Sequence[Override], models: list[str], variants: list[tuple[str, list[Any]]]
) -> list[Subject]:
    """Every model under the recipe as it is, and under each variant. Each is checked here, before any is played."""
    for name, changes in variants:
        if "=" in name or not changes:
            raise UserError(
                f"--variant {name}: give a name, and then what it changes.\nAs in: --variant warm eval.temperature=1"
            )
    found = []
    for model in [_model(name, common) for name in models] or [Subject("", ())]:
        for name, changes in [("", []), *variants]:
            label = ", ".join(filter(None, (model.name, name))) or "recipe"
            found.append(Subject(label, (*overrides, *model.overrides, *changes), model.is_step))
            recipe = load_recipe(common.recipe, found[-1].overrides)
            with declared(recipe.frozen, load=False):
                for env in recipe.envs.values():
                    env.plugin.build()
            if not common.url:
                ModelFiles.find(with_models(recipe).model)
    if len({subject.name for subject in found}) < len(found):
        raise UserError("A model or a variant is given twice.\nGive each once.")
    return found


def _model(name: str, common: _Common) -> Subject:
    place = name if is_url(name) or common.url else str(output(Path(name).expanduser()))
    if common.url or not names_a_run(place):
        return Subject(name, (_use(name),))
    kept = KeptStep.find(place, f"--model {name}")
    if kept.step is None:
        return Subject(name, (_use(kept.stand_in()),))
    label = f"{split_step(name)[0].rstrip('/')}@{kept.step}"
    return Subject(label, (_use(f"{kept.run.address()}@{kept.step}"),), is_step=True)


def _use(model: str | Path) -> str:
    return f"model={json.dumps(str(model), ensure_ascii=False)}"


def _evaluate(common: _Common, subject: Subject) -> Evaluation:
    sections = ["frozen"] if common.url else ["model", "frozen"]  # At an endpoint, `model` is a name of its own.
    with with_temporary_models(load_recipe(common.recipe, subject.overrides), sections) as recipe:
        return evaluate_once(recipe, common.url, common.key_variable)


def _needs_own_process(common: _Common, subject: Subject, is_only: bool) -> bool:
    """vLLM starts only once in a process, and only the end of that is sure to free the GPU."""
    recipe = load_recipe(common.recipe, subject.overrides)
    uses_vllm = not common.url and choose_backend(recipe.rollout, recipe.is_local) == "vllm"
    may_stay = is_only and (recipe.is_local or not is_users_process())
    return uses_vllm and not may_stay


def _compare(common: _Common, everyone: list[Subject], episodes: Path | None, show: str | None) -> list[Row]:
    if episodes and (episodes.is_dir() or not os.access(episodes.parent, os.W_OK)):
        raise UserError(f"--episodes: {episodes} cannot be written.\nChoose another file.")
    results: dict[str, Evaluation] = {}
    try:
        for subject in everyone:
            if len(everyone) > 1 or subject.is_step:
                print(f"Evaluating {subject.name}", file=sys.stderr)
            if _needs_own_process(common, subject, len(everyone) == 1):
                results[subject.name] = in_new_process(f"evaluated {subject.name}", _evaluate, common, subject)
            else:
                results[subject.name] = _evaluate(common, subject)
                free_unused()
    finally:  # What was finished before a failure is still shown.
        rows = _with_differences(results)
        if episodes and results:
            episodes.write_text(to_lines({"subject": n, **e} for n, result in results.items() for e in result.episodes))
        if show == "json":
            print(to_lines(rows), end="")
        elif show:
            _show(rows, results, Display())
    return rows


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
