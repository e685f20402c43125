"""Writes the workloads' data from the public data sets in RL_DATA."""

import json
import os
import shutil
import sys
from pathlib import Path

import rl

ROOT = Path(__file__).parent.parent
_TOPICS = {
    "card_arrival": "delivery",
    "exchange_rate": "exchange",
    "change_pin": "pin",
    "request_refund": "refund",
    "terminate_account": "close",
    "lost_or_stolen_card": "stolen",
}


def public_data(name: str) -> Path:
    path = Path(os.environ.get("RL_DATA", ROOT.parent / "shared" / "data")) / name
    if not path.exists():
        sys.exit(f"Skipped: {name} is not there. Set RL_DATA to the folder of public data sets.")
    return path


def write_workloads() -> None:
    folder = ROOT / "runs" / "benchmark-data"
    folder.mkdir(parents=True, exist_ok=True)
    for split in ("train", "test"):
        rows = [row for _, row in rl.read_rows(public_data(f"banking77/{split}.jsonl")) if row["category"] in _TOPICS]
        lines = (json.dumps({"text": row["text"], "answer": _TOPICS[row["category"]]}) + "\n" for row in rows)
        (folder / f"short-{split}.jsonl").write_text("".join(lines))
    shutil.copyfile(public_data("gsm8k/train.jsonl"), folder / "long-train.jsonl")
    shutil.copyfile(public_data("processbench/gsm8k.jsonl"), folder / "processbench.jsonl")
    pairs = (row | {"completion": row["chosen"]} for _, row in rl.read_rows(public_data("pandalm/pairs.jsonl")))
    (folder / "pandalm.jsonl").write_text("".join(json.dumps(row) + "\n" for row in pairs))


if __name__ == "__main__":
    write_workloads()
