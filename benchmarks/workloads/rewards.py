"""The workloads' graders. Both sides of a comparison use these."""

import asyncio
import random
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


@rl.grader
def last_number(episode: rl.Episode) -> float:
    numbers = re.findall(r"-?\d+(?:\.\d+)?", episode.completion.replace(",", ""))
    return float(
        bool(numbers) and float(numbers[-1]) == float(episode.task.data["answer"].split("####")[1].replace(",", ""))
    )


@rl.grader
def jitter(episode: rl.Episode) -> float:
    """Breaks every tie, so that no group is skipped."""
    return random.random() / 100


class Waiting(rl.Env):
    """After its reply, each episode waits as if for a tool: log-normally, with a median of 0.1 s and a sigma of 1.2."""

    def tasks(self, split: str) -> list[rl.Task]:
        return [rl.Task(str(n), [{"role": "user", "content": f"What is {n}?"}]) for n in range(1000)] * (
            split == "train"
        )

    async def run(self, task: rl.Task, policy: rl.Policy) -> None:
        await policy.chat(task.messages)
        await asyncio.sleep(min(10, 0.1 * random.lognormvariate(0, 1.2)))
