"""A real pdb, under `runtime: local`."""

import asyncio
import io
import os
import pdb
import signal
import subprocess
import sys
import threading
import time

import pytest

import rl
from tests.support.helpers import write
from tests.support.runs import wait_for

SCRIPT = """
import asyncio, contextlib, sys
import rl

waiting = {"environment", "grader", "tool", "loss"}

def is_first(place):
    return place in waiting and not waiting.remove(place)

class Pausing(rl.Env):
    def tasks(self, split):
        return [rl.Task(n, f"What is {n}?") for n in range(6) if split == "train"]

    async def run(self, task, policy):
        await policy.chat(task.messages)
        if is_first("environment"):
            breakpoint()
        return {"said": await rl.Tool.of(tool).call({})}

def tool():
    if is_first("tool"):
        breakpoint()
    return "fine"

def grader(episode):
    if episode.info and is_first("grader"):
        breakpoint()
    return len(episode.completion)

def loss(tokens):
    if len(tokens.mask) > 2 and is_first("loss"):
        breakpoint()
    return -tokens.advantages * tokens.logprobs

env = {"use": Pausing, "timeout_s": 4, "graders": {"digits": {"use": grader, "timeout_s": 1}}}
short = ["learner.timeout_s=4", "supervision.stuck_s=1", "strict=true", "steps=2"]
run = rl.train("recipe.yaml", "runtime=local", {"envs.toy": env, "algorithm.loss": loss}, *short)
print("Ended with", [row["episodes"] for row in run.metrics], {e["kind"] for e in run.events}, "ray" in sys.modules)
"""


@pytest.mark.long
def test_breakpoints_stop_at_the_users_lines_and_no_deadline_passes_meanwhile(project):
    script, output = write(project / "debug.py", SCRIPT), project / "output.txt"
    with output.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, "-u", script], stdin=subprocess.PIPE, stdout=file, stderr=file, text=True
        )
    try:
        for count in range(1, 5):
            wait_for(lambda count=count: output.read_text().count("(Pdb)") >= count or process.poll() is not None)
            assert process.poll() is None, output.read_text()
            time.sleep(4.5)  # Longer than every deadline.
            print("continue", file=process.stdin, flush=True)
        assert process.wait(120) == 0, output.read_text()
    finally:
        process.kill()
    text = output.read_text()
    assert all(f"){name}()" in text for name in ("run", "tool", "grader", "loss")), text
    assert "Ended with [16, 16] {'start'} False" in text, text


def test_quitting_the_debugger_stops_the_run_and_trains_nothing_wrong(project, monkeypatch):
    def grader(episode):
        if max(episode.calls[0].versions, default=0) >= 1:  # The engine may skip any one version.
            breakpoint()
        return len(episode.completion)

    def scripted_prompt():
        pdb.Pdb(stdin=io.StringIO("quit\n"), stdout=io.StringIO(), nosigint=True).set_trace(sys._getframe(1))

    monkeypatch.setattr(sys, "breakpointhook", scripted_prompt)
    with pytest.raises(KeyboardInterrupt, match="Step 1 is saved"):
        rl.train("recipe.yaml", "runtime=local", "rollout.max_staleness=0", {"envs.toy.graders.digits": grader})
    assert {event["kind"] for event in rl.load_run("run").events} == {"start"}


def test_under_ray_a_breakpoint_says_how_to_debug_instead_of_waiting(project):
    write(project / "stopping.py", "def stopping(episode):\n    breakpoint()")
    with pytest.raises(rl.UserError, match="Add runtime=local to debug"):
        rl.check("recipe.yaml", "envs.toy.graders.digits=stopping.py:stopping")


def test_a_grader_that_computes_for_ever_is_still_cut_off(project):
    def endless(episode):
        while episode.task.data["answer"] == 50 and episode.completion != "50":
            pass
        return 1.0

    (row,) = rl.evaluate(
        "recipe.yaml", "runtime=local", {"envs.toy.graders.digits": {"use": endless, "timeout_s": 0.2}}
    )
    assert (row["grader_errors"], row["score"]) == (1, pytest.approx(11 / 12))


def test_an_error_in_a_loss_keeps_its_traceback(project):
    def loss(tokens):
        return -tokens.logprobs if len(tokens.mask) == 2 else tokens.missing

    with pytest.raises(rl.UserError, match=r"test_debugging\.py, line") as raised:
        rl.train("recipe.yaml", "runtime=local", {"algorithm.loss": loss})
    assert isinstance(raised.value.__cause__, AttributeError)


def test_a_grader_that_hangs_is_pointed_out_and_two_ctrl_cs_end_the_run_cleanly(project, capsys):
    def press_twice():
        for _ in range(2):
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGINT)

    def hanging(episode):
        if max(episode.calls[0].versions, default=0) >= 1:  # The engine may skip any one version.
            if not pressing.ident:
                pressing.start()
            time.sleep(600)
        return len(episode.completion)

    pressing, before = threading.Thread(target=press_twice), set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt, match="Stopped"):
        rl.train(
            "recipe.yaml", "runtime=local", "steps=50", {"envs.toy.graders.digits": {"use": hanging, "timeout_s": 0.2}}
        )
    assert "the grader digits has passed its timeout_s of 0.2 s, at " in capsys.readouterr().err
    assert rl.load_run("run").status == "stopped" and "RANK" not in os.environ
    wait_for(lambda: "engine" not in {thread.name for thread in set(threading.enumerate()) - before}, timeout_s=20)


def test_plugins_may_run_a_loop_of_their_own_or_exit_as_they_may_under_ray(project):
    class Exiting(rl.Env):
        def tasks(self, split):
            return [rl.Task(n, f"What is {n}?") for n in range(4)]

        async def run(self, task, policy):
            await policy.chat(task.messages)
            if task.id == "0":
                sys.exit(0)

    env = {"use": Exiting, "graders": {"digits": lambda episode: asyncio.run(asyncio.sleep(0, 1.0))}}
    (row,) = rl.evaluate("recipe.yaml", "runtime=local", {"envs.toy": env})
    assert (row["score"], row["env_errors"], row["grader_errors"]) == (0.75, 1, 0)
