"""Running a proposer's command in a sandbox, which holds the history, the candidate and the command's own files."""

import ast
import os
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from rl.config.serving import ProposerConfig
from rl.core.errors import UserError
from rl.core.plugins import split_command
from rl.sandbox.process import LimitExceeded
from rl.sandbox.protocol import Sandbox
from rl.sandbox.session import Session
from rl.workflows.tuning.source import Source, Unusable

NOTES_BYTES = 100_000
REMEDY = "To run it as you, with your files, keys and network, set tune.proposer.sandbox=unisolated."

# A sandbox's own defaults suit one reply's code. An agent needs more, and the history grows with each candidate.
_LIMITS = {"memory_mb": 16384, "processes": 512, "disk_mb": 2048}
_CHORE_S = 60
_START = '. ./.env && rm .env && exec "$@" > .notes 2>&1'


def options_of(choice: str | Mapping[str, Any] | None) -> dict[str, Any]:
    return {"use": choice} if isinstance(choice, str) else dict(choice or {})


def is_sandboxed(config: ProposerConfig) -> bool:
    return bool(config.command) and options_of(config.sandbox).get("use") != "unisolated"


def with_default_sandbox(config: ProposerConfig, of_harness: str | Mapping[str, Any] | None) -> ProposerConfig:
    """The harness's kind is known to work on this machine. Its limits and its network are the harness's alone."""
    if config.sandbox:
        return config
    options = options_of(of_harness).items()
    return config.replace(sandbox={name: value for name, value in options if name not in (*_LIMITS, "network")})


def _sandbox(config: ProposerConfig) -> Sandbox:
    try:
        return Sandbox.load(_LIMITS | options_of(config.sandbox))
    except UserError as error:
        raise UserError(f"tune.proposer.sandbox: {error}") from error


def require_variables(config: ProposerConfig) -> None:
    if missing := [name for name in config.variables if name not in os.environ]:
        raise UserError(f"tune.proposer.variables: {missing[0]} is not set.\nExport it, or remove it from the list.")


def is_installed(config: ProposerConfig, program: str) -> bool:
    with _sandbox(config).open() as (workspace,):
        return workspace.run(["sh", "-c", 'command -v "$1"', "sh", program], timeout_s=_CHORE_S).returncode == 0


async def run_sandboxed(config: ProposerConfig, files: Source, notes: list[str]) -> Source:
    """`files` are those of `history/` and `candidate/`. Gives what the command left in the second."""
    async with _sandbox(config).session() as session:
        home = (await _output(session, "pwd")).strip()
        words, own_files = await _moved(split_command(config.command or ""), session, home)
        variables = {name: os.environ[name] for name in config.variables}
        variables |= {"RL_HISTORY": f"{home}/history", "RL_CANDIDATE": f"{home}/candidate"}
        # From a file, since other users of the machine can read a command line.
        exports = "".join(f"export {shlex.quote(f'{name}={value}')}\n" for name, value in variables.items())
        await session.write(files | own_files | {".env": os.fsencode(exports)})
        try:
            # The caller's deadline comes first. The output goes to a file, so that it outlasts one.
            result = await session.run(
                ["sh", "-c", _START, "sh", *words],
                stdin=files["history/README.md"],
                timeout_s=config.timeout_s + _CHORE_S,
            )
        finally:
            notes.append(await _output(session, "tail", "-c", str(NOTES_BYTES), ".notes"))
        require_success(result.returncode, notes[-1])
        return await _candidate(session)


def require_success(status: int, output: str) -> None:
    if status:
        raise Unusable(f"it exited with status {status}: {output.strip()[-300:]}")


async def _output(session: Session, *command: str) -> str:
    return (await session.run(command, timeout_s=_CHORE_S)).stdout.decode(errors="replace")


async def _candidate(session: Session) -> Source:
    # `read` passes over these, and the candidate would be tried without them.
    if odd := await _output(session, "find", "candidate", "!", "-type", "f", "!", "-type", "d"):
        raise Unusable(f"{odd.splitlines()[0]} is not a plain file")
    try:
        found = await session.read("candidate")
    except LimitExceeded as error:
        raise Unusable(f"its files could not be read: {error}") from error
    if any(name.startswith("/") or ".." in PurePosixPath(name).parts for name in found):
        raise Unusable("it left a file whose name leads out of candidate/")
    return {name: content for name, content in found.items() if not name.endswith("/")}


async def _moved(words: list[str], session: Session, home: str) -> tuple[list[str], Source]:
    """The command as the sandbox must be given it, and the files to copy there for it."""
    moved: list[str] = []
    files: Source = {}
    for word in words:
        path = Path(word).absolute()
        if not os.path.isfile(word) or await _output(session, "find", str(path), "-prune"):  # Such as the interpreter.
            moved.append(word)
            continue
        # Under their whole paths, so that each still lies beside the others.
        files |= {f"proposer{file}": file.read_bytes() for file in _with_imports(path)}
        moved.append(f"{home}/proposer{path}")
    return moved, files


def _with_imports(script: Path) -> set[Path]:
    """A file, with the modules beside it that it imports. Not its whole folder, where the held-out tasks often are."""
    found, unread = set(), [script]
    while unread:
        path = unread.pop()
        if path in found:
            continue
        found.add(path)
        for name in _imports(path):
            unread += [*script.parent.glob(f"{name}.py"), *script.parent.glob(f"{name}/**/*.py")]
    return found


def _imports(path: Path) -> Iterator[str]:
    """The top-level names that a Python file imports."""
    if path.suffix != ".py":
        return
    try:
        tree = ast.parse(path.read_bytes())
    except SyntaxError:  # Python says so itself when the command runs, with the line.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]
