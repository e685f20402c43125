"""Grade each row's `completion` against its other columns. Prints a line of JSON for each row, in order."""

import argparse


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("grader", metavar="GRADER", help="a name from `rl list`, or file.py:name")
    parser.add_argument("file", metavar="FILE", help="JSON Lines, JSON, CSV, TSV or Parquet")
    parser.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="the grader's options")
    parser.add_argument("--processes", type=int, choices=range(1, 257), metavar="N", default=2, help="default: 2")


def run(arguments: argparse.Namespace) -> None:
    from rl.workflows.grading import grade

    grade(arguments.grader, arguments.file, arguments.overrides, arguments.processes)
