"""How often intervals hold the truth, and how often `rl select` declares a winner, in simulation.

python -m benchmarks.intervals
"""

from tests.support.simulated import SETTINGS, coverage, winners

_TRIALS = 4000


def main() -> None:
    for setting in SETTINGS:
        means, differences = coverage(setting, _TRIALS)
        two, eight = (winners(setting, [0] * count, _TRIALS).sum() for count in (2, 8))
        print(
            f"{setting[0]} tasks x {setting[1]}, mean {setting[2] / sum(setting[2:]):.2f}: covered {means:.1%}, "
            f"three differences {differences:.1%}; a winner among 2 equal steps {two:.1%}, among 8 {eight:.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
