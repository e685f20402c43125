"""Building a Dockerfile under bubblewrap. The result is one layer, so tasks share their base image's files."""

import dataclasses
import json
import posixpath
import time
from pathlib import Path

from rl.core.errors import UserError
from rl.sandbox.build_context import BuildContext
from rl.sandbox.cache import cached, hand_over, key_of, remove_tree
from rl.sandbox.chores import chore_command
from rl.sandbox.dockerfile import Dockerfile, Instruction
from rl.sandbox.image_sandbox import ImageSandbox
from rl.sandbox.images import Image
from rl.sandbox.overlay import enter_image
from rl.sandbox.process import Launch, LimitExceeded, Process, launched
from rl.sandbox.supervised import ImageLaunch

# A build runs the task's author's commands, not the policy's, and compilers need more than episodes do.
_LEAST = {"memory_mb": 8192, "processes": 2048, "disk_mb": 16384}
_OUTPUT_MB = 256
_IS_FOLDER = "import os, sys; print(os.path.isdir(sys.argv[1]))"


def build(sandbox: ImageSandbox, dockerfile: Dockerfile, base: Image) -> Image:
    context = BuildContext(dockerfile.path)
    roomy = sandbox.with_options(**{name: max(least, getattr(sandbox, name)) for name, least in _LEAST.items()})

    def fill(folder: Path) -> None:
        hand_over(folder)
        with enter_image(roomy, base, sandbox.build_network, keep_in=folder) as launch:
            builder = _Builder(launch, dockerfile, context, sandbox.build_timeout_s)
            for step in dockerfile.steps:
                builder.do(step)
        remove_tree(folder / "work")
        (folder / "config.json").write_text(json.dumps({"env": builder.env, "workdir": builder.workdir}))

    folder = cached(f"built-{key_of(base.id, context.key())}", fill)
    config = json.loads((folder / "config.json").read_text())
    return Image(folder.name, config["env"], config["workdir"], [*base.layers, folder / "root"])


class _Builder:
    """The state that each instruction leaves for the next."""

    def __init__(self, launch: ImageLaunch, dockerfile: Dockerfile, context: BuildContext, timeout_s: float) -> None:
        self._launch, self._dockerfile, self._context, self._timeout_s = launch, dockerfile, context, timeout_s
        self._deadline = time.monotonic() + timeout_s
        self.env, self.workdir = dict(launch.image.env), launch.image.workdir
        self._arguments: dict[str, str] = {}
        self._shell = ["/bin/sh", "-c"]

    @property
    def _variables(self) -> dict[str, str]:
        return self._arguments | self.env

    def do(self, step: Instruction) -> None:
        match step.name:
            case "ENV":
                self.env |= {name: value or "" for name, value in step.assignments(self._variables).items()}
            case "ARG":
                for name, default in step.assignments(self._variables).items():
                    value = self._dockerfile.arguments.get(name) if default is None else default
                    if value is not None:
                        self._arguments[name] = value
            case "SHELL":
                self._shell = step.listed or self._shell
            case "WORKDIR":
                self.workdir = self._absolute(step.expand(step.text, self._variables))
                self._run(step, self._launch.python("", folder=self.workdir), ["WORKDIR"])  # That creates it.
            case "RUN":
                image = dataclasses.replace(self._launch.image, env=self._variables, workdir=self.workdir)
                self._run(
                    step, dataclasses.replace(self._launch, image=image), step.listed or [*self._shell, step.text]
                )
                self._run(step, *chore_command(self._launch, ["stop"]))
            case "COPY" | "ADD":
                self._copy(step)

    def _absolute(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self.workdir, path))

    def _copy(self, step: Instruction) -> None:
        *patterns, written = step.words(self._variables)
        sources = [path for pattern in patterns for path in self._context.find(pattern, step.place)]
        folder, renamed = self._absolute(written), None
        is_one_file = len(sources) == 1 and sources[0].is_file() and not written.endswith("/")
        if is_one_file and self._run(step, self._launch.python(_IS_FOLDER), [folder]).strip() != b"True":
            folder, renamed = posixpath.split(folder)
        mode = int(step.flags["chmod"], 8) if "chmod" in step.flags else None
        self._run(step, *chore_command(self._launch, ["write", folder]), self._context.pack(sources, renamed, mode))

    def _run(self, step: Instruction, launch: Launch, command: list[str], stdin: bytes = b"") -> bytes:
        try:
            process = Process(launched(launch, command), self._deadline - time.monotonic(), _OUTPUT_MB)
            process.write(stdin)
            status, output, errors = process.finish()
        except LimitExceeded as limit:
            raise UserError(
                f"{step.place}: {step.name} was stopped: {limit}.\n"
                f"Correct it, or raise the sandbox's build_timeout_s ({self._timeout_s:g})."
            ) from limit
        if status:
            printed = (output[-500:] + errors[-1000:]).decode(errors="replace").strip()
            raise UserError(f"{step.place}: {step.name} failed with status {status}. Correct it.\n{printed}")
        return output
