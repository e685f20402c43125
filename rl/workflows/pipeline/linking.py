"""A chain of stages, each with the paths of what it takes from earlier ones."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rl.config.load import build_recipe, read_interpolated
from rl.config.paths import lasting
from rl.config.recipe import Recipe
from rl.config.stage import ConstitutionConfig, DistillConfig, RewardModelConfig, RowStage, SamplingStage, SelectConfig
from rl.core.errors import UserError
from rl.workflows.pipeline.splitting import Part, split, without_stages

DATA_FILES = {"sft": "sft.jsonl", "pairs": "pairs.jsonl"}


def makes_policy(recipe: Recipe) -> bool:
    return not isinstance(recipe.stage, SamplingStage | RewardModelConfig)


@dataclass
class Pipeline:
    run_dir: Path
    stages: dict[str, Recipe] = field(default_factory=dict)
    _origins: dict[str, str | None] = field(default_factory=dict)
    """What stages will write: for a model, the one that it descends from, and for data, None."""

    def folder(self, name: str) -> Path:
        return self.run_dir / "stages" / name

    def for_checking(self, name: str) -> Recipe:
        """The stage before any other has run. A model's ancestor stands in for it, and data is left out."""
        recipe, origins = self.stages[name].model_copy(deep=True), self._origins
        recipe.model = origins.get(recipe.model) or recipe.model
        if isinstance(stage := recipe.stage, DistillConfig):
            stage.teacher = origins.get(stage.teacher) or stage.teacher
        if isinstance(stage, RowStage):
            stage.train = [source for source in stage.train if source not in origins]
        for frozen in recipe.frozen.values():
            frozen.model, frozen._pending = origins.get(frozen.model) or frozen.model, frozen.model in origins
        return recipe

    def add(self, name: str, part: Part, names: Sequence[str]) -> None:
        values = part.layers.values
        options = values["stages"][name]

        def made_by(key: str, value: Any, what: str) -> Any:
            """The path of a stage's output, if `value` names a stage."""
            return (
                self._output(f"stages.{name}.{key}", value, what)
                if isinstance(value, str) and value in names
                else value
            )

        policies = [earlier for earlier, recipe in self.stages.items() if makes_policy(recipe)]
        model = policies[-1] if policies and "model" not in part.own else values.get("model")
        values |= {"run_dir": str(self.folder(name))} | ({"model": made_by("model", model, "policy")} if model else {})
        if "teacher" in options:
            options["teacher"] = made_by("teacher", options["teacher"], "policy")
        if "train" in options:
            sources = options["train"] if isinstance(options["train"], list) else [options["train"]]
            options["train"] = [made_by("train", s, "sft" if options["use"] == "sft" else "pairs") for s in sources]
            # Environments without graders only supply prompts, so they cannot evaluate.
            values["envs"] = {key: env for key, env in _entries(values, "envs").items() if env.get("graders")}
        if "epochs" in options and "steps" not in part.own:
            values.pop("steps", None)
        if options["use"] == "reward_model" or not values.get("envs"):
            values.pop("frozen", None)
        for key, frozen in _entries(values, "frozen").items():
            if "model" in frozen and not frozen.get("url"):
                frozen["model"] = made_by(f"frozen.{key}.model", frozen["model"], "model")
        recipe = build_recipe(part.layers)
        if isinstance(stage := recipe.stage, SelectConfig):
            among = [made_by("among", entry, "policy") for entry in stage.among or policies]
            stage.among = [str(Path(entry).parent) if entry in self._origins else entry for entry in among]
        if recipe.learner.lora:  # The next stage needs a whole model.
            recipe.learner.lora.export = "merged"
        recipe.metrics.targets = recipe.metrics.targets or str(self.run_dir.parent / ".targets")
        self.stages[name] = recipe
        self._origins[str(self.folder(name) / "model")] = self._origins.get(recipe.model) or recipe.model

    def _output(self, key: str, name: str, what: str) -> str:
        if name not in self.stages:
            raise UserError(
                f"{key}: the stage {name} has not run by then.\n"
                "Move it earlier, or set this key only in the stages that come after it."
            )
        recipe = self.stages[name]
        if what in DATA_FILES:
            makes = set(DATA_FILES) if isinstance(stage := recipe.stage, SamplingStage) else set()
            if isinstance(stage, ConstitutionConfig):
                makes = {"pairs" if stage.mode == "rank" else "sft"}
            if what not in makes or (what == "pairs" and recipe.algorithm.group_size < 2):
                raise UserError(
                    f"{key}: the stage {name} writes no {DATA_FILES[what]}.\nSee docs/stages.md for those that do."
                )
            self._origins[path := str(self.folder(name) / "data" / DATA_FILES[what])] = None
            return path
        if isinstance(recipe.stage, SamplingStage) or (what == "policy" and not makes_policy(recipe)):
            raise UserError(f"{key}: the stage {name} makes no model that can be used here.\nName another.")
        return str(self.folder(name) / "model")


def _entries(values: dict[str, Any], key: str) -> dict[str, dict[str, Any]]:
    section = values.get(key) or {}
    if not isinstance(section, dict) or not all(isinstance(entry, dict) for entry in section.values()):
        raise UserError(f"{key} must give each entry a name, and keys and values. See docs/recipes.md.")
    return section


def load_training(name: str, overrides: Sequence[str] = ()) -> Recipe | Pipeline:
    parts = split(layers := read_interpolated(name, overrides))
    if len(parts) < 2:
        return build_recipe(next((part.layers for part in parts.values()), without_stages(layers)))
    pipeline = Pipeline(lasting(str(layers.values["run_dir"])))
    for stage, part in parts.items():
        try:
            pipeline.add(stage, part, list(parts))
        except UserError as error:
            raise in_stage(stage, error) from error
    return pipeline


def in_stage(name: str, error: UserError) -> UserError:
    return UserError(str(error) if str(error).startswith("stages.") else f"In the stage {name}, {error}")
