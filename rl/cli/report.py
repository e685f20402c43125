"""Write one HTML page about runs, live or finished: curves, a comparison, a timeline and the episodes."""

import argparse


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", metavar="RUN", nargs="+", help="a run's folder or URL; several are compared")
    parser.add_argument("--to", metavar="FILE", help="default: report.html, in the run's folder if it is the only one")
    parser.add_argument("--max-mb", type=float, default=100, metavar="N", help="room for episodes; default: 100")


def run(arguments: argparse.Namespace) -> None:
    from rl.config.paths import output
    from rl.core.buckets import is_url
    from rl.runs.monitoring.display import Display
    from rl.runs.report.document import write_report
    from rl.runs.storage.opening import open_run

    runs, display = [open_run(folder) for folder in arguments.folders], Display()
    is_one_folder = len(runs) == 1 and not is_url(arguments.folders[0])
    path = output(arguments.to or (runs[0].path / "report.html" if is_one_folder else "report.html"))
    write_report(runs, path, arguments.max_mb, display.warn)
    display.say(f"Wrote {path} ({max(0.1, path.stat().st_size / 1e6):.1f} MB)")
