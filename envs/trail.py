"""A game of several turns that is small enough to learn on a CPU."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, PositiveInt

import rl

from .generated import draws
from .names import PEOPLE


@dataclass
class Trail(rl.Env):
    """Each person asked names the next, and the last one tells the code, beside one that is out of date."""

    replayable = True

    people: Annotated[int, Field(ge=1, le=8)] = 2
    max_turns: PositiveInt = 3
    seed: int = 0

    def tasks(self, split: str) -> Iterator[rl.Task]:
        names = PEOPLE[::4] if split == "eval" else [name for name in PEOPLE if name not in PEOPLE[::4]]
        for name, draw in draws(split, self.seed):
            trail, (code, old) = draw.sample(names, self.people), draw.sample(range(10, 100), 2)
            last = " ".join(draw.sample([f"The code is {code}.", f"It used to be {old}."], 2))
            news = [*(f"Ask {person}." for person in trail[1:]), last]
            prompt = f"Find the door code. Say a name to ask that person, or say the code. Start with {trail[0]}."
            messages = [{"role": "system", "content": "Reply with one word."}, {"role": "user", "content": prompt}]
            yield rl.Task(name, messages, {"trail": trail, "news": news, "code": str(code)})

    async def run(self, task: rl.Task, policy: rl.Policy) -> dict[str, Any]:
        trail, code, messages, asked = task.data["trail"], task.data["code"], task.messages, 0
        for turns_left in reversed(range(self.max_turns)):
            reply = await policy.chat(messages)
            words = set(re.findall(r"[A-Za-z]+|\d+", reply.completion))
            if asked == len(trail):
                return {"success": set(filter(str.isdigit, words)) == {code}, "progress": 1.0}
            if words.intersection(PEOPLE) == {trail[asked]}:
                news, asked = task.data["news"][asked], asked + 1
            elif turns_left > len(trail) - asked:
                news = "Nobody answers."
            else:
                break
            messages += [reply.message, {"role": "user", "content": news}]
        return {"success": False, "progress": asked / len(trail)}
