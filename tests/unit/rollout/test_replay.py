"""Replaying one group from its journal, and the journal's file. Replies are scripted, and no two are alike."""

import asyncio
import dataclasses
import functools
import itertools

import numpy as np
import pytest

import rl
from rl.config.env import EnvConfig
from rl.core.kept_sets import KeptSets
from rl.core.types import Draw
from rl.engine.protocol import Output, Sampling
from rl.models.files import ModelFiles
from rl.models.rendering import Renderer
from rl.orchestrator.journal_sender import JournalFile, JournalSender
from rl.orchestrator.runtime.actor import ActorLost
from rl.rollout import journal
from rl.rollout.replay import JournalledGroup
from rl.rollout.runner import EnvRunner, GroupRequest, policy_for
from tests.support import models

HEADER = journal.Header(Draw("env", "t", 0), 0)


def user(text):
    return [{"role": "user", "content": text}]


class Scripted(rl.Env):
    async def run(self, task, policy):
        return await self.script(policy)


class World:
    """Plays one episode again and again on the same journal."""

    def __init__(self, renderer):
        self.renderer, self.lines, self.numbers = renderer, [], itertools.count(10)

    async def generate(self, context, sampling, seed, **options):
        self.seeds.append(seed)
        ids = [next(self.numbers), models.EOS]
        await asyncio.sleep(0.001)
        return Output("", ids, [-0.1, -0.2], [0, 0], "stop")

    async def record(self, line):
        self.lines.append(line)

    def play(self, script, temperature=1.0):
        """The first id of each call, and what was replayed."""
        Scripted.script, self.seeds = staticmethod(script), []
        runner = EnvRunner({"env": EnvConfig(use=f"{__name__}:Scripted")})
        request = GroupRequest("env", rl.Task("t", "?"), 1, Sampling(9, temperature), seed=5)
        new_policy = functools.partial(policy_for, self.renderer, 200, request, {})
        group = JournalledGroup(runner, request, new_policy, self.generate, self.record)
        (rollout,) = asyncio.run(group.play(b"".join(self.lines)))
        assert rollout.error is None
        (replayed,) = group.replayed
        return [call.sampled_ids[0] for call in rollout.episode.calls], replayed.calls, replayed.fresh_start


@pytest.fixture
def world(tiny):
    return World(Renderer(ModelFiles(str(tiny))))


def talk(*texts):
    async def script(policy):
        for text in texts:
            await policy.chat(user(text), train=text != "aside")

    return script


def test_an_episode_goes_on_after_its_journalled_calls_again_and_again(world):
    assert world.play(talk("a", "aside", "a")) == ([10, 11, 12], 0, False)
    assert world.play(talk("a", "aside", "a", "b")) == ([10, 11, 12, 13], 3, False)
    assert world.play(talk("a", "aside", "a", "b")) == ([10, 11, 12, 13], 4, False)


@pytest.mark.parametrize(("texts", "temperature"), [("xbc", 1.0), ("abx", 1.0), ("ab", 1.0), ("abc", 0.5)], ids=str)
def test_another_context_or_sampling_or_an_earlier_end_starts_afresh_and_is_journalled(world, texts, temperature):
    world.play(talk(*"abc"))
    fresh = list(range(13, 13 + len(texts)))
    assert world.play(talk(*texts), temperature) == (fresh, 0, True)
    assert world.play(talk(*texts), temperature) == (fresh, len(texts), False)


def test_an_environment_that_catches_everything_cannot_play_on_and_still_cleans_up(world):
    cleaned = []

    async def stubborn(policy):
        try:
            for text in "axc":
                await asyncio.gather(asyncio.shield(policy.chat(user(text))), return_exceptions=True)
        finally:
            await asyncio.sleep(0.001)
            cleaned.append(len(policy.calls))

    world.play(talk(*"abc"))
    assert world.play(stubborn) == ([13, 14, 15], 0, True) and cleaned == [1, 3]


def together(*texts):
    async def script(policy):
        await asyncio.gather(*(policy.chat(user(text)) for text in texts))

    return script


def test_of_equal_concurrent_calls_only_the_one_that_was_in_flight_is_sampled_again(world):
    world.play(together(*"aaa"))
    first_seed = world.seeds[0]
    world.lines = [line for line in world.lines if b'"ids":[10,' not in line]
    assert world.play(together(*"aaa")) == ([13, 11, 12], 2, False) and world.seeds == [first_seed]


def test_concurrent_calls_may_come_in_another_order_but_must_all_come(world):
    world.play(together(*"ab"))
    earlier_seeds = world.seeds
    assert world.play(together(*"cba")) == ([12, 11, 10], 2, False) and world.seeds[0] not in earlier_seeds
    ids, replayed, is_fresh = world.play(together(*"cbx"))
    assert min(ids) > 12 and (replayed, is_fresh) == (0, True)


def line_of(episode, version):
    return journal.JournalledCall.of(episode, "key", 0, False, Output("", [1], [-1.0], [version], "stop")).to_line()


def test_an_output_comes_back_whole():
    routes = np.arange(12, dtype=np.int16).reshape(3, 2, 2)
    kept = KeptSets.of_lists([2, 1], [5, 9, 7])
    output = Output("id", [5, 7], [-0.1 - 0.2, -1e-30], [3, 4], "length", routes=routes, kept=kept)
    ((call,),) = journal.calls_by_episode(journal.JournalledCall.of(0, "k", 1, True, output).to_line()).values()
    again = call.to_output()
    assert dataclasses.replace(again, routes=None) == dataclasses.replace(output, routes=None)
    assert again.routes.dtype == routes.dtype and (again.routes == routes).all()


def test_a_file_that_is_cut_or_damaged_anywhere_gives_the_calls_before_that():
    line = line_of(0, 1)
    for at in range(3 * len(line)):
        cut, damaged = (3 * line)[:at], bytearray(3 * line)
        damaged[at] ^= 1
        assert len(journal.calls_by_episode(cut).get(0, [])) == (at + 1) // len(line)
        assert len(journal.calls_by_episode(bytes(damaged)).get(0, [])) == at // len(line)


def test_a_new_attempt_keeps_each_episode_up_to_an_unusable_version_and_shuts_out_the_old_worker(tmp_path):
    old, new = tmp_path / "old.calls", tmp_path / "new.calls"
    _, begun = journal.carry_over(None, old, HEADER, set())
    lines = [line_of(0, 2), line_of(1, 1), line_of(0, 3), line_of(1, 2), line_of(0, 2), line_of(2, 2)[:-9]]
    assert journal.write_at(old, begun.size, b"".join(lines))
    content, carried = journal.carry_over(old, new, HEADER, {2})
    assert carried.discarded == {1} and content.endswith(b"}\n" + line_of(0, 2)) and content.count(b"\n") == 2
    assert journal.carry_over(old, new, HEADER, {2})[0] == content == new.read_bytes()
    assert not journal.write_at(old, 0, b"late") and journal.survey(tmp_path) == [(new, HEADER, {2}, 1)]


def test_lines_share_calls_to_the_writer_and_outlast_its_death_and_a_cancelled_episode(tmp_path):
    path, calls = tmp_path / "group.calls", []
    path.touch()

    class Writer:
        async def call(self, _, path, offset, lines, timeout_s):
            calls.append(lines)
            journal.write_at(path, offset, lines[:3])
            await asyncio.sleep(0.01)
            if len(calls) == 2:
                raise ActorLost("it died")
            return journal.write_at(path, offset, lines)

    async def record_all():
        sender = JournalSender(JournalFile(path, 0, set()), Writer)
        cancelled, *others = (asyncio.create_task(sender.record(line_of(episode, 0))) for episode in range(8))
        await asyncio.sleep(0.001)
        cancelled.cancel()
        await asyncio.gather(*others)

    asyncio.run(record_all())
    assert path.read_bytes() == b"".join(line_of(episode, 0) for episode in range(8)) and len(calls) == 3
