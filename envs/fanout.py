"""Questions that split into independent look-ups, for sub-agents."""

import re
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

import rl

from .generated import draws
from .names import PEOPLE

_BALANCE = "The balance is"


@dataclass
class Fanout(rl.AgentEnv):
    """Asks for the total of several people's balances. Each takes `depth` look-ups, one after another."""

    width: Annotated[int, Field(ge=2, le=16)] = 4
    depth: Annotated[int, Field(ge=1, le=16)] = 2
    seed: int = 0

    def tasks(self, split: str) -> Iterator[rl.Task]:
        for name, draw in draws(split, self.seed):
            people, balances = draw.sample(PEOPLE, self.width), draw.sample(range(100, 1000), self.width)
            accounts, records = iter(draw.sample(range(10_000, 100_000), self.width * self.depth)), {}
            for key, balance in zip(people, balances, strict=True):
                for _ in range(self.depth - 1):
                    records[key.lower()] = f"See record {(key_after := f'R{next(accounts)}')}."
                    key = key_after
                records[key.lower()] = f"{_BALANCE} {balance}."
            prompt = f"What is the total balance of {', '.join(people)}? Reply with the number alone."
            data = {"people": people, "records": records, "answer": str(sum(balances))}
            yield rl.Task(name, [{"role": "user", "content": prompt}], data)

    @asynccontextmanager
    async def setup(self, scene: rl.Scene) -> AsyncIterator[None]:
        records = scene.task.data["records"]

        async def look_up(key: str) -> str:
            """Gives the record of a person's name, or of a record's number."""
            if key.strip().lower() not in records:
                raise ValueError(f"there is no record {key}.")
            return records[key.strip().lower()]

        scene.tools.append(look_up)
        scene.needed_results = {text for text in records.values() if text.startswith(_BALANCE)}
        yield
        said = re.findall(r"\d+", scene.answer.replace(",", ""))
        scene.info["success"] = set(said) == {scene.task.data["answer"]}
