"""Having a command or a model write the next candidate, in a copy of the history that is then thrown away."""

import asyncio
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rl.config.serving import ProposerConfig
from rl.core.errors import InfrastructureError, UserError, describe
from rl.core.plugins import split_command
from rl.rollout.agents.conversation import Conversation, Limits
from rl.rollout.agents.tools import Tool, as_text
from rl.rollout.frozen import frozen_model
from rl.runs.storage.files import read_lines, to_lines
from rl.sandbox.process import LimitExceeded
from rl.workflows.tuning.history import History
from rl.workflows.tuning.sandboxed import (
    NOTES_BYTES,
    REMEDY,
    is_installed,
    is_sandboxed,
    require_success,
    require_variables,
    run_sandboxed,
)
from rl.workflows.tuning.source import Source, Unusable, identity, read_source, write_source

_PAGE = 8000  # Characters that a model reads at once.
_POLL_S = 0.1
_FENCE = re.compile(r"^```\w*\n(.*?)^```", re.MULTILINE | re.DOTALL)


class Proposal(NamedTuple):
    """A proposer's files and notes. `fault` says why they cannot be tried."""

    source: Source
    notes: str
    fault: str | None = None


def require_runnable(config: ProposerConfig) -> None:
    program = split_command(config.command or "")[0]
    if is_sandboxed(config):
        require_variables(config)
        if is_installed(config, program):  # Perhaps only there, in its image.
            return
    if not shutil.which(program, path=_search_path()):
        raise UserError(
            f"tune.proposer.command: {program} is not a program that can be run.\n"
            "Begin with one, as in: python propose.py"
        )
    if is_sandboxed(config) and not os.path.isfile(program):  # A file that the command names is copied there.
        raise UserError(
            f"tune.proposer.command: it runs in a sandbox, so that it cannot read the answers, and {program} is not "
            f"installed there.\n{REMEDY}"
        )


def _search_path() -> str:
    return f"{Path(sys.executable).parent}:{os.environ.get('PATH', '')}"


async def propose(config: ProposerConfig, history: History) -> Proposal:
    best, notes = history.front()[0], list[str]()
    with tempfile.TemporaryDirectory(prefix="rl-proposer-", ignore_cleanup_errors=True) as name:
        desk = Path(name).resolve()
        shutil.copytree(history.path, desk / "history")
        write_source(desk / "candidate", best.source)
        try:
            async with asyncio.timeout(config.timeout_s):
                if is_sandboxed(config):
                    await _run_in_sandbox(config, desk, notes)
                elif config.command:
                    await _run_as_user(config.command, desk, notes)
                else:
                    await _ask(config, desk, best.name, notes)
            source = read_source((desk / "candidate").glob("*"))
            for earlier in history.all():
                if earlier.files and identity(earlier.source) == identity(source):
                    raise Unusable(f"it is the same as {earlier.name}")
            return Proposal(source, "\n".join(notes))
        except TimeoutError:
            fault = f"it passed tune.proposer.timeout_s, which is {config.timeout_s:g}"
        except (Unusable, InfrastructureError, LimitExceeded, OSError) as error:
            fault = str(error)
    return Proposal({}, "\n".join(notes), fault)


async def _run_in_sandbox(config: ProposerConfig, desk: Path, notes: list[str]) -> None:
    files = {str(path.relative_to(desk)): path.read_bytes() for path in desk.rglob("*") if path.is_file()}
    edited = await run_sandboxed(config, files, notes)
    shutil.rmtree(desk / "candidate")
    write_source(desk / "candidate", edited)


async def _run_as_user(command: str, desk: Path, notes: list[str]) -> None:
    places = {"RL_HISTORY": str(desk / "history"), "RL_CANDIDATE": str(desk / "candidate"), "PATH": _search_path()}
    with (desk / "history" / "README.md").open() as guide, tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            split_command(command),
            cwd=desk,
            env=os.environ | places,
            stdin=guide,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            while process.poll() is None:
                await asyncio.sleep(_POLL_S)
        finally:
            with suppress(ProcessLookupError):  # It left nothing running.
                os.killpg(process.pid, signal.SIGKILL)
            process.wait(30)
            output.seek(max(0, output.seek(0, os.SEEK_END) - NOTES_BYTES))
            notes.append(output.read().decode(errors="replace"))
    require_success(process.returncode, notes[-1])


class _Desk:
    """A model's tools. They reach nothing outside the folder."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.has_written = folder, False

    def _inside(self, path: str, top: str = "") -> Path:
        if not (found := (self._folder / path).resolve()).is_relative_to(self._folder / top):
            raise ValueError(f"{path} is outside {top or 'history/ and candidate'}/.")
        return found

    def list_files(self, folder: str = ".") -> str:
        """Lists the files below a folder, with their sizes."""
        files = filter(Path.is_file, sorted(self._inside(folder).rglob("*")))
        return "\n".join(f"{path.relative_to(self._folder)} {path.stat().st_size}" for path in files) or "None."

    def read_file(self, path: str, offset: int = 0) -> str:
        """Reads a part of a file, from this character on."""
        text, end = self._inside(path).read_text(errors="replace"), max(0, offset) + _PAGE
        return text[end - _PAGE : end] + f"\n[More follows, from offset {end}.]" * (end < len(text))

    def write_file(self, path: str, content: str) -> None:
        """Creates or replaces a file below candidate/."""
        (target := self._inside(path, "candidate")).parent.mkdir(parents=True, exist_ok=True)
        target.write_text(content, errors="replace")
        self.has_written = True


def _briefing(desk: Path, best: str, source: Source) -> str:
    """Enough for a model that uses no tools."""
    history = desk / "history"
    worst = sorted(read_lines(history / best / "traces.jsonl"), key=lambda trace: trace["reward"] or 0)[:3]
    parts = {
        "history/summary.jsonl": (history / "summary.jsonl").read_text(),
        **{f"candidate/{name}": content.decode(errors="replace") for name, content in list(source.items())[:5]},
        f"The three worst episodes of {best}": to_lines(worst),
    }
    sections = (f"## {title}\n\n{as_text(text, _PAGE)}" for title, text in parts.items())
    closing = "Read what you need with your tools, write the candidate, and then say briefly what you changed."
    if len(source) == 1:
        closing += " You may instead reply with the whole new file, in one code block."
    return "\n\n".join([(history / "README.md").read_text(), *sections, closing])


async def _ask(config: ProposerConfig, desk: Path, best: str, notes: list[str]) -> None:
    tools, source = _Desk(desk), read_source((desk / "candidate").glob("*"))
    conversation = Conversation(
        frozen_model(config.model or ""),
        [{"role": "user", "content": _briefing(desk, best, source)}],
        [Tool.of(tools.list_files), Tool.of(tools.read_file), Tool.of(tools.write_file)],
        Limits(max_turns=config.max_turns, max_output_chars=_PAGE + 100),
        lambda: False,
    )
    try:
        await conversation.run()
    except ValueError as error:
        raise Unusable(describe(error)) from error
    finally:
        notes += [m["content"] for m in conversation.messages if m["role"] == "assistant" and m["content"]]
    if not tools.has_written and len(source) == 1 and (blocks := _FENCE.findall(conversation.answer)):
        tools.write_file(f"candidate/{next(iter(source))}", max(blocks, key=len))
    if not tools.has_written:
        hint = f". Raise frozen.{config.model}.max_new_tokens" * (conversation.ended == "tokens")
        raise Unusable(f"the model wrote no file (it ended on: {conversation.ended}){hint}")
