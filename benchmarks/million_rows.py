"""How long `rl check` takes on a large file, and how much memory it needs.

    python -m benchmarks.million_rows [--format jsonl|csv|parquet] [ROWS ...]

Rows are word problems of about 450 bytes. One in 50 repeats an earlier one in capitals, and 500 are also in the
evaluation file.
"""

import argparse
import csv
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.data import ROOT

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TIMEOUT_S = 1800


def problem(number: int) -> dict[str, str]:
    draw = random.Random(number)
    name, thing = draw.choice(["Ada", "Bo", "Chen", "Dara"]), draw.choice(["apples", "stamps", "bolts", "cards"])
    boxes, each = divmod(number, 1000)
    sold = draw.randrange(100)
    left = boxes * each - sold
    return {
        "question": f"{name} keeps {thing} in a shed behind the house. There are {boxes} boxes in it, and each box "
        f"holds {each} {thing}. On market day {name} sells {sold} of them to a neighbour, and carries the rest home "
        f"again. How many {thing} does {name} have at the end of the day?",
        "answer": f"The boxes hold {boxes} * {each} = {boxes * each} {thing} in all.\n"
        f"After the sale there are {boxes * each} - {sold} = {left} {thing} left.\n#### {left}",
    }


def training_rows(count: int) -> Iterator[dict[str, str]]:
    for number in range(count):
        row = problem(number - 1 if number % 50 == 49 else number)
        yield row | {"question": row["question"].upper()} if number % 50 == 49 else row


def write(path: Path, rows: Iterator[dict[str, str]]) -> None:
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), path)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerow(["question", "answer"])
            csv.writer(file).writerows(row.values() for row in rows)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def check(recipe: Path) -> tuple[float, float]:
    """Seconds, and the peak GiB of all its processes together."""
    began, peak = time.monotonic(), 0
    process = psutil.Popen([sys.executable, "-m", "rl", "check", recipe], cwd=ROOT, stdout=subprocess.PIPE, text=True)
    while process.poll() is None:
        if time.monotonic() - began > _TIMEOUT_S:
            process.kill()
        with suppress(psutil.NoSuchProcess):  # One ended while it was being looked at.
            peak = max(peak, sum(p.memory_info().rss for p in [process, *process.children(recursive=True)]))
        time.sleep(0.2)
    output = process.stdout.read()
    if process.returncode:
        sys.exit(f"rl check failed:\n{output}")
    print(*(line for line in output.splitlines() if "training tasks" in line))
    return time.monotonic() - began, peak / 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, nargs="*", default=[1000, 250_000, 1_000_000])
    parser.add_argument("--format", choices=["jsonl", "csv", "parquet"], default="jsonl")
    parser.add_argument("--model", default=_MODEL)
    arguments = parser.parse_args()
    for count in arguments.rows:
        with tempfile.TemporaryDirectory() as scratch:
            train, held_out, recipe = (Path(scratch, n) for n in (f"train.{arguments.format}", "eval.jsonl", "r.yaml"))
            write(train, training_rows(count))
            write(held_out, map(problem, range(count - 500, count + 500)))
            env = {"use": "dataset", "train": train.name, "eval": held_out.name, "graders": {"right": "exact"}}
            recipe.write_text(json.dumps({"model": arguments.model, "envs": {"problems": env}}))
            seconds, peak = check(recipe)
            print(f"{count:,} rows, {train.stat().st_size / 2**20:.0f} MiB: {seconds:.1f} s, {peak:.2f} GiB")


if __name__ == "__main__":
    main()
