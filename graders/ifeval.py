"""Grading verifiable instructions, in the rows of IFEval."""

import functools
import inspect
import json
from collections.abc import Callable
from typing import Any

import pydantic

import rl

from .ifeval_checks import CHECKS


@rl.grader
def ifeval(episode: rl.Episode, *, partial: bool = False) -> rl.Score:
    """1 if the reply meets all of the row's instructions. With `partial`, the share that it meets."""
    names, arguments = _listed(episode, "instruction_id_list"), _listed(episode, "kwargs")
    if not names or len(names) != len(arguments):
        raise rl.UserError(
            f"it has {len(names)} instructions in instruction_id_list and {len(arguments)} entries in kwargs. "
            "Give at least one instruction, and an entry for each, {} if it takes no arguments."
        )
    checks = [_bind(name, given) for name, given in zip(names, arguments, strict=True)]
    reply = episode.completion
    met = [bool(reply.strip()) and check(reply) for check in checks]
    families: dict[str, list[bool]] = {"instructions": met}
    for name, passed in zip(names, met, strict=True):
        families.setdefault(name.partition(":")[0], []).append(passed)
    parts = {family: sum(results) / len(results) for family, results in families.items()}
    return rl.Score(parts["instructions"] if partial else float(all(met)), parts=parts)


def _listed(episode: rl.Episode, column: str) -> list[Any]:
    value = episode.task.data[column]
    try:
        value = json.loads(value) if isinstance(value, str) else value  # A CSV cell holds the list as text.
    except json.JSONDecodeError as error:
        raise rl.UserError(f"its column {column!r} is not JSON ({error.msg}). Write it as a JSON list.") from error
    if not isinstance(value, list):
        raise rl.UserError(f"its column {column!r} is {value!r}. Make it a list, with an entry for each instruction.")
    return value


def _bind(name: Any, given: Any) -> Callable[[str], bool]:
    if not isinstance(name, str) or name not in CHECKS:
        raise rl.UserError(f"ifeval does not know the instruction {name!r}. Remove it, or use: {', '.join(CHECKS)}.")
    if not isinstance(given, dict | None):
        raise rl.UserError(f"the kwargs of {name} are {given!r}. Make them an object of names and values.")
    try:
        # Parquet gives every entry the keys of all the others, as nulls.
        arguments = _arguments(name)(**{key: value for key, value in (given or {}).items() if value is not None})
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise rl.UserError(f"the kwargs of {name}, {fault['loc'][0]}: {fault['msg']}. Correct the row.") from error
    return functools.partial(CHECKS[name], **dict(arguments))


@functools.cache
def _arguments(name: str) -> type[pydantic.BaseModel]:
    parameters = list(inspect.signature(CHECKS[name]).parameters.values())[1:]
    fields: dict[str, Any] = {parameter.name: (parameter.annotation, ...) for parameter in parameters}
    return pydantic.create_model("Arguments", **fields)
