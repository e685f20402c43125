"""Grading verifiable instructions, in the rows of IFEval and of Tulu."""

import ast
import functools
import inspect
import json
import re
from collections.abc import Callable
from typing import Any

import pydantic

import rl

from .ifeval_checks import CHECKS
from .ifeval_tulu import AS_IN_IFEVAL, TULU_CHECKS

_CHECKS = CHECKS | TULU_CHECKS


@rl.grader
def ifeval(episode: rl.Episode, *, partial: bool = False) -> rl.Score:
    """1 if the reply meets all of the row's instructions. With `partial`, the share that it meets."""
    names, arguments = _instructions(episode.task.data)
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


def _instructions(row: dict[str, Any]) -> tuple[list[Any], list[Any]]:
    """Their names and their arguments, from IFEval's columns or else from Tulu's reference."""
    names, arguments = rl.COLUMNS["instructions"]
    reference = row.get("ground_truth") or row.get("answer")
    if row.get(names) is not None or not re.search("func_name|instruction_id", str(reference)):
        return _listed(row, names), _listed(row, arguments)
    entries = [_decoded(entry) for entry in _as_list(_decoded(reference))]
    found = [pair for entry in entries for group in _as_list(entry) for pair in _from_tulu(group)]
    return [name for name, _ in found], [given for _, given in found]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _decoded(value: Any) -> Any:
    """Tulu's are JSON, or as Python prints them."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if re.match(r'[\s\[{]*"', value) else ast.literal_eval(value.strip())
    except (ValueError, SyntaxError) as error:
        raise rl.UserError(f"its constraints cannot be read: {value[:80]!r}. Write them as JSON.") from error


def _from_tulu(entry: Any) -> list[tuple[Any, Any]]:
    match entry:
        case {"func_name": str(name), **given}:
            own_name, renamed = AS_IN_IFEVAL.get(name, (name, {}))
            lowered = {str(key).lower(): value for key, value in given.items()}
            return [(own_name, {renamed.get(key, key): value for key, value in lowered.items()})]
        case {"instruction_id": list(names), "kwargs": list(arguments)} if len(names) == len(arguments):
            return list(zip(names, arguments, strict=True))
    raise rl.UserError(f"its constraint {str(entry)[:80]} needs func_name, or instruction_id with as many kwargs.")


def _listed(row: dict[str, Any], column: str) -> list[Any]:
    value = row[column]
    try:
        value = json.loads(value) if isinstance(value, str) else value  # A CSV cell holds the list as text.
    except json.JSONDecodeError as error:
        raise rl.UserError(f"its column {column!r} is not JSON ({error.msg}). Write it as a JSON list.") from error
    if not isinstance(value, list):
        raise rl.UserError(f"its column {column!r} is {value!r}. Make it a list, with an entry for each instruction.")
    return value


def _bind(name: Any, given: Any) -> Callable[[str], bool]:
    if not isinstance(name, str) or name not in _CHECKS:
        raise rl.UserError(f"ifeval does not know the instruction {name!r}. Remove it, or use: {', '.join(CHECKS)}.")
    if not isinstance(given, dict | None):
        raise rl.UserError(f"the kwargs of {name} are {given!r}. Make them an object of names and values.")
    try:
        # Parquet gives every entry the keys of all the others, as nulls.
        arguments = _arguments(name)(**{key: value for key, value in (given or {}).items() if value is not None})
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise rl.UserError(f"the kwargs of {name}, {fault['loc'][0]}: {fault['msg']}. Correct the row.") from error
    return functools.partial(_CHECKS[name], **dict(arguments))


@functools.cache
def _arguments(name: str) -> type[pydantic.BaseModel]:
    parameters = list(inspect.signature(_CHECKS[name]).parameters.values())[1:]
    fields: dict[str, Any] = {parameter.name: (parameter.annotation, ...) for parameter in parameters}
    return pydantic.create_model("Arguments", **fields)
