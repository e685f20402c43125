"""The first process of a workspace. It starts commands, watches their memory, and ends with its caller.

Its source is run with `python -c`, so it imports nothing of ours. Standard input is a socket to the caller. Each
message is a command with four descriptors: its three streams, and a socket that gets its exit status.
"""

# The modules that wrap _signal and _socket would double the start-up time.
import _signal
import _socket
import ctypes
import marshal
import os
import resource
import select
import sys
import time

_PR_SET_DUMPABLE = 4
_WATCH_S = 0.05
_CALM_WATCH_S = 0.4  # While memory holds still, so that hundreds of waiting workspaces cost little.
_LONGEST_COMMAND = 1 << 18
_BYTES_PER_FILE = 1024  # The kernel's own record, which the size of a tmpfs leaves out.
_OPEN_FILES = 256


def _become(command: list[str], streams: list[int], limits: dict[int, int]) -> None:
    try:
        os.setsid()
        for target, descriptor in enumerate(streams):
            os.dup2(descriptor, target)
        _signal.signal(_signal.SIGPIPE, _signal.SIG_DFL)
        for kind, limit in limits.items():
            hard = resource.getrlimit(kind)[1]
            resource.setrlimit(kind, (limit if hard == resource.RLIM_INFINITY else min(limit, hard),) * 2)
        os.execvp(command[0], command)
    except (OSError, ValueError) as error:
        os.write(2, f"{command[0]}: {error}\n".encode())
    finally:
        os._exit(127)


def _resident(pid: str) -> int:
    """Asks each thread in turn, since a first thread that has ended reports nothing."""
    try:
        for thread in os.listdir(f"/proc/{pid}/task"):
            with open(f"/proc/{pid}/task/{thread}/status", "rb") as status:
                sizes = [int(line.split()[1]) for line in status if line.startswith((b"RssAnon", b"RssShmem"))]
            if sizes:
                return 1024 * sum(sizes)
    except (FileNotFoundError, ProcessLookupError):  # It has just ended.
        pass
    return 0


def _memory_in_use() -> int:
    files = sum(disk.f_files - disk.f_ffree for disk in map(os.statvfs, ("/tmp", "/dev/shm")))
    return files * _BYTES_PER_FILE + sum(_resident(pid) for pid in os.listdir("/proc") if pid.isdigit() and pid != "1")


def _kill(target: int, signal: int = _signal.SIGKILL) -> bool:
    try:
        os.kill(target, signal)
    except (ProcessLookupError, PermissionError):  # It has ended, or is not ours.
        return False
    return True


class _Commands:
    def __init__(self, limits: dict[int, int]) -> None:
        self._limits = limits
        self.groups: list[int] = []
        self.running: dict[int, int] = {}  # The process behind each status socket.

    def start(self, caller: _socket.socket) -> bool:
        """False if the caller has gone."""
        message, extras, _, _ = caller.recvmsg(_LONGEST_COMMAND, _socket.CMSG_SPACE(16), _socket.MSG_CMSG_CLOEXEC)
        if not message:
            return False
        *streams, status = memoryview(extras[0][2]).cast("i")
        if not (pid := os.fork()):
            _become(marshal.loads(message), streams, self._limits)
        for descriptor in streams:
            os.close(descriptor)
        self.running[status] = pid
        self.groups.append(pid)
        return True

    def cancel(self, status: int) -> None:
        pid = self.running.pop(status)
        _kill(pid)  # It may not have made its group yet.
        _kill(-pid)
        os.close(status)

    def reap(self) -> None:
        # The number of a group that has ended may be given to a stranger.
        self.groups = [group for group in self.groups if group in self.running.values() or _kill(-group, 0)]
        while True:
            try:
                ended, result = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:  # None is left.
                return
            if not ended:
                return
            for status in [status for status, pid in self.running.items() if pid == ended]:
                del self.running[status]
                try:
                    os.write(status, b"%d" % os.waitstatus_to_exitcode(result))
                except BrokenPipeError:  # The caller no longer wants it.
                    continue
                finally:
                    os.close(status)


def _serve(caller: _socket.socket, commands: _Commands, memory: int | None) -> None:
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    _signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    _signal.signal(_signal.SIGCHLD, lambda *_: None)
    caller.send(b"ready")
    watched, wait_s, used = time.monotonic(), _WATCH_S, 0
    while True:
        for ready in select.select([0, woken, *commands.running], [], [], wait_s)[0]:
            wait_s = _WATCH_S
            if ready == woken:
                os.read(woken, 4096)
            elif ready != 0:
                commands.cancel(ready)
            elif not commands.start(caller):
                return
        commands.reap()
        if memory and time.monotonic() - watched >= _WATCH_S:
            watched, before, used = time.monotonic(), used, _memory_in_use()
            wait_s = min(2 * wait_s, _CALM_WATCH_S) if used == before else _WATCH_S
            if used > memory:
                _kill(-1)


def main(memory: int, processes: int, disk: int) -> None:
    limits = {
        resource.RLIMIT_AS: memory,
        resource.RLIMIT_FSIZE: disk,
        resource.RLIMIT_NOFILE: _OPEN_FILES,
        resource.RLIMIT_CORE: 0,
    }
    # Only in namespaces of our own do counts of processes and memory, and a signal to all, mean this workspace.
    if isolated := os.getpid() == 1:
        limits[resource.RLIMIT_NPROC] = processes + 1
        with open("/proc/self/oom_score_adj", "w") as score:
            score.write("1000")  # A machine that runs short should lose a sandbox, not the learner.
    # Commands run as the same user. Process 1 gets no signal that it does not handle, and now cannot be traced.
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0)
    commands = _Commands(limits)
    try:
        _serve(_socket.socket(fileno=0), commands, memory if isolated else None)
    finally:
        for group in commands.groups:
            _kill(-group)
    os._exit(0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
