"""What an endpoint sends, and what it makes of a server's answers."""

import asyncio
import subprocess
import sys
import time
import traceback

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

import rl
from rl.config.recipe import FrozenConfig
from rl.engine.protocol import Sampling
from rl.rollout.endpoint import Endpoint


def ask(*answers, url="http://{}/v1", **options):
    """Gives the reply and the requests. Each of `answers` handles one request, and later ones succeed."""
    seen, scripted = [], list(answers)

    async def handle(request):
        seen.append(request)
        if scripted:
            return await scripted.pop(0)(request)
        return web.Response(text='{"choices": [{"message": {"content": "café"}}], "usage": null}')

    async def main():
        app = web.Application()
        app.router.add_post("/v1/chat/completions", handle)
        async with TestServer(app) as server:
            config = FrozenConfig(model="wise", url=url.format(f"127.0.0.1:{server.port}"), **options)
            return await Endpoint(config).reply([{"role": "user", "content": "Hello"}], None, Sampling(8, 0.0))

    return asyncio.run(main()), seen


def status(code, **options):
    async def answer(request):
        return web.Response(status=code, text=request.headers.get("Authorization", ""), **options)

    return answer


@pytest.mark.parametrize(("key", "sent"), [(None, None), ("own", "Bearer own")])
def test_nothing_from_the_environment_is_sent(monkeypatch, key, sent):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "ambient")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: ambient\nAuthorization: ambient\nUser-Agent: ambient")
    reply, (request,) = ask(api_key=key)
    assert (reply.text, request.headers.get("Authorization")) == ("café", sent)
    assert "ambient" not in str(request.raw_headers)


def test_a_url_keeps_its_query_and_credentials_and_errors_show_neither():
    url = "http://me:word@{}/v1/chat/completions/?version=1&sig=a%2Fb"
    _, (request,) = ask(url=url)
    assert (dict(request.query), request.headers["Authorization"]) == (
        {"version": "1", "sig": "a/b"},
        "Basic bWU6d29yZA==",
    )
    with pytest.raises(rl.UserError, match=r"^http://127.0.0.1:\d+/v1/chat/completions refused"):
        ask(status(404), url=url)


def test_a_traceback_does_not_show_a_key_that_the_server_quotes():
    key = "sk-private"
    with pytest.raises(rl.UserError) as caught:
        ask(status(401), api_key=key)
    assert key not in "".join(traceback.format_exception(caught.value))


def test_retry_after_is_obeyed():
    times = []

    async def busy(request):
        times.append(time.monotonic())
        return web.Response(status=429, headers={"Retry-After": "1"})

    with pytest.raises(rl.Outage, match="status 429"):
        ask(busy, busy, retries=1)
    assert times[1] - times[0] >= 1


def test_a_reply_that_trickles_meets_the_deadline_and_is_retried():
    async def trickle(request):
        response = web.StreamResponse()
        await response.prepare(request)
        while True:
            await response.write(b" ")
            await asyncio.sleep(0.05)

    assert ask(trickle, request_timeout_s=0.5, retries=1)[0].text == "café"
    with pytest.raises(rl.Outage, match=r"ReadTimeout after 0\.5 s"):
        ask(trickle, request_timeout_s=0.5, retries=0)


def test_an_answer_that_is_no_completion_is_named():
    with pytest.raises(rl.InfrastructureError, match="sent no chat completion"):
        ask(status(200, content_type="application/json"))


def test_the_sdk_is_imported_only_when_an_endpoint_is_used():
    code = "import sys, rl.rollout.endpoint; assert 'openai' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
