"""Where verifiers runs things: a harness's commands in Inflight's sandbox, and tool servers on this machine."""

import asyncio
import hashlib
import os
import re
import shlex
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import pydantic
import verifiers.v1 as vf
from verifiers.v1 import runtimes

import rl

_COMMAND_S = 3600  # A backstop. The episode's timeout_s, and the library's own timeouts, usually come first.
_LOOPBACK_PORT = re.compile(r"(?<=//127\.0\.0\.1:)\d+")
_LOADER = """\
__file__ = {path!r}
with open(__file__, "rb") as _file:
    exec(compile(_file.read(), __file__, "exec"))
"""

file_modules: dict[str, str] = {}
"""The paths of tasksets that were given as files, by the module names that Inflight made up for them."""


class SandboxConfig(pydantic.BaseModel):
    """Stands where the library expects a runtime's config. `sandbox` is as in a recipe."""

    type: str = "inflight"
    sandbox: str | dict[str, Any]


class FileFault(vf.SandboxError):
    """Tasks catch the library's error. Uncaught, this one counts against the policy, which can remove any file."""


class SandboxRuntime(vf.Runtime):
    """A session of Inflight's sandbox. It starts at its first use, since most harnesses and rewards run nothing."""

    def __init__(self, config: SandboxConfig, name: str | None = None) -> None:
        super().__init__(name)
        self.config, self.info = config, runtimes.BaseRuntimeInfo(id=self.name)
        self._cleanup, self._starting = AsyncExitStack(), asyncio.Lock()
        self._session: Any = None
        self._ports: dict[str, str | None] = {}
        """The host's ports that commands may use, each with its number in the sandbox once it has one."""

    async def start(self) -> None:
        """See `_started`."""

    async def teardown(self) -> None:
        await self._cleanup.aclose()

    async def prepare_execution(self, routes: list[str] | None) -> None:
        for port in _LOOPBACK_PORT.findall(" ".join(routes or ())):
            self._ports.setdefault(port, None)

    async def run(self, argv: list[str], env: dict[str, str]) -> vf.ProgramResult:
        variables = [f"{name}={value}" for name, value in self.process_env(env).items()]
        # On standard input, since a prompt in the arguments may be longer than a sandbox takes a command.
        script = f"exec {shlex.join(['env', *variables, *argv])} < /dev/null\n"
        result = await self._run(["sh"], await self._addressed(script.encode()))
        output, errors = (data.decode(errors="replace") for data in (result.stdout, result.stderr))
        return vf.ProgramResult(result.returncode, output, errors)

    async def write(self, path: str, data: bytes) -> None:
        command = ["sh", "-c", 'mkdir -p -- "$(dirname -- "$1")" && cat > "$1"', "sh", path]
        _require(await self._run(command, await self._addressed(data)), f"{path} could not be written")

    async def _read(self, path: str, max_bytes: int | None = None) -> bytes:
        program = ["cat"] if max_bytes is None else ["head", "-c", str(max_bytes)]
        return _require(await self._run([*program, "--", path]), f"{path} could not be read")

    async def prepare_uv_script(
        self, script: str | bytes, env: dict[str, str] | None = None, *, activate: bool = True
    ) -> list[str]:
        """The library would download uv and the script's packages. Here it has those that Inflight's Python has."""
        source = script.encode() if isinstance(script, str) else script
        path = f"{self.scripts_dir}/{hashlib.sha256(source).hexdigest()}.py"
        await self.write(path, source)
        return ["python3", path]

    async def _started(self) -> Any:
        async with self._starting:
            if self._session is None:
                sandbox = await asyncio.to_thread(_sandbox, self.config)
                self._session = await self._cleanup.enter_async_context(sandbox.session())
            for port in [port for port, inside in self._ports.items() if inside is None]:
                self._ports[port] = str(await self._session.expose(int(port)))
        return self._session

    async def _run(self, command: list[str], stdin: bytes = b"") -> subprocess.CompletedProcess[bytes]:
        return await (await self._started()).run(command, stdin=stdin, timeout_s=_COMMAND_S)

    async def _addressed(self, data: bytes) -> bytes:
        """With the sandbox's numbers for the host's ports. `host_url` cannot give them: a harness may use its URLs in
        this process as well as pass them to a command.
        """
        await self._started()
        ports = {port.encode(): str(inside).encode() for port, inside in self._ports.items()}
        return re.sub(_LOOPBACK_PORT.pattern.encode(), lambda found: ports.get(found[0], found[0]), data)


_sandboxes: dict[str, rl.Sandbox] = {}


def _sandbox(config: SandboxConfig) -> rl.Sandbox:
    """Loading one tries it out, which is too slow for each episode."""
    key = config.model_dump_json()
    if key not in _sandboxes:
        _sandboxes[key] = rl.Sandbox.load(config.sandbox)
    return _sandboxes[key]


def _require(result: subprocess.CompletedProcess[bytes], failure: str) -> bytes:
    if result.returncode:
        raise FileFault(f"{failure}: {result.stderr.decode(errors='replace').strip()[-300:]}")
    return result.stdout


def exempt_loopback_from_proxies() -> None:
    """The library's clients for tools and their state obey `http_proxy`, here and in the servers that it starts."""
    proxies = urllib.request.getproxies()
    exempt = [host.strip() for host in proxies.pop("no", "").split(",") if host.strip()]
    if proxies and "*" not in exempt:
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(dict.fromkeys([*exempt, "127.0.0.1", "localhost"]))


class HostRuntime(runtimes.SubprocessRuntime):
    """The library starts a tool server as `python -m MODULE`, so it must be able to import what this process can."""

    def __init__(self, config: Any, name: str | None = None) -> None:
        super().__init__(config, name)
        self._port_files: list[str] = []

    async def start(self) -> None:
        self.workdir = Path(tempfile.mkdtemp(prefix="inflight-verifiers-"))
        self.info.id = str(self.workdir)
        for name, path in file_modules.items():
            (self.workdir / f"{name}.py").write_text(_LOADER.format(path=path), encoding="utf-8")

    def process_env(self, env: dict[str, str]) -> dict[str, str]:
        if "MCP_PORT_FILE" in env:
            self._port_files.append(env["MCP_PORT_FILE"])
        return {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))} | super().process_env(env)

    async def teardown(self) -> None:
        await super().teardown()
        for path in self._port_files:  # The library would leave one behind for each episode.
            Path(path).unlink(missing_ok=True)


_library_runtime = runtimes._runtime_cls


def _runtime_class(config: Any) -> Any:
    ours = {SandboxConfig: SandboxRuntime, vf.SubprocessConfig: HostRuntime}
    return ours.get(type(config)) or _library_runtime(config)


runtimes._runtime_cls = _runtime_class  # The library has a fixed table of runtimes, and no way to add one.
