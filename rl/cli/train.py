"""Run a recipe. The same command resumes it."""

import argparse

import rl
from rl.cli import add_recipe
from rl.core.heap import hurry_start


def configure(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)


def run(arguments: argparse.Namespace) -> None:
    hurry_start()
    rl.train(arguments.recipe, *arguments.overrides)
