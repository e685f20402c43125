"""Validate a recipe's keys, data, plugins and resources, without loading weights."""

import argparse

import rl
from rl.cli import add_recipe


def configure(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument("--serve", action="store_true", help="check it for `rl serve` instead of `rl train`")
    parser.add_argument("--rewards", action="store_true", help="also try right answers and cheap tricks on the graders")
    parser.add_argument(
        "--cluster", action="store_true", help="also load the model, and try an update on this hardware"
    )
    parser.add_argument(
        "--budget", type=float, default=5.0, metavar="SECONDS", help="the time for grading the rows' own references"
    )


def run(arguments: argparse.Namespace) -> None:
    rl.check(
        arguments.recipe,
        *arguments.overrides,
        rewards=arguments.rewards,
        cluster=arguments.cluster,
        serve=arguments.serve,
        budget_s=arguments.budget,
    )
