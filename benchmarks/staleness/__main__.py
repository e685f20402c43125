"""What stale samples cost in learning, over five seeds. Nothing here is timed, so the parts can run side by side.

python -m benchmarks.staleness [rates] [remedies] [forced]
"""

import io
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from statistics import fmean

import matplotlib.pyplot as plt
import numpy as np
import torch
import transformers

import rl
from benchmarks.data import ROOT
from benchmarks.staleness.forced import EVAL_EVERY, problem_named, recipe_of
from benchmarks.staleness.replay import Replay
from benchmarks.staleness.tasks import PROBLEMS
from rl.runs.analysis.statistics import student_interval
from rl.workflows.loading import load_recipe

SEEDS, STEPS = range(5), 100
RATES = {"topics": 2e-3, "walk": 1e-3}  # The best that `rates` finds.
_LONGEST = 160
_REINFORCE = "algorithm.loss=reinforce"
REMEDIES = {
    "`grpo`": (),
    "`async_grpo`": ("algorithm.use=async_grpo",),
    "Probability mask alone": (
        "algorithm.loss={use: probability_masked, max_change: 0.2, min_ratio: 0, max_ratio: 1e6}",
    ),
    "`cispo`": ("algorithm.use=cispo",),
    "Truncated weights": (_REINFORCE, "algorithm.correction=truncated"),
    "Masked weights, centred": (_REINFORCE, "algorithm.correction=masked", "algorithm.advantage=centred"),
    "Dropping drifted sequences": ("algorithm.loss=sequence_masked",),
    "Plain policy gradient": (_REINFORCE,),
    "Momentum 0.5": ("learner.betas=[0.5,0.999]",),
}
_DIFFER_WHEN_SYNCHRONOUS = (
    "`grpo`",
    "Masked weights, centred",
    "Momentum 0.5",
)  # The rest have the gradient of the first.
_ARMS = {
    "`grpo`, synchronous": ("grpo", 0),
    "`grpo`, staleness 8": ("grpo", 8),
    "`async_grpo`, staleness 8": ("async_grpo", 8),
}


def _settings(task: str, seed: int, steps: int, staleness: int | str) -> tuple[str, ...]:
    return f"seed={seed}", f"steps={steps}", f"learner.lr={RATES[task]}", f"rollout.max_staleness={staleness}"


def _cell(values: list[float]) -> str:
    low, high = student_interval(values)
    return f"{fmean(values):.3f} ± {(high - low) / 2:.3f}"


def _line(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def _replayed(task: str, staleness: int | str, *overrides: str) -> str:
    """The reward after `STEPS` steps. Under `auto`, also the mean staleness."""
    problem = problem_named(task)
    own = f"eval.every={STEPS}", "rollout.staleness_ceiling=32", *overrides
    recipes = [load_recipe(recipe_of(problem), [*_settings(task, seed, STEPS, staleness), *own]) for seed in SEEDS]
    results = [Replay(problem, recipe).run() for recipe in recipes]
    reached = f", at {np.mean([result['staleness'] for result in results]):.1f}" if staleness == "auto" else ""
    return _cell([result["scores"][-1] for result in results]) + reached


def rates() -> None:
    _line("Learning rate", *PROBLEMS)
    for rate in (5e-4, 1e-3, 2e-3, 4e-3):
        _line(f"{rate:g}", *(_replayed(task, 0, f"learner.lr={rate}") for task in PROBLEMS))


def remedies() -> None:
    bounds = 2, 8, 32
    for task in PROBLEMS:
        _line(task, "0", *map(str, bounds))
        for name, overrides in REMEDIES.items():
            synchronous = _replayed(task, 0, *overrides) if name in _DIFFER_WHEN_SYNCHRONOUS else ""
            _line(name, synchronous, *(_replayed(task, bound, *overrides) for bound in bounds))
        _line("`async_grpo`, `auto` up to 32", _replayed(task, "auto", *REMEDIES["`async_grpo`"]))


def _trained(task: str, preset: str, staleness: int, seed: int) -> list[float]:
    """The held-out reward at each evaluation of a real run."""
    settings = _settings(task, seed, _LONGEST if staleness else STEPS, staleness)
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(io.StringIO()):
        run = rl.train(recipe_of(problem_named(task)), *settings, f"algorithm.use={preset}", f"run_dir={scratch}/run")
        assert all(row["staleness_mean"] == min(staleness, row["step"] - 1) for row in run.metrics)
        return [row["score"] for row in run.evals]


def steps_to_reach(target: float, curve: np.ndarray) -> float:
    """Where the line through the evaluations first meets the target."""
    (above,) = np.nonzero(curve >= target)
    if not len(above):
        return np.inf
    after = max(1, above[0])
    return EVAL_EVERY * (after - (curve[after] - target) / (curve[after] - curve[after - 1]))


def _steps_needed(synchronous: np.ndarray, curves: np.ndarray) -> str:
    """As a multiple of the synchronous run's, with an interval from drawing the seeds again."""

    def multiple(seeds: np.ndarray) -> float:
        return steps_to_reach(synchronous[seeds, -1].mean(), curves[seeds].mean(axis=0)) / STEPS

    draws = np.random.default_rng(0).choice(len(SEEDS), (2000, len(SEEDS)))
    ends = np.percentile([multiple(seeds) for seeds in draws], [2.5, 97.5], method="nearest")
    shown = [f"{x:.2f}" if np.isfinite(x) else f"over {_LONGEST / STEPS}" for x in (multiple(np.array(SEEDS)), *ends)]
    return "{} ({} to {})".format(*shown)


def _draw(axes: plt.Axes, task: str, arms: dict[str, np.ndarray]) -> None:
    for name, curves in arms.items():
        steps = EVAL_EVERY * np.arange(curves.shape[1])
        axes.plot(steps, curves.mean(axis=0), label=name.replace("`", ""))
        axes.fill_between(steps, *zip(*(student_interval(list(scores)) for scores in curves.T), strict=True), alpha=0.2)
    target = next(iter(arms.values()))[:, -1].mean()
    axes.axhline(target, color="grey", linewidth=0.8, linestyle=":")
    axes.set(title=task, xlabel="step", ylabel="reward in evaluation")
    axes.spines[["top", "right"]].set_visible(False)


def forced() -> None:
    figure, panels = plt.subplots(1, len(PROBLEMS), figsize=(8.4, 3.4), layout="constrained")
    _line("Task", "Run", f"Reward at step {STEPS}", "Steps to the synchronous reward, as a multiple")
    for axes, task in zip(panels, PROBLEMS, strict=True):
        arms = {name: np.array([_trained(task, *arm, seed) for seed in SEEDS]) for name, arm in _ARMS.items()}
        synchronous = next(iter(arms.values()))
        for name, curves in arms.items():
            needed = "" if curves is synchronous else _steps_needed(synchronous, curves)
            _line(task, name, _cell(list(curves[:, STEPS // EVAL_EVERY])), needed)
        _draw(axes, task, arms)
    panels[-1].legend(frameon=False, loc="lower right")
    figure.savefig(ROOT / "docs" / "staleness.png", dpi=110)


def main() -> None:
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    parts: dict[str, Callable[[], None]] = {"rates": rates, "remedies": remedies, "forced": forced}
    if unknown := set(sys.argv[1:]) - parts.keys():
        sys.exit(f"There is no part named {unknown.pop()}. Choose from: {', '.join(parts)}.")
    for name in sys.argv[1:] or parts:
        parts[name]()


if __name__ == "__main__":
    main()
