"""What some keys of a recipe, or serving, imply for the rest of it."""

from rl.config.algorithm import CorrectionConfig
from rl.config.recipe import Recipe
from rl.config.serving import ENDLESS, LIVE
from rl.core.errors import UserError


def with_correction(recipe: Recipe) -> Recipe:
    """For samples from a slightly different policy than the one that the learner scores."""
    correction = recipe.algorithm.correction or CorrectionConfig(use="truncated")
    return recipe.with_value(("algorithm", "correction"), correction)


def made_repeatable(recipe: Recipe) -> Recipe:
    """What `deterministic` needs."""
    needed = {"engines": 1, "max_staleness": 0}
    for key, value in needed.items():
        if key in recipe.rollout.model_fields_set and getattr(recipe.rollout, key) != value:
            raise UserError(f"rollout.{key}: with deterministic: true, this must be {value}.\nSet it to that.")
    return recipe.replace(rollout=recipe.rollout.replace(**needed))


def for_serving(recipe: Recipe) -> Recipe:
    serve, every = recipe.serve, recipe.eval.every
    if LIVE in recipe.envs:
        raise UserError(f"envs.{LIVE}: this name stands for the traffic.\nRename the environment.")
    if recipe.deterministic:
        raise UserError("deterministic: traffic cannot be repeated.\nRemove it.")
    if not recipe.rollout.temperature_schedule.is_constant:
        raise UserError("rollout.temperature: a server has no last step for a schedule to reach.\nUse a number.")
    if not recipe.eval.at_start:
        raise UserError("eval.at_start: the gate needs the first model's score.\nRemove it.")
    if not every:
        raise UserError("eval.every is 0, so no version could pass the gate.\nSet it to a number of steps, such as 10.")
    max_staleness = serve.max_staleness or 4 * every
    if max_staleness < every:
        raise UserError(
            f"serve.max_staleness is {max_staleness}, so the served version's replies would be too stale before "
            f"a candidate is evaluated.\nRaise it to eval.every, which is {every}, or lower that."
        )

    served = recipe.replace(
        steps=ENDLESS,
        serve=serve.replace(max_staleness=max_staleness),
        algorithm=recipe.algorithm.replace(group_size=serve.batch_size, groups_per_step=1, refill=None),
        # Rewards follow whatever users ask, so a change in them says little. The gate is what guards the model.
        guard=recipe.guard.replace(spike="off", collapse="off", monitors="off"),
    )
    served._serves = True
    return served
