"""Kept sets on their way from the engine to the learner: through an episode, the object store and the disk."""

import asyncio
import io
import pickle

import pytest

import rl
from rl.config.rollout import RolloutConfig
from rl.core.groups import pack, unpack
from rl.core.sequences import Sequence
from rl.core.types import Rollout, kept_sets_of, with_kept_sets
from rl.engine.protocol import Output, Sampling
from rl.models.files import ModelFiles
from rl.models.rendering import Renderer
from rl.rollout.policy import RecordingPolicy
from rl.runs.storage.episodes import read_episodes, write_episodes
from rl.runs.storage.pending import decode_group, encode_group
from rl.workflows.serving.store import Stored
from tests.support import helpers, models
from tests.unit.learner.test_kept_sets import as_lists, kept_sets
from tests.unit.workflows.test_serving import with_store


def drawn_from(position, token):
    return [token, *range(100_000, 100_000 + position % 4)]


@pytest.fixture
def rollout(tiny):
    """Two turns, a call that is not trained, and then a rewritten history."""
    renderer = Renderer(ModelFiles(str(tiny)))

    async def generate(context, sampling, seed):
        ids = [*renderer.encode_plain(f"reply {len(context)}").ids, models.EOS]
        sets = [drawn_from(position, token) for position, token in enumerate(ids, len(context))]
        kept = kept_sets(sets) if sampling.records_kept else None
        return Output("", ids, [-1.0] * len(ids), [0] * len(ids), "stop", kept=kept)

    policy = RecordingPolicy(renderer, generate, Sampling.for_training(RolloutConfig(top_p=0.9)), 9999, 0)

    async def run():
        messages = [{"role": "user", "content": "hello"}]
        for text in ("one", "two"):
            messages += [(await policy.chat(messages, stop="x")).message, {"role": "user", "content": text}]
        await policy.chat(messages, train=False)
        await policy.chat(messages[2:])

    asyncio.run(run())
    return Rollout(rl.Episode(rl.Task("t", "hello"), policy.calls))


def assert_aligned(rollout):
    paths = Sequence.of_calls(rollout.trained_calls).paths
    assert len(paths) == 2
    for path in paths:
        assert as_lists(path.kept) == [drawn_from(position, path.ids[position]) for position in path.targets]


def test_each_trained_token_has_its_own_set_after_the_object_store_and_a_checkpoint(rollout):
    assert [bool(kept_sets_of(call)) for call in rollout.episode.calls] == [True, True, False, True]
    for (copy,) in ([rollout], unpack(pack([rollout])), decode_group(encode_group([rollout]))):
        assert_aligned(copy)


def test_they_outlast_a_plugins_edit_of_the_messages_but_not_of_the_tokens(rollout):
    first = rollout.episode.calls[0]
    first.messages[0]["content"] = "redacted"
    for (copy,) in ([rollout], unpack(pack([rollout])), decode_group(encode_group([rollout]))):
        assert_aligned(copy)
        assert copy.episode.calls[0].messages[0]["content"] == "redacted"
    first.sampled_ids.append(9)
    assert kept_sets_of(pickle.loads(pickle.dumps(first))) is None


@pytest.mark.parametrize("compact", [False, True])
def test_episode_files_leave_them_out(rollout, tmp_path, compact):
    write_episodes(file := io.BytesIO(), [({}, rollout)], compact)
    (path := tmp_path / "step.jsonl.gz").write_bytes(file.getvalue())
    (row,) = read_episodes(path)
    assert len(row["calls"]) == 4 and "100000" not in str(row)


def test_the_serving_store_gives_them_back(tmp_path):
    plain, kept = helpers.call([1, 2], [3, 4], [-0.5, 0.0]), kept_sets([[3, 9], [4]])

    async def work(store):
        for name, call in (("a", with_kept_sets(plain, kept)), ("b", plain)):
            await store.add(Stored(name, 0, call, {}))
            await store.rate(name, 1)
        return {reply.id: reply.call for reply in await store.due([0], 2, [], None)}

    calls = with_store(tmp_path / "t.db", work)
    assert calls["a"] == calls["b"] == plain
    assert [Sequence.of_calls([calls[name]]).paths[0].kept for name in "ab"] == [kept, None]
