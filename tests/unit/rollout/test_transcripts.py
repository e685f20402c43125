"""Each token of an episode is stored once: in the policy, in transit and on disk. Plugins still see lists."""

import asyncio
import bisect
import copy
import dataclasses
import gzip
import json
import pickle
import random
import tracemalloc

import numpy as np
import pytest

import rl
from rl.core.groups import pack, pack_and_summarise, summarise, unpack
from rl.core.sequences import Sequence
from rl.core.types import Draw, Rollout
from rl.engine.protocol import Output, Sampling
from rl.models.files import ModelFiles
from rl.models.rendering import Renderer
from rl.rollout.policy import RecordingPolicy
from rl.rollout.spans import Spelling
from rl.runs.folder import RunFolder
from rl.runs.report.episodes import Episodes
from rl.runs.report.index import index_of
from rl.runs.storage.episodes import read_episodes, write_episodes
from rl.runs.storage.files import to_json
from rl.runs.storage.pending import decode_group, encode_group
from rl.runs.storage.records import episode_record
from tests.support import models
from tests.support.long_episodes import TOOLS, Script, routes_of


@pytest.fixture(scope="module")
def renderer(tiny):
    return Renderer(ModelFiles(str(tiny)))


@pytest.fixture
def branching(renderer):
    """An episode that continues, goes back, rewrites its history and runs calls side by side. And what was asked."""
    asked = []

    async def generate(context, sampling, seed, routes_from=0):
        ids = [*renderer.encode_plain(f"reply {len(asked)}").ids, models.EOS]
        asked.append(
            {"context_ids": list(context), "sampled_ids": ids, "logprobs": [-0.1 * n for n in range(len(ids))]}
        )
        output = Output("", ids, asked[-1]["logprobs"], [3, *[4] * (len(ids) - 1)], "stop")
        output.routes = routes_of((context + ids)[:-1], 7)[routes_from:]
        await asyncio.sleep(0.01 * (len(asked) == 5))  # So that calls end in another order than they began.
        return output

    policy, said = RecordingPolicy(renderer, generate, Sampling(99), 9999, 0), []

    async def chat(messages, **how):
        said.append(copy.deepcopy(messages))
        return (await policy.chat(messages, tools=copy.deepcopy(TOOLS), **how)).message

    async def run():
        messages = [{"role": "user", "content": "hello"}]
        for text in ("one", "two"):
            messages += [await chat(messages), {"role": "user", "content": text}]
        await chat([*messages[:2], {"role": "user", "content": "instead"}], train=False)
        messages[2]["content"] = "pruned"
        await chat(messages)
        await asyncio.gather(*(chat([*messages, {"role": "user", "content": name}]) for name in "ab"))

    asyncio.run(run())
    expected = [own | {"messages": messages} for own, messages in zip(asked, said, strict=True)]
    return Rollout(rl.Episode(rl.Task("t", "hello"), policy.calls)), expected


def test_calls_give_exactly_what_was_asked_and_sampled_as_lists(branching):
    rollout, expected = branching
    for call, own in zip(unpack(pack([rollout]))[0].episode.calls, expected, strict=True):
        assert {name: getattr(call, name) for name in own} == own
        assert json.loads(json.dumps(call.context_ids + call.sampled_ids)) == own["context_ids"] + own["sampled_ids"]
        assert call.versions == [3] + [4] * (len(call.sampled_ids) - 1) and call.tools == TOOLS


def test_a_call_is_still_a_dataclass_that_plugins_can_copy_and_change(branching):
    rollout, expected = branching
    first, second, third, *_ = rollout.episode.calls
    assert vars(first).items() >= expected[0].items() and list(vars(first)) == list(dataclasses.asdict(first))
    assert rl.Call(**dataclasses.asdict(second)) == second == copy.deepcopy(second) != first
    assert dataclasses.replace(third, text="other").context_ids == expected[2]["context_ids"]
    second.sampled_ids.append(9)
    assert pickle.loads(pickle.dumps(second)).sampled_ids == [*expected[1]["sampled_ids"], 9]
    assert Sequence.of_calls([second]).paths[0].ids[-1] == 9
    with pytest.raises(AttributeError, match="context_id"):
        _ = first.context_id


def test_a_plugin_that_edits_one_call_changes_no_other(branching):
    rollout, expected = branching
    calls = unpack(pack([rollout]))[0].episode.calls
    for call in calls[:2]:
        call.messages[0]["content"] += "!"
    calls[0].tools.clear()
    vars(calls[2]).update(text="other")
    calls[3].__dict__["train"] = False
    calls = pickle.loads(pickle.dumps(calls))
    assert [call.messages[0]["content"] for call in calls[:3]] == ["hello!", "hello!", "hello"]
    assert (calls[1].tools, calls[2].text, calls[3].train) == (TOOLS, "other", False)
    assert calls[3].context_ids == expected[3]["context_ids"]


def test_routes_are_saved_although_a_call_ended_after_its_episode(branching):
    rollout, _ = branching
    del rollout.episode.calls[4]  # The last to end.
    (restored,) = decode_group(encode_group([rollout]))
    for path in Sequence.of_calls(restored.trained_calls).paths:
        np.testing.assert_array_equal(path.routes, routes_of(path.ids[:-1], 7))


def test_the_summary_counts_untrained_calls_apart(branching):
    rollout, expected = branching
    (summary,) = summarise([rollout])
    assert summary.sampled_tokens == sum(len(call["sampled_ids"]) for call in expected)
    assert summary.tokens == summary.sampled_tokens - len(expected[2]["sampled_ids"])


def test_each_path_has_the_routes_of_its_own_tokens_also_after_a_checkpoint(branching):
    rollout, _ = branching
    (restored,) = decode_group(encode_group([rollout]))
    for own in (rollout, restored):
        paths = Sequence.of_calls(own.trained_calls).paths
        assert len(paths) == 4
        for path in paths:
            np.testing.assert_array_equal(path.routes, routes_of(path.ids[:-1], 7))
    assert restored.episode.calls == rollout.episode.calls


def written(path, rollout, compact):
    with path.open("wb") as file:
        write_episodes(file, [({}, rollout)], compact)
    return path


@pytest.mark.parametrize("from_lists", [False, True])
def test_both_formats_give_the_rows_that_the_calls_fields_give(branching, tmp_path, from_lists):
    rollout, _ = branching
    if from_lists:
        rollout.episode.calls[1].logprobs[0] = float("nan")
        rollout.episode.calls[2].text = "half a pair \ud83d"
    expected = json.loads(to_json([dataclasses.asdict(call) for call in rollout.episode.calls]))
    full, compact = (written(tmp_path / f"{name}.jsonl.gz", rollout, name) for name in (False, True))
    assert json.loads(gzip.decompress(full.read_bytes()))["calls"] == expected
    assert list(read_episodes(compact)) == list(read_episodes(full))
    assert next(read_episodes(full)).keys() <= episode_record(Draw("toy", "t", 0), 0, rollout).keys()


def test_the_report_shows_both_formats_alike_without_expanding_contexts(renderer, tiny, tmp_path):
    rollout, pages = Script(renderer, 30, 400).play(), []
    head = {"env": "toy", "task": "t", "epoch": 0, "episode": 0, "reward": 1.0, "scores": {}}
    for compact in (False, True):
        run = RunFolder(tmp_path / str(compact))
        run.episodes_path(1).parent.mkdir(parents=True)
        with run.episodes_path(1).open("wb") as file:
            write_episodes(file, [(head, rollout)], compact)
        run.write_recipe({"model": str(tiny)})
        pages.append((index_of(run.episodes_path(1)), Episodes(run, pytest.fail).group("train", 1, 0)))
    assert pages[0] == pages[1] and pages[0][0][0]["episodes"][0]["tokens"] == rollout.tokens
    (row,) = read_episodes(run.episodes_path(1), with_context_ids=False)
    assert {call["context_ids"] for call in row["calls"]} == {None}


def test_ten_times_the_calls_cost_at_most_twelve_times_the_memory_and_disk(renderer, tmp_path):
    def costs(script):
        tracemalloc.start()
        packed, summaries = pack_and_summarise([script.play()])
        (rollout,) = unpack(packed)
        (path,) = Sequence.of_calls(rollout.trained_calls).paths
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert len(packed) < 32 * len(path.ids) and len(pickle.dumps(summaries)) < 3000
        disk = written(tmp_path / "episodes.jsonl.gz", rollout, compact=True).stat().st_size
        return np.array([len(path.ids), len(packed), peak, disk, len(encode_group([rollout]))])

    Script(renderer, 1).play()  # The template is probed at first use.
    few, many = (costs(Script(renderer, calls)) for calls in (5, 50))
    assert many[0] > 63_000 and (many <= 12 * few).all(), many / few


def test_spans_are_found_as_by_decoding_each_prefix_but_from_short_pieces(renderer):
    chance, longest = random.Random(0), 0
    ids = renderer.encode_plain("".join(chance.choices(["hello", " ", "é", "明天", "🙂", "\n", "12"], k=400))).ids

    def decode(some):
        nonlocal longest
        longest = max(longest, len(some))
        return renderer.decode(some)

    spelled = [len(renderer.decode(ids[:count]).rstrip("\ufffd")) for count in range(len(ids) + 1)]
    spelling = Spelling(ids, decode)
    assert [spelling.characters(count) for count in range(len(ids) + 1)] == spelled
    for start in range(spelled[-1] + 2):
        first = spelled.index(spelled[bisect.bisect_right(spelled, start) - 1])
        last = min(len(ids), bisect.bisect_left(spelled, start + 3))
        assert spelling.tokens(rl.Span(1, start, start + 3)) == range(first, last)
    assert longest < len(ids) / 2
