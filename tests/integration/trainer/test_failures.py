"""A bug in a user's environment, grader or tool is seen, and is not just a low reward."""

import json

import pytest

import rl
from rl.cli import main
from tests.support.endpoints import endpoint
from tests.support.helpers import write, write_rows
from tests.support.runs import events, rows, train_here

BUGS = """
import rl

class Forgetful(rl.Env):
    def __init__(self, every: int = 1):
        self.every = every

    def tasks(self, split):
        return [rl.Task(f"{split} {n}", f"{split} {n}?", {"n": n}) for n in range(12)]

    async def run(self, task, policy):
        await policy.chat(task.messages)
        if task.data["n"] % self.every == 0:
            return {"state": {}["missing"]}

def dividing(episode):
    return 1 / (len(episode.completion) % 2 if episode.calls[0].sampled_ids else 1)

def hopeless(episode):
    return 1 / (episode.completion == str(episode.task.data.get("answer")))

def lookup(word: str) -> str:
    "Looks a word up."
    return undefined_name
"""


@pytest.fixture(autouse=True)
def bugs(project):
    write(project / "bugs.py", BUGS)


def test_eval_fails_if_the_environment_raises_in_every_episode(capsys):
    assert main(["eval", "recipe.yaml", "envs.toy.use=bugs.py:Forgetful", "--json"]) == 1
    shown = capsys.readouterr()
    assert not shown.out and "All 12 episodes of envs.toy failed" in shown.err
    assert shown.err.count("Traceback") == 1 and 'return {"state": {}["missing"]}' in shown.err


def test_eval_counts_the_episodes_that_broke_it(capsys):
    (row,) = rl.evaluate("recipe.yaml", "envs.toy={use: 'bugs.py:Forgetful', every: 3}")
    assert (row["failed"], row["env_errors"], row["unscored"]) == (4, 4, 0)
    assert "4 broke the environment" in capsys.readouterr().out


def test_training_shows_a_graders_first_traceback_and_counts_the_rest(project):
    output = train_here("envs.toy.graders.digits=bugs.py:dividing", "learner.lr=1e-5")
    assert output.count("Traceback") == 1 and "in dividing" in output and "rl/rollout" not in output
    assert output.index("ZeroDivisionError") < output.index("step 1/4")
    broken = sum(row["grader_errors"] for row in rows(project / "run", "metrics"))
    assert 0 < broken < 64 and f"Failures in 64 training episodes: {broken} broke a grader." in output
    (event,) = events(project / "run", "failure")
    assert "The grader digits of toy failed on" in event["text"] and "bugs.py" in event["traceback"]


def test_training_fails_if_no_episode_ever_works():
    output = train_here("envs.toy.graders.digits=bugs.py:hopeless", status=1)
    assert "episodes of envs.toy failed" in output and "ZeroDivisionError" in output
    assert "a grader failed on 100% of the episodes." in output and "Time: " not in output


def test_a_run_goes_on_while_another_grader_works():
    output = train_here("envs.toy.graders.audit={use: 'bugs.py:hopeless', weight: 0}")
    assert "Failures in 64 training episodes: 64 broke a grader." in output
    assert "a grader failed on 100% of the episodes. The grader audit of toy failed on" in output


@pytest.mark.parametrize("command", ["train", "eval"])
@pytest.mark.parametrize(
    "bug", ["envs.toy.graders.digits=bugs.py:dividing", "envs.toy={use: 'bugs.py:Forgetful', every: 3}"]
)
def test_strict_stops_at_the_first_failure(project, capsys, command, bug):
    assert main([command, "recipe.yaml", bug, "strict=true", "runtime=local"]) == 1
    error = capsys.readouterr().err
    assert "because strict is set" in error and 'bugs.py", line' in error
    assert not any(row["grader_errors"] + row["env_errors"] for row in rows(project / "run", "metrics"))


def test_tool_calls_that_all_fail_are_mentioned(capsys):
    env = "envs.toy={use: tools, eval: test.jsonl, tools: ['bugs.py:lookup'], max_turns: 3}"
    with endpoint(lambda _: rl.testing.tool_call("lookup", word="x")) as (url, _):
        (row,) = rl.evaluate("recipe.yaml", env, url=url)
    shown = capsys.readouterr()
    assert (row["tool_calls"], row["tool_errors"]) == (36, 36) and "36 of 36 tool calls failed" in shown.out
    assert "tool calls of toy so far have failed" in shown.err and shown.err.count("return undefined_name") == 1


def test_grade_fails_if_the_grader_fails_on_every_row(project, capsys):
    write_rows(project / "rows.jsonl", [{"completion": "words"}, {"completion": "more"}])
    assert main(["grade", "bugs.py:hopeless", "rows.jsonl"]) == 1
    shown = capsys.readouterr()
    assert len([json.loads(line) for line in shown.out.splitlines()]) == 2
    assert "failed on all 2 rows" in shown.err and "in hopeless" in shown.err
