"""The method `select`: the best step of some runs or stages, passed on as a model."""

from typing import Any

from pydantic import NonNegativeFloat, PositiveFloat

from rl.config.paths import lasting
from rl.config.recipe import Recipe
from rl.config.section import Strings
from rl.config.stage import StageConfig
from rl.core.errors import UserError
from rl.methods.base import Method
from rl.methods.common.choosing import candidates_of, decide, goal_of
from rl.models.files import ModelFiles
from rl.runs.analysis.choice import Candidate, Goal
from rl.runs.folder import RunFolder
from rl.runs.monitoring.display import Display
from rl.runs.storage.files import remove_folder, replace_folder
from rl.runs.storage.opening import open_run
from rl.trainer.extraction import extract
from rl.trainer.prepared import Prepared

Places = dict[int, tuple[RunFolder, int]]
"""For each candidate's number, its run and its step there."""


class SelectConfig(StageConfig):
    """The options of `select`."""

    among: Strings = []
    """The stages to choose from. By default, all earlier ones that gave a policy. Outside a pipeline it names run
    folders.
    """
    objective: dict[str, NonNegativeFloat] = {}
    """Weights by environment, for the mean held-out score that is maximised. By default, all count equally."""
    max_regression: NonNegativeFloat | dict[str, NonNegativeFloat] = {}
    """Leaves out steps whose score is further than this below step 0's: one number, or one for each environment."""
    max_tokens: PositiveFloat | None = None
    """Leaves out steps whose held-out episodes take more tokens than this, in the mean over environments."""


class Selection(Method[SelectConfig]):
    """Picks the step with the best held-out scores, within limits, among earlier stages or other runs."""

    Config = SelectConfig
    takes = {"among": "runs"}
    needs_envs = needs_graders = runs_loop = False

    def prepare(self, recipe: Recipe) -> Prepared:
        if not self.config.among:
            raise UserError(f"stages.{self.name}.among: no stage trains before it.\nName run folders to choose from.")
        return Prepared(recipe, ModelFiles(recipe.model), has_learner=False)

    def require_scores(self, scores: list[str]) -> None:
        unknown = [env for env in self.config.objective if env not in scores]
        if unknown:
            raise UserError(f"the objective names {unknown[0]}.\nChoose from: {', '.join(scores)}.")

    def finish(self, prepared: Prepared, run: RunFolder, display: Display) -> dict[str, Any]:
        candidates, places = self._candidates(display)
        leader = decide(candidates, self._goal(candidates), display).leader
        assert leader
        source, step = places[leader.step]
        remove_folder(run.partial_model)
        extract(source, step, run.partial_model, merged=True)
        replace_folder(run.partial_model, run.model)

        run.write_recipe(run.recipe() | {"steps": leader.step})  # Readers take that for the step of `model/`.
        run.rewind(-1)
        for candidate in (candidates[0], leader):
            shared = (row for env, row in candidate.rows.items() if all(env in other.rows for other in candidates))
            run.append("evals", [row | {"step": candidate.step, "elapsed_s": 0} for row in shared])
        display.say(f"The choice, {source.path.name}'s own step {step}, is in {run.model}", "green")
        return {"chosen": f"step {step} of {source.path.name}"}

    def _candidates(self, display: Display) -> tuple[list[Candidate], Places]:
        """The runs' steps are numbered on, one run after another."""
        candidates, places, offset = list[Candidate](), Places(), 0
        for source in (open_run(name, lasting) for name in self.config.among):
            own = [candidate for candidate in candidates_of(source) if candidate.step or not offset]
            for candidate in own:
                places[offset + candidate.step] = source, candidate.step
                candidate.step += offset
            numbers = ", ".join(f"{c.step} (its {c.step - offset})" if offset else str(c.step) for c in own)
            display.say(f"From {source.path.name}: step{'s' * (len(own) > 1)} {numbers}")
            candidates, offset = candidates + own, own[-1].step
        return candidates, places

    def _goal(self, candidates: list[Candidate]) -> Goal:
        limits = self.config.max_regression
        regressions = [f"{env}={fall}" for env, fall in limits.items()] if isinstance(limits, dict) else [str(limits)]
        objective = [f"{env}={weight}" for env, weight in self.config.objective.items()]
        return goal_of(candidates, objective, regressions, self.config.max_tokens)
