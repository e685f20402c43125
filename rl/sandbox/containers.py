"""Containers, through the `docker` or `podman` command.

The container's first process is our supervisor, on our own Python, and it connects back through a socket. So the
engine is asked once for each workspace and never for a command, and the container ends when that socket closes.
"""

import csv
import io
import json
import logging
import os
import re
import shutil
import socket
import subprocess
import tarfile
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from pydantic import PositiveFloat

from rl.core.errors import InfrastructureError, UserError
from rl.core.text import read_text
from rl.sandbox.build_context import BuildContext
from rl.sandbox.cache import key_of
from rl.sandbox.host_programs import TOOLKIT_AT, TOOLKIT_PYTHON, toolkit
from rl.sandbox.image_sandbox import ImageSandbox
from rl.sandbox.images import Image, is_dockerfile, is_local, is_path, path_of, require_valid, run_tool, unpacked
from rl.sandbox.process import Launch
from rl.sandbox.supervised import SUPERVISOR, ImageLaunch, Settings, attend, image_limits, wait_for_end

log = logging.getLogger(__name__)

_SOCKET_AT = "/.inflight-socket"
_ENGINE_S = 300  # An engine that is starting hundreds of containers answers slowly.
_REPOSITORY = "localhost/inflight"  # With a host in its name, Podman searches no registry for it.
_FROM = re.compile(r"^(\s*FROM\s+(?:--\S+\s+)*)(\S+)(.*)", re.IGNORECASE | re.MULTILINE)


@dataclass(kw_only=True)
class Docker(ImageSandbox):
    """A container for each workspace. The engine must run on the same machine as the caller."""

    program: ClassVar[str] = "docker"
    own_flags: ClassVar[tuple[str, ...]] = ()

    image: str | None = "python:3.12-slim"
    cpus: PositiveFloat = 1.0
    disk_check_s: PositiveFloat = 10.0
    run_flags: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        super().__post_init__()
        remedy = "Or use `sandbox: bubblewrap`, which runs images without an engine."
        if not shutil.which(self.program):
            raise UserError(f"{self.program} is not on the PATH.\nInstall it. {remedy}")
        answer = self._ask("info")
        if answer.returncode:
            cause = answer.stderr.strip()[-300:]
            raise UserError(f"{self.program} has no engine to use: {cause}\nStart it, or ask for access. {remedy}")

    def check_image(self, image: str) -> None:
        require_valid(self.source_of(image))

    def obtain(self, source: str) -> Image:
        if is_dockerfile(source):
            return self._build(path_of(source))
        if is_local(source):
            return self._import(unpacked(source, self.build_timeout_s))
        return self._inspect(source) or self._make(
            source, f"The image {source} was not pulled", "pull", "--quiet", source
        )

    @contextmanager
    def isolate(self, image: str | None) -> Iterator[Launch]:
        image = image or self.image
        if not image:
            raise UserError(f"This task names no image, and {self.program} needs one.\nSet the sandbox's `image`.")
        ready, name = self.ready(image), f"inflight-{uuid.uuid4().hex}"
        process, supervisor = self._start(name, ready)
        closed = threading.Event()
        try:
            with supervisor, attend(process, supervisor, Settings(image_limits(self))):
                threading.Thread(target=self._watch_disk, args=(name, closed), daemon=True).start()
                yield ImageLaunch(supervisor, ready)
        finally:
            closed.set()
            if process.returncode != 0:  # The client did not see the container end, so it may still be there.
                self._remove(name)

    def _run_command(self, name: str, image: Image, address: Path) -> list[str]:
        entrypoint, *python = TOOLKIT_PYTHON
        memory = f"{self.memory_mb}m"
        return [
            *(self.program, "run", "--rm", "--name", name, "--label", "inflight=sandbox", "--pull", "never"),
            *("--memory", memory, "--memory-swap", memory, "--pids-limit", str(self.processes + 1)),
            *("--cpus", f"{min(self.cpus, os.cpu_count() or 1):g}"),  # Docker refuses more than the machine has.
            *(() if self.network else ("--network", "none")),
            *("--user", "0:0", "--workdir", "/", "--init=false", "--no-healthcheck", "--log-driver", "none"),
            *("--cap-drop", "NET_RAW", "--cap-drop", "MKNOD", "--security-opt", "no-new-privileges"),
            *("--security-opt", "label=disable"),  # SELinux would refuse both mounts.
            *("--mount", _bind(toolkit(), TOOLKIT_AT), "--mount", _bind(address, _SOCKET_AT)),
            *self.own_flags,
            *self.run_flags,
            *("--entrypoint", entrypoint, image.id, *python, *SUPERVISOR, _SOCKET_AT),
        ]

    def _start(self, name: str, image: Image) -> tuple[subprocess.Popen[bytes], socket.socket]:
        """If this process dies before the supervisor connects, the supervisor is refused, and ends the container."""
        with ExitStack() as stack:
            # Not TMPDIR, since the path of a socket must be short.
            address = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="inflight-", dir="/tmp"))) / "socket"
            listener = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            listener.bind(str(address))
            address.chmod(0o666)  # The container's root may be any user here. The folder keeps the others out.
            listener.listen(1)
            listener.settimeout(0.1)
            process = subprocess.Popen(
                self._run_command(name, image, address),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
            deadline = time.monotonic() + _ENGINE_S
            while process.poll() is None and time.monotonic() < deadline:
                with suppress(TimeoutError):
                    return process, listener.accept()[0]
        process.kill()
        self._remove(name)
        raise InfrastructureError(
            f"The container did not start: {wait_for_end(process) or 'it gave no reason'}\n"
            "The engine must run on this machine, see its files, and be able to limit memory, processes and CPU."
        )

    def _watch_disk(self, name: str, closed: threading.Event) -> None:
        """An engine enforces a size only on a few file systems, so it is asked what the container has written."""
        while not closed.wait(self.disk_check_s):
            try:
                written = self._ask("container", "inspect", "--size", "--format", "{{.SizeRw}}", name).stdout.strip()
                if written.isdigit() and int(written) > self.disk_mb * 2**20:
                    log.info("%s wrote more than its disk_mb, and is removed", name)
                    self._remove(name)
            except InfrastructureError:
                log.warning("The size of %s is not known", name, exc_info=True)

    def _remove(self, name: str) -> None:
        answer = self._ask("rm", "--force", "--volumes", name)
        if answer.returncode:  # Usually because --rm came first.
            log.debug("%s was not removed: %s", name, answer.stderr)

    def _build(self, dockerfile: Path) -> Image:
        text = _FROM.sub(lambda line: self._from_line(*line.groups()), read_text(dockerfile))
        tag = f"{_REPOSITORY}:{key_of(text, BuildContext(dockerfile).key())}"
        if built := self._inspect(tag):
            return built
        with tempfile.TemporaryDirectory(prefix="inflight-") as folder:
            copy = Path(folder, "Dockerfile")
            copy.write_text(text)
            network = () if self.build_network else ("--network", "none")
            arguments = ("--tag", tag, "--file", str(copy), "--force-rm", *network, str(dockerfile.parent))
            return self._make(tag, f"{dockerfile} did not build", "build", *arguments)

    def _from_line(self, start: str, name: str, rest: str) -> str:
        """Makes the engine use the image that is put in the place of `name`, if one is."""
        source = self.source_of(name)
        if not is_local(source) or (is_path(source) and name not in self.images):
            return f"{start}{source}{rest}"
        base = self._import(unpacked(source, self.build_timeout_s))
        settings = [f"ENV {variable}={_quoted(value)}" for variable, value in base.env.items()]
        return "\n".join([f"{start}{base.id}{rest}", *settings, f"WORKDIR {base.workdir}"])

    def _import(self, image: Image) -> Image:
        """Only its files go to the engine. We set the variables and the folder of each command ourselves."""
        tag = f"{_REPOSITORY}:{key_of(image.id)}"
        if not self._inspect(tag):
            with tempfile.NamedTemporaryFile(prefix="inflight-", suffix=".tar") as packed:
                with tarfile.open(packed.name, "w") as archive:
                    archive.add(image.layers[0], ".", filter=_owned_by_root)
                self._make(tag, f"The image {image.id} was not imported", "import", packed.name, tag)
        return Image(tag, image.env, image.workdir)

    def _make(self, tag: str, failure: str, *arguments: str) -> Image:
        answer = run_tool([self.program, *arguments], self.build_timeout_s)
        image = None if answer.returncode else self._inspect(tag)
        if image is None:
            printed = (answer.stdout[-500:] + answer.stderr[-1000:]).strip()
            raise UserError(f"{failure}. Correct what {self.program} reports:\n{printed}")
        return image

    def _inspect(self, name: str) -> Image | None:
        answer = self._ask("image", "inspect", name)
        return None if answer.returncode else Image.configured(name, json.loads(answer.stdout)[0].get("Config") or {})

    def _ask(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        return run_tool([self.program, *arguments], _ENGINE_S)


@dataclass(kw_only=True)
class Podman(Docker):
    """A container for each workspace, with or without root."""

    program: ClassVar[str] = "podman"
    own_flags: ClassVar[tuple[str, ...]] = ("--http-proxy=false",)  # Those variables may hold a password.

    image: str | None = "docker.io/library/python:3.12-slim"


def _bind(source: Path, target: str) -> str:
    """The engine reads it as a row of CSV, so a comma in a path needs quotes."""
    row = io.StringIO()
    csv.writer(row, lineterminator="").writerow(["type=bind", f"source={source}", f"target={target}", "readonly"])
    return row.getvalue()


def _owned_by_root(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "root", "root"
    return entry


def _quoted(value: str) -> str:
    return '"' + re.sub(r'(["$\\])', r"\\\1", value) + '"'
