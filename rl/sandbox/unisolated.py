"""No isolation, for machines where none works and the user accepts that."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rl.core.errors import UserError
from rl.sandbox.process import Launch
from rl.sandbox.protocol import Sandbox
from rl.sandbox.supervised import supervise


@dataclass(kw_only=True)
class Unisolated(Sandbox):
    """Runs commands as you, in a temporary folder. They can reach your files and the network."""

    def check_image(self, image: str) -> None:
        raise UserError(
            f"This task asks for the image {image!r}, but the sandbox `unisolated` runs none.\n"
            "Set sandbox to bubblewrap, docker or podman, or remove the image."
        )

    @contextmanager
    def isolate(self, image: str | None) -> Iterator[Launch]:
        if image:
            self.check_image(image)
        with (
            tempfile.TemporaryDirectory(prefix="inflight-", ignore_cleanup_errors=True) as folder,
            supervise(self, folder) as launch,
        ):
            yield launch
