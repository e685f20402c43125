"""Write one HTML page about runs, live or finished: curves, a comparison, a timeline and the episodes."""

import argparse
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", metavar="RUN", nargs="+", help="a run or a sweep; several runs are compared")
    parser.add_argument("--to", metavar="FILE", help="default: report.html, in the run's folder if it is the only one")
    parser.add_argument("--max-mb", type=float, default=100, metavar="N", help="room for episodes; default: 100")


def run(arguments: argparse.Namespace) -> None:
    from rl.config.paths import output
    from rl.core.buckets import is_url
    from rl.runs.monitoring.display import Display
    from rl.runs.report.document import write_report
    from rl.runs.storage.opening import open_runs

    runs, display = [run for folder in arguments.folders for run in open_runs(folder)], Display()
    is_one_folder = len(arguments.folders) == 1 and not is_url(arguments.folders[0])
    beside = Path(arguments.folders[0]).expanduser() if is_one_folder else Path()
    path = output(arguments.to or beside / "report.html")
    write_report(runs, path, arguments.max_mb, display.warn)
    display.say(f"Wrote {path} ({max(0.1, path.stat().st_size / 1e6):.1f} MB)")
