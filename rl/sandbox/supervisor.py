"""The first process of a workspace. It starts commands, watches their memory, and ends with its caller.

Its source is run with `python -c`, so it imports nothing of ours. Standard input is a socket to the caller, or else
its argument names one. The first message holds the settings. Each later one is a request with four descriptors: a
command's three streams, and a socket that gets its exit status.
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


def _become(request: dict, streams: list[int], limits: dict[int, int]) -> None:
    command, status = request["command"], 127
    try:
        os.setsid()
        for target, descriptor in enumerate(streams):
            os.dup2(descriptor, target)
        _signal.signal(_signal.SIGPIPE, _signal.SIG_DFL)
        for kind, limit in limits.items():
            hard = resource.getrlimit(kind)[1]
            resource.setrlimit(kind, (limit if hard == resource.RLIM_INFINITY else min(limit, hard),) * 2)
        if "folder" in request:
            os.makedirs(request["folder"], exist_ok=True)  # An earlier command may have removed it.
            os.chdir(request["folder"])
        if "source" in request:
            status = _run_source(request["source"], command)
        else:
            os.execvpe(command[0], command, request.get("env", os.environ))
    except Exception as error:
        os.write(2, f"{command[0]}: {error}\n".encode(errors="replace"))
    finally:
        os._exit(status)


def _run_source(source: str, arguments: list[str]) -> int:
    """In this fork, since a new interpreter would load whatever an image's /etc/ld.so.preload names."""
    _signal.set_wakeup_fd(-1)
    os.closerange(3, 1 << 20)
    sys.argv = ["-c", *arguments]
    sys.stdin, sys.stdout = open(0, closefd=False), open(1, "w", closefd=False)  # noqa: SIM115
    try:
        exec(source, {"__name__": "__main__"})
    except SystemExit as ended:
        return int(ended.code or 0)
    sys.stdout.flush()
    return 0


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


def _memory_in_use(folders: list[str]) -> int:
    files = sum(disk.f_files - disk.f_ffree for disk in map(os.statvfs, folders))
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
        request = marshal.loads(message)
        if request.get("alone"):
            self._end_all()
        try:
            if not (pid := os.fork()):
                _become(request, streams, self._limits)
        except OSError:  # A container is at its limit on processes. The caller sees the command as killed.
            os.close(status)
        else:
            self.running[status] = pid
            self.groups.append(pid)
        for descriptor in streams:
            os.close(descriptor)
        return True

    def _end_all(self) -> None:
        """A signal to all reaches only this workspace, since only a first process is asked to send it."""
        while os.getpid() == 1 and _kill(-1):
            time.sleep(0.001)
            self.reap()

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


def _serve(caller: _socket.socket, commands: _Commands, memory: int | None, in_memory: list[str]) -> None:
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    _signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    _signal.signal(_signal.SIGCHLD, lambda *_: None)
    caller.send(b"ready")
    watched, wait_s, used = time.monotonic(), _WATCH_S, 0
    while True:
        all_ready = select.select([0, woken, *commands.running], [], [], wait_s)[0]
        for ready in all_ready:
            wait_s = _WATCH_S
            if ready == woken:
                os.read(woken, 4096)
            elif ready in commands.running:
                commands.cancel(ready)
        # Last, since a new command may be given the number of a descriptor that was ready.
        if 0 in all_ready and not commands.start(caller):
            return
        commands.reap()
        if memory and time.monotonic() - watched >= _WATCH_S:
            watched, before, used = time.monotonic(), used, _memory_in_use(in_memory)
            wait_s = min(2 * wait_s, _CALM_WATCH_S) if used == before else _WATCH_S
            if used > memory:
                _kill(-1)


def main(address: str = "") -> None:
    if address:  # An engine passes no descriptor into a container.
        connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        connection.connect(address)
        os.dup2(connection.fileno(), 0)
        connection.close()
    caller = _socket.socket(fileno=0)
    settings = marshal.loads(caller.recv(_LONGEST_COMMAND))
    if settings["isolated"]:
        # Only in namespaces of our own do counts of processes and memory, and a signal to all, mean this workspace.
        if os.getpid() != 1:
            sys.exit("the supervisor must be the first process of its own namespace")
        with open("/proc/self/oom_score_adj", "w") as score:
            score.write("1000")  # A machine that runs short should lose a sandbox, not the learner.
    # Commands run as the same user. Process 1 gets no signal that it does not handle, and now cannot be traced.
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0)
    commands = _Commands(settings["limits"])
    try:
        _serve(caller, commands, settings["memory"], settings["in_memory"])
    finally:
        for group in commands.groups:
            _kill(-group)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
