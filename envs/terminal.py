"""A shell in a sandbox, graded by tests that it never sees."""

import dataclasses
import sys
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from pydantic import PositiveFloat

import rl

from .shell import SYSTEM, Shell
from .skills import read_skills, with_system
from .terminal_tasks import as_bytes, check_image, generate_tasks, read_tasks

_IN_IMAGE = "/tmp/task"  # The whole folder is read afterwards, so it must hold none of the image's files.
_TESTS = ("tests/*", "test_*", "*_test.*")  # Only those that were given: writing a new test is no offence.
# What a test runner or Python loads by itself.
_HOOKS = (
    *("conftest.py", "pytest.ini", ".pytest.ini", "tox.ini", "setup.cfg", "pyproject.toml"),
    *("sitecustomize.py", "usercustomize.py", "*.pth"),
)
_LIBRARIES = {*sys.stdlib_module_names, "pytest", "_pytest", "pluggy"}  # A new module of such a name would shadow it.


@dataclass
class Terminal(rl.AgentEnv):
    """A sandboxed shell and hidden tests. `train` and `eval` are folders of tasks, or else tasks are generated."""

    train: Path | None = None
    eval: Path | None = None
    snapshot: bool = False
    skills: list[Path] | Path | None = None
    protected: list[str] = field(default_factory=list)
    unprotected: list[str] = field(default_factory=list)
    test_timeout_s: PositiveFloat = 60.0
    sandbox: str | dict[str, Any] = "bubblewrap"
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._sandbox = rl.Sandbox.load(self.sandbox).with_options(workdir=_IN_IMAGE)
        self._system = f"{SYSTEM}\n\n{read_skills(self.skills)}".strip()

    def tasks(self, split: str) -> Iterator[rl.Task]:
        folder = self.train if split == "train" else self.eval
        found = read_tasks(folder) if folder else () if self.train or self.eval else generate_tasks(split, self.seed)
        for task in found:
            if task.data.get("image"):
                check_image(self._sandbox, task.data["image"], task.place)
            yield dataclasses.replace(task, messages=with_system(task.messages, self._system))

    @asynccontextmanager
    async def setup(self, scene: rl.Scene) -> AsyncIterator[None]:
        data = scene.task.data
        given = as_bytes(data["files"])
        async with self._sandbox.session(data.get("image")) as session:
            await session.write(_below("work", given))
            shell = Shell(session, self.tool_timeout_s, "mkdir -p work 2>&1 && cd work || exit;")
            await shell.offer(scene, self.snapshot)
            yield
            broken = shell.failure
            try:
                left = {} if broken else await session.read(".")
            except (rl.LimitExceeded, rl.InfrastructureError) as error:
                broken = str(error)
        if broken:  # Breaking the sandbox must not spare an episode its score, so it is to blame if a new one works.
            async with self._sandbox.session(data.get("image")) as session:
                await session.write(given)
            scene.info |= {"success": False, "tampered": True, "tampering": [f"the sandbox: {broken}"]}
            return
        work = {name.removeprefix("work/"): content for name, content in left.items() if _is_work(name)}
        changed = (name for name in sorted({*given, *work}) if given.get(name) != work.get(name))
        touched = [name for name in changed if not name.endswith("/") and self._guards(name, given)]
        planted = [f"../{name}" for name in left if name.startswith("tests/")]
        work = {name: content for name, content in work.items() if name not in touched}
        work |= {name: given[name] for name in touched if name in given}
        scene.info |= {"tampered": bool(touched or planted), "tampering": [*touched, *planted][:20]}
        scene.info |= await self._test(work, data)

    def _guards(self, name: str, given: dict[str, bytes]) -> bool:
        def matches(patterns: Iterable[str]) -> bool:
            return any(fnmatch(name, pattern) or fnmatch(name, f"*/{pattern}") for pattern in patterns)

        shadows = name.endswith(".py") and name.removesuffix(".py").partition("/")[0] in _LIBRARIES
        is_guarded = matches((*_HOOKS, *self.protected)) or (matches(_TESTS) if name in given else shadows)
        return is_guarded and not matches(self.unprotected)

    async def _test(self, work: dict[str, bytes], data: dict[str, Any]) -> dict[str, Any]:
        """In a new workspace, so nothing that the policy left running, or outside its folder, takes part."""
        async with self._sandbox.session(data.get("image")) as session:
            await session.write(_below("tests", as_bytes(data["tests"])))
            try:
                await session.write(_below("work", work))
                command = ["bash", "-c", "mkdir -p work && cd work && bash ../tests/test.sh 2>&1"]
                result = await session.run(command, timeout_s=self.test_timeout_s)
            except (
                rl.LimitExceeded,
                rl.InfrastructureError,
            ) as error:  # It has just worked without the policy's files.
                return {"success": False, "test_output": str(error)}
        return {"success": result.returncode == 0, "test_output": result.stdout.decode(errors="replace")[-1000:]}


def _is_work(name: str) -> bool:
    """Bytecode could differ from its source, and Python makes it again."""
    return name.startswith("work/") and name != "work/" and "__pycache__" not in name and not name.endswith(".pyc")


def _below(folder: str, files: dict[str, bytes]) -> dict[str, bytes]:
    return {f"{folder}/{name}": content for name, content in files.items()}
