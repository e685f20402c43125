"""Show the installed plugins with their options, and the shipped recipes."""

import argparse
import typing

from rl.core.plugins import Kind


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name", nargs="?", help=f"only this plugin, or one of: {', '.join(typing.get_args(Kind))}, recipe"
    )


def run(arguments: argparse.Namespace) -> None:
    from rl.workflows.catalogue import catalogue

    print(catalogue(arguments.name))
