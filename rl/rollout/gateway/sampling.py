"""Putting a request to a policy."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jinja2 import TemplateError

from rl.core.api import Policy, within_limit
from rl.core.concurrency import together
from rl.core.errors import ContextOverflow
from rl.core.forms import UnsupportedForm
from rl.rollout.gateway.refusal import Refusal, invalid
from rl.rollout.gateway.request import Answer, ModelRequest
from rl.rollout.listener import Listener


async def sample(policy: Policy, request: ModelRequest, listeners: list[Listener]) -> list[Answer]:
    """A reply for each listener."""
    options: dict[str, Any] = {"max_new_tokens": within_limit(policy, request.max_tokens), "stop": request.stop}
    if request.form:
        if not _takes(policy, "form"):
            raise invalid("This model cannot be held to a format, or made to call a tool. Leave that setting out.")
        options["form"] = request.form
    can_listen = _takes(policy, "listener")

    async def answer(listener: Listener) -> Answer:
        own: dict[str, Any] = {"listener": listener} if can_listen else {}
        reply = await policy.chat(request.messages, tools=request.offered, **options, **own)
        return Answer.of(reply, request.first_call_only, listener.draft.stop_string if listener.draft else None)

    with _as_refusals():
        return await together(map(answer, listeners))


def count_tokens(policy: Policy, request: ModelRequest) -> int:
    count = getattr(policy, "count_tokens", None)
    if count is None:
        raise invalid("This model cannot count tokens.")
    with _as_refusals():
        return count(request.messages, request.offered)


def _takes(policy: Policy, name: str) -> bool:
    """An environment may hand the gateway a frozen model, or a policy of its own with only the usual arguments."""
    parameters = inspect.signature(policy.chat).parameters
    return name in parameters or any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


@contextmanager
def _as_refusals() -> Iterator[None]:
    try:
        yield
    except ContextOverflow as error:
        text = f"This model's maximum context length is exceeded: {error}. Please reduce the length of the messages."
        raise Refusal(400, "context_length_exceeded", text) from error
    except TemplateError as error:
        raise invalid(f"The model's chat template refuses these messages: {error}") from error
    except UnsupportedForm as error:
        raise invalid(f"The reply cannot be held to this schema: {error}") from error
