"""Change the number of a live run's engines."""

import argparse
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN", type=Path, help="the run's folder")
    parser.add_argument("--engines", metavar="N", type=int, required=True, help="how many the run should have")


def run(arguments: argparse.Namespace) -> None:
    from rl.config.paths import output
    from rl.runs.folder import RunFolder
    from rl.trainer.scaling import request_engines

    request_engines(RunFolder(output(arguments.folder)), arguments.engines)
    print(f"The run is changing to {arguments.engines} engines. New ones join as soon as the cluster has room.")
