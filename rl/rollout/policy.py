"""The `Policy` that environments call. It records each call's exact tokens."""

import dataclasses
import pickle
from collections.abc import Awaitable, Callable
from typing import Any

from rl.core.errors import ContextOverflow
from rl.core.types import Call, Message, Reply, derive_seed
from rl.engine.protocol import Output, Sampling
from rl.rollout.rendering import Rendered, Renderer

Generate = Callable[[list[int], Sampling, int], Awaitable[Output]]


class RecordingPolicy:
    """Serves one episode. `contexts` is shared by a group, so that its prompt is encoded once."""

    def __init__(
        self,
        renderer: Renderer,
        generate: Generate,
        sampling: Sampling,
        max_seq_len: int,
        seed: int,
        contexts: dict[str, Rendered] | None = None,
    ) -> None:
        self._renderer = renderer
        self._generate = generate
        self._sampling = sampling
        self._max_seq_len = max_seq_len
        self._seed = seed
        self._contexts = {} if contexts is None else contexts
        self._exchanges: list[Rendered] = []
        self._calls: list[Call | None] = []

    @property
    def calls(self) -> list[Call]:
        """The finished calls, in the order that they were made."""
        return [call for call in self._calls if call is not None]

    async def chat(
        self,
        messages: list[Message],
        *,
        tools: list[dict[str, Any]] | None = None,
        max_new_tokens: int | None = None,
        train: bool = True,
    ) -> Reply:
        if not isinstance(messages, list | tuple) or not messages:
            raise TypeError('policy.chat takes a list of messages, such as [{"role": "user", "content": "Hi"}]')
        if max_new_tokens is not None and max_new_tokens < 1:
            raise ValueError(f"policy.chat needs max_new_tokens of 1 or more, not {max_new_tokens}")
        messages = pickle.loads(pickle.dumps(list(messages)))  # A deep copy, several times faster.
        context = self._context(messages, tools)
        room = self._max_seq_len - len(context.ids)
        if room < 1:
            raise ContextOverflow(
                f"the context has {len(context.ids)} tokens, and rollout.max_seq_len is {self._max_seq_len}"
            )
        budget = min(max_new_tokens or self._sampling.max_new_tokens, room)
        index = len(self._calls)
        self._calls.append(None)
        output = await self._generate(
            context.ids,
            dataclasses.replace(self._sampling, max_new_tokens=budget),
            derive_seed(self._seed, index),
        )
        assert output.finish_reason is not None
        text = self._renderer.reply_text(output.ids, self._sampling.stop)
        exchange = Rendered(context.text + self._renderer.decode(output.ids), context.ids + output.ids)
        self._exchanges.append(exchange)
        self._calls[index] = Call(
            text,
            output.finish_reason,
            context.opens_reasoning,
            messages=messages,
            context_ids=context.ids,
            sampled_ids=output.ids,
            logprobs=output.logprobs,
            versions=output.versions,
            train=train,
        )
        return Reply(text, output.finish_reason, context.opens_reasoning)

    def _context(self, messages: list[Message], tools: list[dict[str, Any]] | None) -> Rendered:
        if self._exchanges:
            return self._renderer.encode(self._renderer.text(messages, tools), self._exchanges)
        key = repr((messages, tools))
        if key not in self._contexts:
            self._contexts[key] = self._renderer.encode(self._renderer.text(messages, tools))
        return self._contexts[key]
