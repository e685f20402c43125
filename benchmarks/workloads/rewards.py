"""The workloads' graders. Both sides of a comparison use these."""

import re

import rl

TOPICS = {"delivery", "exchange", "pin", "refund", "close", "stolen"}


@rl.grader
def one_topic(episode: rl.Episode) -> float:
    """1 if the reply holds the right topic and none of the others."""
    return float(TOPICS & set(re.findall(r"[a-z]+", episode.completion.lower())) == {episode.task.data["answer"]})


@rl.grader
def digit_share(episode: rl.Episode) -> float:
    return sum(character in "0123456789" for character in episode.completion) / max(1, len(episode.completion))
