"""Tool calls in every format, the agent's loop, and the tokens that it leaves to train."""

import asyncio
import sys
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass

import pytest

import rl
from rl.core.sequences import Sequence
from rl.engine.protocol import Sampling
from rl.learner.tree import count_nodes
from rl.models.files import ModelFiles
from rl.models.rendering import Renderer
from rl.rollout.policy import RecordingPolicy
from rl.rollout.runner import play
from rl.testing import ScriptedPolicy, tool_call
from tests.support import models
from tests.support.helpers import write
from tests.unit.rollout.test_rollout import scripted

TASK = rl.Task("t", "Go.")
BAR, GAP = "\uff5c", "\u2581"


def add(a: int, label: str = "") -> str:
    """Adds one.

    Args:
        a: A number.
    """
    return f"{label}{a + 1}"


def deepseek(inner):
    marks = [
        f"<{BAR}tool{GAP}{word.replace(' ', GAP)}{BAR}>"
        for word in ("calls begin", "call begin", "sep", "call end", "calls end")
    ]
    return marks[0] + marks[1] + inner.replace("SEP", marks[2]) + marks[3] + marks[4]


@dataclass
class Plain(rl.AgentEnv):
    offered: tuple = (add,)
    log: list | None = None

    @asynccontextmanager
    async def setup(self, scene):
        scene.tools += self.offered
        try:
            yield
            scene.info["drawn"] = scene.random.random()
        finally:
            await asyncio.sleep(0)
            (self.log if self.log is not None else []).append("closed")


def observations(episode):
    return [m["content"] for m in episode.calls[-1].messages[1:] if m["role"] != "assistant"]


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>\n{"name": "add", "arguments": {"a": 1, "label": "007"}}\n</tool_call>',
        '<think><tool_call>{"name": "no"}</tool_call></think>'
        '<tool_call>{"name":"add","arguments":"{\\"a\\":1,\\"label\\":\\"007\\"}"}',
        "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n<parameter=label>\n007\n</parameter>\n</function>\n</tool_call>",
        "<tool_call>add\n<arg_key>a</arg_key><arg_value>1</arg_value><arg_key>label</arg_key><arg_value>007</arg_value></tool_call>",
        '[TOOL_CALLS] [{"name": "add", "arguments": {"a": 1, "label": "007"}}]',
        '[TOOL_CALLS]add[ARGS]{"a": 1, "label": "007"}',
        '<|python_tag|>{"name": "add", "parameters": {"a": 1, "label": "007"}}',
        '{"name": "add", "parameters": {"a": 1, "label": "007"}}',
        "[add(a=1, label='007')]",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.add:0<|tool_call_argument_begin|>"
        '{"a": 1, "label": "007"}<|tool_call_end|><|tool_calls_section_end|>',
        deepseek('addSEP{"a": 1, "label": "007"}'),
        deepseek('functionSEPadd\n```json\n{"a": 1, "label": "007"}\n```'),
    ],
)
def test_each_format_gives_the_same_call(text):
    reply = rl.Reply(text, tools=[rl.Tool.of(add).schema])
    assert [(c.name, c.arguments, c.error) for c in reply.tool_calls] == [("add", {"a": 1, "label": "007"}, None)]
    assert reply.message["content"] == "" and not rl.Reply(text).tool_calls


@pytest.mark.parametrize("text", ['{"name": "Ann"}', "[1, 2]", "[print(a=1)]", "{" * 5000, "add(a=1) is 2"])
def test_ordinary_replies_are_no_calls(text):
    assert not rl.Reply(text, tools=[rl.Tool.of(add).schema]).tool_calls


def test_a_schema_comes_from_types_and_docstring():
    properties = {"a": {"description": "A number.", "type": "integer"}, "label": {"default": "", "type": "string"}}
    parameters = {"properties": properties, "required": ["a"], "type": "object"}
    assert rl.Tool.of(add).schema["function"] == {"name": "add", "description": "Adds one.", "parameters": parameters}
    with pytest.raises(rl.UserError, match="no JSON schema"):
        rl.Tool.of(lambda *items: 0)


def test_whatever_the_policy_gets_wrong_is_an_observation():
    def broken() -> None:
        raise KeyError("gone")

    def slow() -> None:
        time.sleep(3)

    calls = [tool_call("add", a="x"), tool_call("nope"), tool_call("broken"), tool_call("slow"), tool_call("add", a=2)]
    script = ["".join(calls) + tool_call("add", a=3) + "<tool_call>{oops</tool_call>", "3"]
    episode = rl.testing.play(Plain(offered=(add, broken, slow), tool_timeout_s=0.5, max_parallel=5), TASK, script)
    expected = [
        "a: Input should be",
        "no tool named nope",
        "KeyError",
        "within 0.5 s",
        "3",
        "at most 5",
        "could not be read",
    ]
    assert all(part in text for part, text in zip(expected, observations(episode), strict=True))
    assert (episode.completion, episode.info["tool_calls"], episode.info["tool_errors"]) == ("3", 7, 6)


@pytest.mark.parametrize("failures", [1, 2])
def test_our_own_failures_are_retried_and_never_scored(failures):
    tries, log = [], []

    async def flaky() -> str:
        tries.append(1)
        if len(tries) <= failures:
            raise rl.InfrastructureError("down")
        return "up"

    env = Plain(offered=(flaky,), retries=1, log=log)
    rollout = asyncio.run(play(env, TASK, ScriptedPolicy([tool_call("flaky"), "ok"]), 60))
    assert (rollout.infrastructure_failed, len(tries), log) == (failures == 2, 2, ["closed"])
    assert failures == 2 or observations(rollout.episode) == ["up"]


async def nap() -> None:
    await asyncio.sleep(0.2)


@pytest.mark.parametrize(
    ("limit", "ended"), [({"max_turns": 2}, "turns"), ({"max_tokens": 20}, "tokens"), ({"time_limit_s": 0.3}, "time")]
)
def test_a_limit_ends_the_episode_without_an_answer(limit, ended):
    episode = rl.testing.play(Plain(offered=(nap,), **limit), TASK, tool_call("nap"))
    assert (episode.info["ended"], episode.completion, len(episode.calls)) == (ended, "", 2)
    assert episode.info["drawn"] == rl.testing.play(Plain(), TASK, "x").info["drawn"]


def test_teardown_runs_when_the_episode_is_cancelled():
    log = []
    rollout = asyncio.run(play(Plain(offered=(nap,), log=log), TASK, ScriptedPolicy(tool_call("nap")), 0.1))
    assert "timeout_s" in rollout.error and log == ["closed"]


def test_mcp_tools_keep_their_state_for_one_episode(tmp_path):
    server = write(
        tmp_path / "server.py",
        """
        import os
        from mcp.server import MCPServer

        server, counts = MCPServer("counter"), []

        @server.tool()
        def count(by: int) -> int:
            "Counts up."
            counts.append(by)
            return sum(counts)

        @server.tool()
        def die() -> None:
            os._exit(1)

        server.run()
        """,
    )
    env = Plain(mcp=[f"{sys.executable} {server}"], retries=0)
    episode = rl.testing.play(
        env, TASK, [tool_call("count", by=2), tool_call("count", by=3), tool_call("count", by="x"), "5"]
    )
    assert observations(episode)[:2] == ["2", "5"] and observations(episode)[2].startswith("Error")
    for broken in (env, Plain(mcp=["false"], retries=0)):
        assert asyncio.run(play(broken, TASK, ScriptedPolicy(tool_call("die")), 60)).infrastructure_failed


@pytest.mark.parametrize("template", [models.TEMPLATE, models.WITH_TOOLS])
def test_learner_tokens_grow_linearly_although_calls_are_written_again(tmp_path, template):
    renderer, nodes = Renderer(ModelFiles(str(models.save(tmp_path, template=template)))), []
    odd = 'So <tool_call>{ "arguments":{"label":"x","a":1},  "name":"add"}</tool_call>'
    for turns in (2, 4, 8):
        policy = RecordingPolicy(renderer, scripted(renderer, *[odd] * turns), Sampling(99), 9999, 0)
        asyncio.run(Plain(max_turns=turns).run(TASK, policy))
        (path,) = Sequence.of_calls(policy.calls).paths
        assert renderer.decode(path.ids[path.targets].tolist()) == f"{odd}<|end|>" * turns
        assert renderer.decode(path.ids.tolist()).count("x2") == turns - 1 and "Adds one." in renderer.decode(
            path.ids.tolist()
        )
        nodes.append(count_nodes([path]))
    assert nodes[2] - nodes[1] == 2 * (nodes[1] - nodes[0])


def test_a_summary_replaces_the_history_and_a_prune_removes_passages():
    async def find() -> list[rl.Chunk]:
        return [rl.Chunk("a", "alpha " * 60), rl.Chunk("b", "beta")]

    script = [
        tool_call("find"),
        tool_call("prune_chunks", ids=["a"]),
        tool_call("find"),
        tool_call("find"),
        "Notes.",
        "done",
    ]
    episode = rl.testing.play(Plain(offered=(find,), prune=True, summarise_at=420), TASK, script)
    seen = [str(call.messages) for call in episode.calls]
    assert ["alpha" in text for text in seen] == [False, True, False, True, True, False] and "beta" in seen[2]
    assert len(episode.calls[-1].messages) == 1 and "Notes." in seen[-1] and all(call.train for call in episode.calls)
