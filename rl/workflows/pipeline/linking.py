"""A chain of stages, each with the paths of what it takes from earlier ones."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rl.config.recipe import Recipe
from rl.core.buckets import inside
from rl.core.errors import UserError
from rl.methods.base import DATA_FILES, Artifact
from rl.methods.recipes import build_recipe, find_method, method_of
from rl.runs.storage.opening import working_folder
from rl.workflows.inputs import with_models
from rl.workflows.pipeline.splitting import Part

_MODELS: tuple[Artifact, ...] = ("policy", "reward_model")


@dataclass
class Pipeline:
    """A recipe for each stage, in order. An option that named an earlier stage holds the path of its result."""

    run_dir: Path | str
    stages: dict[str, Recipe] = field(default_factory=dict)
    _origins: dict[str, str | None] = field(default_factory=dict)
    """What stages will write: for a model, the one that it descends from, and for data, None."""

    def folder(self, name: str) -> Path | str:
        return inside(self.run_dir, f"stages/{name}")

    def _model(self, name: str) -> str:
        return str(inside(self.folder(name), "model"))

    def giving(self, artifact: Artifact) -> list[str]:
        return [name for name, recipe in self.stages.items() if artifact in method_of(recipe).gives]

    def for_checking(self, name: str) -> Recipe:
        """The stage before any other has run. A model's ancestor stands in for it, and data is left out."""
        recipe = self.stages[name]
        recipe = recipe.replace(model=self._ancestor(recipe.model))
        for key, artifact in method_of(recipe).takes.items():
            value = getattr(recipe.stage, key)
            if artifact == "policy":
                value = self._ancestor(value)
            elif artifact in DATA_FILES:
                value = [source for source in value if source not in self._origins]
            recipe = recipe.with_value(("stages", name, key), value)
        for key, frozen in recipe.frozen.items():
            stand_in = frozen.replace(model=self._ancestor(frozen.model))
            stand_in._pending = frozen.model in self._origins
            recipe = recipe.with_value(("frozen", key), stand_in)
        return with_models(recipe)

    def _ancestor(self, model: str) -> str:
        return self._origins.get(model) or model

    def add(self, name: str, part: Part, names: Sequence[str]) -> None:
        """`names` are those of all the stages, also of the later ones."""
        values = part.layers.values
        options = values["stages"][name]
        method = find_method(name, options["use"], part.layers)

        def linked(key: str, value: Any, wanted: tuple[Artifact, ...]) -> Any:
            names_a_stage = isinstance(value, str) and value in names
            return self._result(f"stages.{name}.{key}", value, wanted) if names_a_stage else value

        policies = self.giving("policy")
        if policies and "model" not in part.own:
            values["model"] = policies[-1]
        if values.get("model"):
            values["model"] = linked("model", values["model"], ("policy",))
        values["run_dir"] = str(self.folder(name))

        for key, artifact in method.takes.items():
            if artifact == "policy" and key in options:
                options[key] = linked(key, options[key], ("policy",))
            elif artifact in DATA_FILES and key in options:
                sources = options[key] if isinstance(options[key], list) else [options[key]]
                options[key] = [linked(key, source, (artifact,)) for source in sources]

        _entries(values, "envs")
        method.inherit(values, part.own)
        if not method.plays_episodes or not values.get("envs"):
            values.pop("frozen", None)
        for key, frozen in _entries(values, "frozen").items():
            if "model" in frozen and not frozen.get("url"):
                frozen["model"] = linked(f"frozen.{key}.model", frozen["model"], _MODELS)

        recipe = build_recipe(part.layers)
        if recipe.branch:
            raise UserError(
                "branch: a pipeline cannot be a branch.\n"
                "Branch one stage, with its own recipe: RUN/stages/NAME/config.yaml. Or write model=RUN@STEP."
            )
        for key in method.options_taking("runs"):
            models = [linked(key, entry, ("policy",)) for entry in getattr(recipe.stage, key) or policies]
            makers = {self._model(earlier): str(self.folder(earlier)) for earlier in self.stages}
            runs = [makers.get(model, model) for model in models]
            recipe = recipe.with_value(("stages", name, key), runs)
        if recipe.learner.lora:  # The next stage needs a whole model.
            recipe = recipe.with_value(("learner", "lora", "export"), "merged")
        if not recipe.metrics.targets:
            recipe = recipe.with_value(("metrics", "targets"), str(working_folder(self.run_dir).parent / ".targets"))
        self.stages[name] = recipe
        self._origins[self._model(name)] = self._ancestor(recipe.model)

    def _result(self, key: str, name: str, wanted: tuple[Artifact, ...]) -> str:
        """Where the stage `name` will put one of the wanted things."""
        if name not in self.stages:
            raise UserError(
                f"{key}: the stage {name} has not run by then.\n"
                "Move it earlier, or set this key only in the stages that come after it."
            )
        is_given = any(name in self.giving(artifact) for artifact in wanted)
        file = DATA_FILES.get(wanted[0])
        if not is_given and file:
            raise UserError(f"{key}: the stage {name} writes no {file}.\nName a sampling stage that does.")
        if not is_given:
            raise UserError(f"{key}: the stage {name} makes no model that can be used here.\nName another.")
        if not file:
            return self._model(name)
        # Only the driver reads data, so that is on its disk even if the run is in a bucket.
        path = str(working_folder(self.folder(name)) / "data" / file)
        self._origins[path] = None
        return path


def _entries(values: dict[str, Any], key: str) -> dict[str, dict[str, Any]]:
    section = values.get(key) or {}
    if not isinstance(section, dict) or not all(isinstance(entry, dict) for entry in section.values()):
        raise UserError(f"{key} must give each entry a name, and keys and values. See docs/recipes.md.")
    return section


def in_stage(name: str, error: UserError) -> UserError:
    return UserError(str(error) if str(error).startswith("stages.") else f"In the stage {name}, {error}")
