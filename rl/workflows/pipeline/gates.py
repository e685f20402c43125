"""The evaluation gate, which stops a pipeline after a stage that did not do well enough."""

from rl.config.recipe import Recipe
from rl.core.errors import RunError, UserError, nearest
from rl.runs.folder import RunFolder


class GateClosed(RunError):
    pass


def require_measurable(recipe: Recipe, scores: list[str]) -> None:
    """`scores` names what the stage will evaluate."""
    gate, key = recipe.stage.gate, f"stages.{recipe.stage_name}.gate"
    if gate and not scores:
        raise UserError(f"{key}: this stage evaluates nothing.\nGive it held-out tasks or rows, or remove the gate.")
    if gate and gate.env and gate.env not in scores:
        raise UserError(f"{key}.env: this stage does not evaluate {gate.env}. {nearest(gate.env, scores)}")


def require_passed(recipe: Recipe, run: RunFolder) -> None:
    """Without `env`, it covers every environment, or the stage's own held-out rows if there is none."""
    if not (gate := recipe.stage.gate):
        return
    evals = run.rows("evals")
    require_measurable(recipe, names := list(dict.fromkeys(row["env"] for row in evals)))
    for env in [gate.env] if gate.env else [name for name in names if name in recipe.envs] or names:
        scores = [row["score"] for row in evals if row["env"] == env]
        for key, found, least in (
            ("score", scores[-1], gate.min_score),
            ("gain", scores[-1] - scores[0], gate.min_gain),
        ):
            if least is not None and not found >= least - 1e-9:
                raise GateClosed(
                    f"The gate of the stage {recipe.stage_name} is closed: the {key} on {env} is {found:.3f}, and "
                    f"min_{key} is {least:g}.\nChange the stage or its gate, and the same command goes on from there."
                )
