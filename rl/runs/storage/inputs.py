"""A run's own copies of the models that it takes from other runs, which may prune them or be deleted."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import xxhash

from rl.core.buckets import Url, inside, is_url, refusal
from rl.core.transfers import list_files


def input_name(reference: str) -> str:
    """The copy's folder within a run. The hash tells apart two runs whose folders have the same name."""
    readable = re.sub(r"[^\w.-]", "-", reference.partition("?")[0].rpartition("/")[2])
    return f"inputs/{readable[:80]}-{xxhash.xxh32_hexdigest(reference.encode())}"


def find_input(reference: str, run_dirs: Iterable[Path | str]) -> str | None:
    """The first copy that one of these runs holds. The stages of a pipeline share the pipeline's."""
    for run_dir in run_dirs:
        for holder in filter(None, (run_dir, _pipeline_around(run_dir))):
            copy = inside(holder, input_name(reference))
            if _is_whole(copy):
                return str(copy)
    return None


def _pipeline_around(run_dir: Path | str) -> Path | str | None:
    url = Url.parse(str(run_dir)) if is_url(run_dir) else None
    stages = Path(url.path if url else run_dir).parent
    if stages.name != "stages":
        return None
    if not url:
        return stages.parent
    return str(replace(url, path=str(stages.parent))) if len(stages.parent.parts) > 1 else None


def _is_whole(model: Path | str) -> bool:
    if not is_url(model):
        return Path(model, "config.json").is_file()
    url = Url.parse(str(model))
    try:
        return "config.json" in list_files(url)
    except OSError as error:
        raise refusal(url, error, "run_dir") from error
