"""A recipe as a run folder holds it, which lacks the keys that later releases have added."""

from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from rl.config.recipe import Recipe


def with_defaults(stored: dict[str, Any], section: type[BaseModel] = Recipe) -> dict[str, Any]:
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
    filled = with_defaults(stored)
    # A stage is stored with all its method's options, so one that it lacks is newer. Those are off by default.
    stages = {}
    for name, stage in filled.get("stages", {}).items():
        options = other.get("stages", {}).get(name, {})
        stages[name] = {key: value for key, value in options.items() if not value} | stage
    return filled | {"stages": stages} if stages else filled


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
