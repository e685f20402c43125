"""Rows of Parquet files and of `datasets` data sets, as they would be in JSON Lines."""

import datetime
import math
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from rl.core.errors import UserError, describe
from rl.core.typed import as_typed
from rl.data.limits import MAX_DEPTH, MAX_ROW_SIZE, too_deep, too_large

_BATCH_ROWS = 256


def parquet_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    import pyarrow
    import pyarrow.parquet

    done = 0
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
                _require_small(batch, path.name, done)
                yield from _numbered(batch.to_pylist(maps_as_pydicts="strict"), path.name, done)
                done += len(batch)
    except (OSError, KeyError, pyarrow.ArrowException) as error:
        raise UserError(f"{path} cannot be read as Parquet: {error}\nCopy or export it again.") from error


def dataset_rows(source: str, splits: tuple[str, ...]) -> Iterator[tuple[str, dict[str, Any]]]:
    """`source` is NAME, NAME:CONFIG or NAME:CONFIG:SPLIT, where NAME is on the hub or is a folder."""
    name, config, chosen = [source, "", ""] if Path(source).is_dir() else [*source.split(":", 2), "", ""][:3]
    tables = _load(name, config)
    wanted = (chosen,) if chosen else splits
    if not isinstance(tables, dict):  # One split that was saved alone.
        tables = {wanted[0]: tables}
    if not (split := next((split for split in wanted if split in tables), None)):
        raise UserError(
            f"{source} has no split named {' or '.join(wanted)}, only: {', '.join(tables)}.\n"
            f"Name one, as in {name}:{config}:{next(iter(tables))}."
        )
    table, label = tables[split], f"{Path(name).name}, {split}"
    for done in range(0, len(table), _BATCH_ROWS):
        _require_small(table.data.slice(done, _BATCH_ROWS), label, done)
        columns = table[done : done + _BATCH_ROWS]
        rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        yield from _numbered(rows, label, done)


def _load(name: str, config: str) -> Any:
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # It would report even a local folder's format.
    try:
        if any((Path(name) / marker).is_file() for marker in ("dataset_dict.json", "state.json")):
            return datasets.load_from_disk(name)
        return datasets.load_dataset(name, config or None)
    except Exception as error:
        raise UserError(
            f"{name} cannot be loaded as a data set: {describe(error.__cause__ or error)}\n"
            "Give a file's path, or a name as in owner/name:config. A private data set needs HF_TOKEN."
        ) from error


def _require_small(batch: Any, name: str, done: int) -> None:
    for index in range(len(batch)) if batch.nbytes > MAX_ROW_SIZE else ():
        if batch.slice(index, 1).nbytes > MAX_ROW_SIZE:
            raise too_large(f"{name}, row {done + index + 1}")


def _numbered(rows: list[dict[str, Any]], name: str, done: int) -> Iterator[tuple[str, dict[str, Any]]]:
    for number, row in enumerate(rows, done + 1):
        place = f"{name}, row {number}"
        row.pop("__index_level_0__", None)  # pandas adds it.
        yield place, {column: _plain(value, place, 2) for column, value in row.items()}


def _plain(value: Any, place: str, depth: int) -> Any:
    """A table gives each object the keys of every other, with nulls for those that it never had."""
    if isinstance(value, str):
        return value
    if isinstance(value, dict | list) and depth > MAX_DEPTH:
        raise too_deep(place)
    if isinstance(value, dict):
        return {key: _plain(item, place, depth + 1) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_plain(item, place, depth + 1) for item in value]
    if isinstance(value, Decimal):
        return as_typed(float(value), str(value))
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return None if isinstance(value, float) and math.isnan(value) else value
