"""An image as bubblewrap's root, under a writable layer of the workspace's own.

bubblewrap's --tmp-overlay takes no size, and came only in 0.11. So an outer bubblewrap mounts the overlay, over a
folder in memory of the size that we want, and an inner one isolates the workspace in it.
"""

import resource
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rl.core.errors import InfrastructureError
from rl.sandbox import namespaces
from rl.sandbox.host_programs import TOOLKIT_AT, TOOLKIT_PYTHON, toolkit
from rl.sandbox.images import Image
from rl.sandbox.protocol import Sandbox
from rl.sandbox.supervised import ImageLaunch, Settings, image_limits, start_supervisor

NAME_SERVICE = (Path("/etc/resolv.conf"), Path("/etc/hosts"))
_SHARED_MEMORY = 64 * 2**20  # As in Docker.
# They count only for the sandbox's own files. Without them, root could not write a file that is marked read-only.
_CAPABILITIES = ("CAP_DAC_OVERRIDE", "CAP_FOWNER", "CAP_SETUID", "CAP_SETGID")
_MOUNT = (
    "mkdir -p -m 755 /layer/root /layer/work && "
    'mount -n -t overlay overlay -o "userxattr,lowerdir=$0,upperdir=/layer/root,workdir=/layer/work" /merged && '
    'exec "$@"'
)
# As in Docker, a server may listen on any port. Where /proc/sys is read-only, those below 1024 stay closed.
_OPEN_LOW_PORTS = "{ echo 0 > /proc/sys/net/ipv4/ip_unprivileged_port_start; } 2> /dev/null; "
_REMEDY = "Images need Linux 5.11 or later, and `mount`. To build one, RL_CACHE must be on a local disk."


@contextmanager
def enter_image(sandbox: Sandbox, image: Image, network: bool, keep_in: Path | None = None) -> Iterator[ImageLaunch]:
    """What commands write is held in memory, or else kept in the folder `root` below `keep_in`."""
    limits = image_limits(sandbox) | {resource.RLIMIT_NPROC: sandbox.processes + 1}
    in_memory = ("/dev/shm",) if keep_in else ("/", "/dev/shm")
    settings = Settings(limits, memory=sandbox.memory_mb * 2**20, in_memory=in_memory)
    names = [path for path in NAME_SERVICE if network and path.exists()]
    with namespaces.seccomp_rules(as_root=True) as rules, ExitStack() as stack:
        command = [
            *_mount_overlay(image, network, names, sandbox.disk_mb, keep_in),
            *(namespaces.find("bwrap"), "--bind", "/merged", "/", "--ro-bind", TOOLKIT_AT, TOOLKIT_AT),
            *namespaces.isolation(share_network=True, shared_memory=_SHARED_MEMORY),  # That of the outer one.
            *(word for path in names for word in ("--ro-bind", str(path), str(path))),
            *("--uid", "0", "--gid", "0", "--chdir", "/", "--cap-drop", "ALL"),
            *(word for capability in _CAPABILITIES for word in ("--cap-add", capability)),
            *("--seccomp", str(rules), *TOOLKIT_PYTHON),
        ]
        try:
            supervisor = stack.enter_context(start_supervisor(command, settings, "/", [rules]))
        except InfrastructureError as error:
            raise InfrastructureError(f"{error}\n{_REMEDY}") from error
        yield ImageLaunch(supervisor, image)


def _mount_overlay(image: Image, network: bool, names: list[Path], disk_mb: int, keep_in: Path | None) -> list[str]:
    """A command that runs its further arguments with the overlay at /merged, and without `network` on loopback only."""
    bwrap, our_python = Path(namespaces.find("bwrap")), toolkit()
    visible = [*namespaces.visible_paths(), *names]
    if set(visible).isdisjoint(bwrap.parents):
        visible.append(bwrap)
    lower = {f"/lower/{index}": layer for index, layer in enumerate(image.layers)}
    writable = ["--bind", str(keep_in), "/layer"] if keep_in else ["--size", str(disk_mb * 2**20), "--tmpfs", "/layer"]
    return [
        *namespaces.leave_root([*visible, our_python, *image.layers], [keep_in] if keep_in else []),
        *(str(bwrap), "--unshare-user", "--uid", "0", "--gid", "0", "--cap-add", "ALL"),
        *(() if network else ("--unshare-net",)),
        *("--bind", "/proc", "/proc", "--dev", "/dev", "--dir", "/tmp", "--dir", "/merged", *writable),
        *namespaces.mounts(visible),
        *("--ro-bind", str(our_python), TOOLKIT_AT),
        *(word for place, layer in lower.items() for word in ("--ro-bind", str(layer), place)),
        *("/bin/sh", "-c", _MOUNT if network else _OPEN_LOW_PORTS + _MOUNT, ":".join(reversed(lower))),
    ]
