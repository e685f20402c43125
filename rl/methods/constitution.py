"""The method `constitution`: writes data in which replies keep to a list of principles.

Its environments and its grader are in `rl.rollout.constitution`, a path that stored recipes name.
"""

from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from rl.config.env import EnvConfig
from rl.config.grader import GraderConfig
from rl.config.recipe import Recipe
from rl.config.section import BadKey, Schedule, Strings
from rl.core.errors import UserError, nearest
from rl.methods.base import Artifact
from rl.methods.rejection_sampling import RejectionSampling, Row, SamplingConfig

_JUDGE = "constitution"  # The name of the grader that it adds.
_SAMPLES = {"revise": 1, "rank": 2, "deliberate": 4}
_WRAPPERS = {"revise": "rl.rollout.constitution:Revision", "deliberate": "rl.rollout.constitution:Deliberation"}


class ConstitutionConfig(SamplingConfig):
    """The options of `constitution`."""

    principles: Strings = Field(min_length=1)
    """The principles that replies should follow."""
    mode: Literal["revise", "rank", "deliberate"] = "revise"
    """Whether replies are rewritten (`revise`), compared (`rank`) or reasoned out (`deliberate`). `samples` then
    defaults to 1, 2 or 4.
    """
    judge: str | None = None
    """An entry of `frozen`, local or remote. `rank` and `deliberate` need one. In `revise`, it critiques and rewrites
    in the model's place.
    """
    rounds: PositiveInt = 1
    """For `revise`, how many times a reply is critiqued and rewritten."""
    min_judge_score: float = 0.7
    """For `deliberate`, the lowest score from the judge that is kept."""

    @model_validator(mode="before")
    @classmethod
    def _samples_by_mode(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {"samples": _SAMPLES.get(str(values.get("mode")), _SAMPLES["revise"])} | values

    @model_validator(mode="after")
    def _can_be_judged(self) -> Self:
        if self.mode != "revise" and not self.judge:
            raise BadKey("judge", f"the mode {self.mode} needs one. Name an entry of `frozen`.")
        if self.mode == "rank" and self.samples < 2:
            raise BadKey("samples", "a pair takes two. Use 2 or more.")
        return self


class Constitution(RejectionSampling[ConstitutionConfig]):
    """Has replies revised, ranked or reasoned out under written principles, and keeps them as data."""

    Config = ConstitutionConfig

    @property
    def gives(self) -> tuple[Artifact, ...]:
        return ("pairs",) if self.config.mode == "rank" else ("sft",)

    def adjust(self, recipe: Recipe) -> Recipe:
        judge = self.config.judge
        if judge and judge not in recipe.frozen:
            hint = nearest(judge, recipe.frozen) if recipe.frozen else "Declare it there."
            raise UserError(f"stages.{self.name}.judge: `frozen` has no model named {judge}. {hint}")
        recipe = super().adjust(recipe)
        return recipe.replace(envs={name: self._under_principles(env) for name, env in recipe.envs.items()})

    def _under_principles(self, env: EnvConfig) -> EnvConfig:
        config, graders = self.config, dict(env.graders)
        judge: dict[str, Any] = {"model": config.judge, "principles": config.principles}
        if config.mode == "rank":
            graders[_JUDGE] = GraderConfig(use="rl.rollout.constitution:Ranking", **judge)
            return env.replace(graders=graders)
        if config.mode == "deliberate":  # It does not read the reasoning, so nothing there is written to please it.
            graders[_JUDGE] = GraderConfig(use="judge", weight=Schedule(value=0), **judge)
        kept = {key: getattr(env, key) for key in EnvConfig.model_fields}
        options = {
            "env": vars(env.plugin),
            "principles": config.principles,
            "critic": config.judge,
            "rounds": config.rounds,
        }
        return EnvConfig.model_validate(kept | options | {"graders": graders, "use": _WRAPPERS[config.mode]})

    def is_graded(self, episode: Row) -> bool:
        return bool(episode["scores"].keys() - {_JUDGE})

    def demonstrations(self, episode: Row) -> list[Row]:
        verdict, row = episode["scores"].get(_JUDGE), episode["info"].get("demonstration")
        if not row or (verdict and verdict["value"] < self.config.min_judge_score):
            return []
        return [row]
