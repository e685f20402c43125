"""Pick a run's best step by its held-out scores, within limits, and export it with a model card."""

import argparse


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="RUN", help="the run's folder")
    add("--objective", action="append", default=[], metavar="ENV[=WEIGHT]", help="default: the mean of all")
    add("--max-regression", action="append", default=[], metavar="[ENV=]FALL", help="below the untrained model")
    add("--max-tokens", type=float, metavar="N", help="sampled in an average held-out episode")
    add("--to", metavar="FOLDER", help="default: RUN/selected")
    add("--dry-run", action="store_true", help="show the choice, and export nothing")


def run(arguments: argparse.Namespace) -> None:
    from rl.config.paths import output
    from rl.runs.folder import RunFolder
    from rl.runs.monitoring.display import Display
    from rl.workflows.selection import select

    folder = RunFolder.open(output(arguments.folder))
    target = None if arguments.dry_run else output(arguments.to or folder.path / "selected")
    select(folder, arguments.objective, arguments.max_regression, arguments.max_tokens, target, Display())
