"""The server's parts: the store, keys and limits, the gate's verdict, and rollbacks on disk."""

import asyncio
import json
import shutil
import sqlite3
import time
from contextlib import ExitStack, closing

import pytest

from rl.cli import main
from rl.config.serving import ServeConfig
from rl.core.errors import UserError
from rl.orchestrator.cluster import Cluster
from rl.orchestrator.placement import place_actors
from rl.rollout.gateway.refusal import Refusal
from rl.rollout.gateway.server import digest
from rl.runs.folder import RunFolder
from rl.runs.storage.lineage import Lineage, Version
from rl.trainer.prepared import Prepared
from rl.workflows.loading import load_serving
from rl.workflows.serving.access import Access, settle_keys
from rl.workflows.serving.source import _patiently
from rl.workflows.serving.store import Store, Stored
from rl.workflows.serving.verdict import judge, means
from tests.support.helpers import ROOT, call


def with_store(path, work, **settings):
    with closing(Store(path, ServeConfig(batch_size=2, **settings))) as store:
        return asyncio.run(work(store))


async def add(store, names, version=0):
    for name in names:
        await store.add(Stored(name, version, call([1, 2], [3], [-0.5]), {"answer": f"secret-{name}"}))


def test_a_reply_is_found_with_what_its_client_was_shown(tmp_path):
    async def there_and_back(store):
        await store.add(Stored("a", 0, call([1, 2], [3], [-0.5]), {}, instructions=1, first_call_only=True))
        return await store.find("a")

    found = with_store(tmp_path / "t.db", there_and_back)
    assert (found.unvouched, found.instructions, found.first_call_only) == (False, 1, True)


def test_feedback_is_kept_once_and_is_trained_only_once_its_step_is_over(tmp_path):
    async def before(store):
        await add(store, "abc")
        await add(store, "d", version=5)
        outcomes = [await store.rate(*given) for given in (("a", 1), ("a", 1), ("a", 0), ("z", 1), ("b", 0), ("d", 2))]
        assert outcomes == ["stored", "repeated", "differs", "unknown", "stored", "stored"]
        assert [reply.id for reply in await store.due([0, 5], 9, ["b"], None)] == ["d", "a"]
        assert [reply.id for reply in await store.due([0], 9, [], time.time())] == ["b", "a", "c"]
        assert await store.settle("ac", "training", 3) == {"a": 1, "c": None}
        assert (await store.status("a"))["state"] == "training"
        await store.finish(3)

    async def after(store):
        assert await store.undo(3, 0) == 0 and await store.keep_only([5]) == 1
        assert [await store.rate("a", 1), await store.rate("c", 1)] == ["repeated", "stored"]
        assert await store.settle("abcd", "training", 4) == {"d": 2}
        await store.finish(4, "the gradient was not finite")
        assert +store.counts == {"trained": 2, "stale": 1, "left_out": 1}

    with_store(tmp_path / "t.db", before)
    with_store(tmp_path / "t.db", after)


def test_replies_whose_training_was_lost_train_again_unless_they_may_be_the_cause(tmp_path):
    async def states(store):
        return [(await store.status(name))["state"] for name in "abcde"]

    async def work(store):
        await add(store, "abcde")
        await store.rate("c", 1)
        for step, name in enumerate("abcde", 1):
            await store.settle(name, "training", step)
            if name in "bcd":  # The kill came before the store heard that the first step was over.
                await store.finish(step)
        assert await store.undo(1, served=2) == 3
        assert await states(store) == ["trained", "trained", "waiting", "unrated", "unrated"]
        await store.settle("de", "training", 3)
        assert await store.undo(2, served=2) == 1
        assert (await states(store))[3:] == ["unrated", "undone"]

    with_store(tmp_path / "t.db", work)


def test_retention_spares_waiting_feedback_until_it_is_too_old(tmp_path):
    async def fill(store):
        await add(store, "abc")
        assert [await store.rate(name, 1) for name in "abc"] == ["stored", "stored", "full"]
        await add(store, "defg")
        assert [name for name in "abcdefg" if await store.status(name)] == list("abfg")

    async def age(store):
        await store.expire()
        assert store.counts.total() == 0 and not any(b"secret" in path.read_bytes() for path in tmp_path.iterdir())

    with_store(tmp_path / "t.db", fill, max_replies=4)
    with_store(tmp_path / "t.db", age, retention_days=1e-9)


def test_the_learner_outwaits_a_lock_and_a_full_disk_leaves_the_counts_right(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("rl.workflows.serving.store._BUSY_S", 0)
    monkeypatch.setattr("rl.workflows.serving.source._RETRY_S", 0.05)

    async def work(store):
        await add(store, "ab")
        with closing(sqlite3.connect(tmp_path / "t.db")) as other:
            other.execute("BEGIN IMMEDIATE")
            asyncio.get_running_loop().call_later(0.2, other.commit)
            assert await _patiently(lambda: store.settle("a", "trained", 1)) == {"a": None}
        assert "database is locked" in caplog.text
        store._db.execute("PRAGMA max_page_count = 1")  # SQLite takes that as the size that it has now.
        with pytest.raises(sqlite3.OperationalError, match="full"):
            await store.settle("b", "left_out", reason="x" * 99_999)
        assert +store.counts == {"trained": 1, "unrated": 1} and await store.rate("b", 1) == "stored"

    with_store(tmp_path / "t.db", work)


def test_traffic_of_format_1_opens_whole(tmp_path):
    with closing(sqlite3.connect(tmp_path / "t.db")) as database:
        database.executescript((ROOT / "tests/compat/stored/serve-1/traffic.sql").read_text())
    (reply,) = with_store(tmp_path / "t.db", lambda store: store.due([0, 2], 9, [], None))
    assert not reply.unvouched
    assert (reply.call.text, reply.call.logprobs, reply.metadata) == ("7", [-0.25, -0.5], {"answer": "7"})
    shutil.copy(ROOT / "tests/compat/stored/serve-1/served.json", tmp_path)
    assert means(Lineage.read(RunFolder(tmp_path)).served.scores) == {"toy": 0.5}
    with closing(sqlite3.connect(tmp_path / "t.db")) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(UserError, match="newer"):
        Store(tmp_path / "t.db", ServeConfig())


def test_keys_have_one_right_and_limits_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setenv("RL_CHAT_KEY", "first-key-012345, second-key-012345")
    keys = settle_keys(RunFolder(tmp_path))
    assert keys == settle_keys(RunFolder(tmp_path)) and (tmp_path / "keys.json").stat().st_mode & 0o777 == 0o600
    assert json.loads((tmp_path / "keys.json").read_text()).keys() == {"feedback", "admin"}
    access = Access(keys, ServeConfig(requests_per_minute=2, max_concurrent=3))
    with ExitStack() as held:

        def status(key, right):
            try:
                return held.enter_context(access.admit(digest(key), right)) or 200
            except Refusal as refusal:
                return refusal.status

        assert [status("", "chat"), status(keys["admin"][0], "chat"), status(keys["chat"][0], "admin")] == [
            401,
            403,
            403,
        ]
        assert [status(key, "chat") for key in keys["chat"] for _ in range(3)] == [200, 200, 429, 200, 429, 429]
        assert status(keys["admin"][0], "admin") == 200
    assert access.in_hand.total() == 0


def scores(**solved):
    return {env: {str(n): float(n < count) for n in range(100)} for env, count in solved.items()}


@pytest.mark.parametrize(
    ("candidate", "decision"),
    [
        (scores(a=51, b=50), "promoted"),
        (scores(a=50, b=50), "held"),
        (scores(a=48, b=50), "held"),
        (scores(a=90, b=48), "held"),  # Two points below the served version, but six below an ancestor.
        (scores(a=30, b=50), "discarded"),
        (scores(b=50) | {"a": {"0": 1.0}}, "discarded"),
    ],
)
def test_the_gate(candidate, decision):
    served = Version(depths={}, scores=scores(a=50, b=50), best={"a": 0.5, "b": 0.54})
    assert judge(candidate, served, ServeConfig())[0] == decision


def test_a_rollback_works_without_the_server(tmp_path, capsys):
    run, lineage = RunFolder(tmp_path), Lineage()
    run.update_info(command="serve")
    for step, parent in ((0, None), (2, 0), (4, 2), (6, 4)):
        run.promoted.commit(run.promoted.begin(step), {})
        lineage = lineage.promoted(step, Version(depths={step: step}, parent=parent), 3)
    lineage.write(run)
    assert [main(["rollback", str(tmp_path)]) for _ in range(3)] == [0, 0, 2]
    assert "--to: 4, 6" in capsys.readouterr().err and Lineage.read(run).step == 2
    (tmp_path / "promoted/step-000004/state.json.gz").write_text("rot")
    assert [main(["rollback", str(tmp_path), "--to", step]) for step in "46"] == [2, 0]
    assert (Lineage.read(run).step, Lineage.read(run).resets, len(run.rows("events"))) == (6, 3, 3)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("envs.toy.eval=null", "gate needs held-out"),
        ("eval.every=0", "no version could pass"),
        ("serve.max_staleness=3", "too stale"),
        ("stages.a={use: rl}", "stages=null"),
        ("serve.graders.x=nonesuch", "serve.graders.x.use"),
    ],
)
def test_a_recipe_that_cannot_serve_is_refused_early(project, capsys, override, message):
    assert main(["serve", "recipe.yaml", override, "--port", "0"]) == 2
    assert message in capsys.readouterr().err and not (project / "run").exists()


def test_users_get_a_gpu_of_their_own(project):
    plan = place_actors(
        Prepared(load_serving("recipe.yaml"), None).demand, Cluster([{"CPU": 8, "GPU": 2}], False, "head")
    )
    assert [spec.resources["GPU"] for role in ("learner", "engine", "server") for spec in plan.of(role)] == [
        0.5,
        0.5,
        1,
    ]
