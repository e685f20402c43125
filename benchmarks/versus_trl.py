"""Step time here and in TRL, on the same workloads, in turns; and the time to a held-out accuracy of 0.60.

python -m benchmarks.versus_trl [short] [long] [race]

With BRIEF=1 it times 4 steps here and 1 in TRL, instead of 10 and 3.
"""

import os
import sys
from collections import defaultdict
from statistics import fmean, median

import matplotlib.pyplot as plt

from benchmarks.data import ROOT, write_workloads
from benchmarks.measure import INFLIGHT, TRL, Measured, rounds, run_recipe, spread, workload

# Steps to fill the pipeline, and steps in all. Runs are cut off, so none of them winds down.
_WARM_UP = {INFLIGHT: 3, TRL: 1}
_STEPS = {INFLIGHT: 7, TRL: 2} if os.environ.get("BRIEF") else {INFLIGHT: 13, TRL: 4}
_TARGET, _LONGEST_RACE_S = 0.6, 1800
_ENDLESS = ("steps=1000", "device=cpu", "dtype=fastest", "checkpoint.every=0")
_JITTER = f"envs.task.graders.jitter={ROOT / 'benchmarks/workloads/rewards.py'}:jitter"


def _steps(system: tuple[str, ...], name: str, *overrides: str) -> Measured:
    settings = (*_ENDLESS, "eval.tasks=0", "rollout.max_staleness=1", *overrides)
    return run_recipe(system, workload(name), *settings, until=lambda run: len(run.metrics) >= _STEPS[system])


def _race(system: tuple[str, ...], *overrides: str) -> Measured:
    def done(run: Measured) -> bool:
        last = run.evals[-1] if run.evals else {"score": 0, "elapsed_s": 0}
        return last["score"] >= _TARGET or last["elapsed_s"] > _LONGEST_RACE_S

    settings = (*_ENDLESS, "rollout.max_staleness=0", "eval.every=10", "eval.at_start=false", *overrides)
    return run_recipe(system, workload("short"), *settings, until=done)


def _show_races(races: dict[str, list[Measured]]) -> None:
    figure, axes = plt.subplots(figsize=(6.4, 3.4), layout="constrained")
    for colour, (side, runs) in enumerate(races.items()):
        ends = [run.evals[-1] for run in runs]
        outcome = "reached" if all(end["score"] >= _TARGET for end in ends) else "had not always reached"
        print(f"{side} {outcome} {_TARGET} after {spread([end['elapsed_s'] for end in ends], 0)} s:")
        for run in runs:
            print("  " + ", ".join(f"{row['score']:.3f} at step {row['step']}" for row in run.evals), flush=True)
            curve = zip(*((row["elapsed_s"] / 60, row["score"]) for row in run.evals), strict=True)
            axes.plot(*curve, "o-", color=f"C{colour}", markersize=4, label=side if run is runs[0] else None)
    axes.axhline(_TARGET, color="grey", linewidth=0.8, linestyle=":")
    axes.set(xlabel="minutes from the start of the command", ylabel="held-out accuracy", xlim=(0, None), ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(ROOT / "docs" / "versus-trl.png", dpi=110)


def _compare(name: str) -> None:
    runs: dict[str, list[Measured]] = defaultdict(list)
    for _ in rounds():
        runs["Inflight"].append(_steps(INFLIGHT, name))
        runs["TRL"].append(_steps(TRL, name))  # It skips no group, so one run stands against both of our rewards.
        runs["Inflight, no ties"].append(_steps(INFLIGHT, name, _JITTER))
    windows = {side: slice(_WARM_UP[TRL if side == "TRL" else INFLIGHT], _STEPS[INFLIGHT]) for side in runs}
    steady = {side: [run.metrics[windows[side]] for run in runs[side]] for side in runs}
    times = {side: [fmean(row["step_s"] for row in rows) for rows in steady[side]] for side in runs}
    for side in runs:
        rows = [row for rows in steady[side] for row in rows]
        print(
            f"{name}, {side}: {spread(times[side])} s a step, {median(times['TRL']) / median(times[side]):.1f}x TRL; "
            f"single steps {spread([row['step_s'] for row in rows], 1)}; "
            f"{fmean(row['completion_tokens'] for row in rows):.0f} tokens and "
            f"{fmean(row.get('tied_groups', 0) for row in rows):.1f} skipped groups a step; "
            f"peak {max(run.peak_gib for run in runs[side]):.1f} GiB",
            flush=True,
        )


def _compare_races() -> None:
    _show_races({"Inflight": [_race(INFLIGHT, f"seed={seed}") for seed in rounds()], "TRL": [_race(TRL)]})


def main() -> None:
    write_workloads()
    for name in sys.argv[1:] or ("short", "long", "race"):
        _compare_races() if name == "race" else _compare(name)


if __name__ == "__main__":
    main()
