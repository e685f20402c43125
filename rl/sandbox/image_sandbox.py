"""What the sandboxes that run images have in common."""

import dataclasses
import time
from dataclasses import dataclass, field

from pydantic import PositiveFloat

from rl.core.errors import UserError
from rl.sandbox.cache import key_of, locked
from rl.sandbox.images import Image, require_valid
from rl.sandbox.protocol import Sandbox

_RETRY_AFTER_S = 60


@dataclass(kw_only=True)
class ImageSandbox(Sandbox):
    """Fetches or builds each image once. Its copies from `with_options` share what it has."""

    image: str | None = None
    images: dict[str, str] = field(default_factory=dict)
    workdir: str | None = None
    network: bool = False
    build_network: bool = True
    build_timeout_s: PositiveFloat = 1800.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.workdir and not self.workdir.startswith("/"):
            raise UserError(f"workdir is {self.workdir}, but it must be an absolute path in the image.")
        for source in self.images.values():
            require_valid(source)
        self._ready: dict[str, Image] = {}
        self._failed: dict[str, tuple[float, str]] = {}
        if self.image:
            self.check_image(self.image)

    def obtain(self, source: str) -> Image:
        """Fetches, unpacks or builds an image, unless an earlier run has."""
        raise NotImplementedError

    def source_of(self, image: str) -> str:
        return self.images.get(image, image)

    def ready(self, name: str) -> Image:
        source = self.source_of(name)
        key = key_of(source, self.images)
        if key not in self._ready:
            require_valid(source)
            with locked(f"obtain-{key}"):
                self._obtain_once(key, source)
        image = self._ready[key]
        return dataclasses.replace(image, workdir=self.workdir or image.workdir)

    def _obtain_once(self, key: str, source: str) -> None:
        """A group's episodes all ask at once, and must not each repeat a build that fails."""
        if key in self._ready:
            return
        if key in self._failed and time.monotonic() < self._failed[key][0]:
            raise UserError(self._failed[key][1])
        try:
            self._ready[key] = self.obtain(source)
        except UserError as error:
            self._failed[key] = time.monotonic() + _RETRY_AFTER_S, str(error)
            raise
