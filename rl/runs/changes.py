"""How a recipe differs from the one that a run was using, and whether the run can go on under it."""

import re
from typing import Any, NamedTuple

from rl.core.secrets import HIDDEN

# Changing these would apply a checkpoint to another model, or draw tasks twice.
_FIXED = ("model", "seed", "learner.lora", "algorithm.critic")
_FIXED_IN_STAGE = ("use", "kind", "teacher", "mode", "tasks", "tasks_per_step", "samples", "principles", "judge")
_FREE = ("learner.lora.export", *(f"algorithm.critic.{key}" for key in ("lr", "clip", "weight", "warmup")))


class Change(NamedTuple):
    """One key that differs between two recipes."""

    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.key}: {self.old!r} -> {self.new!r}"

    @property
    def corrupts(self) -> bool:
        fixed, free = (any(f"{self.key}.".startswith(f"{key}.") for key in keys) for keys in (_FIXED, _FREE))
        in_stage = self.key.startswith("stages.") and self.key.split(".", 2)[-1] in _FIXED_IN_STAGE
        return in_stage or (fixed and not free)


def _is_same(stored: Any, given: Any) -> bool:
    """What the stored recipe hid as a secret may stand for anything."""
    if isinstance(stored, list) and isinstance(given, list):
        return len(stored) == len(given) and all(map(_is_same, stored, given))
    if isinstance(stored, str) and isinstance(given, str) and HIDDEN in stored:
        return bool(re.fullmatch(".+".join(map(re.escape, stored.split(HIDDEN))), given, re.DOTALL))
    return stored == given


def changes(old: dict[str, Any], new: dict[str, Any], prefix: str = "") -> list[Change]:
    found = []
    for key in old:
        before, after = old[key], new.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            found += changes(before, after, f"{prefix}{key}.")
        elif not _is_same(before, after) and prefix + key != "run_dir":
            found.append(Change(prefix + key, before, after))
    return found + [Change(prefix + key, None, new[key]) for key in new if key not in old and new[key] is not None]
