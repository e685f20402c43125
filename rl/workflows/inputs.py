"""The models of a recipe that are steps of other runs.

Checks use a stand-in, so they convert no weights. A run then keeps a copy of its own, which every node can read, and
which is still there when it resumes. Its stored recipe goes on saying `RUN@STEP`.
"""

import functools
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rl.config.layers import Keys
from rl.config.paths import lasting, split_step
from rl.config.recipe import Recipe
from rl.core.buckets import is_url
from rl.methods.recipes import method_of
from rl.runs.folder import RunFolder
from rl.runs.monitoring.display import Display
from rl.runs.storage.copying import copy_files
from rl.runs.storage.files import remove_folder, replace_folder
from rl.runs.storage.inputs import find_input, input_name
from rl.workflows.kept_steps import KeptStep, names_a_run


def references(recipe: Recipe) -> dict[Keys, str]:
    """Each model that names a run, by its keys."""
    models = recipe.models()
    for option in method_of(recipe).options_taking("policy"):
        models["stages", recipe.stage_name, option] = getattr(recipe.stage, option)
    found = {keys: _reference(name, recipe) for keys, name in models.items() if name}
    return {keys: reference for keys, reference in found.items() if reference}


def _reference(name: str, recipe: Recipe) -> str | None:
    if names_a_run(name):
        return name
    if is_url(name) or is_url(recipe.run_dir) or Path(name).is_dir():
        return None
    # Once a run is deleted, its name without a step looks like one on the hub. Only the copy tells them apart.
    former = str(lasting(name))
    return former if find_input(former, [recipe.run_dir]) else None


def with_models(recipe: Recipe) -> Recipe:
    """The recipe with a folder for each reference: the run's own copy, or before there is one, a stand-in."""
    for keys, reference in references(recipe).items():
        folder, lacks_head = _copy_of(reference, recipe), False
        if not folder:
            kept = KeptStep.find(reference, ".".join(keys))
            folder, lacks_head = kept.stand_in(), kept.is_unconverted_classifier
        if keys[0] == "frozen" and recipe.frozen[keys[1]]._pending:
            # The step itself only stands in for what an earlier stage will make of it.
            recipe = recipe.with_value(keys, folder)
            continue
        recipe = _replaced(recipe, keys, reference, folder)
        if keys[0] == "frozen":
            recipe.frozen[keys[1]]._pending = lacks_head
    return recipe


def lacks_inputs(recipe: Recipe) -> bool:
    return any(not find_input(reference, [recipe.run_dir]) for reference in references(recipe).values())


def keep_inputs(recipe: Recipe, run: RunFolder, display: Display, others: Sequence[Path | str] = ()) -> None:
    """Gives a locked run the copies that it lacks. `others` are runs that may have converted the same steps."""
    for keys, reference in references(recipe).items():
        if find_input(reference, [recipe.run_dir]):
            continue
        remove_folder(run.partial_model)
        run.partial_model.mkdir()
        if copy := _copy_of(reference, recipe, others):
            copy_files(copy, run.partial_model)
        else:
            kept = KeptStep.find(reference, ".".join(keys))
            display.phase(f"Taking {kept} as {'.'.join(keys)}")
            kept.write(run.partial_model)
        folder = run.path / input_name(reference)
        folder.parent.mkdir(exist_ok=True)
        replace_folder(run.partial_model, folder)
        run.upload()


@contextmanager
def with_temporary_models(recipe: Recipe, sections: Sequence[str]) -> Iterator[Recipe]:
    """For a command that loads the models of these sections on this machine, and writes no run."""
    named = references(recipe) | recipe.references
    wanted = {keys: name for keys, name in named.items() if keys[0] in sections}
    with tempfile.TemporaryDirectory(prefix="rl-model-") as scratch:

        def folder_of(reference: str, key: str) -> str:
            kept = KeptStep.find(reference, key)
            if kept.source is None:
                return str(kept.run.base_model().folder())
            if whole := kept.whole_model():
                return whole
            folder = Path(tempfile.mkdtemp(dir=scratch))
            kept.write(folder)
            return str(folder)

        for keys, reference in wanted.items():
            folder = _copy_of(reference, recipe) or folder_of(reference, ".".join(keys))
            recipe = _replaced(recipe, keys, reference, folder)
            if keys[0] == "frozen":
                recipe.frozen[keys[1]]._pending = False
        yield recipe


def restore_references(resolved: dict[str, Any], recipe: Recipe) -> None:
    """Puts back what the user wrote, in a dump of the recipe."""
    for keys, reference in recipe.references.items():
        functools.reduce(dict.__getitem__, keys[:-1], resolved)[keys[-1]] = reference


def _copy_of(reference: str, recipe: Recipe, others: Sequence[Path | str] = ()) -> str | None:
    """A branch must have the very model that its source began with."""
    source = [split_step(recipe.branch)[0]] if recipe.branch else []
    return find_input(reference, [recipe.run_dir, *source, *others])


def _replaced(recipe: Recipe, keys: Keys, reference: str, folder: str) -> Recipe:
    changed = recipe.with_value(keys, folder)
    changed._references = recipe.references | {keys: reference}
    return changed
