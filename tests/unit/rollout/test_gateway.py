"""The gateway, as the official client and a sandboxed command see it."""

import asyncio
import socket

import openai
import pytest

import rl
from rl.core.sequences import Sequence
from rl.engine.protocol import Sampling
from rl.models.files import ModelFiles
from rl.models.rendering import Renderer
from rl.rollout.policy import RecordingPolicy
from rl.rollout.runner import play
from rl.testing import ScriptedPolicy
from rl_envs.harness import Harness
from tests.support import templates
from tests.support.helpers import write
from tests.unit.rollout.test_rollout import USER, scripted

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]
ODD = '<think>Hm.</think><tool_call>{"arguments":{"b":2,  "a":1},"name":"add"}</tool_call>'
TASK = rl.Task("t", "hello", {"answer": "hidden-answer"})


def connect(gateway, **changes):
    return openai.AsyncOpenAI(**{"base_url": gateway.base_url, "api_key": gateway.api_key, "max_retries": 0} | changes)


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_the_client_writes_again_extends_the_prefix(tiny, stream):
    renderer, seen = Renderer(ModelFiles(str(tiny))), []
    policy = RecordingPolicy(renderer, scripted(renderer, ODD, "3", seen=seen), Sampling(90, 0.7), 999, 0)

    async def harness():
        async with rl.gateway(policy) as gateway, connect(gateway) as client:

            async def ask(messages, **settings):
                if not stream:
                    return await client.chat.completions.create(model="x", messages=messages, tools=TOOLS, **settings)
                options = {"stream_options": {"include_usage": True}, **settings}
                async with client.chat.completions.stream(
                    model="x", messages=messages, tools=TOOLS, **options
                ) as events:
                    return await events.get_final_completion()

            first = await ask([USER], temperature=0, top_p=0.1, max_tokens=5000)
            message = first.choices[0].message
            result = {
                "role": "tool",
                "tool_call_id": message.tool_calls[0].id,
                "content": [{"type": "text", "text": "3"}],
            }
            return first, await ask([USER, message.model_dump(), result], max_completion_tokens=7, stop="END")

    first, second = asyncio.run(harness())
    assert (first.choices[0].finish_reason, second.choices[0].message.content) == ("tool_calls", "3")
    assert first.usage.completion_tokens == len(policy.calls[0].sampled_ids)
    assert [sampling for _, sampling, _ in seen] == [Sampling(90, 0.7), Sampling(7, 0.7, stop=("END",))]
    assert len(Sequence.of_calls(policy.calls).paths) == 1


def test_refusals_are_the_standard_errors(tiny):
    renderer = Renderer(ModelFiles(str(tiny)))
    policy = RecordingPolicy(renderer, scripted(renderer, "a"), Sampling(9), 40, 0)

    async def code(client, messages=(USER,)):
        with pytest.raises(openai.APIStatusError) as caught:
            await client.chat.completions.create(model="x", messages=list(messages))
        return caught.value.status_code, caught.value.code

    async def harness():
        async with rl.gateway(policy, max_calls=2) as gateway:
            client = connect(gateway)
            assert await code(connect(gateway, api_key="sk-wrong")) == (401, "invalid_api_key")
            assert await code(client, [{"role": "user", "content": [{"type": "image_url"}]}]) == (
                400,
                "invalid_request",
            )
            assert await code(client, [USER] * 30) == (400, "context_length_exceeded")
            await client.chat.completions.create(model="x", messages=[USER])
            assert await code(client) == (400, "episode_limit")
        assert await code(client) == (401, "invalid_api_key")

    asyncio.run(harness())
    assert len(policy.calls) == 1


def test_an_engine_failure_is_not_scored_even_if_the_harness_hides_it(tmp_path):
    class Failing(ScriptedPolicy):
        async def chat(self, *_, **__):
            raise rl.InfrastructureError("no engine")

    source = """
        import openai

        def solve(prompt, base_url, api_key):
            client = openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0)
            try:
                reply = client.chat.completions.create(model="", messages=[{"role": "user", "content": prompt}])
                return reply.choices[0].message.content * 2
            except openai.InternalServerError:
                return "a guess"
        """
    env = Harness(function=f"{write(tmp_path / 'mine.py', source)}:solve")
    assert rl.testing.play(env, TASK, "ab").completion == "abab"
    assert asyncio.run(play(env, TASK, Failing(""), 60)).infrastructure_failed


def test_a_command_reaches_the_gateway_and_nothing_else(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as other:
        source = f"""
            import os, socket, sys
            from openai import OpenAI

            messages = [{{"role": "user", "content": sys.stdin.read() * 50_000}}]
            reply = OpenAI().chat.completions.create(model="x", messages=messages)
            is_open = socket.socket().connect_ex(("127.0.0.1", {other.getsockname()[1]})) == 0
            is_told = "hidden" in open("messages.json").read()
            print(reply.choices[0].message.content, is_open, os.path.exists({__file__!r}), is_told)
            """
        env = Harness(command="python3 mine.py", files=[write(tmp_path / "mine.py", source)])
        episode = rl.testing.play(env, TASK, lambda messages: str(len(messages[0]["content"])))
    assert episode.completion == "250000 False False False" and len(episode.calls) == 1
    rollout = asyncio.run(play(Harness(command="echo oops >&2; exit 3"), TASK, ScriptedPolicy(""), 60))
    assert "status 3: oops" in rollout.error and rollout.infrastructure_failed


@pytest.mark.parametrize(("follows", "is_kept"), [([], True), ([USER], False)])
def test_reasoning_returns_through_the_ids_only_where_the_template_keeps_it(tmp_path, follows, is_kept):
    """Qwen3's keeps it until the user speaks again."""
    renderer = templates.renderer(tmp_path, templates.source("qwen3"))
    policy = RecordingPolicy(renderer, scripted(renderer, ODD, "3"), Sampling(900), 9999, 0)
    reply = asyncio.run(policy.chat([USER], tools=TOOLS))
    asyncio.run(policy.chat([USER, reply.message, {"role": "tool", "content": "3"}, *follows], tools=TOOLS))
    assert ("Hm." in renderer.decode(policy.calls[1].context_ids)) == is_kept
