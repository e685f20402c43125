"""Reading Harbor's task folders."""

import difflib
import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field, PositiveFloat, PositiveInt

import rl

_LAYOUT = "A task is a folder with instruction.md, task.toml, environment/ and tests/test.sh. See docs/harbor.md."
_SKIP = "Leave it out with `exclude`, or leave out all such tasks with `skip_unsupported: true`."
_COMPOSE_FILES = ("docker-compose.yaml", "docker-compose.yml", "compose.yaml", "compose.yml")
_CANARY = re.compile(r"\A(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*(?:\n|\Z))*", re.IGNORECASE)
_FROM_HOST = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")
_USER = re.compile(r"^\s*USER\s+([^\s:]+)", re.MULTILINE)
_MEGABYTES = {"K": 1 / 1024, "M": 1, "G": 1024}

Phase = Literal["agent", "verifier", "solution"]
_Variables = dict[Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")], str]
_NetworkMode = Literal["public", "no-network", "allowlist"]


class Unsupported(rl.UserError):
    """A valid task that needs something which this environment, or its sandbox, does not provide."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}\n{_SKIP}")


class _Table(pydantic.BaseModel, extra="allow"):
    """As in Harbor, unknown keys have no effect."""

    def near_misses(self) -> Iterator[tuple[str, str]]:
        """Each unknown key, also of inner tables, that is probably a misspelling, with the key that it resembles."""
        known = type(self).model_fields
        for key in self.model_extra or ():
            yield from ((key, close) for close in difflib.get_close_matches(key, known, n=1, cutoff=0.85))
        for value in (getattr(self, name) for name in known):
            if isinstance(value, _Table):
                yield from value.near_misses()


class _Phase(_Table):
    """The table [agent], [verifier] or [solution]."""

    timeout_sec: PositiveFloat | None = None
    user: str | int | None = None
    env: _Variables = {}
    network_mode: _NetworkMode | None = None
    environment_mode: Literal["shared", "separate"] | None = None
    environment: dict[str, Any] | None = None
    collect: list[Any] = []


class _Environment(_Table):
    """The table [environment]."""

    # Never a path, by which a task could have this machine's files copied into its sandbox.
    docker_image: str = Field(default="", pattern=r"^([A-Za-z0-9][\w.:/@-]*)?$")
    build_timeout_sec: PositiveFloat | None = None
    cpus: PositiveFloat | None = None
    memory_mb: PositiveInt | None = None
    storage_mb: PositiveInt | None = None
    workdir: str = Field(default="", pattern=r"^(/.*)?$")
    env: _Variables = {}
    network_mode: _NetworkMode | None = None
    allow_internet: bool | None = None
    os: str = "linux"
    gpus: int | None = None
    tpu: Any = None
    mcp_servers: list[Any] = []
    skills_dir: str | None = None
    healthcheck: Any = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _read_older_sizes(cls, table: Any) -> Any:
        for name in ("memory", "storage"):
            if isinstance(table, dict) and isinstance(table.get(name), str):
                size = re.fullmatch(r"(\d+(?:\.\d+)?)([KMG])", table[name].strip().upper())
                if not size:
                    raise ValueError(f"{name} is {table[name]!r}, but a size is written as in 2G or 512M")
                table = {f"{name}_mb": int(float(size[1]) * _MEGABYTES[size[2]])} | table
        return table


class _Config(_Table):
    """The parts of task.toml that decide how a task is played."""

    agent: _Phase = _Phase()
    verifier: _Phase = _Phase()
    solution: _Phase = _Phase()
    environment: _Environment = _Environment()
    metadata: dict[str, Any] = {}
    steps: list[Any] = []


@dataclass(frozen=True)
class HarborTask:
    """One task folder. Its larger files stay on disk until an episode needs them."""

    folder: Path
    instruction: str
    config: _Config

    @property
    def dockerfile(self) -> Path:
        return self.folder / "environment/Dockerfile"

    @property
    def image(self) -> str:
        return self.config.environment.docker_image or str(self.dockerfile)

    @property
    def limits(self) -> dict[str, Any]:
        """What it says of the sandbox's options."""
        own = self.config.environment
        stated = {"cpus": own.cpus, "memory_mb": own.memory_mb, "disk_mb": own.storage_mb, "workdir": own.workdir}
        return {name: value for name, value in (stated | {"build_timeout_s": own.build_timeout_sec}).items() if value}

    @property
    def network_modes(self) -> set[str | None]:
        """Of the agent and of the tests. None stands for one of which the task says nothing."""
        own = self.config.environment
        usual = own.network_mode or {True: "public", False: "no-network", None: None}[own.allow_internet]
        return {phase.network_mode or usual for phase in (self.config.agent, self.config.verifier)}

    def variables(self, phase: Phase, passed: Sequence[str]) -> dict[str, str]:
        """A value such as ${NAME} comes from this machine only if `passed` lists it, since the policy can read it."""
        written = self.config.environment.env | getattr(self.config, phase).env
        shared = {name: os.environ[name] for name in passed if name in os.environ}
        return {name: self._resolved(value, shared) for name, value in written.items()}

    def _resolved(self, value: str, shared: Mapping[str, str]) -> str:
        reference = _FROM_HOST.fullmatch(value)
        if not reference:
            return value
        name, default = reference.groups()
        if name not in shared and default is None:
            raise Unsupported(f"{self.folder / 'task.toml'} needs ${name}. Set it, and list {name} in `pass_env`.")
        return shared.get(name, default)

    def files(self, name: str) -> dict[str, bytes]:
        """What one of its folders holds."""
        found = {}
        for path in self.paths(name):
            relative = str(path.relative_to(self.folder / name))
            if path.is_dir():
                found[f"{relative}/"] = b""
            elif path.name in ("test.sh", "solve.sh"):
                found[relative] = _runnable(rl.read_text(path))
            else:
                found[relative] = path.read_bytes()
        return found

    def paths(self, name: str) -> list[Path]:
        paths = [path for path in sorted((self.folder / name).rglob("*")) if "__pycache__" not in path.parts]
        for path in (self.folder / name, *paths):
            if path.is_symlink() and not (path.is_file() and path.resolve().is_relative_to(self.folder)):
                raise Unsupported(f"{path} is a link, and not to one of the task's own files.")
        return paths


def find_tasks(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise rl.UserError(f"{folder} is not a folder.\n{_LAYOUT}")
    found = list(_task_folders(folder))
    if not found:
        raise rl.UserError(f"{folder} holds no tasks.\n{_LAYOUT}")
    return found


def _task_folders(folder: Path, depth: int = 4) -> Iterator[Path]:
    """Harbor's downloads put each task a folder or two further down."""
    if (folder / "task.toml").exists() or (folder / "instruction.md").exists():
        yield folder
    elif depth:
        for inner in sorted(folder.iterdir()):
            if inner.is_dir() and not inner.name.startswith((".", "__")):
                yield from _task_folders(inner, depth - 1)


def read_task(folder: Path) -> HarborTask:
    folder = folder.resolve()
    config = _read_config(folder / "task.toml")
    if features := _unsupported(folder, config):
        raise Unsupported(f"{folder} uses {' and '.join(features)}, which the harbor environment does not support.")
    for needed in ("instruction.md", "tests/test.sh"):
        if not (folder / needed).is_file() or not rl.read_text(folder / needed).strip():
            raise rl.UserError(f"{folder / needed} is missing or empty.\n{_LAYOUT}")
    # Benchmarks start it with a marker against training on them by accident, which is no part of the task.
    task = HarborTask(folder, _CANARY.sub("", rl.read_text(folder / "instruction.md").strip()).strip(), config)
    if not config.environment.docker_image and not task.dockerfile.is_file():
        raise rl.UserError(f"{task.dockerfile} is missing.\nAdd it, or set docker_image under [environment].")
    task.paths("tests")
    return task


def _read_config(path: Path) -> _Config:
    if not path.is_file():
        raise rl.UserError(f"{path} is missing.\n{_LAYOUT}")
    try:
        return _Config.model_validate(tomllib.loads(rl.read_text(path)))
    except tomllib.TOMLDecodeError as error:
        raise rl.UserError(f"{path} is not valid TOML: {error}.\nCorrect that line.") from error
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"]))
        raise rl.UserError(f"{path}: {key} is {fault['input']!r}. {fault['msg']}.\nCorrect it.") from error


def _unsupported(folder: Path, config: _Config) -> list[str]:
    environment, verifier, dockerfile = config.environment, config.verifier, folder / "environment/Dockerfile"
    instructions = rl.read_text(dockerfile) if dockerfile.is_file() else ""
    users = [config.agent.user, verifier.user]
    if None in users:  # Harbor then takes the image's user, from whom a task may hide files.
        users += _USER.findall(instructions)[-1:]
    used = {
        "several steps": config.steps,
        "a compose file": any((folder / "environment" / name).exists() for name in _COMPOSE_FILES),
        "an earlier trajectory": (folder / "trajectory.json").exists(),
        f"the operating system {environment.os}": environment.os.lower() != "linux",
        "GPUs or TPUs": environment.gpus or environment.tpu,
        "MCP servers": environment.mcp_servers,
        "a skills_dir": environment.skills_dir,
        "a healthcheck": environment.healthcheck,
        "an ENTRYPOINT": re.search(r"^\s*ENTRYPOINT\s+(?!\s|\[\s*\])", instructions, re.MULTILINE),
        "a separate container for its tests": verifier.environment is not None
        or verifier.environment_mode == "separate",
        "commands that collect artifacts": verifier.collect,
        "a user other than root": any(user not in (None, "root", "0", 0) for user in users),
    }
    return [feature for feature, is_used in used.items() if is_used]


def _runnable(script: str) -> bytes:
    """Harbor starts it from bash, which runs a file without #! itself."""
    return (script if script.startswith("#!") else f"#!/usr/bin/env bash\n{script}").encode()
