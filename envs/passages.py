"""Questions over passages, and a BM25 index of those."""

import hashlib
import re
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import rl

_MAX_WORDS = 64


class Question(NamedTuple):
    place: str
    text: str
    answers: list[str]
    gold: list[str]
    """The ids of the passages that answer it."""
    passages: list[rl.Chunk]
    """Those that came with it."""


def _passage(text: str) -> rl.Chunk:
    return rl.Chunk(hashlib.blake2b(text.encode(errors="replace"), digest_size=4).hexdigest(), text)


def _listed(value: Any) -> list[str]:
    if isinstance(value, dict):
        return _listed(value.get("text"))
    items = [text for item in value for text in _listed(item)] if isinstance(value, list) else [value]
    return [str(item) for item in items if item is not None and str(item).strip()]


def _rows(source: str, split: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """SQuAD's articles become a row for each question."""
    for place, raw in rl.read_rows(source, split):
        row = rl.Layout(place, raw).data
        try:
            if "paragraphs" in row:
                yield from [(place, qa | {"context": p["context"]}) for p in row["paragraphs"] for qa in p["qas"]]
            elif any(map(_listed, row.values())):
                yield place, row
        except (KeyError, TypeError) as error:
            raise rl.UserError(f"{place}: each of the `paragraphs` needs `context` and `qas`.\nAdd them.") from error


def read_questions(source: str, split: str) -> Iterator[Question]:
    for place, row in _rows(source, split):
        layout = rl.Layout(place, row)
        question = "question" if layout.has("question") else layout.column("prompt") or "question"
        answers = _listed(row.get("answers") or layout.reference())
        passages = list(map(_passage, _listed(row.get("context"))))
        if not _listed(row.get(question)) or not answers:
            raise layout.lacks("a row needs `question` and `answer`", "Add them.")
        gold = _listed(row.get("passages")) or [passage.id for passage in passages]
        yield Question(place, str(row[question]), answers, gold, passages)


def read_corpus(source: str) -> Iterator[rl.Chunk]:
    for place, row in _rows(source, "train"):
        if not (texts := _listed(row.get("text", row.get("context")))):
            raise rl.Layout(place, row).lacks("a passage needs `text`", "Rename the column.")
        passage, name = _passage("\n".join([*_listed(row.get("title")), *texts])), row.get("id", row.get("_id"))
        yield passage if name is None or "text" not in row else rl.Chunk(str(name), passage.text)


class Index:
    """SQLite's full-text search, in memory."""

    def __init__(self, passages: Iterable[rl.Chunk]) -> None:
        self._lock = threading.Lock()
        self._database = sqlite3.connect(":memory:", check_same_thread=False)
        self._database.execute("CREATE VIRTUAL TABLE passages USING fts5(id UNINDEXED, text, tokenize=porter)")
        self.ids: dict[str, int] = {}
        for passage in passages:
            if passage.id not in self.ids:
                text = passage.text.encode(errors="replace").decode()
                self._database.execute("INSERT INTO passages VALUES (?, ?)", (passage.id, text))
            if self.ids.setdefault(passage.id, hash(passage.text)) != hash(passage.text):
                raise rl.UserError(f"Two passages have the id {passage.id}.\nGive each its own.")

    def search(self, query: str, count: int) -> list[rl.Chunk]:
        if not (words := re.findall(r"\w+", query)[:_MAX_WORDS]):
            return []
        statement = "SELECT id, text FROM passages WHERE passages MATCH ? ORDER BY rank, rowid LIMIT ?"
        with self._lock:
            found = self._database.execute(statement, (" OR ".join(f'"{word}"' for word in words), count))
            return [rl.Chunk(*row) for row in found]
