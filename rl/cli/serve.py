"""Serve the model through OpenAI's API, and learn from the feedback on its replies."""

import argparse

from rl.cli import add_recipe
from rl.core.heap import hurry_start


def configure(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument("--port", metavar="N", type=int, default=8000, help="default: 8000; 0 takes a free one")
    parser.add_argument("--host", metavar="ADDRESS", default="127.0.0.1", help="default: loopback")


def run(arguments: argparse.Namespace) -> None:
    hurry_start()
    from rl.runs.monitoring.display import Display
    from rl.workflows.loading import load_serving
    from rl.workflows.serving.commands import serve

    serve(load_serving(arguments.recipe, arguments.overrides), arguments.host, arguments.port, Display())
