"""Where paths lead. Ray unpacks a job's working folder anew on each node, and deletes it afterwards."""

import json
import os
from pathlib import Path
from typing import Any

from rl.core.buckets import Url, is_url
from rl.core.errors import UserError


def _job_config() -> dict[str, Any] | None:
    config = os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR")
    return json.loads(config) if config else None


def _is_temporary(path: Path) -> bool:
    uploaded = (_job_config() or {}).get("runtime_env", {}).get("working_dir")
    return bool(uploaded) and path.is_relative_to(Path.cwd())


def portable(path: Path) -> str:
    """A path that means the same in every actor."""
    path = Path(os.path.abspath(path))
    return str(path.relative_to(Path.cwd()) if _is_temporary(path) else path)


def lasting(path: str | Path) -> Path:
    """Where a run, or anything else that is written, belongs."""
    _require_local(path)
    start = Path.cwd() if _job_config() is None else Path.home() / "inflight"
    found = Path(os.path.abspath(start / Path(os.environ.get("RL_HOME", "")).expanduser() / Path(path).expanduser()))
    if _is_temporary(found):
        raise UserError(f"{found} is in the job's working folder, which Ray deletes.\nGive a path outside it.")
    return found


def output(path: str | Path) -> Path:
    """A file or folder named on the command line. Outside a job it is where the shell has it."""
    _require_local(path)
    return Path(path).absolute() if _job_config() is None else lasting(path)


def run_location(run_dir: str) -> Path | str:
    """A folder, or the URL of a place in a bucket."""
    if is_url(run_dir):
        return str(Url.parse(run_dir))
    if _looks_like_a_bucket(run_dir):
        raise UserError(
            f"run_dir: a URL has two slashes after {run_dir[:3]}, and this has not.\n"
            f"Write {run_dir[:2].lower()}://BUCKET/PATH. From Python, give it as a string and not as a Path."
        )
    return lasting(run_dir)


def split_step(name: str) -> tuple[str, int | None]:
    """`RUN@STEP` as its run and its step. Any other name comes back whole, without a step."""
    run, _, step = name.rpartition("@")
    return (run, int(step)) if run and step.isascii() and step.isdigit() else (name, None)


def _looks_like_a_bucket(path: str | Path) -> bool:
    return str(path).lower().startswith(("s3:/", "gs:/"))


def _require_local(path: str | Path) -> None:
    # `Path` has made one slash of a URL's two, and the rest would be taken for a folder named `s3:`.
    if _looks_like_a_bucket(path):
        raise UserError(
            f"A URL of {str(path)[:2]}:// was given where only a path on this machine will do.\n"
            "Give a path. docs/storage.md lists what may be in a bucket."
        )
