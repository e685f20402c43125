"""Grade each row's `completion` against its other columns. Prints a line of JSON for each row, in order."""

import argparse
import asyncio
import json
import sys


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("grader", metavar="GRADER", help="a name from `rl list`, or file.py:name")
    parser.add_argument("file", metavar="FILE", help="JSON Lines, JSON, CSV, TSV or Parquet")
    parser.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="the grader's options")
    parser.add_argument("--processes", type=int, choices=range(1, 257), metavar="N", default=2, help="default: 2")


def run(arguments: argparse.Namespace) -> None:
    from rl.config.load import load_grader
    from rl.core.errors import UserError
    from rl.rollout.grading.verdict import Unsuitable
    from rl.runs.storage.records import score_to_json
    from rl.workflows.grading import grade_file

    async def show() -> None:
        rows, values, faults = 0, [], []
        async for score in grade_file(
            load_grader(arguments.grader, arguments.overrides), arguments.file, arguments.processes
        ):
            line = score_to_json(score)
            print(json.dumps({"score": line.pop("value"), **line}), flush=True)
            rows += 1
            faults += [score.error] * isinstance(score, Unsuitable)
            values += [score.value] * (score.value is not None and score.applies)
        if faults and len(faults) == rows:
            raise UserError(f"No row can be graded: {faults[0]}.\nCorrect the file, or the grader's options.")
        mean = f", with a mean of {sum(filter(None, values)) / len(values):.3f}" if values else ""
        print(f"{len(values)} of {rows} rows have a score{mean}.", file=sys.stderr)

    asyncio.run(show())
