"""Run a recipe. The same command resumes it."""

import argparse

from rl.cli import add_recipe
from rl.core.heap import hurry_start


def configure(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)


def run(arguments: argparse.Namespace) -> None:
    hurry_start()
    from rl.runs.monitoring.display import Display
    from rl.workflows.pipeline.linking import load_training
    from rl.workflows.training import train

    display = Display()
    train(load_training(arguments.recipe, arguments.overrides), display)
