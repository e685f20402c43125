"""A harness's own program, a function or a command, and how it is pointed at the gateway."""

import inspect
import json
import shlex
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

import rl

from .shell import exports

_ARGUMENTS = ("base_url", "api_key", "prompt", "messages", "model")
_MAX_ANSWER = 100_000

Info = dict[str, Any]


class HarnessFunction:
    """A function in the worker's process. `offered` names the arguments that it may take beside the usual ones."""

    def __init__(self, name: str, offered: tuple[str, ...] = ()) -> None:
        self.function = rl.load_function(name)
        self.wanted = _arguments(self.function, (*_ARGUMENTS, *offered))

    async def call(self, task: rl.Task, gateway: rl.Gateway, **offered: Any) -> Info:
        values = gateway.base_url, gateway.api_key, task.messages[-1]["content"], task.messages, gateway.model
        known = dict(zip(_ARGUMENTS, values, strict=True)) | offered
        result = await rl.call_function(self.function, **{name: known[name] for name in self.wanted})
        return result if isinstance(result, dict) else {} if result is None else {"completion": str(result)}


class HarnessCommand:
    """A command line in a sandbox, with the files that it needs."""

    def __init__(self, command: str, files: list[Path]) -> None:
        self._command, self._files = command, _read(files)

    async def install(
        self, task: rl.Task, gateway: rl.Gateway, session: rl.Session, folder: str = ".", opening: str = ""
    ) -> list[str]:
        """Puts its files in `folder`, and gives the command that starts it after the shell code `opening`."""
        address = f"http://127.0.0.1:{await session.expose(gateway.port)}"
        variables = f"{opening}{exports(_client_variables(address, gateway))}\n"
        written = {"messages.json": json.dumps(task.messages).encode(), ".env": variables.encode()}
        await session.write(self._files | written, folder)
        return ["sh", "-c", f". {shlex.quote(folder)}/.env\n{self._command}"]

    async def execute(self, task: rl.Task, session: rl.Session, command: list[str], timeout_s: float) -> Info:
        result = await session.run(command, stdin=task.messages[-1]["content"].encode(), timeout_s=timeout_s)
        output, errors = (data.decode(errors="replace").strip() for data in (result.stdout, result.stderr))
        if result.returncode:
            raise RuntimeError(f"the harness exited with status {result.returncode}: {errors[-400:]}")
        return ({"completion": output[-_MAX_ANSWER:]} if output else {}) | ({"log": errors[-2000:]} if errors else {})


async def through_gateway(
    policy: rl.Policy, play: Callable[[rl.Gateway], Awaitable[Info]], max_calls: int, needs_calls: bool
) -> Info:
    """Lets `play` use the policy, and adds to what it returns how much it did."""
    async with rl.gateway(policy, max_calls) as gateway:
        try:
            info = await play(gateway)
        except Exception as error:
            is_policys_doing = gateway.refused or gateway.incomplete
            if not is_policys_doing or isinstance(error, rl.InfrastructureError | rl.LimitExceeded):
                raise
            _require_room(gateway)
            if gateway.refused == "context":
                raise rl.ContextOverflow(str(error)) from error
            info = {"completion": "", "ended": "calls" if gateway.refused else "tokens", "log": str(error)[-2000:]}
    if needs_calls:
        _require_room(gateway)
    if not gateway.calls and needs_calls:
        raise RuntimeError("the harness never called the gateway. Its client must use the address and key it is given")
    return {"ended": "answer", "calls": gateway.calls, "total_tokens": gateway.tokens} | info


def _require_room(gateway: rl.Gateway) -> None:
    """If nothing was sampled, the policy had no say, and the episode is not a truncated one."""
    if gateway.overflow and not gateway.tokens:
        raise RuntimeError(f"the harness's first request is too long: {gateway.overflow}. Raise that, or shorten it")


def _client_variables(address: str, gateway: rl.Gateway) -> Mapping[str, str]:
    return {
        "OPENAI_BASE_URL": f"{address}/v1",
        "OPENAI_API_BASE": f"{address}/v1",
        "OPENAI_API_KEY": gateway.api_key,
        "OPENAI_MODEL": gateway.model,
        "OPENAI_AGENTS_DISABLE_TRACING": "1",  # The Agents SDK would send every episode to OpenAI.
        "ANTHROPIC_BASE_URL": address,  # Its clients add /v1 themselves.
        "ANTHROPIC_API_KEY": gateway.api_key,
        "ANTHROPIC_MODEL": gateway.model,
    }


def _arguments(function: Any, known: tuple[str, ...]) -> set[str]:
    parameters = inspect.signature(function).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return set(known)
    unknown = [p.name for p in parameters if p.name not in known and p.default is p.empty]
    if unknown or not {"base_url", "api_key"} <= {parameter.name for parameter in parameters}:
        raise rl.UserError(
            f"the function must take base_url and api_key, and may take {', '.join(known[2:-1])} and {known[-1]}.\n"
            "Wrap it in one that does. A harness that reads OPENAI_BASE_URL runs as a `command`."
        )
    return {parameter.name for parameter in parameters if parameter.name in known}


def _read(paths: list[Path]) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    for path in paths:
        if not path.exists():
            raise rl.UserError(f"files: {path} does not exist.\nPaths are relative to the recipe.")
        inside = sorted(path.rglob("*")) if path.is_dir() else [path]
        files |= {str(file.relative_to(path.parent)): file.read_bytes() for file in inside if file.is_file()}
    return files
