"""Change the number of a live run's engines."""

import argparse


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN", help="the run's folder or URL")
    parser.add_argument("--engines", metavar="N", type=int, required=True, help="how many the run should have")


def run(arguments: argparse.Namespace) -> None:
    from rl.runs.storage.opening import live_run
    from rl.trainer.scaling import request_engines

    request_engines(live_run(arguments.folder), arguments.engines)
    print(f"The run is changing to {arguments.engines} engines. New ones join as soon as the cluster has room.")
