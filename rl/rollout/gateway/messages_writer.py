"""The responses of Anthropic's Messages API, the events that stream one, and its errors."""

import json
from collections.abc import Iterator
from typing import Any

from anthropic import types as sdk

from rl.rollout.gateway.refusal import Refusal
from rl.rollout.gateway.request import Answer
from rl.rollout.gateway.wire import Event, Json, Part, Writer

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_SIGNATURE = "unsigned"  # Some clients drop a block of thinking that has none. It is never checked.


def error_body(refusal: Refusal) -> Json:
    kind = _ERROR_TYPES.get(refusal.status, "api_error" if refusal.status >= 500 else "invalid_request_error")
    # This API has no codes, so harnesses know an overflow by these words.
    lead = "prompt is too long. " if refusal.code == "context_length_exceeded" else ""
    return {"type": "error", "error": {"type": kind, "message": f"{lead}{refusal}"}}


class MessageWriter(Writer):
    """Each block is opened, filled and closed before the next."""

    def __init__(self, name: str, model: str, shows_reasoning: bool) -> None:
        self._shows_reasoning = shows_reasoning
        self._fields: Json = {"id": name, "type": "message", "role": "assistant", "model": model}
        self._blocks: list[Json] = []
        self._open: Json | None = None

    def begin(self, context_tokens: int) -> Iterator[Event]:
        usage = {"input_tokens": context_tokens, "output_tokens": 0}
        self._fields |= {"stop_reason": None, "stop_sequence": None, "usage": usage}
        yield sdk.RawMessageStartEvent(type="message_start", message=self.whole())

    def add(self, choice: int, part: Part, text: str) -> Iterator[Event]:
        if part == "reasoning" and not self._shows_reasoning:
            return
        kind = "thinking" if part == "reasoning" else "text"
        if not self._open or self._open["type"] != kind:
            yield from self._start({"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {}))
        self._blocks[-1][kind] += text
        yield self._delta(type=f"{kind}_delta", **{kind: text})

    def end(self, answers: list[Answer]) -> Iterator[Event]:
        (answer,) = answers
        if not (answer.content or answer.calls):  # Clients read the last block without looking whether there is one.
            yield from self.add(0, "content", "")
        for call in answer.calls:
            yield from self._start({"type": "tool_use", "id": call.id, "name": call.name, "input": {}})
            self._blocks[-1]["input"] = call.arguments
            yield self._delta(type="input_json_delta", partial_json=json.dumps(call.arguments, ensure_ascii=False))
        yield from self._close()
        reason = _stop_reason(answer)
        ending = {"stop_reason": reason, "stop_sequence": answer.stop_string if reason == "stop_sequence" else None}
        usage = {"input_tokens": answer.reply.context_tokens, "output_tokens": answer.reply.sampled_tokens}
        self._fields |= ending | {"usage": usage}
        if self.fingerprint:
            self._fields["system_fingerprint"] = self.fingerprint
        yield sdk.RawMessageDeltaEvent.model_validate({"type": "message_delta", "delta": ending, "usage": usage})
        yield sdk.RawMessageStopEvent(type="message_stop")

    def fail(self, refusal: Refusal) -> Iterator[Event]:
        yield error_body(refusal)

    def whole(self) -> sdk.Message:
        return sdk.Message.model_validate(self._fields | {"content": self._blocks})

    def _start(self, block: Json) -> Iterator[Event]:
        yield from self._close()
        self._blocks.append(block)
        self._open = block
        yield sdk.RawContentBlockStartEvent.model_validate(self._of_block("start", content_block=block))

    def _close(self) -> Iterator[Event]:
        if not self._open:
            return
        if self._open["type"] == "thinking":
            self._open["signature"] = _SIGNATURE
            yield self._delta(type="signature_delta", signature=_SIGNATURE)
        self._open = None
        yield sdk.RawContentBlockStopEvent.model_validate(self._of_block("stop"))

    def _delta(self, **delta: str) -> Event:
        return sdk.RawContentBlockDeltaEvent.model_validate(self._of_block("delta", delta=delta))

    def _of_block(self, kind: str, **fields: Any) -> Json:
        return {"type": f"content_block_{kind}", "index": len(self._blocks) - 1} | fields


def _stop_reason(answer: Answer) -> str:
    if answer.reply.truncated:
        return "max_tokens"
    if answer.calls:
        return "tool_use"
    return "stop_sequence" if answer.stop_string else "end_turn"
