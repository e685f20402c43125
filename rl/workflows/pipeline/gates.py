"""The evaluation gate, which stops a pipeline after a stage that did not do well enough."""

from rl.config.stage import GateConfig
from rl.core.errors import RunError, UserError, nearest
from rl.runs.folder import RunFolder


class GateClosed(RunError):
    """A stage finished, but scored too low for the pipeline to go on."""


def require_measurable(name: str, gate: GateConfig | None, scores: list[str]) -> None:
    """`scores` names what the stage will evaluate."""
    key = f"stages.{name}.gate"
    if gate and not scores:
        raise UserError(f"{key}: this stage evaluates nothing.\nGive it held-out tasks or rows, or remove the gate.")
    if gate and gate.env and gate.env not in scores:
        raise UserError(f"{key}.env: this stage does not evaluate {gate.env}. {nearest(gate.env, scores)}")


def require_passed(name: str, gate: GateConfig | None, run: RunFolder) -> None:
    """Without `env`, it covers every environment, or the stage's own held-out rows if there is none."""
    if not gate:
        return
    evals, envs = run.rows("evals"), run.recipe()["envs"]
    evaluated = list(dict.fromkeys(row["env"] for row in evals))
    require_measurable(name, gate, evaluated)
    covered = [gate.env] if gate.env else [env for env in evaluated if env in envs]
    for env in covered or evaluated:
        scores = [row["score"] for row in evals if row["env"] == env]
        figures = {"score": (scores[-1], gate.min_score), "gain": (scores[-1] - scores[0], gate.min_gain)}
        for key, (found, least) in figures.items():
            if least is not None and not found >= least - 1e-9:
                raise GateClosed(
                    f"The gate of the stage {name} is closed: the {key} on {env} is {found:.3f}, and "
                    f"min_{key} is {least:g}.\nChange the stage or its gate, and the same command goes on from there."
                )
