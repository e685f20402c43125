"""Validate a recipe's keys, data, plugins and resources, without loading weights."""

import argparse

import rl
from rl.cli import add_recipe


def configure(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument(
        "--plan", action="store_true", help="propose settings that fit the GPUs, from the model's config.json alone"
    )
    parser.add_argument(
        "--gpus", metavar="COUNTxKIND", help="judge it for these GPUs and not for those here, as in 16xH100 or 4x48GB"
    )
    parser.add_argument("--gpus-per-node", type=int, metavar="N", help="of those GPUs, on each node; 8 by default")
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
        plan=arguments.plan,
        gpus=arguments.gpus,
        gpus_per_node=arguments.gpus_per_node,
    )
