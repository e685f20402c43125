"""Have `rl serve` go back to an earlier promoted version, whether or not it is running."""

import argparse


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN", help="the folder that `rl serve` printed")
    parser.add_argument("--to", metavar="STEP", type=int, help="default: the version before the served one")


def run(arguments: argparse.Namespace) -> None:
    from rl.config.paths import output
    from rl.runs.folder import RunFolder
    from rl.workflows.serving.commands import roll_back

    print(roll_back(RunFolder.open(output(arguments.folder)), arguments.to))
