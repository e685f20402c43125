"""Pick a run's best step by its held-out scores, within limits, and export it with a model card."""

import argparse


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="RUN", help="the run's folder or URL")
    add("--objective", action="append", default=[], metavar="ENV[=WEIGHT]", help="default: the mean of all")
    add("--max-regression", action="append", default=[], metavar="[ENV=]FALL", help="below the untrained model")
    add("--max-tokens", type=float, metavar="N", help="sampled in an average held-out episode")
    add("--to", metavar="FOLDER", help="default: RUN/selected, or ./selected for a URL")
    add("--dry-run", action="store_true", help="show the choice, and export nothing")


def run(arguments: argparse.Namespace) -> None:
    from rl.config.paths import output
    from rl.core.buckets import is_url
    from rl.runs.monitoring.display import Display
    from rl.runs.storage.opening import open_run
    from rl.workflows.selection import select

    folder = open_run(arguments.folder)
    default = "selected" if is_url(arguments.folder) else folder.path / "selected"
    target = None if arguments.dry_run else output(arguments.to or default)
    select(folder, arguments.objective, arguments.max_regression, arguments.max_tokens, target, Display())
