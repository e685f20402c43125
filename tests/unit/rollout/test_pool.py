"""The graders' processes, as a script without a main guard uses them."""

import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import suppress

import psutil
import pytest

SCRIPT = """
import asyncio, os, pathlib, subprocess, sys, threading, time
import rl
from rl.core.secrets import hide
from rl.rollout.grading.pool import ProcessPool

print("script ran", flush=True)

class Held:
    def __init__(self, grader):
        self.grader = grader
    def build(self):
        return self.grader

def call(grader, timeout_s=30, **data):
    async def main():
        pool = ProcessPool({"key": Held(grader)}, 1, pathlib.Path("log"))
        try:
            return await pool.call("key", [rl.Episode.from_text(rl.Task("1", "q", data), "a")], timeout_s)
        finally:
            pool.close()
    return asyncio.run(main())

def stall(episode):
    sleeper = subprocess.Popen(["sleep", "60"])
    pathlib.Path("partial").write_text(f"{os.getpid()} {sleeper.pid}")
    os.rename("partial", "pids")
    return 9**9**9**9
"""


def start(folder, body):
    (folder / "script.py").write_text(SCRIPT + textwrap.dedent(body))
    command = [sys.executable, "script.py"]
    return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True, start_new_session=True)


def output(folder, body):
    return start(folder, body).communicate(timeout=60)[0].splitlines()


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def running(folder):
    found = []
    for pid in map(int, (folder / "pids").read_text().split()):
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                found.append(pid)
    return found


def test_what_a_script_defines_reaches_the_main_thread_of_a_grader_from_any_thread(tmp_path):
    (tmp_path / "beside.py").write_text("def double(value): return 2 * value")
    body = """
        from beside import double

        class Target:
            value = 2

        def grader(episode):
            print("the key is", "sk-" + "private-key-1", repr(sys.stdin.read()))
            assert threading.current_thread() is threading.main_thread()
            assert isinstance(episode.task.data["target"], Target)
            return double(episode.task.data["target"].value)

        hide({"sk-private-key-1": True})
        thread = threading.Thread(target=lambda: print(call(grader, target=Target())[0].value))
        thread.start()
        thread.join()
        """
    assert output(tmp_path, body) == ["script ran", "4.0"]
    assert (tmp_path / "log").read_text() == "the key is <secret> ''\n"


def test_what_cannot_be_sent_is_refused_with_its_cause(tmp_path):
    body = """
        lock = threading.Lock()
        for attempt in (lambda: call(lambda episode: lock.locked()), lambda: call(len, lock=lock)):
            try:
                attempt()
            except rl.UserError as error:
                print(error)
        """
    _, grader, _, task, _ = output(tmp_path, body)
    assert grader.startswith("A grader or one of its options cannot be sent") and "_thread.lock" in grader
    assert "task 1 cannot be sent" in task


def test_a_stalled_call_is_killed_with_its_children(tmp_path):
    assert output(tmp_path, "print(call(stall, 1).kind)") == ["script ran", "stall"]
    assert eventually(lambda: not running(tmp_path))


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_no_process_outlives_the_parent(tmp_path, ending):
    with start(tmp_path, "call(stall)") as parent:
        try:
            assert eventually((tmp_path / "pids").exists)
            assert parent.pid not in map(os.getpgid, running(tmp_path))  # Ctrl-C goes to the parent's group.
        finally:
            parent.send_signal(ending)
    assert eventually(lambda: not running(tmp_path))
