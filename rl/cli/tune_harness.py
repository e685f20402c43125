"""Search for a better harness, with the weights fixed. The same command resumes."""

import argparse

from rl.cli import add_recipe


def configure(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)


def run(arguments: argparse.Namespace) -> None:
    from rl.runs.monitoring.display import Display
    from rl.workflows.tuning.command import tune

    tune(arguments.recipe, arguments.overrides, Display())
