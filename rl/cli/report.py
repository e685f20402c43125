"""Show what happened in runs, live or finished, as one HTML file or from a server on loopback."""

import argparse
from pathlib import Path

from rl.core.errors import UserError

_DEFAULT_MB = 100


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", metavar="RUN", nargs="+", help="a run or a sweep; several runs are compared")
    parser.add_argument("--to", metavar="FILE", help="default: report.html, in the run's folder if it is the only one")
    parser.add_argument(
        "--max-mb", type=float, default=_DEFAULT_MB, metavar="N", help=f"room for episodes; default: {_DEFAULT_MB}"
    )
    parser.add_argument("--serve", action="store_true", help="follow the runs in a browser, and write no file")
    parser.add_argument("--port", type=int, metavar="N", help="for --serve; default: any free port")


def run(arguments: argparse.Namespace) -> None:
    if arguments.serve and (arguments.to or arguments.max_mb != _DEFAULT_MB):
        raise UserError("--serve writes no file, and reads every episode.\nLeave out --to and --max-mb, or --serve.")
    if arguments.port is not None and not arguments.serve:
        raise UserError("--port is for a report that is served.\nAdd --serve.")
    (_serve if arguments.serve else _write)(arguments)


def _write(arguments: argparse.Namespace) -> None:
    from rl.config.paths import output
    from rl.core.buckets import is_url
    from rl.runs.monitoring.display import Display
    from rl.runs.report.single_file import write_report
    from rl.runs.storage.opening import open_all

    runs, display = open_all(arguments.folders), Display()
    is_one_folder = len(arguments.folders) == 1 and not is_url(arguments.folders[0])
    beside = Path(arguments.folders[0]).expanduser() if is_one_folder else Path()
    path = output(arguments.to or beside / "report.html")
    write_report(runs, path, arguments.max_mb, display.warn)
    display.say(f"Wrote {path} ({max(0.1, path.stat().st_size / 1e6):.1f} MB)")


def _serve(arguments: argparse.Namespace) -> None:
    import asyncio

    from rl.runs.monitoring.display import Display
    from rl.runs.report.server import Site, serve
    from rl.runs.storage.opening import open_all

    display = Display()
    site = Site(lambda: open_all(arguments.folders), display.warn)
    asyncio.run(serve(site, arguments.port or 0, display.say))
