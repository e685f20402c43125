"""An outside program that plays each task through the gateway."""

import inspect
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import PositiveFloat, PositiveInt

import rl

from .dataset import Dataset

_ARGUMENTS = ("prompt", "messages", "base_url", "api_key", "model")
_MAX_ANSWER = 100_000


@dataclass
class Harness(Dataset):
    """Tasks as in `dataset`, played by a `function`, or by a `command` in the sandbox. It needs nothing from `rl`."""

    function: rl.Function | None = None
    command: str | None = None
    files: list[Path] = field(default_factory=list)
    sandbox: str | dict[str, Any] = "bubblewrap"
    time_limit_s: PositiveFloat = 1800.0
    max_calls: PositiveInt = 200
    needs_calls: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.function) == bool(self.command):
            raise rl.UserError("a harness is either a `function` or a `command`.\nGive one of them.")
        if self.function:
            self._function = rl.load_function(self.function)
            self._wanted = _arguments(self._function)
        else:
            self._sandbox, self._files = rl.Sandbox.load(self.sandbox), _read(self.files)

    async def run(self, task: rl.Task, policy: rl.Policy) -> dict[str, Any]:
        async with rl.gateway(policy, self.max_calls) as gateway:
            try:
                info = await (self._call if self.function else self._execute)(task, gateway)
            except Exception as error:
                if not gateway.refused or isinstance(error, rl.InfrastructureError | rl.LimitExceeded):
                    raise
                if gateway.refused == "context":
                    raise rl.ContextOverflow(str(error)) from error
                info = {"completion": "", "ended": "calls"}
        if not gateway.calls and self.needs_calls:
            raise RuntimeError(
                "the harness never called the gateway. Its client must use the address and key it is given"
            )
        return {"ended": "answer", "calls": gateway.calls, "total_tokens": gateway.tokens} | info

    async def _call(self, task: rl.Task, gateway: rl.Gateway) -> dict[str, Any]:
        values = task.messages[-1]["content"], task.messages, gateway.base_url, gateway.api_key, gateway.model
        given = {name: value for name, value in zip(_ARGUMENTS, values, strict=True) if name in self._wanted}
        result = await rl.call_function(self._function, **given)
        return result if isinstance(result, dict) else {} if result is None else {"completion": str(result)}

    async def _execute(self, task: rl.Task, gateway: rl.Gateway) -> dict[str, Any]:
        async with self._sandbox.session(task.data.get("image")) as session:
            await session.write(self._files | {"messages.json": json.dumps(task.messages).encode()})
            url = f"http://127.0.0.1:{await session.expose(gateway.port)}/v1"
            variables = {"BASE_URL": url, "API_BASE": url, "API_KEY": gateway.api_key, "MODEL": gateway.model}
            # From a file, since other users of the machine can read a command line.
            await session.write({".env": "".join(f"export OPENAI_{k}={v}\n" for k, v in variables.items()).encode()})
            prompt = task.messages[-1]["content"].encode()
            command = ["sh", "-c", f". ./.env\n{self.command}"]
            result = await session.run(command, stdin=prompt, timeout_s=self.time_limit_s)
        output, errors = (data.decode(errors="replace").strip() for data in (result.stdout, result.stderr))
        if result.returncode:
            raise RuntimeError(f"the harness exited with status {result.returncode}: {errors[-400:]}")
        return ({"completion": output[-_MAX_ANSWER:]} if output else {}) | ({"log": errors[-2000:]} if errors else {})


def _arguments(function: Any) -> set[str]:
    parameters = inspect.signature(function).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return set(_ARGUMENTS)
    unknown = [p.name for p in parameters if p.name not in _ARGUMENTS and p.default is p.empty]
    if unknown or not {"base_url", "api_key"} <= {parameter.name for parameter in parameters}:
        raise rl.UserError(
            "the function must take base_url and api_key, and may take prompt, messages and model.\n"
            "Wrap it in one that does. A harness that reads OPENAI_BASE_URL runs as a `command`."
        )
    return {parameter.name for parameter in parameters}


def _read(paths: list[Path]) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    for path in paths:
        if not path.exists():
            raise rl.UserError(f"files: {path} does not exist.\nPaths are relative to the recipe.")
        inside = sorted(path.rglob("*")) if path.is_dir() else [path]
        files |= {str(file.relative_to(path.parent)): file.read_bytes() for file in inside if file.is_file()}
    return files
