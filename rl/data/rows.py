"""Reading the rows of a data file, a data set's folder or a data set on the hub."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rl.core.errors import UserError
from rl.data.csv_rows import csv_rows
from rl.data.json_rows import json_rows
from rl.data.table_rows import dataset_rows, parquet_rows

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_OTHER_FORMATS = {".xlsx", ".xls", ".ods", ".zip", ".zst", ".bz2", ".xz", ".arrow", ".pkl"}
_FILE_SUFFIXES = {".jsonl", ".ndjson", ".json", ".parquet", ".txt", ".gz", *_DELIMITERS, *_OTHER_FORMATS}
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(:.*)?")


def read_rows(source: str | Path, split: str = "train") -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row after its place, such as "train.jsonl, line 3".

    `source` is a JSON Lines, JSON, CSV, TSV or Parquet file, or `owner/name[:config[:split]]`. Where it has
    several splits and names none, `split` chooses: "eval" means test, or else validation.
    """
    splits = ("test", "validation", "eval") if split == "eval" else (split,)
    path = Path(source)
    if _is_data_set(str(source)):
        return dataset_rows(str(source), splits)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _OTHER_FORMATS:
        raise UserError(f"{path}: {suffix} files are not read.\nSave it as CSV, JSON Lines or Parquet.")
    if suffix == ".parquet":
        return parquet_rows(path)
    if suffix in _DELIMITERS:
        return csv_rows(path, _DELIMITERS[suffix])
    return json_rows(path, splits, may_hold_list=suffix == ".json")


def _is_data_set(source: str) -> bool:
    path = Path(source)
    if path.exists():
        return path.is_dir()
    if path.suffix.lower() in _FILE_SUFFIXES:
        return False
    return Path(source.partition(":")[0]).is_dir() or bool(_HUB_NAME.fullmatch(source))
