"""How a recipe differs from the one that a run was using, and whether the run can go on under it."""

import re
from types import UnionType
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from rl.config.recipe import Recipe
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


def with_defaults(stored: dict[str, Any], section: type[BaseModel]) -> dict[str, Any]:
    """A stored recipe, with the keys that have been added since, which are no change."""
    filled = dict(stored)
    for key, field in section.model_fields.items():
        if isinstance(stored.get(key), dict) and (inner := _section_of(field.annotation, stored[key])):
            filled[key] = with_defaults(stored[key], inner)
        elif isinstance(stored.get(key), dict) and (each := _section_of_each(field.annotation)):
            filled[key] = {name: with_defaults(entry, each) for name, entry in stored[key].items()}
        elif key not in stored and not field.is_required():
            filled[key] = to_jsonable_python(field.default)
    return filled


def with_keys_of(stored: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    """A stored recipe, made fit to compare with another that a later release may have written."""
    filled = with_defaults(stored, Recipe)
    # A stage is stored with all its method's options, so one that it lacks is newer. Those are off by default.
    for name, stage in filled.get("stages", {}).items():
        options = other.get("stages", {}).get(name, {})
        filled["stages"] = filled["stages"] | {name: {key: off for key, off in options.items() if not off} | stage}
    return filled


def _section_of(annotation: Any, stored: dict[str, Any]) -> type[BaseModel] | None:
    """For a section, also one that is optional, such as `learner.lora`, or that a plugin may replace."""
    options = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    kinds = (get_args(option)[0] if get_origin(option) is Annotated else option for option in options)
    sections = [kind for kind in kinds if isinstance(kind, type(BaseModel))]
    fitting = [section for section in sections if ("use" in section.model_fields) == ("use" in stored)]
    return next(iter(fitting or sections), None)


def _section_of_each(annotation: Any) -> type[BaseModel] | None:
    """For a mapping of names to sections, such as `frozen`."""
    value = get_args(annotation)[-1] if get_origin(annotation) is dict else None
    return value if isinstance(value, type) and issubclass(value, BaseModel) else None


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
