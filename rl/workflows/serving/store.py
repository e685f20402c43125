"""The replies that were served, and their feedback, in SQLite. docs/serving.md describes its public format."""

import asyncio
import json
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from rl.config.serving import ServeConfig
from rl.core.errors import UserError
from rl.core.kept_sets import KeptSets
from rl.core.types import Call, kept_sets_of, with_kept_sets

T = TypeVar("T")

FORMAT = 1
STATES = ("unrated", "waiting", "training", "trained", "undone", "stale", "left_out")

_SCHEMA = f"""
BEGIN;
CREATE TABLE replies (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    created REAL NOT NULL,
    version INTEGER NOT NULL,
    state TEXT NOT NULL DEFAULT 'unrated',
    reward REAL,
    rated REAL,
    step INTEGER,
    reason TEXT,
    metadata TEXT NOT NULL,
    call TEXT NOT NULL
);
CREATE INDEX by_state ON replies (state, version, created);
CREATE INDEX by_age ON replies (created);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_IS_OPEN = "state IN ('unrated', 'waiting')"
_AS_OPEN = "state = CASE WHEN reward IS NULL THEN 'unrated' ELSE 'waiting' END, step = NULL"
_INTERRUPTED = "the learner was lost while it trained on this"
_BUSY_S = 10

Outcome = Literal["stored", "repeated", "differs", "unknown", "full"]


class Stored(NamedTuple):
    """A served reply, as the store holds it."""

    id: str
    version: int
    call: Call
    metadata: dict[str, Any]
    unvouched: bool = False
    """Whether only a chat key stands behind `metadata`, so that graders must not see it."""
    instructions: int = 0
    """How many leading messages a response that continues this one leaves out."""
    first_call_only: bool = False
    """Whether the client was shown only the first of the reply's calls."""


def _call_to_json(reply: Stored) -> str:
    fields = dict(vars(reply.call))
    if kept := kept_sets_of(reply.call):
        fields["kept"] = {"sizes": kept.sizes.tolist(), "ids": kept.ids.tolist()}
    fields |= {name: getattr(reply, name) for name in Stored._field_defaults if getattr(reply, name)}
    return json.dumps(fields, separators=(",", ":"))


def _from_row(name: str, version: int, call: str, metadata: str) -> Stored:
    fields = json.loads(call)
    kept = fields.pop("kept", None)
    optional = {key: fields.pop(key) for key in Stored._field_defaults if key in fields}
    whole = with_kept_sets(Call(**fields), KeptSets.of_lists(**kept) if kept else None)
    return Stored(name, version, whole, json.loads(metadata), **optional)


class Store:
    """Each change is on disk when its call returns. One thread does them all, so each sees those before it."""

    def __init__(self, path: Path, config: ServeConfig) -> None:
        self._config = config
        path.touch(0o600)  # It holds what users wrote.
        try:
            self._db = sqlite3.connect(path, timeout=_BUSY_S, check_same_thread=False)
            if (found := self._db.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
                raise UserError(f"{path} was written by a newer Inflight.\nUpgrade to open it.")
            self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;")
            if not found:
                self._db.executescript(_SCHEMA)
            self._count()
        except sqlite3.Error as error:
            raise UserError(
                f"{path} cannot be opened: {error}.\nRestore it from a copy, or move it away to start with no traffic."
            ) from error
        self._thread = ThreadPoolExecutor(1, "store")  # The limit on concurrent requests bounds its queue.

    def close(self) -> None:
        self._thread.shutdown()
        self._db.close()

    async def _do(self, work: Callable[[], T]) -> T:
        def transaction() -> T:
            try:
                with self._db:
                    return work()
            except sqlite3.Error:
                self._count()
                raise

        return await asyncio.get_running_loop().run_in_executor(self._thread, transaction)

    def _count(self) -> None:
        self.counts = Counter[str](dict(self._db.execute("SELECT state, count(*) FROM replies GROUP BY state")))

    async def add(self, reply: Stored) -> None:
        def work() -> None:
            texts = json.dumps(reply.metadata), _call_to_json(reply)
            self._db.execute(
                "INSERT INTO replies (id, created, version, metadata, call) VALUES (?, ?, ?, ?, ?)",
                (reply.id, time.time(), reply.version, *texts),
            )
            self.counts["unrated"] += 1
            self._trim()

        await self._do(work)

    def _trim(self) -> None:
        """Feedback that has yet to train is never pushed out."""
        if (excess := self.counts.total() - self._config.max_replies) > 0:
            oldest = "SELECT number FROM replies WHERE +state NOT IN ('waiting', 'training') ORDER BY number LIMIT ?"
            gone = self._db.execute(f"DELETE FROM replies WHERE number IN ({oldest}) RETURNING state", (excess,))
            self.counts.subtract(state for (state,) in gone.fetchall())

    async def rate(self, reply: str, reward: float) -> Outcome:
        def work() -> Outcome:
            if not (row := self._db.execute("SELECT state, reward FROM replies WHERE id = ?", (reply,)).fetchone()):
                return "unknown"
            if row[1] is not None:
                return "repeated" if row[1] == reward else "differs"
            if row[0] == "unrated" and self.counts["waiting"] >= self._config.max_replies // 2:
                return "full"
            state = "waiting" if row[0] == "unrated" else row[0]
            self._db.execute(
                "UPDATE replies SET reward = ?, rated = ?, state = ? WHERE id = ?", (reward, time.time(), state, reply)
            )
            self.counts[row[0]] -= 1
            self.counts[state] += 1
            return "stored"

        return await self._do(work)

    async def status(self, reply: str) -> dict[str, Any] | None:
        columns = "id", "version", "reward", "state", "step", "reason"
        query = f"SELECT {', '.join(columns)} FROM replies WHERE id = ?"
        row = await self._do(lambda: self._db.execute(query, (reply,)).fetchone())
        return row and dict(zip(columns, row, strict=True))

    async def due(
        self, versions: Collection[int], count: int, held: Collection[str], unrated_before: float | None
    ) -> list[Stored]:
        """The newest replies of these versions that can train. Those with feedback come first."""

        def work() -> list[Stored]:
            found: list[str] = []
            for state, before in (("waiting", float("inf")), ("unrated", unrated_before)):
                for version in sorted(versions, reverse=True) if before is not None else ():
                    rows = self._db.execute(
                        "SELECT id FROM replies WHERE state = ? AND version = ? AND created <= ? "
                        "ORDER BY created DESC LIMIT ?",
                        (state, version, before, count + len(held)),
                    )
                    found += [name for (name,) in rows if name not in held]
            return [reply for reply in map(self._read, found[:count]) if reply]

        return await self._do(work)

    async def find(self, reply: str) -> Stored | None:
        return await self._do(lambda: self._read(reply))

    def _read(self, reply: str) -> Stored | None:
        row = self._db.execute("SELECT id, version, call, metadata FROM replies WHERE id = ?", (reply,)).fetchone()
        return row and _from_row(*row)

    async def settle(
        self, replies: Iterable[str], state: str, step: int | None = None, reason: str | None = None
    ) -> dict[str, float | None]:
        """Closes those that are still open, and gives the feedback of each. No reply is closed twice."""

        def work() -> dict[str, float | None]:
            rewards = {}
            for reply in replies:
                query = f"SELECT state, reward FROM replies WHERE id = ? AND +{_IS_OPEN}"
                if row := self._db.execute(query, (reply,)).fetchone():
                    update = "UPDATE replies SET state = ?, step = ?, reason = coalesce(?, reason) WHERE id = ?"
                    self._db.execute(update, (state, step, reason, reply))
                    self.counts[row[0]] -= 1
                    self.counts[state] += 1
                    rewards[reply] = row[1]
            return rewards

        return await self._do(work)

    async def keep_only(self, versions: Collection[int]) -> int:
        """Marks the waiting feedback on other versions as stale, and says how much there was."""
        fresh = ", ".join("?" * len(versions))
        return await self._move("waiting", "stale", f"version NOT IN ({fresh})", *versions)

    async def finish(self, step: int, dropped: str | None = None) -> None:
        """The step is over, so its replies are trained, unless there is a reason why it `dropped` them."""
        outcome = "left_out" if dropped else "trained"
        await self._update("state = ?, reason = ? WHERE state = 'training' AND step = ?", outcome, dropped, step)

    async def undo(self, step: int, served: int) -> int:
        """The learner has gone back to `step`. Reopens the replies whose training was lost, and counts them.

        What was trained up to the step `served` is in a promoted version, to which the learner returns.
        """
        kept = max(step, served)
        await self._update("state = 'trained', reason = NULL WHERE state = 'training' AND step <= ?", kept)
        # A reply that was in the learner at two crashes may be their cause.
        await self._update("state = 'undone' WHERE state = 'training' AND reason = ?", _INTERRUPTED)
        interrupted = await self._update(f"{_AS_OPEN}, reason = ? WHERE state = 'training'", _INTERRUPTED)
        return interrupted + await self._update(f"{_AS_OPEN} WHERE state = 'trained' AND step > ?", kept)

    async def _update(self, change: str, *values: object) -> int:
        def work() -> int:
            changed = self._db.execute(f"UPDATE replies SET {change}", values).rowcount
            self._count()
            return changed

        return await self._do(work)

    async def reopen(self) -> int:
        """Feedback that a grader's failure left out gets another try, since the grader may have been corrected."""
        return await self._move("left_out", "waiting", "reward IS NOT NULL")

    async def _move(self, old: str, new: str, condition: str, *values: int) -> int:
        def work() -> int:
            query = f"UPDATE replies SET state = ? WHERE state = ? AND {condition}"
            moved = self._db.execute(query, (new, old, *values)).rowcount
            self.counts[old] -= moved
            self.counts[new] += moved
            return moved

        return await self._do(work)

    async def expire(self) -> None:
        def work() -> None:
            oldest = time.time() - self._config.retention_days * 86400
            self._db.execute("DELETE FROM replies WHERE created < ?", (oldest,))
            self._count()
            self._trim()
            self._db.commit()
            # The log still has what was deleted. A reader can hold this off, and must not hold up requests.
            self._db.executescript(
                f"PRAGMA busy_timeout = 0; PRAGMA wal_checkpoint(TRUNCATE); PRAGMA busy_timeout = {1000 * _BUSY_S};"
            )

        await self._do(work)
