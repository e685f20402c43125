"""`served.json`: the promoted versions, each named by its step, and which of them users get."""

import json
from pathlib import Path

import pydantic
from pydantic import BaseModel

from rl.core.disk import sync, write_atomically
from rl.core.errors import UserError
from rl.runs.folder import RunFolder
from rl.runs.storage.checkpoints import Checkpoint

FORMAT = 1

Scores = dict[str, dict[str, float]]
"""Each held-out task's reward, by environment."""


class Version(BaseModel):
    """A promoted step, with its ancestry and its scores on the gate."""

    depths: dict[int, int]
    """For itself and each recent ancestor, how many steps went into it. Discarded steps do not count."""
    parent: int | None = None
    probe: list[float] | None = None
    hardware: str | None = None
    """The device and dtype behind `probe`."""
    gate: str | None = None
    """Identifies the tasks and settings behind `scores` and `best`."""
    scores: Scores = {}
    best: dict[str, float] = {}
    """The highest mean score among itself and its ancestors, so that small losses cannot add up."""


class Lineage(BaseModel):
    """The contents of `served.json`."""

    format: int = FORMAT
    step: int = 0
    latest: int = 0
    """The highest step that was ever promoted."""
    resets: int = 0
    """Rises whenever the learner must start again from the served version."""
    versions: dict[int, Version] = {}

    @property
    def served(self) -> Version:
        return self.versions[self.step]

    @property
    def depth(self) -> int:
        return self.served.depths[self.step]

    @classmethod
    def read(cls, run: RunFolder) -> "Lineage":
        """It has no versions before the first start."""
        if not (path := _path(run)).exists():
            return cls()
        try:
            if json.loads(text := path.read_text())["format"] > FORMAT:
                raise UserError(f"{path} was written by a newer Inflight.\nUpgrade to open it.")
            return cls.model_validate_json(text)
        except (ValueError, LookupError, TypeError, pydantic.ValidationError) as error:
            raise UserError(f"{path} is damaged.\nRestore it from a copy, or serve from a new run_dir.") from error

    def write(self, run: RunFolder) -> None:
        write_atomically(_path(run), self.model_dump_json())
        sync(run.path)

    def promoted(self, step: int, version: Version, keep: int) -> "Lineage":
        """Ancestors are kept before versions that were withdrawn, since they are what a rollback needs."""
        versions, chain = self.versions | {step: version}, [step]
        while (parent := versions[chain[-1]].parent) in versions and parent is not None:
            chain.append(parent)
        kept = [*chain, *sorted(versions.keys() - set(chain), reverse=True)][:keep]
        return self.model_copy(
            update={"step": step, "latest": step, "versions": {n: versions[n] for n in sorted(kept)}}
        )

    def rolled_back(self, run: RunFolder, to: int | None) -> "Lineage":
        """Without a step, it goes to the served version's parent."""
        target = self.served.parent if to is None else to
        if target is None or target not in self.versions or target == self.step:
            others = ", ".join(str(step) for step in self.versions if step != self.step)
            cause = "it has no earlier version that is still kept" if to is None else f"step {to} is not kept"
            cause = "--to names that very step" if to == self.step else cause
            remedy = f"Choose one of these steps with --to: {others}." if others else "Nothing else has been promoted."
            raise UserError(f"Step {self.step} is being served, and {cause}.\n{remedy}")
        weights_of(run, target)
        return self.model_copy(update={"step": target, "resets": self.resets + 1})


def _path(run: RunFolder) -> Path:
    return run.path / "served.json"


def weights_of(run: RunFolder, step: int) -> Checkpoint:
    found = next((kept for kept in run.promoted.all() if kept.step == step), None)
    if (fault := found.damage() if found else "they are missing") or not found:
        raise UserError(
            f"The promoted weights of step {step} in {run.path} cannot be used: {fault}.\n"
            "Restore them from a copy, or choose another step with `rl rollback --to`."
        )
    return found


def withdrawal(before: int, after: int) -> str:
    return f"Step {before} is withdrawn. Users get step {after}, and learning goes on from there."
