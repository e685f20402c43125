"""The default sandbox: Linux namespaces, set up by bubblewrap."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from rl.core.errors import InfrastructureError, UserError
from rl.sandbox import namespaces
from rl.sandbox.building import build
from rl.sandbox.dockerfile import read_dockerfile
from rl.sandbox.image_sandbox import ImageSandbox
from rl.sandbox.images import Image, is_dockerfile, path_of, require_obtainable, require_valid, unpacked
from rl.sandbox.overlay import NAME_SERVICE, enter_image
from rl.sandbox.process import Launch
from rl.sandbox.supervised import supervise

_SHARED_MEMORY = 2**20  # Enough for the locks of multiprocessing.
_REMEDY = (
    "Install bubblewrap 0.8 or later (apt-get install bubblewrap), and allow user namespaces on this machine or "
    "container.\nTo run the model's code with your own files and network open to it, set sandbox: unisolated."
)


@dataclass(kw_only=True)
class Bubblewrap(ImageSandbox):
    """No network, and none of the host's files but the system and the interpreter, read-only. Or an image's files."""

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            visible = namespaces.visible_paths()
            if self.network:
                visible += [path for path in (*NAME_SERVICE, Path("/etc/ssl/certs")) if path.exists()]
            self._wrapper = [*namespaces.leave_root(visible), namespaces.find("bwrap")]
            self._mounts = namespaces.mounts(visible)
            with self._on_host():
                pass
        except (InfrastructureError, OSError) as error:
            raise UserError(f"Code cannot be isolated here. {error}\n{_REMEDY}") from error

    def isolate(self, image: str | None) -> AbstractContextManager[Launch]:
        image = image or self.image
        return enter_image(self, self.ready(image), self.network) if image else self._on_host()

    def check_image(self, image: str) -> None:
        source = self.source_of(image)
        if is_dockerfile(source):
            require_valid(source)
            source = self.source_of(read_dockerfile(path_of(source)).base)
        require_obtainable(source)

    def obtain(self, source: str) -> Image:
        if not is_dockerfile(source):
            return unpacked(source, self.build_timeout_s)
        dockerfile = read_dockerfile(path_of(source))
        return build(self, dockerfile, unpacked(self.source_of(dockerfile.base), self.build_timeout_s))

    @contextmanager
    def _on_host(self) -> Iterator[Launch]:
        with namespaces.seccomp_rules() as rules:
            wrapper = [
                *self._wrapper,
                *namespaces.isolation(self.network, _SHARED_MEMORY),
                *("--size", str(self.disk_mb * 2**20), "--tmpfs", "/tmp", "--chdir", "/tmp"),
                *self._mounts,
                *("--remount-ro", "/"),  # It is a folder in memory, with no bound on its size.
                *("--seccomp", str(rules)),
            ]
            with supervise(self, "/tmp", wrapper=wrapper, descriptors=[rules]) as launch:
                yield launch
