"""Train every combination of some values under several seeds, and end in one table. The same command resumes."""

import argparse

import rl
from rl.cli import add_recipe
from rl.core.heap import hurry_start


def configure(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)
    add = parser.add_argument
    add("--vary", action="append", default=[], metavar="key=A,B", help="a key and its values; repeat it for a grid")
    add("--seeds", type=int, metavar="N", help="runs of each combination, from the recipe's seed upwards; default: 1")


def run(arguments: argparse.Namespace) -> int:
    hurry_start()
    rows = rl.sweep(arguments.recipe, *arguments.overrides, vary=arguments.vary, seeds=arguments.seeds)
    return int(any(run["status"] == "failed" for row in rows for run in row["runs"]))
