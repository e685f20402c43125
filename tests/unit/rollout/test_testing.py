"""`rl.testing`, where a user's tests and notebooks call it."""

import asyncio
import sqlite3
import threading
from contextlib import asynccontextmanager, closing

import pytest

import rl
from rl.testing import grade, play, tool_call

TASK = rl.Task("t", "Count the rows.")


def test_play_and_grade_work_inside_a_running_loop():
    async def polite(episode):
        await asyncio.sleep(0)
        return float("please" in episode.completion)

    async def notebook_cell():
        return grade(polite, play(rl.Env(), TASK, "Yes please"))

    assert asyncio.run(notebook_cell()).value == 1


class Database(rl.AgentEnv):
    @asynccontextmanager
    async def setup(self, scene):
        both = threading.Barrier(2, timeout=10)
        with closing(sqlite3.connect(":memory:")) as database:
            database.execute("CREATE TABLE seen (n)")

            def insert(n: int) -> int:
                """Adds a row."""
                both.wait()  # The calls of one turn still run side by side.
                return database.execute("INSERT INTO seen VALUES (?) RETURNING n", (n,)).fetchall()[0][0]

            async def count() -> int:
                """Counts the rows."""
                return database.execute("SELECT count(*) FROM seen").fetchone()[0]

            scene.tools += [insert, count]
            yield
            scene.info["rows"] = sorted(n for (n,) in database.execute("SELECT n FROM seen"))


def test_a_sqlite_connection_from_setup_works_in_synchronous_and_asynchronous_tools():
    episode = play(Database(), TASK, [tool_call("insert", n=7) + tool_call("insert", n=8), tool_call("count"), "Two."])
    assert [message["content"] for message in episode.messages if message["role"] == "tool"] == ["7", "8", "2"]
    assert (episode.info["rows"], episode.info["tool_errors"]) == ([7, 8], 0)


def test_a_connection_from_elsewhere_keeps_its_check_and_the_policy_is_not_blamed():
    play(Database(), TASK, "Nothing.")
    with closing(sqlite3.connect(":memory:")) as database:

        class Shared(rl.AgentEnv):
            @asynccontextmanager
            async def setup(self, scene):
                scene.tools.append(query)
                yield

        def query() -> int:
            return database.execute("SELECT 1").fetchone()[0]

        with pytest.raises(rl.InfrastructureError, match="check_same_thread=False"):
            play(Shared(retries=0), TASK, tool_call("query"))
