"""Check a recipe, ship it with its plugins and data to a Ray cluster, and follow its output."""

import argparse
import os

from rl.cli import add_recipe


def configure(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)
    known = os.environ.get("RAY_API_SERVER_ADDRESS")
    parser.add_argument("--address", default=known, required=not known, help="the dashboard's: http://HEAD:8265")
    parser.add_argument("--no-wait", action="store_true", help="return once the job is submitted")
    parser.add_argument("--no-check", action="store_true", help="for data or packages that only the cluster has")


def run(arguments: argparse.Namespace) -> int:
    from rl.runs.monitoring.display import Display
    from rl.workflows.submission import submit

    check, follow = not arguments.no_check, not arguments.no_wait
    return submit(arguments.recipe, arguments.overrides, arguments.address, check, follow, Display())
