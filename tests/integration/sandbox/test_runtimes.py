"""One suite for every sandbox that runs images. An engine that is absent is skipped."""

import asyncio
import os
import socket
import subprocess
import uuid

import pytest

import rl
from rl.sandbox.host_programs import TOOLKIT_PYTHON
from tests.integration.sandbox.test_sandbox import assert_it_dies_with_its_caller, eventually, marked
from tests.support.helpers import write
from tests.support.images import RUNTIMES, docker_archive, layer, require_runtime, shell_layer


@pytest.fixture(params=RUNTIMES)
def use(request):
    require_runtime(request.param)
    return request.param


def load(use, **options):
    return rl.Sandbox.load({"use": use, "image": "host-tools", "build_network": False, **options})


def bash(workspace, script, timeout_s=30):
    result = workspace.run(["bash", "-c", script], timeout_s=timeout_s)
    return (result.stdout + result.stderr).decode()


def in_session(sandbox, work):
    async def main():
        async with sandbox.session() as session:
            return await work(session)

    return asyncio.run(main())


def test_commands_are_root_in_the_image_with_its_variables_and_folder(use, tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_SECRET", "hunter2")
    layers = [shell_layer(), layer(("srv/app", None), ("srv/app/note", "from the image"))]
    image = docker_archive(tmp_path / "image.tar", layers, Env=['WORD=a "$b" c=d'], WorkingDir="/srv/app")
    with load(use).open(str(image)) as (workspace,):
        assert bash(workspace, 'id -u; pwd; echo "$WORD" $TEST_SECRET; cat note') == (
            '0\n/srv/app\na "$b" c=d\nfrom the image'
        )
        assert bash(workspace, f"command -v python3; test -e {tmp_path} || echo hidden") == "hidden\n"
        assert bash(workspace, "chmod 0 note; echo more >> note && chown 5:5 note && echo allowed") == "allowed\n"
        assert bash(workspace, "rm -r /srv") == "" and bash(workspace, "pwd") == "/srv/app\n"
        data = os.urandom(300_000)
        assert workspace.run(["cat"], stdin=data, timeout_s=30).stdout == data
        assert workspace.run(["no-such-command"], timeout_s=30).returncode == 127


def test_a_script_can_open_its_streams_by_name(use):
    with load(use).open() as (workspace,):
        assert bash(workspace, "echo a > /dev/stdout; echo b > /dev/stderr") == "a\nb\n"


def test_a_server_may_listen_on_a_low_port(use):
    listen = "import socket; socket.create_server(('127.0.0.1', 80))"
    with load(use).open() as (workspace,):
        result = workspace.run([*TOOLKIT_PYTHON, "-I", "-S", "-c", listen], timeout_s=30)
    assert (result.returncode, result.stderr) == (0, b"")


def test_each_workspace_has_a_writable_layer_of_its_own(use):
    sandbox, look = load(use), "ls /etc/passwd /usr/bin/mine 2> /dev/null"
    with sandbox.open(count=2) as (first, second):
        assert (
            bash(first, f"rm -r /etc/passwd /usr/local && mkdir /usr/local && touch /usr/bin/mine; {look}")
            == "/usr/bin/mine\n"
        )
        assert bash(second, look) == "/etc/passwd\n"
        assert "Read-only" in bash(first, "touch /.inflight/lib/mine")
    with sandbox.open() as (later,):
        assert bash(later, look) == "/etc/passwd\n"


def test_there_is_no_network_unless_it_is_allowed(use):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"exec 3<> /dev/tcp/127.0.0.1/{server.getsockname()[1]} && echo reached"
        with load(use).open() as (workspace,):
            assert "Connection refused" in bash(workspace, connect)
            assert "eth" not in bash(workspace, "cat /proc/net/dev")
        with load(use, network=True).open() as (workspace,):
            if use == "bubblewrap":  # It shares the machine's, where an engine makes another.
                assert bash(workspace, connect) == "reached\n"
            else:
                assert bash(workspace, "grep : /proc/net/dev | grep -vc ' lo:'") != "0\n"


def test_memory_and_processes_are_limited(use):
    hold = "head -c {}m /dev/zero | tail > /dev/null"
    with load(use, memory_mb=100, processes=8).open() as (workspace,):
        assert workspace.run(["bash", "-c", hold.format(20)], timeout_s=30).returncode == 0
        assert workspace.run(["bash", "-c", hold.format(2000)], timeout_s=30).returncode in (-9, 137)
        workspace.run(["sh", "-c", "for n in $(seq 40); do setsid -f sleep 600 || break; done"], timeout_s=30)
        assert 5 < int(bash(workspace, "set -- /proc/[0-9]*; echo $#")) <= 10


def test_disk_is_limited_over_the_whole_root(use):
    options = {} if use == "bubblewrap" else {"disk_check_s": 0.2}
    fill = "for folder in {}; do head -c 1500k /dev/zero > $folder/filler || exit; done"
    with load(use, disk_mb=4, **options).open() as (workspace,):
        assert bash(workspace, fill.format("/tmp /etc")) == ""
        assert workspace.run(["bash", "-c", fill.format("/usr /root") + "; sleep 20"], timeout_s=30).returncode != 0


def test_a_command_that_passes_its_time_is_killed_inside(use):
    mark = str(uuid.uuid4())
    with load(use).open() as (workspace,):
        with pytest.raises(rl.LimitExceeded, match="time limit"):
            bash(workspace, f"(exec -a {mark} sleep 600) & wait", timeout_s=0.3)
        eventually(lambda: "sleep" not in bash(workspace, "cat /proc/[0-9]*/comm"))
        assert not marked(mark) and bash(workspace, "kill -9 1; kill -STOP 1; echo alive") == "alive\n"


def test_nothing_is_left_when_the_caller_is_killed(use):
    def containers():
        listing = [use, "ps", "--all", "--quiet", "--filter", "label=inflight=sandbox"]
        return set() if use == "bubblewrap" else set(subprocess.check_output(listing, timeout=60).split())

    mark, before = str(uuid.uuid4()), containers()
    assert_it_dies_with_its_caller(use, "host-tools", ["setsid", "-f", "bash", "-c", f"exec -a {mark} sleep 600"], mark)
    eventually(lambda: containers() <= before)


def test_files_and_the_relay_need_no_program_of_the_image(use):
    async def shout(reader, writer):
        writer.write((await reader.readline()).upper())
        writer.close()

    async def work(session):
        await session.run(["rm", "/usr/bin/tar", "/usr/bin/sh", "/usr/bin/head", "/usr/bin/rm"], timeout_s=30)
        await session.write({"a/b.txt": b"text", "empty/": b""}, "/data")
        assert await session.read("/data") == {"a/": b"", "a/b.txt": b"text", "empty/": b""}
        async with await asyncio.start_server(shout, "127.0.0.1", 0) as server:
            port = await session.expose(server.sockets[0].getsockname()[1])
            script = f"exec 3<> /dev/tcp/127.0.0.1/{port}; echo hello >&3; cat <&3"
            assert (await session.run(["bash", "-c", script], timeout_s=30)).stdout == b"HELLO\n"

    in_session(load(use), work)


def test_a_session_stops_what_was_left_running_and_follows_no_link(use):
    mark = str(uuid.uuid4())

    async def work(session):
        script = f"""mkdir -p /kept/inner; echo 12345 > /kept/inner/file; ln -s /kept /link; mkfifo /kept/pipe
            setsid -f bash -c 'trap "" TERM; exec -a {mark} sleep 600'"""
        await session.run(["bash", "-c", script], timeout_s=30)
        eventually(lambda: marked(mark))
        await session.stop_processes()
        assert not marked(mark)
        assert await session.read_file("/kept/inner/file", 3) == b"123"
        for path in ("/link/inner/file", "/kept/pipe", "/kept", "/absent"):
            assert await session.read_file(path, 3) is None
        await session.clear("/link/inner")
        assert await session.read("/link") == {"inner/": b""}
        assert list(await session.digests(["/kept/inner/file", "/kept/pipe", "/absent"])) == ["/kept/inner/file"]

    in_session(load(use), work)


def test_a_dockerfile_is_built_once_and_again_when_its_files_change(use, tmp_path):
    write(tmp_path / "src/inner/a.txt", "first")
    write(tmp_path / "src/answer.key", "42")
    write(tmp_path / ".dockerignore", "**/*.key")
    dockerfile = write(
        tmp_path / "Dockerfile",
        r"""
        FROM some/base:1
        ARG NAME=world
        ENV GREETING="hello $NAME" \
            # A comment may come between the lines.
            PATH=/opt/bin:$PATH
        WORKDIR /app
        COPY src/ lib/
        COPY src/inner/a.txt b.txt
        RUN echo "$NAME" > built && rm /etc/group && cat /proc/sys/kernel/random/uuid > /serial
        """,
    )

    def look(script):
        with load(use, images={"some/base:1": "host-tools"}).open(str(dockerfile)) as (workspace,):
            return bash(workspace, script)

    assert look(
        'echo "$GREETING,$NAME,${PATH%%:*}"; cat built; find . -type f | sort; test -e /etc/group && echo x'
    ) == ("hello world,,/opt/bin\nworld\n./b.txt\n./built\n./lib/inner/a.txt\n")
    serial = look("cat /serial")
    assert look("cat /serial") == serial
    write(tmp_path / "src/inner/a.txt", "second")
    assert look("cat b.txt").strip() == "second"
