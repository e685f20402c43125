"""The run folder's lock, which is `flock` on `.lock` in every release."""

import fcntl
import os
import subprocess
import sys

import pytest

import rl
from rl.runs.folder import RunFolder

EARLIER_RELEASE = """
import fcntl, sys
lock = open(sys.argv[1], "a+")
fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
print("process 7 on earlier", end="", file=lock, flush=True)
print(flush=True)
sys.stdin.read()
"""


def test_a_run_of_an_earlier_release_is_seen_and_named_until_it_is_killed(tmp_path):
    run = RunFolder(tmp_path)
    command = [sys.executable, "-c", EARLIER_RELEASE, tmp_path / ".lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        assert run.is_locked()
        with pytest.raises(rl.UserError, match=r"another run \(process 7 on earlier\)"), run.locked():
            pass
        holder.kill()
    assert not run.is_locked()
    with run.locked(), pytest.raises(rl.UserError, match=f"process {os.getpid()} on"), run.locked():
        pass


def test_a_reader_is_not_taken_for_a_run(tmp_path):
    with (tmp_path / ".lock").open("w") as reader:
        fcntl.flock(reader, fcntl.LOCK_SH)
        assert not RunFolder(tmp_path).is_locked()
