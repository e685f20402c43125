"""Tools: a schema for the model, and a function that answers a call with text."""

import asyncio
import functools
import inspect
import json
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import docstring_parser
import pydantic

from rl.core.concurrency import call_function
from rl.core.errors import INFRASTRUCTURE, Crash, EngineLost, InfrastructureError, UserError, describe
from rl.rollout.agents.crashes import record_crash
from rl.rollout.agents.sqlite import WRONG_THREAD_REMEDY, is_wrong_thread

T = TypeVar("T")
log = logging.getLogger(__name__)
_FIRST_WAIT_S = 0.5


@dataclass(frozen=True)
class Chunk:
    """A retrieved passage. One that a tool returns in a list can later be pruned from the context."""

    id: str
    text: str

    def __str__(self) -> str:
        return f"[{self.id}] {self.text}"


@dataclass(frozen=True)
class Tool:
    """`call` takes the arguments as a dict. `Tool.of` makes all this from a typed function."""

    name: str
    description: str
    parameters: dict[str, Any]
    call: Callable[[dict[str, Any]], Awaitable[Any]]

    @property
    def schema(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}

    @classmethod
    def of(cls, function: "Tool | Callable[..., Any]") -> "Tool":
        if isinstance(function, Tool):
            return function
        named = function.func if isinstance(function, functools.partial) else function
        name, doc = getattr(named, "__name__", type(named).__name__), docstring_parser.parse(named.__doc__ or "")
        try:
            signature = inspect.signature(function, eval_str=True)
            model = _model(name, signature, {entry.arg_name: entry.description for entry in doc.params})
            parameters = _without_titles(model.model_json_schema())
        except (NameError, TypeError, ValueError, pydantic.PydanticUserError) as error:
            raise UserError(
                f"The tool {name} has no JSON schema: {str(error).splitlines()[0]}\n"
                "Make it a function whose arguments have types such as str, int, list[str] or a dataclass."
            ) from error
        del parameters["additionalProperties"]

        async def call(arguments: dict[str, Any]) -> Any:
            try:
                checked = model.model_validate(arguments)
            except pydantic.ValidationError as error:
                faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
                raise ValueError("; ".join(faults)) from error
            given = {model.model_fields[key].alias: getattr(checked, key) for key in checked.model_fields_set}
            return await call_function(function, **given)

        return cls(name, (doc.description or "").strip(), parameters, call)


def _model(name: str, signature: inspect.Signature, descriptions: dict[str, str | None]) -> Any:
    """Fields go by aliases, since an argument may be named like one of pydantic's own attributes."""
    fields: dict[str, Any] = {}
    for index, parameter in enumerate(signature.parameters.values()):
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"{parameter} cannot be given by name")
        kind = Any if parameter.annotation is parameter.empty else parameter.annotation
        about: dict[str, Any] = {"description": text} if (text := descriptions.get(parameter.name)) else {}
        default = ... if parameter.default is parameter.empty else parameter.default
        fields[f"field{index}"] = kind, pydantic.Field(default, alias=parameter.name, **about)
    config = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True)
    return pydantic.create_model(name, __config__=config, **fields)


def _without_titles(schema: Any) -> Any:
    """They repeat each name, and cost tokens in every call."""
    if isinstance(schema, dict):
        return {k: _without_titles(v) for k, v in schema.items() if k != "title" or not isinstance(v, str)}
    return list(map(_without_titles, schema)) if isinstance(schema, list) else schema


async def persist(work: Callable[[], Awaitable[T]], retries: int) -> T:
    """Tries again what the infrastructure failed at. The last failure is raised, so the episode is not scored."""
    for attempt in range(retries):
        try:
            return await work()
        except (InfrastructureError, ConnectionError):
            log.warning("The infrastructure failed, and is tried again", exc_info=True)
            await asyncio.sleep(_FIRST_WAIT_S * 2**attempt)
    return await work()


async def use(tool: Tool, arguments: dict[str, Any], timeout_s: float | None) -> tuple[bool, Any]:
    """Whether the call worked, and what the policy sees. Only a failure that it cannot have caused is raised."""
    deadline = asyncio.timeout(timeout_s)
    try:
        async with deadline:
            return True, await tool.call(arguments)
    except (*INFRASTRUCTURE, EngineLost):
        raise
    except UserError as error:
        raise InfrastructureError(f"the tool {tool.name} is set up wrongly: {describe(error)}") from error
    except Exception as error:
        if deadline.expired():
            return False, f"Error: {tool.name} gave no result within {timeout_s:g} s."
        if type(error) is ValueError:  # How a tool says that its arguments are wrong.
            return False, f"Error: {error}"
        if is_wrong_thread(error):
            raise InfrastructureError(f"the tool {tool.name} {WRONG_THREAD_REMEDY}") from error
        record_crash(tool.name, Crash.of(error))
        return False, f"Error: {type(error).__name__}: {error}"


def as_text(result: Any, limit: int) -> str:
    """A long result loses its middle."""
    text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=_plain)
    text = ("Done." if result is None else text).encode(errors="replace").decode()
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[{len(text) - limit} characters cut]\n{text[len(text) - limit // 2 :]}"


def _plain(value: Any) -> Any:
    return value.model_dump(mode="json") if isinstance(value, pydantic.BaseModel) else str(value)
