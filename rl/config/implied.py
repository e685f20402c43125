"""What a kind of stage, or serving, implies for the rest of its recipe."""

from typing import Any

from rl.config.grader import GraderConfig
from rl.config.recipe import CheckpointConfig, CorrectionConfig, EnvConfig, Recipe
from rl.config.resilience import GuardConfig
from rl.config.section import Schedule
from rl.config.serving import ENDLESS, LIVE
from rl.config.stage import ConstitutionConfig, DistillConfig, RewardModelConfig, RowStage, SamplingStage
from rl.core.errors import UserError, nearest

JUDGE = "constitution"
"""The name of the grader that a constitution adds."""


def apply_stage(recipe: Recipe) -> None:
    stage = recipe.stage
    if isinstance(stage, RowStage | DistillConfig) and (name := recipe.stage_name) in recipe.envs:
        raise UserError(f"stages.{name}: its held-out score would share a name with envs.{name}.\nRename one of them.")
    if isinstance(stage, RewardModelConfig) and recipe.learner.lora:
        recipe.learner.lora.export = "merged"
    if isinstance(stage, DistillConfig):
        if "values" in recipe.algorithm.advantage.plugin.inputs():
            raise UserError(f"stages.{recipe.stage_name}: distillation has no critic.\nSet its algorithm to grpo.")
        recipe.algorithm.kl, recipe.algorithm.refill = Schedule(value=0), None
        recipe.guard.collapse = "off"  # Rewards are not what it learns from.
    if isinstance(stage, SamplingStage):
        recipe.algorithm.group_size = stage.samples
        recipe.algorithm.refill = recipe.algorithm.overlong = recipe.learner.lora = None
        recipe.eval.tasks, recipe.checkpoint = 0, CheckpointConfig(every=1)
        recipe.guard = GuardConfig(spike="off", collapse="off", weights="off", monitors="off")
        for env in recipe.envs.values():
            env.curriculum = None
    if isinstance(stage, ConstitutionConfig):
        if stage.judge and stage.judge not in recipe.frozen:
            hint = nearest(stage.judge, recipe.frozen) if recipe.frozen else "Declare it there."
            raise UserError(f"stages.{recipe.stage_name}.judge: `frozen` has no model named {stage.judge}. {hint}")
        recipe.envs = {name: _under_constitution(env, stage) for name, env in recipe.envs.items()}


def apply_serving(recipe: Recipe, corrects: bool) -> None:
    serve, algorithm, every = recipe.serve, recipe.algorithm, recipe.eval.every
    if LIVE in recipe.envs:
        raise UserError(f"envs.{LIVE}: this name stands for the traffic.\nRename the environment.")
    if recipe.deterministic:
        raise UserError("deterministic: traffic cannot be repeated.\nRemove it.")
    if not every:
        raise UserError("eval.every is 0, so no version could pass the gate.\nSet it to a number of steps, such as 10.")
    serve.max_staleness = serve.max_staleness or 4 * every
    if serve.max_staleness < every:
        raise UserError(
            f"serve.max_staleness is {serve.max_staleness}, so the served version's replies would be too stale before "
            f"a candidate is evaluated.\nRaise it to eval.every, which is {every}, or lower that."
        )
    recipe._serves, recipe.steps = True, ENDLESS
    algorithm.group_size, algorithm.groups_per_step, algorithm.refill = serve.batch_size, 1, None
    if corrects:  # Replies come from the served version, which is always some steps behind.
        algorithm.correction = algorithm.correction or CorrectionConfig(use="truncated")
    # Rewards follow whatever users ask, so a change in them says little. The gate is what guards the model.
    recipe.guard = recipe.guard.model_copy(update={"spike": "off", "collapse": "off", "monitors": "off"})


def _under_constitution(env: EnvConfig, stage: ConstitutionConfig) -> EnvConfig:
    graders, principles = dict(env.graders), stage.principles
    judge: dict[str, Any] = {"model": stage.judge, "principles": principles}
    if stage.mode == "rank":
        graders[JUDGE] = GraderConfig(use="rl.rollout.constitution:Ranking", **judge)
    elif stage.mode == "deliberate":  # It does not read the reasoning, so nothing there is written to please it.
        graders[JUDGE] = GraderConfig(use="judge", weight=Schedule(value=0), **judge)
    if stage.mode == "rank":
        return env.model_copy(update={"graders": graders})
    reserved = {key: getattr(env, key) for key in EnvConfig.model_fields} | {"graders": graders}
    options = {"env": vars(env.plugin), "principles": principles, "critic": stage.judge, "rounds": stage.rounds}
    use = "rl.rollout.constitution:" + ("Revision" if stage.mode == "revise" else "Deliberation")
    return EnvConfig.model_validate(reserved | options | {"use": use})
