"""Frozen models at hosted APIs. The error bodies are those that OpenAI, Anthropic, Google and vLLM send."""

import asyncio
import json
import time
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from openai.types.chat import ChatCompletion

import rl
from rl_graders.judge import Judge
from tests.support.endpoints import verdict
from tests.support.helpers import episode

HELLO = [{"role": "user", "content": "Hello"}]


def said(content="Fine.", finish_reason="stop", **fields):
    message = {"role": "assistant", "content": content, **fields}
    choices = [{"index": 0, "message": message, "finish_reason": finish_reason}]
    completion = {"id": "c", "object": "chat.completion", "created": 0, "model": "wise", "choices": choices}
    if not isinstance(content, list):  # Which only other providers send.
        ChatCompletion.model_validate(completion)
    return web.json_response(completion)


def refused(status, message, headers=None, **fields):
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": None} | fields
    return web.json_response({"error": error}, status=status, headers=headers)


@asynccontextmanager
async def api(answer):
    seen = []

    async def handle(request):
        seen.append(await request.json())
        return answer(seen[-1])

    app = web.Application()
    app.router.add_post("/v1/chat/completions", handle)
    async with TestServer(app) as server:
        yield str(server.make_url("/v1")), seen


def chats(answer, rounds=(1,), call=None, **settings):
    """Each reply or error, and the requests. `rounds` says how many calls are made at once, one round after another."""

    async def main():
        async with api(answer) as (url, seen):
            model, outcomes = rl.frozen_model("wise", url=url, **settings), []
            for count in rounds:
                calls = (model.chat(HELLO, **call or {}) for _ in range(count))
                outcomes += await asyncio.gather(*calls, return_exceptions=True)
            return outcomes, seen

    return asyncio.run(main())


def judged(answer, graded=None, **options):
    async def main():
        async with api(answer) as (url, seen):
            return await Judge("wise", "Be right.", url=url, **options)(graded or episode("Paris")), seen

    return asyncio.run(main())


def reasoning_model(body, text="One. END Two."):
    for name in ("max_tokens", "stop"):
        if name in body:
            advice = " Use 'max_completion_tokens' instead." * (name == "max_tokens")
            message = f"Unsupported parameter: '{name}' is not supported with this model.{advice}"
            return refused(400, message, param=name, code="unsupported_parameter")
    if body.get("temperature", 1) != 1:
        message = "Unsupported value: 'temperature' does not support 0 with this model."
        return refused(400, message, param="temperature", code="unsupported_value")
    return said(text)


def test_a_reasoning_model_is_asked_as_it_wants_and_that_is_remembered():
    replies, seen = chats(reasoning_model, (3, 1), {"stop": ["END"]}, max_new_tokens=77, retries=0)
    assert [reply.text for reply in replies] == ["One. "] * 4
    assert seen[-1] == {"model": "wise", "messages": HELLO, "max_completion_tokens": 77}
    _, first_round = chats(reasoning_model, (1,), {"stop": ["END"]})
    _, both_rounds = chats(reasoning_model, (1, 1), {"stop": ["END"]})
    assert len(both_rounds) == len(first_round) + 1


def test_a_judge_can_be_a_reasoning_model_and_have_room_to_reason():
    score, seen = judged(lambda body: reasoning_model(body, verdict(body, 8)), max_new_tokens=9000)
    assert (score.value, seen[-1]["max_completion_tokens"]) == (0.8, 9000)
    score, _ = judged(lambda _: said("", "length"))
    assert score.value is None and "max_new_tokens" in score.error


def test_a_proxy_that_names_no_parameter_is_understood():
    def proxy(body):
        error = json.loads(reasoning_model(body).body).get("error")
        return refused(400, f"OpenAIException - {error['message']}") if error else said()

    assert chats(proxy)[0][0].text == "Fine."


def test_what_extra_body_sets_is_never_dropped_or_doubled():
    (reply,), seen = chats(reasoning_model, extra_body={"max_completion_tokens": 5, "temperature": None})
    assert seen == [{"model": "wise", "messages": HELLO, "max_completion_tokens": 5}] and reply.text
    (error,), _ = chats(reasoning_model, extra_body={"temperature": 0.5})
    assert isinstance(error, rl.UserError) and "temperature" in str(error)


LIMIT = "max_tokens is too large: 9000. This model supports at most 4096 completion tokens, whereas you provided 9000."
QUOTA = "You exceeded your current quota, please check your plan and billing details."
MINUTE = "Request too large for wise on tokens per min (TPM): Limit 30000, Requested 45000."
WINDOW = "This model's maximum context length is 8192 tokens. However, "
SETTING = rl.UserError, "max_new_tokens"
BILLING = rl.UserError, "billing"
OVERFLOW = rl.ContextOverflow, ""


@pytest.mark.parametrize(
    ("status", "message", "fields", "expected"),
    [
        (400, LIMIT, {"param": "max_tokens"}, SETTING),
        (400, LIMIT, {}, SETTING),
        (400, "max_tokens: 9000 > 8192, which is the maximum allowed number of output tokens for wise", {}, SETTING),
        (400, "max_tokens=9000 cannot be greater than max_model_len=8192.", {"param": "max_tokens"}, SETTING),
        (400, "Invalid 'stop': array too long.", {"param": "stop"}, (rl.UserError, "stop")),
        (429, QUOTA, {"type": "insufficient_quota", "code": "insufficient_quota"}, BILLING),
        (429, "No funds.", {"type": "insufficient_quota", "code": "credit_balance_exhausted"}, BILLING),
        (429, "Your account is not active.", {"type": "billing_not_active"}, BILLING),
        (400, "Your credit balance is too low to access the Anthropic API.", {}, BILLING),
        (402, "Insufficient Balance", {}, BILLING),
        (429, MINUTE, {"type": "tokens", "code": "rate_limit_exceeded"}, OVERFLOW),
        (400, WINDOW + "your messages resulted in 9000 tokens.", {"code": "context_length_exceeded"}, OVERFLOW),
        (400, WINDOW + "your prompt contains 9000 input tokens.", {"param": "input_tokens"}, OVERFLOW),
        (400, WINDOW + "you requested 18000 tokens (9000 in the messages, 9000 in the completion).", {}, OVERFLOW),
        (400, "prompt is too long: 300000 tokens > 200000 maximum", {}, OVERFLOW),
        (400, "The prompt was filtered.", {"param": "prompt", "code": "content_filter"}, (ValueError, "filtered")),
    ],
)
def test_a_refusal_is_put_down_to_its_cause_and_not_retried(status, message, fields, expected):
    answers = iter([said()])
    (_, error), seen = chats(
        lambda _: next(answers, None) or refused(status, message, **fields), (1, 1), max_new_tokens=9000
    )
    assert (type(error), len(seen)) == (expected[0], 2) and expected[1] in str(error)


def test_a_quota_for_each_minute_is_only_an_outage():
    body = [{"error": {"code": 429, "message": QUOTA, "status": "RESOURCE_EXHAUSTED"}}]
    (error,), seen = chats(lambda _: web.json_response(body, status=429, headers={"retry-after-ms": "1"}), retries=2)
    assert isinstance(error, rl.Outage) and len(seen) == 3


@pytest.mark.parametrize(
    "message",
    [
        WINDOW + "you requested 9024 tokens (8000 in the messages, 1024 in the completion).",
        "'max_tokens' or 'max_completion_tokens' is too large: 1024. This model's maximum context length is 8192 "
        "tokens and your request has 8000 input tokens (1024 > 8192 - 8000).",
    ],
)
def test_a_prompt_that_fits_gets_the_room_that_is_left(message):
    def model(reason):
        return lambda body: refused(400, message) if body["max_tokens"] > 192 else said(finish_reason=reason)

    (reply,), seen = chats(model("stop"))
    assert (reply.text, seen[-1]["max_tokens"]) == ("Fine.", 192)
    assert isinstance(chats(model("length"))[0][0], rl.ContextOverflow)


def test_retry_after_ms_is_obeyed_before_retry_after():
    times = []

    def busy(_):
        times.append(time.monotonic())
        return refused(429, "Slow down.", {"retry-after-ms": "800", "retry-after": "30"}, code="rate_limit_exceeded")

    assert isinstance(chats(busy, retries=1)[0][0], rl.Outage) and 0.8 <= times[1] - times[0] < 20


def test_content_in_parts_is_joined_by_newlines():
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}, {"type": "text", "text": "So."}]}
    parts = [thinking, {"type": "text", "text": "One"}, {"type": "reference"}, {"type": "text", "text": "Two"}]
    (reply,), _ = chats(lambda _: said(parts))
    assert (reply.reasoning, reply.completion) == ("Hm.\nSo.", "One\nTwo")


def test_the_judge_reads_content_in_parts_as_text():
    asked = episode("Paris")
    asked.task.messages[0]["content"] = [{"type": "text", "text": "Name it."}, {"type": "text", "text": "Briefly."}]
    _, (request,) = judged(lambda body: said(verdict(body, 1)), asked)
    assert "user: Name it.\nBriefly.\n" in request["messages"][1]["content"]


@pytest.mark.parametrize("fields", [{"content": None, "refusal": "I cannot."}, {"content": [{"refusal": "I cannot."}]}])
def test_a_refusal_is_the_reply_and_the_judge_quotes_it(fields):
    assert chats(lambda _: said(**fields))[0][0].completion == "I cannot."
    score, _ = judged(lambda _: said(**fields))
    assert score.value is None and "I cannot." in score.error


def test_a_reply_that_a_filter_withheld_is_not_an_empty_one():
    (error,), _ = chats(lambda _: said(None, "content_filter"))
    assert isinstance(error, ValueError) and "content filter" in str(error)


def test_calls_keep_their_ids():
    def write(text: str) -> None: ...

    arguments = [json.dumps({"text": "</tool_call>"})] * 2 + ["{oops"]
    calls = [
        {"id": f"call_{n}", "type": "function", "function": {"name": "write", "arguments": text}}
        for n, text in enumerate(arguments)
    ]
    offer = {"tools": [rl.Tool.of(write).schema]}
    (reply,), _ = chats(lambda _: said("Writing.", "tool_calls", tool_calls=calls, reasoning="Hm."), call=offer)
    assert [(call.id, bool(call.error)) for call in reply.tool_calls] == [(f"call_{n}", n == 2) for n in range(3)]
    assert reply.message["tool_calls"] == calls[:2] and reply.message["content"].startswith("Writing.")
    assert reply.reasoning == "Hm."
