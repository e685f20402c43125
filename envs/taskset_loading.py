"""Importing verifiers, and finding a taskset's classes, config and tasks."""

import inspect
import json
import os
import sys
from types import ModuleType
from typing import Any

import pydantic

import rl

_NO_ENDPOINT = "unset:give-the-judge-a-base_url"


def library() -> Any:
    # Otherwise a judge with no base_url would send transcripts to the library's hosted service.
    os.environ["PRIME_INFERENCE_URL"] = os.environ.get("PRIME_INFERENCE_URL") or _NO_ENDPOINT
    try:
        import verifiers.v1
    except ImportError as error:
        raise rl.UserError(
            f"verifiers' v1 API cannot be imported: {error}.\n"
            "Install verifiers 0.4 as docs/bring-your-own.md describes, since its own pins may clash with vLLM's."
        ) from error
    return verifiers.v1


def find_taskset(name: str) -> tuple[Any, ModuleType]:
    """A taskset's class, and the module that exports it."""
    vf = library()
    if ":" in name:
        found = rl.load_function(name)
        if not (inspect.isclass(found) and issubclass(found, vf.Taskset)):
            raise rl.UserError(f"{name} is not a verifiers.v1.Taskset.\nName a subclass of it.")
        return found, sys.modules[found.__module__]
    try:
        return vf.utils.loaders.taskset_class(name), vf.utils.loaders.import_taskset(name)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise rl.UserError(f"envs.*.taskset: {error}\nInstall its package, or write file.py:Class.") from error


def validated(model: Any, values: dict[str, Any]) -> Any:
    try:
        return model.model_validate(values)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise rl.UserError(
            f"{model.__name__}, {'.'.join(map(str, first['loc']))}: {first['msg']}.\n"
            f"Its options are: {', '.join(model.model_fields)}."
        ) from error


def taskset_config(taskset: Any, name: str, options: dict[str, Any]) -> Any:
    vf = library()
    model = vf.utils.generic.concrete_type(taskset, vf.TasksetConfig, origin=vf.Taskset) or vf.TasksetConfig
    return validated(model, options if ":" in name else {"id": name} | options)


def lacks_endpoint(value: Any) -> bool:
    if isinstance(value, pydantic.BaseModel):
        value = dict(value)
    if isinstance(value, dict):
        value = list(value.values())
    return any(map(lacks_endpoint, value)) if isinstance(value, list | tuple) else value == _NO_ENDPOINT


def exported(module: ModuleType, base: type) -> list[Any]:
    """The subclasses of `base` that a taskset's module offers. A single file need not have an `__all__`."""
    own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
    values = (getattr(module, name) for name in getattr(module, "__all__", own))
    return [value for value in values if inspect.isclass(value) and issubclass(value, base) and value is not base]


class TaskBuilder:
    """Makes the library's tasks again from their data, so that workers never load a taskset's rows."""

    def __init__(self) -> None:
        self._kinds: dict[str, tuple[Any, Any]] = {}

    def __call__(self, task: rl.Task) -> Any:
        source = task.data["verifiers"]
        key = source_key(source)
        if key not in self._kinds:
            taskset, _ = find_taskset(source["taskset"])
            config = taskset_config(taskset, source["taskset"], source["options"])
            self._kinds[key] = taskset.task_type(), config.task
        kind, config = self._kinds[key]
        row = {name: value for name, value in task.data.items() if name != "verifiers"}
        return kind(validated(kind.data_type(), row), config)


def source_key(source: dict[str, Any]) -> str:
    """The same for all tasks that one taskset gave under one config."""
    return json.dumps(source, default=str)
