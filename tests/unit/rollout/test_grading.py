"""Failures of graders, through the real runner and its processes."""

import asyncio
import math
import os

import pytest

import rl
from rl.config.grader import GraderConfig
from rl.core.errors import RunError
from rl.core.types import Rollout
from rl.rollout.grading.rewards import FailureBudget, reward_of
from rl.rollout.grading.runner import GraderRunner
from tests.support.helpers import episode, grade, write

GRADERS = """
import asyncio, os, sys
import rl

def _read(text):
    print("graders print")
    match text:
        case "none": return None
        case "die": os._exit(3)
        case "exit": sys.exit(0)
        case "tower": return 9**9**9**9
        case "outage": raise rl.InfrastructureError("the judge is down")
    return float(text)

@rl.grader(minimum=-1.0)
def number(episode):
    return _read(episode.completion)

@rl.grader(minimum=-1.0)
async def later(episode):
    await asyncio.sleep(60 if episode.completion == "tower" else 0)
    return _read(episode.completion)

@rl.grader(group=True)
def rank(episodes):
    values = [_read(episode.completion) for episode in episodes]
    return [1 + sorted(values).index(value) for value in values]

def broken(episode):
    return undefined_name

def process(episode):
    return os.getpid()
"""


@pytest.fixture
def graders(tmp_path):
    return write(tmp_path / "graders.py", GRADERS)


def values(use, texts, **options):
    return [score.value for score in grade(use, [episode(text, answer="1") for text in texts], **options)]


@pytest.mark.parametrize("name", ["number", "later"])
def test_none_nan_and_outages_are_left_out_but_a_crashing_reply_scores_the_minimum(graders, name):
    texts = ["0.5", "none", "nan", "outage", "words", "tower"]
    assert values(f"{graders}:{name}", texts, timeout_s=1) == [0.5, None, None, None, -1.0, -1.0]


def test_a_reply_that_ends_the_graders_process_scores_the_minimum(graders):
    assert values(f"{graders}:number", ["die", "exit", "2"]) == [-1.0, -1.0, 2.0]


def test_a_lone_crashing_reply_is_told_from_a_broken_grader(graders):
    assert values(f"{graders}:number", ["words"]) == [-1.0]
    (score,) = grade(f"{graders}:broken", [episode("1")])
    assert score.value is None and "NameError" in score.error and "graders.py, line" in score.error


def test_one_reply_cannot_void_a_group_graders_scores(graders):
    assert values(f"{graders}:rank", ["5", "words", "3"]) == [2, 0, 1]


def test_synchronous_graders_run_in_another_process(graders):
    assert values(f"{graders}:process", ["x"])[0] not in (None, os.getpid())


def test_rewards_are_weighted_sums_and_absent_if_any_score_is():
    graders = {"a": GraderConfig(use="exact", weight=2), "b": GraderConfig(use="exact", weight=-0.5)}
    assert math.isclose(reward_of(Rollout(episode(""), scores={"a": rl.Score(1), "b": rl.Score(0.4)}), graders), 1.8)
    assert reward_of(Rollout(episode(""), scores={"a": rl.Score(1), "b": rl.Score(None, "down")}), graders) is None


def test_too_many_failures_stop_the_run_with_their_cause():
    budget, failed = (
        FailureBudget(0.5, 8),
        Rollout(episode(""), scores={"judge": rl.Score(None, "it is down")}),
    )
    for _ in range(10):
        budget.record("env", [failed, Rollout(episode(""))])
    with pytest.raises(RunError, match=r"6 of the last 8 episodes .* grader judge failed: it is down"):
        budget.record("env", [failed] * 4)


def test_breaking_a_grader_pays_no_better_than_the_worst_answer(graders):
    assert values(f"{graders}:number", ["-5", "words"]) == [-5, -5]
    assert values(f"{graders}:number", ["7", "words"], weight=-1) == [7, 7]
    assert values(f"{graders}:number", ["7", "words"], min_score=-9) == [7, -9]


def test_a_quick_grader_takes_a_group_in_one_message_and_still_blames_single_replies(graders):
    async def run():
        grader_runner = GraderRunner({"env": {"g": GraderConfig(use=f"{graders}:number", timeout_s=1)}}, 1)
        for texts in [["1", "2"]] * 40 + [["1", "words", "none", "tower"]]:
            quick, scores = (
                dict(grader_runner._pool.mean_s),
                await grader_runner.grade("env", [Rollout(episode(t)) for t in texts]),
            )
        grader_runner.close()
        return quick["env", "g"], [named["g"].value for named in scores]

    mean_s, scores = asyncio.run(run())
    assert mean_s < 0.01 and scores == [1, -1, None, -1]
