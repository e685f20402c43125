"""Answering questions by searching passages."""

import asyncio
import functools
import hashlib
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, PositiveInt

import rl

from .passages import Index, Question, read_corpus, read_questions

_SYSTEM = (
    "Search for the answer. Prune passages that you do not need. Then reply with the answer alone, in a few words."
)


@dataclass
class Search(rl.AgentEnv):
    """Retrieval over `corpus`, or over the questions' own passages. Without `eval`, a share of `train` is held out."""

    replayable = True

    train: rl.DataSource | None = None
    eval: rl.DataSource | None = None
    corpus: rl.DataSource | None = None
    eval_share: Annotated[float, Field(ge=0, lt=1)] = 0.2
    results: PositiveInt = 3
    max_kept: PositiveInt = 6
    prune: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._building = asyncio.Lock()

    @functools.cached_property
    def _index(self) -> Index:
        sources = [(source, split) for source, split in ((self.train, "train"), (self.eval, "eval")) if source]
        own = (passage for source in sources for question in read_questions(*source) for passage in question.passages)
        if not (index := Index(read_corpus(self.corpus) if self.corpus else own)).ids:
            raise rl.UserError("envs.*.corpus: there are no passages.\nGive a file of them, or rows with a `context`.")
        return index

    def tasks(self, split: str) -> Iterator[rl.Task]:
        if not (source := self.eval or self.train if split == "eval" else self.train):
            return
        for question in read_questions(source, split if self.eval else "train"):
            gold = self._gold(question)
            digest = hashlib.sha256(ascii(gold or question.text).encode()).digest()  # A passage stays on one side.
            if self.eval or (int.from_bytes(digest[:4]) / 2**32 < self.eval_share) == (split == "eval"):
                messages = [{"role": "system", "content": _SYSTEM}, {"role": "user", "content": question.text}]
                name = hashlib.sha256(ascii((question.text, question.answers, gold)).encode()).hexdigest()[:16]
                data = {"question": question.text, "answer": question.answers, "passages": gold}
                yield rl.Task(name, messages, data, question.place)

    def _gold(self, question: Question) -> list[str]:
        if not question.gold and not self.corpus:
            raise rl.UserError(
                f"{question.place}: this question has no `context`.\nAdd its passage, or give a `corpus`."
            )
        known = self._index.ids
        if missing := [name for name in question.gold if name not in known]:
            raise rl.UserError(
                f"{question.place}: the corpus has no passage {missing[0]}.\n"
                "List the corpus's ids in the column `passages`."
            )
        return question.gold

    @asynccontextmanager
    async def setup(self, scene: rl.Scene) -> AsyncIterator[None]:
        async with self._building:
            index = await asyncio.to_thread(lambda: self._index)
        seen: set[str] = set()

        def search(query: str) -> list[rl.Chunk] | str:
            """Gives the passages that best match some keywords."""
            found = index.search(query, self.results)
            seen.update(passage.id for passage in found)
            return found or "Nothing was found."

        scene.tools.append(search)
        yield
        gold, kept = set(scene.task.data["passages"]), {chunk.id for chunk in scene.chunks}
        # Retrieving everything must not pay, so passages beyond `max_kept` dilute the credit.
        focus = min(1.0, self.max_kept / max(1, len(kept)))
        scene.info |= {
            "found": focus * len(gold & kept) / max(1, len(gold)),
            "seen": len(gold & seen) / max(1, len(gold)),
            "precision": len(gold & kept) / max(1, len(kept)),
        }
