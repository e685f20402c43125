"""The run folder. docs/runs.md describes its format, which is public."""

import fcntl
import json
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import lock_descriptor

from rl.core.disk import write_atomically
from rl.core.errors import UserError
from rl.core.secrets import scrub
from rl.models.files import ModelFiles
from rl.runs.storage.checkpoints import Checkpoints
from rl.runs.storage.files import (
    append_lines,
    by_step,
    cut_after_step,
    read_lines,
    remove_folder,
    replace_folder,
    to_json,
    to_lines,
    write_compressed,
)
from rl.runs.storage.inputs import find_input

FORMAT = 1
SWEEP = "sweep.json"
"""Marks a folder that holds a sweep's runs, and is no run itself."""
SPLITS = {"train": "episodes", "eval": "eval_episodes"}
"""The folder that holds each split's episodes."""
_LOGS = ("metrics", "evals", "ledger", "timeline")
_EPISODES = ("episodes", "eval_episodes", "token_metrics")
_RESERVE_BYTES = 1 << 16
_WITHOUT_POLICY = ("reward_model", "rejection_sampling", "constitution")  # For a `run.json` that lacks `gives`.


class RunFolder:
    """Reads and writes one run's files. Nothing is created before `locked`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.logs = path / "logs"
        self.model = path / "model"
        self.data = path / "data"
        self.partial_model = path / ".model.partial"
        self.scratch = path / ".scratch"
        self.journal = path / ".journal"
        self.wanted_engines = path / ".engines"
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.promoted = Checkpoints(path / "promoted")

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        """One that exists, for reading."""
        if not (path / "run.json").is_file():
            inside = sorted(str(found.parent) for found in path.glob("*/run.json"))
            hint = f"Did you mean {' or '.join(inside[:5])}?" if inside else "`rl train` prints the folder of a run."
            raise UserError(f"{path} is not a run's folder, because it has no run.json.\n{hint}")
        run = cls(path)
        run.info()  # It refuses a newer format.
        return run

    def last_step(self) -> int:
        """Of a finished run. It is before the recipe's if a callback ended the run."""
        stopped_at = self.info().get("stopped_at")
        return self.recipe()["steps"] if stopped_at is None else stopped_at

    def address(self, path: Path | None = None) -> Path | str:
        """Where users and other machines find the run, or a path within it. For a run in a bucket, that is a URL."""
        return path or self.path

    def fetch(self, path: Path, weights: bool = True) -> Path:
        """Makes sure that a file or folder of the run is on this machine, where it may be in a bucket."""
        return path

    def hurry(self) -> None:
        """Ends any wait for a bucket that is out of reach."""

    def upload(self) -> None:
        """For a run in a bucket, returns once the bucket has all that was written."""

    def remove(self, folder: Path) -> None:
        remove_folder(folder)

    def move(self, folder: Path, target: Path) -> None:
        folder.rename(target)

    def begin_model(self, folder: Path) -> Path | str:
        """Where the learner is to write a model, which `commit_model` then makes `folder`."""
        remove_folder(self.partial_model)
        return self.partial_model

    def commit_model(self, folder: Path) -> None:
        folder.parent.mkdir(exist_ok=True)
        replace_folder(self.partial_model, folder)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Creates the folder if need be, and keeps other runs out until this process ends."""
        ours = [
            "model",
            "checkpoints",
            "evaluated",
            "stages",
            "promoted",
            "history",
            "config.yaml",
            SWEEP,
            *_EPISODES,
            *(f"{name}.jsonl" for name in _LOGS),
        ]
        if not (self.path / "run.json").exists() and (found := [n for n in ours if (self.path / n).exists()]):
            raise UserError(
                f"run_dir: {self.path} is not a run, and its {found[0]} would be overwritten.\n"
                "Choose another folder, with run_dir=PATH."
            )
        try:
            self.logs.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("a+")
        except OSError as error:
            raise UserError(
                f"run_dir: {self.path} cannot be written: {error.strerror}.\nChoose another, with run_dir=PATH."
            ) from error
        with lock:
            if not lock_descriptor(lock.fileno(), blocking=False):
                lock.seek(0)
                raise UserError(
                    f"run_dir: another run ({lock.read()}) is writing {self.path}.\n"
                    "Stop it, or choose another folder with run_dir=PATH."
                )
            lock.truncate(0)
            lock.write(f"process {os.getpid()} on {socket.gethostname()}")
            lock.flush()
            self.wanted_engines.unlink(missing_ok=True)
            self._remove_partial()
            (self.path / ".reserve").write_bytes(os.urandom(_RESERVE_BYTES))
            try:
                yield
            finally:
                (self.path / ".reserve").unlink(missing_ok=True)
                remove_folder(self.scratch)

    def is_locked(self) -> bool:
        if not (self.path / ".lock").exists():
            return False
        with (self.path / ".lock").open() as lock:
            try:
                # filelock's flock is always exclusive, so two readers at once would take each other for a run.
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def status(self) -> str:
        """As in `run.json`, but `interrupted` for a run that was killed, and so could not say so itself."""
        status = self.info().get("status", "starting")
        is_local = isinstance(self.address(), Path)  # Of a run in a bucket, the lock is on another machine.
        return "interrupted" if status == "running" and is_local and not self.is_locked() else status

    def make_room(self) -> None:
        """On a full disk, frees enough to record why the run stopped."""
        (self.path / ".reserve").unlink(missing_ok=True)
        self._remove_partial()

    def _remove_partial(self) -> None:
        remove_folder(self.partial_model)
        remove_folder(self.scratch)
        self.checkpoints.remove_partial()
        self.promoted.remove_partial()

    def info(self) -> dict[str, Any]:
        """The contents of `run.json`, which are empty for a new run."""
        path = self.path / "run.json"
        try:
            info = json.loads(path.read_text()) if path.exists() else {}
        except ValueError as error:
            raise UserError(f"{path} is damaged.\nReplace its contents with {{}} to resume.") from error
        if info.get("format", FORMAT) > FORMAT:
            raise UserError(f"{self.path} was written by a newer Inflight.\nUpgrade to open it.")
        return info

    def require_command(self, command: str) -> None:
        """Refuses the folder of another command than `rl COMMAND`."""
        if (info := self.info()) and (own := info.get("command", "train")) != command:
            raise UserError(f"run_dir: {self.path} belongs to `rl {own}`.\nChoose another folder, with run_dir=PATH.")

    def update_info(self, **changes: Any) -> None:
        info: dict[str, Any] = self.info() | {"format": FORMAT} | changes
        if info.get("error"):
            info["error"] = scrub(info["error"])
        write_atomically(self.path / "run.json", to_json(info, indent=2) + "\n")

    def finish(self, **changes: Any) -> None:
        """`result` is new each time, so that a later stage can tell whether it was made from this one."""
        self.update_info(status="finished", error=None, result=secrets.token_hex(8), **changes)

    def stages(self) -> dict[str, "RunFolder"]:
        """Of a pipeline, in order, whether or not they have begun."""
        return {name: RunFolder(self.path / "stages" / name) for name in self.info().get("stages", ())}

    def stage_use(self) -> str:
        return next((stage["use"] for stage in self.recipe().get("stages", {}).values()), "rl")

    def holds_policy(self) -> bool:
        """Whether its checkpoints are of a language model."""
        if "gives" in self.info():
            return "policy" in self.info()["gives"]
        return self.stage_use() not in _WITHOUT_POLICY

    def recipe(self) -> dict[str, Any]:
        path = self.path / "config.yaml"
        return yaml.safe_load(path.read_text()) if path.exists() else {}

    def base_model(self) -> ModelFiles:
        """The model that the run began with. If that was a step of another run, it is this run's copy."""
        name, info = self.recipe()["model"], self.info()
        if "model" not in info.get("inputs", {}):
            return ModelFiles(name, info.get("model_revision"))
        if not (copy := find_input(name, [self.address()])):
            raise UserError(
                f"{self.address()} began from {name}, but its copy of that model, in inputs/, is gone.\n"
                "Restore that folder, or repeat the run's command to take the model again."
            )
        return ModelFiles(copy)

    def write_recipe(self, recipe: dict[str, Any]) -> None:
        write_atomically(self.path / "config.yaml", yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True))

    def rows(self, log: str) -> list[dict[str, Any]]:
        return list(read_lines(self.path / f"{log}.jsonl"))

    def append(self, log: str, rows: list[dict[str, Any]], durable: bool = False) -> None:
        append_lines(self.path / f"{log}.jsonl", rows, durable)

    def mend(self, log: str) -> list[dict[str, Any]]:
        """The rows of a log that is never rewound, once a last line that was cut off is gone."""
        rows = self.rows(log)
        write_atomically(self.path / f"{log}.jsonl", to_lines(rows))
        return rows

    def evaluated(self, step: int) -> Path:
        """Where `checkpoint.evaluated` keeps a step's model."""
        return self.path / "evaluated" / f"step-{step:06d}"

    def evaluated_steps(self) -> dict[int, Path]:
        return by_step(self.path / "evaluated")

    def episode_steps(self, kind: str) -> dict[int, Path]:
        return by_step(self.path / kind, ".jsonl.gz")

    def episode_step_numbers(self, kind: str) -> list[int]:
        """The steps that have a file of this kind, in order. Unlike `episode_steps`, it fetches none from a bucket."""
        return sorted(by_step(self.path / kind, ".jsonl.gz"))

    def episodes_path(self, step: int, kind: str = "episodes") -> Path:
        return self.path / kind / f"step-{step:06d}.jsonl.gz"

    def write_episodes(self, step: int, rows: list[dict[str, Any]], kind: str = "episodes") -> None:
        write_compressed(self.episodes_path(step, kind), rows)

    def place_episodes(self, staged: Path, step: int, kind: str = "episodes") -> None:
        """Makes a whole file in `scratch` that step's."""
        path = self.episodes_path(step, kind)
        path.parent.mkdir(exist_ok=True)
        staged.replace(path)

    def sync(self) -> None:
        """Puts the logs on disk, so that no checkpoint is ever ahead of them."""
        for log in _LOGS:
            self.append(log, [], durable=True)

    def rewind(self, step: int) -> None:
        """Moves whatever was recorded after `step` to `discarded/`. A step of -1 moves everything."""
        attic = self.path / "discarded"
        target = attic / f"{len(list(attic.glob('[0-9]*'))) + 1:03d}"
        cut_after_step(self.path / "ledger.jsonl", step, target / "ledger.jsonl")  # It has a line for every draw.
        for log in (log for log in _LOGS if log != "ledger"):
            rows = self.rows(log)
            if undone := [row for row in rows if row["step"] > step]:
                target.mkdir(parents=True, exist_ok=True)
                write_atomically(target / f"{log}.jsonl", to_lines(undone))
            write_atomically(self.path / f"{log}.jsonl", to_lines(row for row in rows if row["step"] <= step))
        for entries in (self.evaluated_steps(), *map(self.episode_steps, _EPISODES)):
            for path in (path for number, path in entries.items() if number > step):
                (target / path.parent.name).mkdir(parents=True, exist_ok=True)
                path.rename(target / path.parent.name / path.name)


class Versions(dict[int, int]):
    """The step behind each version. A number is on disk before it is used, so none is ever used twice."""

    def __init__(self, run: RunFolder) -> None:
        super().__init__((row["version"], row["step"]) for row in run.mend("versions"))
        self._run = run

    def new(self, step: int) -> int:
        version = next(reversed(self), -1) + 1
        self._run.append("versions", [{"version": version, "step": step}], durable=True)
        self[version] = step
        return version
