import os
import shutil
import socket
import subprocess
import sys
import textwrap
import time
import uuid

import psutil
import pytest

import rl


def python(code, use="bubblewrap", timeout_s=30, **options):
    with rl.Sandbox.load({"use": use, **options}).open() as (workspace,):
        return workspace.run(["python3", "-IS", "-c", textwrap.dedent(code)], timeout_s=timeout_s)


def marked(mark):
    return [p for p in psutil.process_iter(["cmdline"]) if (p.info["cmdline"] or [""])[0] == mark]


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def caller(code):
    """Another process that uses a sandbox, once it has printed a line."""
    command = [sys.executable, "-c", "import rl, time\n" + textwrap.dedent(code)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE)
    assert process.stdout.readline()
    return process


def assert_it_dies_with_its_caller(use, image, command, mark):
    """`command` leaves a process named `mark` running, and the process that has the workspace is then killed."""
    holding = f"""
        with rl.Sandbox.load({use!r}).open({image!r}) as (workspace,):
            workspace.run({command}, timeout_s=30)
            print(flush=True)
            time.sleep(600)
        """
    with caller(holding) as process:
        try:
            eventually(lambda: marked(mark))
        finally:
            process.kill()
    eventually(lambda: not marked(mark))


@pytest.mark.parametrize("use", ["bubblewrap", "unisolated"])
def test_commands_share_a_folder_that_no_other_workspace_has(use):
    with rl.Sandbox.load(use).open(count=2) as (first, second):
        data = os.urandom(300_000)
        assert first.run(["tee", "kept"], stdin=data, timeout_s=30).stdout == data
        result = first.run(["sh", "-c", "sleep 600 & wc -c < kept; echo oh >&2; exit 3"], timeout_s=30)
        assert (result.returncode, result.stdout, result.stderr) == (3, b"300000\n", b"oh\n")
        assert second.run(["ls", "kept"], timeout_s=30).returncode != 0
        assert second.run(["no-such-command"], timeout_s=30).returncode == 127


def test_servers_on_the_host_are_out_of_reach():
    name = f"\0{uuid.uuid4()}"
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.create_server(name, family=socket.AF_UNIX):
        for family, address in (("AF_INET", tcp.getsockname()), ("AF_UNIX", name)):
            code = f"import socket; socket.socket(socket.{family}).connect({address!r})"
            assert python(code, "unisolated").returncode == 0
            assert b"ConnectionRefusedError" in python(code).stderr


def test_the_hosts_files_variables_and_processes_are_hidden(tmp_path, monkeypatch):
    (tmp_path / "secret").write_text("hunter2")
    monkeypatch.setenv("TEST_SECRET", "hunter2")
    look = f"import os; print([os.path.exists(path) for path in {[str(tmp_path / 'secret'), __file__]}])"
    assert python(look, "unisolated").stdout == b"[True, True]\n"
    assert python(look).stdout == b"[False, False]\n"
    variables = python("import os; print(os.environ)").stdout
    assert b"PATH" in variables and b"hunter2" not in variables
    assert python("import os; print(sorted(filter(str.isdigit, os.listdir('/proc'))))").stdout == b"['1', '2']\n"


def test_only_the_working_folder_and_shared_memory_can_be_written():
    folders = ["/", "/dev", "/usr/lib", f"{sys.prefix}/lib", "/dev/shm", "."]
    result = python(f"import os; print([f for f in {folders} if not os.statvfs(f).f_flag & os.ST_RDONLY])")
    assert result.stdout == b"['/dev/shm', '.']\n"


@pytest.mark.parametrize("use", ["bubblewrap", "unisolated"])
@pytest.mark.parametrize(
    ("code", "timeout_s", "limit"),
    [
        ("while True: pass", 0.3, "time limit"),
        ("import os, time; os.close(1); os.close(2); time.sleep(600)", 0.3, "time limit"),
        ("while True: print('x' * 999)", 30, "output limit"),
        ("import os\nwhile True: os.write(2, b'x' * 999)", 30, "output limit"),
    ],
)
def test_time_and_output_are_limited(use, code, timeout_s, limit):
    with pytest.raises(rl.LimitExceeded, match=limit):
        python(code, use, timeout_s, output_mb=1)


def test_memory_is_limited_for_one_process_and_for_all_together():
    assert python("b'x' * (40 << 20)", memory_mb=100).returncode == 0
    assert b"MemoryError" in python("b'x' * (200 << 20)", memory_mb=100).stderr
    four = "import os, time; os.fork(); os.fork(); held = b'x' * (40 << 20); time.sleep(600)"
    assert python(four, memory_mb=100).returncode == -9
    assert b"not implemented" in python("import os; os.memfd_create('uncounted')").stderr


def test_processes_are_limited_in_each_workspace_apart():
    code = """
        import os, time
        for count in range(1, 40):
            try:
                os.fork() or time.sleep(600)
            except BlockingIOError:
                break
        print(count)
        """
    with rl.Sandbox.load({"processes": 8}).open(count=2) as workspaces:
        for workspace in workspaces:
            assert workspace.run(["python3", "-ISc", textwrap.dedent(code)], timeout_s=30).stdout == b"8\n"


def test_disk_is_limited_over_all_files():
    fill = "for n in range({}): open('{}/%d' % n, 'wb').write(bytes(1 << 20))"
    assert python(fill.format(3, "."), disk_mb=4).returncode == 0
    for folder in (".", "/dev/shm"):
        assert b"No space left" in python(fill.format(8, folder), disk_mb=4).stderr
    empty_files = "import time\nfor n in range(60_000): open(str(n), 'w').close()\ntime.sleep(600)"
    assert python(empty_files, memory_mb=40).returncode == -9


def test_a_command_cannot_disable_its_supervisor():
    with rl.Sandbox.load("bubblewrap").open() as (workspace,):
        script = "kill -STOP 1; kill -INT 1; kill -KILL 1; exec 3<>/proc/1/mem"
        assert b"Permission denied" in workspace.run(["sh", "-c", script], timeout_s=30).stderr
        assert workspace.run(["unshare", "--user", "true"], timeout_s=30).returncode == 1
        assert workspace.run(["echo", "alive"], timeout_s=30).stdout == b"alive\n"


@pytest.mark.parametrize(("use", "detach"), [("bubblewrap", "setsid"), ("unisolated", "")])
def test_nothing_survives_the_call_or_its_caller(use, detach):
    mark = str(uuid.uuid4())
    command = ["sh", "-c", f"{detach} bash -c 'exec -a {mark} sleep 600' &"]
    with rl.Sandbox.load(use).open() as (workspace,):
        workspace.run(command, timeout_s=30)
        if use == "bubblewrap":
            eventually(lambda: marked(mark))
    eventually(lambda: not marked(mark))
    assert_it_dies_with_its_caller(use, None, command, mark)


def test_the_cap_holds_across_processes_and_a_dead_holder_frees_its_turn():
    holding = """
        with rl.Sandbox.load({"concurrency": 1}).open():
            print(flush=True)
            time.sleep(600)
        """
    with caller(holding) as process:
        try:
            with pytest.raises(rl.InfrastructureError, match="No sandbox came free"):
                python("pass", concurrency=1, queue_timeout_s=0.2)
            assert python("pass", concurrency=2).returncode == 0
        finally:
            process.kill()
    assert python("pass", concurrency=1).returncode == 0


def test_without_isolation_it_refuses_unless_told_by_name(tmp_path, monkeypatch):
    setpriv = shutil.which("setpriv")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(rl.UserError, match=r"(?s)bwrap is not on the PATH.*apt-get install.*sandbox: unisolated"):
        rl.Sandbox.load("bubblewrap")
    (tmp_path / "setpriv").symlink_to(setpriv)
    (tmp_path / "bwrap").symlink_to("/bin/false")
    with pytest.raises(rl.UserError, match=r"(?s)did not start.*user namespaces"):
        rl.Sandbox.load("bubblewrap")
    assert python("print(1)", "unisolated").stdout == b"1\n"


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ("bublewrap", "Did you mean bubblewrap"),
        ({"memory": 1}, "sandbox.memory: .*memory_mb"),
        ({"concurrency": 0}, "concurrency is 0"),
        ("pathlib:Path", "not a sandbox"),
    ],
)
def test_a_bad_choice_is_explained(choice, message):
    with pytest.raises(rl.UserError, match=message):
        rl.Sandbox.load(choice)
