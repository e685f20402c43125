"""A filter for the system calls that reach past namespaces, or that hold memory which no limit counts."""

import errno
import platform
import socket
import struct

from rl.core.errors import InfrastructureError

_MACHINES = ("x86_64", "aarch64")
_ARCHITECTURE = (0xC000003E, 0xC00000B7)
_SOCKET = (41, 198)
_PRLIMIT = (302, 261)
_REFUSED = {
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "io_uring_setup": (425, 425),
}
_CHANGE_OWNER = ((92, 93, 94, 260), (54, 55))
_X32_CALLS = 0x40000000

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENT_AT = 0, 4, 16


def _step(operation: int, value: int, skip_if_so: int = 0, skip_if_not: int = 0) -> bytes:
    return struct.pack("HBBI", operation, skip_if_so, skip_if_not, value)


def program(as_root: bool = False) -> bytes:
    """Classic BPF, as bubblewrap's --seccomp reads it.

    `as_root` makes a change of a file's owner succeed without effect. Root is the only user in a sandbox, so it would
    fail, and tar and package managers would stop.
    """
    if platform.machine() not in _MACHINES:
        raise InfrastructureError(f"The sandbox supports {' and '.join(_MACHINES)}, not {platform.machine()}.")
    machine = _MACHINES.index(platform.machine())
    allow, refuse = _step(_RETURN, 0x7FFF0000), _step(_RETURN, 0x00050000 | errno.ENOSYS)
    succeed, pretended = _step(_RETURN, 0x00050000), _CHANGE_OWNER[machine] if as_root else ()
    # Other families, such as a virtual machine's sockets to its host, can ignore the network namespace.
    families = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)
    return b"".join(
        [
            _step(_LOAD, _ARCHITECTURE_AT),
            _step(_IF_EQUAL, _ARCHITECTURE[machine], skip_if_so=1) + refuse,
            _step(_LOAD, _NUMBER_AT),
            _step(_IF_AT_LEAST, _X32_CALLS, skip_if_not=1) + refuse,
            *(_step(_IF_EQUAL, numbers[machine], skip_if_not=1) + refuse for numbers in _REFUSED.values()),
            *(_step(_IF_EQUAL, number, skip_if_not=1) + succeed for number in pretended),
            # A process may set only its own limits, or a command could break the supervisor.
            _step(_IF_EQUAL, _PRLIMIT[machine], skip_if_not=4) + _step(_LOAD, _ARGUMENT_AT),
            _step(_IF_EQUAL, 0, skip_if_not=1) + allow + refuse,
            _step(_IF_EQUAL, _SOCKET[machine], skip_if_so=1) + allow,
            _step(_LOAD, _ARGUMENT_AT),
            *(_step(_IF_EQUAL, family, skip_if_not=1) + allow for family in families),
            refuse,
        ]
    )
