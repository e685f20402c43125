"""Sending a response: whole, or as server-sent events while it is sampled."""

import asyncio
import json
import logging
from collections.abc import Callable, Coroutine, Iterable, Iterator
from typing import Any

from aiohttp import web

from rl.core.concurrency import cancel
from rl.models.drafts import Draft, Settled
from rl.rollout.gateway.refusal import Refusal, internal_error
from rl.rollout.gateway.request import Answer, ModelRequest
from rl.rollout.gateway.wire import Event, Part, Writer, as_json
from rl.rollout.listener import Listener

log = logging.getLogger(__name__)
Sample = Callable[[list[Listener]], Coroutine[Any, Any, list[Answer]]]
_Sampling = asyncio.Task[list[Answer]]

_PARTS: tuple[Part, ...] = ("reasoning", "content")
_PING_S = 15
_WRITE_S = 60
# Each look decodes and parses the whole reply, so a long one is looked at less often.
_PAUSE_S_PER_TOKEN = 20e-6


class _Sent:
    """How much of one reply the writer has been given."""

    def __init__(self, writer: Writer, choice: int, listener: Listener) -> None:
        self._writer, self._choice, self.listener = writer, choice, listener
        self._texts: dict[Part, str] = dict.fromkeys(_PARTS, "")

    def news(self) -> Iterator[Event]:
        draft = self.listener.draft
        return self._up_to(draft.settled() if draft else Settled())

    def _up_to(self, settled: Settled) -> Iterator[Event]:
        for part, text in zip(_PARTS, settled, strict=True):
            yield from self._add(part, _beyond(self._texts[part], text))

    def rest(self, answer: Answer) -> Iterator[Event]:
        sent = self._texts["content"]
        if _beyond(sent, answer.content) is not None:
            return self._up_to(Settled(answer.reasoning, answer.content))
        # A late marker has made reasoning of what was sent as content, and that cannot be taken back.
        if answer.calls or sent not in answer.reply.text:
            return self._add("content", answer.content and f"\n{answer.content}")
        # The rest follows as it was sampled, so a client that returns it continues the same tokens.
        return self._add("content", answer.reply.text.partition(sent)[2])

    def _add(self, part: Part, text: str | None) -> Iterator[Event]:
        if text:
            self._texts[part] += text
            yield from self._writer.add(self._choice, part, text)


def _beyond(sent: str, text: str) -> str | None:
    """None if `text` does not continue `sent`. Parsers differ on white space at the start, once a call follows."""
    if not sent:
        return text
    sent, text = sent.lstrip(), text.lstrip()
    return text[len(sent) :] if text.startswith(sent) else None


async def respond(http: web.Request, request: ModelRequest, writer: Writer, sample: Sample) -> web.StreamResponse:
    """Sampling ends if the client leaves."""
    changed = asyncio.Event() if request.stream else None
    progress = [_Sent(writer, choice, Listener(changed)) for choice in range(request.replies)]
    sampling = asyncio.create_task(sample([sent.listener for sent in progress]))
    try:
        if changed:
            return await _stream(http, writer, progress, sampling, changed)
        answers = await sampling
    finally:
        await cancel([sampling])
    list(writer.begin(answers[0].reply.context_tokens))  # The writer gathers the whole as it makes the events.
    list(_ending(writer, progress, answers))
    return web.json_response(as_json(writer.whole()))


async def _stream(
    http: web.Request, writer: Writer, progress: list[_Sent], sampling: _Sampling, changed: asyncio.Event
) -> web.StreamResponse:
    sampling.add_done_callback(lambda _: changed.set())
    await changed.wait()  # Until the first token, a failure can still have its own status.
    if sampling.done():
        context_tokens = sampling.result()[0].reply.context_tokens
    else:
        context_tokens = _drafts(progress)[0].context_tokens
    stream = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    try:
        await stream.prepare(http)
        await _send(stream, writer.begin(context_tokens))
        while not sampling.done():
            changed.clear()
            await _send(stream, [event for sent in progress for event in sent.news()])
            tokens = sum(len(draft.ids) for draft in _drafts(progress))
            await asyncio.wait([sampling], timeout=_PAUSE_S_PER_TOKEN * tokens)
            await _await_change(stream, changed)
        await _send(stream, _last_events(writer, progress, sampling))
    except (ConnectionError, TimeoutError):
        log.info("A client left, or stopped reading its stream")
        if http.transport:
            http.transport.abort()
    return stream


def _drafts(progress: list[_Sent]) -> list[Draft]:
    return [sent.listener.draft for sent in progress if sent.listener.draft]


async def _await_change(stream: web.StreamResponse, changed: asyncio.Event) -> None:
    """While an engine is replaced nothing comes, and a client or a proxy would give up."""
    while not changed.is_set():
        try:
            await asyncio.wait_for(changed.wait(), _PING_S)
        except TimeoutError:
            await _write(stream, ": ping\n\n")


def _last_events(writer: Writer, progress: list[_Sent], sampling: _Sampling) -> Iterator[Event]:
    try:
        answers = sampling.result()
    except Refusal as refusal:
        return writer.fail(refusal)
    except Exception:
        log.exception("A request failed")
        return writer.fail(internal_error())
    return _ending(writer, progress, answers)


def _ending(writer: Writer, progress: list[_Sent], answers: list[Answer]) -> Iterator[Event]:
    for sent, answer in zip(progress, answers, strict=True):
        yield from sent.rest(answer)
    yield from writer.end(answers)


async def _send(stream: web.StreamResponse, events: Iterable[Event]) -> None:
    if text := "".join(map(_encoded, events)):
        await _write(stream, text)


async def _write(stream: web.StreamResponse, text: str) -> None:
    async with asyncio.timeout(_WRITE_S):
        await stream.write(text.encode())


def _encoded(event: Event) -> str:
    if isinstance(event, str):
        return f"data: {event}\n\n"
    data = as_json(event)
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"
