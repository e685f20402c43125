"""An environment of ten turns that notes every reply it gets, and can be held halfway, for tests of resuming."""

import asyncio
import json
from collections import Counter
from pathlib import Path

import rl
from rl.runs.storage.files import read_lines

TURNS, HELD_AFTER = 10, 5
GROUP_SIZE = GROUPS = 2
EPISODES_PER_STEP = GROUP_SIZE * GROUPS


class TenTurns(rl.Env):
    """The file `hold` holds all but the first episodes of a process. The file `weather` changes the fourth context."""

    replayable = True

    def __init__(self, folder: str) -> None:
        self._folder, self._begun = Path(folder), 0

    def tasks(self, split):
        return [rl.Task(n, f"Count from {n}") for n in range(20 if split == "train" else 0)]

    async def run(self, task, policy):
        self._begun += 1
        number, messages, replies = self._begun, task.messages, []
        hold, weather = self._folder / "hold", self._folder / "weather"
        for turn in range(TURNS):
            while turn == HELD_AFTER and hold.exists() and number > int(hold.read_text() or 0):
                await asyncio.sleep(0.02)
            reply = await policy.chat(messages, train=turn != 1)
            replies.append(reply.text)
            with (self._folder / "seen.jsonl").open("a") as seen:
                seen.write(json.dumps([task.id, *replies]) + "\n")
            news = weather.read_text() if turn == 2 and weather.exists() else "on"
            messages = [*messages, reply.message, {"role": "user", "content": news}]


def settings(folder, *more):
    """Overrides for the `project` recipe."""
    env = {"use": "tests.support.ten_turns:TenTurns", "folder": str(folder)}
    env["graders"] = {"digits": {"use": "my_graders.py:digits"}}
    algorithm = {"group_size": GROUP_SIZE, "groups_per_step": GROUPS}
    return [
        f"envs={json.dumps({'toy': None, 'talk': env})}",
        f"algorithm={json.dumps(algorithm)}",
        "rollout={max_new_tokens: 3, max_staleness: 1}",
        "episodes.format=compact",
        *more,
    ]


def seen(folder):
    """Each reply that the environment got, with its task and the replies before it."""
    return Counter(map(tuple, read_lines(folder / "seen.jsonl")))


def calls_when_held(steps, staleness=1):
    """How many have finished once `steps` are trained, and all the episodes after those are held."""
    return EPISODES_PER_STEP * (steps * TURNS + (staleness + 1) * HELD_AFTER)


def trained(run, up_to_version=None):
    """The calls in a run's steps, as `seen` has them. It can leave out those that later versions sampled."""
    calls = Counter()
    for episode in rl.load_run(run).episodes():
        assert len(episode["calls"]) == TURNS and not episode["dropped"]
        for turn, call in enumerate(episode["calls"]):
            if up_to_version is None or max(call["versions"]) <= up_to_version:
                calls[episode["task"], *(earlier["text"] for earlier in episode["calls"][: turn + 1])] += 1
    return calls


def total(run, key):
    return sum(row[key] for row in rl.load_run(run).metrics)
