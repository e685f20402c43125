"""Whether a candidate's held-out scores let it replace the served version."""

from statistics import fmean
from typing import Literal

from rl.config.serving import ServeConfig
from rl.runs.analysis.statistics import paired, weighted
from rl.runs.storage.lineage import Scores, Version

Decision = Literal["promoted", "held", "discarded"]

_ROUNDING = 1e-9


def means(scores: Scores) -> dict[str, float]:
    return {env: fmean(tasks.values()) for env, tasks in scores.items()}


def judge(candidate: Scores, served: Version, config: ServeConfig) -> tuple[Decision, str]:
    """A task that has no score for the candidate counts as its worst, so failing a grader is no way through."""
    filled = {}
    for env, tasks in served.scores.items():
        worst = min([*tasks.values(), *candidate[env].values()])
        filled[env] = {task: candidate[env].get(task, worst) for task in tasks}
    ours, theirs = means(filled), means(served.scores)
    text = f"{fmean(ours.values()):.3f} against {fmean(theirs.values()):.3f}"
    differences = [found for env in filled if (found := paired(filled[env], served.scores[env]))]
    if differences and weighted((1 / len(differences), found) for found in differences).interval()[1] < 0:
        return "discarded", f"it is clearly worse, at {text}"
    if fmean(ours.values()) - fmean(theirs.values()) <= config.min_gain + _ROUNDING:
        return "held", f"it scores {text}" + f", and serve.min_gain is {config.min_gain:g}" * bool(config.min_gain)
    for env, score in ours.items():
        if score < served.best[env] - config.max_regression - _ROUNDING:
            return "held", f"on {env} it scores {score:.3f}, where {served.best[env]:.3f} has been served"
    return "promoted", f"it scores {text}"
