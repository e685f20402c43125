"""The gateway's three APIs, as their official clients see them."""

import asyncio
import json
import re

import anthropic
import httpx
import openai
import pytest
from llguidance import LLMatcher

import rl
from rl.core.forms import ReplyForm
from rl.core.sequences import Sequence
from rl.engine.protocol import Output, Sampling
from rl.rollout.policy import RecordingPolicy
from rl.rollout.runner import play
from rl.testing import ScriptedPolicy
from tests.support import clients, templates
from tests.unit.rollout.test_rollout import USER, letter_by_letter

CALL = '<tool_call>{"arguments":{"b":2,  "a":1},"name":"add"}</tool_call>'
SCRIPT = f"<think>\nHm.\n</think>\n\nI will add. {CALL}", "<think>\nSo.\n</think>\n\nIt is 3."
ASKING = {
    "chat/completions": {"messages": [USER]},
    "responses": {"input": "hello"},
    "messages": {"messages": [USER], "max_tokens": 999, "thinking": {"type": "adaptive"}},
}


@pytest.fixture(scope="module")
def renderer(tmp_path_factory):
    return templates.renderer(tmp_path_factory.mktemp("qwen3"), templates.source("qwen3"))


class Script:
    """Replies in a spelling that no tokenizer would choose. With `pace`, it waits for that after each token."""

    def __init__(self, renderer, *texts, pace=None, finish="stop", max_seq_len=9999):
        self._renderer, self._texts, self._pace, self._finish = renderer, list(texts), pace, finish
        self.asked, self.sampled = [], []
        self.policy = RecordingPolicy(renderer, self._generate, Sampling(900), max_seq_len, 0)

    async def _generate(self, context, sampling, seed, on_tokens=None):
        ending = [self._renderer.tokenizer.convert_tokens_to_ids("<|im_end|>")] * (self._finish == "stop")
        ids = [*letter_by_letter(self._renderer, self._texts.pop(0)), *ending]
        self.asked.append((context, sampling))
        for count in range(1, len(ids)) if on_tokens else ():
            on_tokens(ids[:count])
            await (self._pace(count) if self._pace else asyncio.sleep(0.002))
        self.sampled.append(ids)
        return Output("", ids, [-1.0] * len(ids), [0] * len(ids), self._finish)

    def serve(self, harness):
        async def run():
            async with rl.gateway(self.policy) as gateway:
                return await asyncio.wait_for(harness(gateway), 60)

        return asyncio.run(run())

    def post(self, path, **fields):
        async def harness(gateway):
            async with httpx.AsyncClient(headers={"x-api-key": gateway.api_key}) as http:
                return await http.post(f"{gateway.base_url}/{path}", json=ASKING.get(path, {}) | fields)

        return self.serve(harness)


def events_of(response):
    lines = [line.removeprefix("data: ") for line in response.text.splitlines() if line.startswith("data: {")]
    return [json.loads(line) for line in lines]


def text_in(event):
    delta = event["choices"][0]["delta"] if "choices" in event else event.get("delta")
    if isinstance(delta, dict):
        return delta.get("content") or delta.get("text") or ""
    return delta if event["type"] == "response.output_text.delta" else ""


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("client", clients.CLIENTS)
def test_each_client_plays_two_turns_and_the_learner_gets_the_sampled_ids(renderer, client, stream):
    script, plain = Script(renderer, *SCRIPT), Script(renderer, *SCRIPT)
    answer = script.serve(lambda gateway: clients.CLIENTS[client]("1 + 2?", gateway.base_url, gateway.api_key, stream))
    plain.serve(lambda gateway: clients.chat("1 + 2?", gateway.base_url, gateway.api_key))
    assert answer == "It is 3." and script.asked == plain.asked
    (path,) = Sequence.of_calls(script.policy.calls).paths
    assert path.ids[path.targets].tolist() == [*script.sampled[0], *script.sampled[1]]
    assert "Sum: 3" in renderer.decode(path.ids.tolist())


@pytest.mark.parametrize("path", ASKING)
def test_each_token_reaches_the_client_before_the_next_is_sampled(renderer, path):
    received, arrived = [], asyncio.Condition()

    async def pace(count):
        async with arrived:
            await arrived.wait_for(lambda: len(received) == count)

    async def harness(gateway):
        url, body = f"{gateway.base_url}/{path}", ASKING[path] | {"stream": True}
        http = httpx.AsyncClient(headers={"x-api-key": gateway.api_key})
        async with http, http.stream("POST", url, json=body) as response:
            async for line in response.aiter_lines():
                if line.startswith("data: {") and (text := text_in(json.loads(line[6:]))):
                    async with arrived:
                        received.append(text)
                        arrived.notify_all()

    Script(renderer, "abcdef", pace=pace).serve(harness)
    assert received == list("abcdef")


@pytest.mark.parametrize("path", ASKING)
@pytest.mark.parametrize(
    ("sampled", "shown"),
    [
        ("\u00e9\U0001f642 a <b [c ", "\u00e9\U0001f642 a <b [c "),
        ("a <tool_call>{broken", "a <tool_call>{broken"),
        ('{"name": "other"}', '{"name": "other"}'),
        ("late</think>then", "late</think>then"),
        ("<think>never closed", ""),
    ],
)
def test_a_stream_adds_up_to_the_reply(renderer, path, sampled, shown):
    tool = {"name": "add", "input_schema": {}}
    events = events_of(Script(renderer, sampled).post(path, stream=True, tools=[tool]))
    assert "".join(map(text_in, events)) == shown


def test_a_stop_string_is_never_streamed_and_is_named(renderer):
    events = events_of(Script(renderer, "a EN b END").post("messages", stream=True, stop_sequences=["x", "END"]))
    assert "".join(map(text_in, events)) == "a EN b "
    assert events[-2]["delta"] == {"stop_reason": "stop_sequence", "stop_sequence": "END"}


def test_a_reply_that_is_cut_off_says_so(renderer):
    chat, response, message = (Script(renderer, "a", finish="length").post(path).json() for path in ASKING)
    assert (chat["choices"][0]["finish_reason"], message["stop_reason"]) == ("length", "max_tokens")
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})


def test_a_client_that_leaves_ends_its_generation(renderer):
    ended = asyncio.Event()

    async def stall(_):
        try:
            await asyncio.Future()
        finally:
            ended.set()

    async def harness(gateway):
        client = openai.AsyncOpenAI(base_url=gateway.base_url, api_key=gateway.api_key)
        async with client, await client.responses.create(model="x", input="hello", stream=True) as events:
            await anext(events)
        await ended.wait()

    script = Script(renderer, "abc", pace=stall)
    script.serve(harness)
    assert not script.policy.calls


@pytest.mark.parametrize("client", ["chat", "responses", "messages", "agents_sdk"])
def test_a_failure_within_a_stream_reaches_the_client_and_the_episode(renderer, client):
    async def fail(_):
        await asyncio.sleep(0.05)
        raise rl.InfrastructureError("no engine")

    async def harness(gateway):
        with pytest.raises(Exception, match="server's log") as caught:
            await clients.CLIENTS[client]("1 + 2?", gateway.base_url, gateway.api_key, stream=True)
        assert not isinstance(caught.value, openai.InternalServerError | anthropic.InternalServerError)

    with pytest.raises(rl.InfrastructureError, match="no engine"):
        Script(renderer, "abc", pace=fail).serve(harness)


SCHEMA = {"type": "object", "properties": {"zebra": {"type": "integer"}}}
FORMAT = {"type": "json_schema", "name": "x", "schema": SCHEMA}
FUNCTIONS = [{"type": "function", "name": name, "parameters": {}, "input_schema": {}} for name in ("add", "other")]


def test_every_api_asks_for_the_same_grammars(renderer):
    def grammars(*requests):
        script = Script(renderer, *"abc")
        for path, fields in zip(ASKING, requests, strict=True):
            script.post(path, **fields).raise_for_status()
        assert all(sampling.records_kept for _, sampling in script.asked)
        (grammar,) = {sampling.grammar for _, sampling in script.asked}
        return grammar

    nested = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
    formats = {"response_format": nested}, {"text": {"format": FORMAT}}, {"output_config": {"format": FORMAT}}
    assert "zebra" in grammars(*formats)
    forced = grammars(
        {"tools": FUNCTIONS, "tool_choice": {"type": "function", "function": {"name": "add"}}},
        {"tools": FUNCTIONS, "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": FUNCTIONS[:1]}},
        {"tools": [tool | {"type": "custom"} for tool in FUNCTIONS], "tool_choice": {"type": "tool", "name": "add"}},
    )
    assert "add" in forced and "other" not in forced


def test_parts_stay_apart_and_instructions_do_not_carry_over(renderer):
    script, parts = Script(renderer, "a", "b"), [{"type": "input_text", "text": text} for text in ("one", "two")]

    async def harness(gateway):
        async with openai.AsyncOpenAI(base_url=gateway.base_url, api_key=gateway.api_key) as client:
            first = await client.responses.create(instructions="Old.", input=[{"role": "user", "content": parts}])
            await client.responses.create(input="three", previous_response_id=first.id)

    script.serve(harness)
    assert [message["content"] for message in script.policy.calls[1].messages] == ["one\ntwo", "a", "three"]


def test_thinking_and_parallel_calls_come_only_where_they_are_wanted(renderer):
    settings = {"thinking": None, "tools": [{"name": "add", "input_schema": {}}]}
    script = Script(renderer, *[f"<think>Hm.</think>{CALL}{CALL}"] * 2)
    both = script.post("messages", **settings).json()["content"]
    one = script.post("messages", tool_choice={"type": "auto", "disable_parallel_tool_use": True}, **settings)
    assert [block["type"] for block in both] == ["tool_use"] * 2 and both[0]["id"] != both[1]["id"]
    assert len(one.json()["content"]) == 1


def test_a_forced_call_is_the_only_one_returned(renderer):
    script = Script(renderer, CALL + CALL.replace("add", "other"))
    (item,) = script.post("responses", tools=FUNCTIONS, tool_choice="any").json()["output"]
    assert item["name"] == "add"


def test_namespaces_and_free_text_tools_go_there_and_back(renderer):
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "a+"}}
    tools = [{"type": "namespace", "name": "sums", "description": "Of digits.", "tools": FUNCTIONS}, patch]
    patching = '<tool_call>{"name": "patch", "arguments": {"input": "aa"}}</tool_call>'
    script = Script(renderer, f"<think>\nHm.\n</think>\n\n{CALL.replace('add', 'sums__add')}{patching}", "Done.")

    async def harness(gateway):
        async with openai.AsyncOpenAI(base_url=gateway.base_url, api_key=gateway.api_key) as client:
            events = await client.responses.create(input=[USER], tools=tools, stream=True)
            thought, *calls = [event async for event in events][-1].response.output
            results = [{"type": f"{call.type}_output", "call_id": call.call_id, "output": "ok"} for call in calls]
            await client.responses.create(input=[USER, thought, *calls, *results], tools=tools)
            return calls

    added, patched = script.serve(harness)
    assert (added.namespace, added.name, patched.type, patched.input) == ("sums", "add", "custom_tool_call", "aa")
    (path,) = Sequence.of_calls(script.policy.calls).paths
    assert "Of digits." in renderer.decode(path.ids.tolist()) and "a+" in renderer.decode(path.ids.tolist())


def test_claude_codes_billing_block_never_reaches_the_model(renderer):
    script = Script(renderer, "a")
    texts = "x-anthropic-billing-header: cch=1f3a9;", "Be brief."
    script.post("messages", system=[{"type": "text", "text": text} for text in texts])
    assert script.policy.calls[0].messages[0] == {"role": "system", "content": "Be brief."}


def test_an_answer_between_a_late_marker_and_a_call_is_streamed(renderer):
    events = events_of(Script(renderer, f"Hm.</think>So. {CALL}").post("responses", stream=True, tools=FUNCTIONS))
    assert "".join(map(text_in, events)).endswith("So.")


def test_a_proxys_own_key_does_not_hide_the_bearer(renderer):
    async def harness(gateway):
        async with httpx.AsyncClient(headers={"x-api-key": "x", "Authorization": f"Bearer {gateway.api_key}"}) as http:
            return await http.get(f"{gateway.base_url}/models")

    assert Script(renderer).serve(harness).status_code == 200


def test_a_policy_that_cannot_stream_is_served_where_keys_are_hidden_from_it(monkeypatch):
    key = "sk-proj-4f9a2c7e1b8d3a6f5c0e9b7d2a4c"
    monkeypatch.setattr("rl.core.secrets._known", {key: True})

    class Asking(rl.Env):
        async def run(self, task, policy):
            async with rl.gateway(policy) as gateway, httpx.AsyncClient() as http:
                headers = {"x-api-key": gateway.api_key}
                await http.post(f"{gateway.base_url}/responses", json={"input": f"Use {key}"}, headers=headers)

    rollout = asyncio.run(play(Asking(), rl.Task("t", [USER]), ScriptedPolicy(["No."]), 60))
    (call,) = rollout.episode.calls
    assert call.text == "No." and key not in call.messages[0]["content"]


NUMBERED = {"type": "object", "properties": {"a": {"type": "integer"}}}


@pytest.mark.parametrize(
    ("parameters", "is_exact"),
    [
        (NUMBERED, True),
        ({"$ref": "#/$defs/Own", "$defs": {"Own": NUMBERED}}, True),
        ({"anyOf": [NUMBERED]}, True),
        ({"type": "object", "allOf": [NUMBERED]}, True),
        ({"type": "object"}, False),
        ({"properties": {"a": {"type": "integer"}, "b": {"type": "string", "pattern": "^(?!x)"}}}, False),
    ],
)
def test_a_forced_call_follows_as_much_of_its_schema_as_a_grammar_can(renderer, parameters, is_exact):
    tools = [{"type": "function", "function": {"name": "add", "parameters": parameters}}]
    grammar = renderer.grammars.grammar(ReplyForm(tools=("add",)), tools, renderer.text([USER], tools))

    def is_allowed(arguments):
        text = f'<think>\n\n</think>\n\n<tool_call>\n{{"name": "add", "arguments": {arguments}}}\n</tool_call>'
        ids = renderer.tokenizer.encode(text, add_special_tokens=False)
        return LLMatcher(renderer.grammars.vocabulary, grammar, log_level=0).try_consume_tokens(ids) == len(ids)

    assert is_allowed('{"a": 1}') and is_allowed('{"a": "one"}') != is_exact


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        ("responses", {"previous_response_id": "resp_7"}, "there is no resp_7"),
        ("responses", {"tools": [{"type": "web_search"}]}, "web_search are not"),
        ("responses", {"input": [{"type": "item_reference", "id": "x"}]}, "item_reference"),
        ("responses", {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "type input_image"),
        ("responses", {"input": []}, "input: there is none"),
        ("responses", {"conversation": "c"}, "previous_response_id"),
        ("responses", {"text": {"format": FORMAT | {"schema": {"type": "nonsense"}}}}, "schema: .*nonsense"),
        ("responses", {"input": "word " * 999}, "maximum context length"),
        ("chat/completions", {"tool_choice": "required"}, "no tools"),
        ("chat/completions", {"tools": FUNCTIONS, "tool_choice": {"function": {"name": "sub"}}}, "no tool named sub"),
        ("chat/completions", {"response_format": {"type": "yaml"}}, "response_format.type"),
        ("messages", {"system": "word " * 999}, "^prompt is too long"),
        ("messages", {"messages": [USER, {"role": "assistant", "content": "So"}]}, "prefilled"),
        ("messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "built-in tool bash_20250124"),
        ("messages", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "'image'"),
    ],
)
def test_what_cannot_be_served_is_refused_with_its_cause(renderer, path, fields, cause, stream):
    response = Script(renderer, max_seq_len=500).post(path, stream=stream, **fields)
    assert response.status_code == 400 and ("type" in response.json()) == (path == "messages")
    assert re.search(cause, response.json()["error"]["message"])
