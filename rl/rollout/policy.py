"""The `Policy` that environments call. It records each call's exact tokens."""

import pickle
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from rl.core.errors import ContextOverflow
from rl.core.types import Call, Message, Reply, derive_seed
from rl.engine.protocol import Output, Sampling
from rl.models.chat.messages import meaning
from rl.models.rendering import Rendered, Renderer

Generate = Callable[[list[int], Sampling, int], Awaitable[Output]]
_LONGEST_TOKEN = 64  # Characters, on average. Tokenizing megabytes would hold up every other episode.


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
        self._sampling, self.max_new_tokens = sampling, sampling.max_new_tokens
        self._max_seq_len = max_seq_len
        self._seed = seed
        self._contexts = {} if contexts is None else contexts
        self._exchanges: list[tuple[Call, str, Rendered]] = []
        """Each call, the text of its context, and that context with the reply."""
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
        stop: Sequence[str] = (),
        train: bool = True,
    ) -> Reply:
        if not isinstance(messages, list | tuple) or not messages:
            raise TypeError('policy.chat takes a list of messages, such as [{"role": "user", "content": "Hi"}]')
        if max_new_tokens is not None and max_new_tokens < 1:
            raise ValueError(f"policy.chat needs max_new_tokens of 1 or more, not {max_new_tokens}")
        messages = pickle.loads(pickle.dumps(list(messages)))  # A deep copy, several times faster.
        if (size := len(str(messages)) + len(str(tools))) > _LONGEST_TOKEN * self._max_seq_len:
            raise ContextOverflow(f"the context has {size} characters, and rollout.max_seq_len is {self._max_seq_len}")
        self._renderer.require_readable(calls=bool(tools))
        context = self._context(messages, tools)
        room = self._max_seq_len - len(context.ids)
        if room < 1:
            raise ContextOverflow(
                f"the context has {len(context.ids)} tokens, and rollout.max_seq_len is {self._max_seq_len}"
            )
        sampling = self._sampling.narrowed(min(max_new_tokens or self.max_new_tokens, room), stop)
        index = len(self._calls)
        self._calls.append(None)
        output = await self._generate(context.ids, sampling, derive_seed(self._seed, index))
        assert output.finish_reason is not None
        text = self._renderer.reply_text(output.ids, sampling.stop)
        counts = len(context.ids), len(output.ids)
        reply = self._renderer.parse(Reply(text, output.finish_reason, False, tools, *counts), context.text)
        self._calls[index] = call = Call(
            **vars(reply),
            messages=messages,
            context_ids=context.ids,
            sampled_ids=output.ids,
            logprobs=output.logprobs,
            versions=output.versions,
            train=train,
        )
        exchange = Rendered(context.text + self._renderer.decode(output.ids), context.ids + output.ids)
        self._exchanges.append((call, context.text, exchange))
        return reply

    def _context(self, messages: list[Message], tools: list[dict[str, Any]] | None) -> Rendered:
        if self._exchanges:
            known = [*self._respelled(messages, tools), *(exchange for _, _, exchange in self._exchanges)]
            return self._renderer.encode(self._renderer.text(messages, tools), known)
        key = repr((messages, tools))
        if key not in self._contexts:
            self._contexts[key] = self._renderer.encode(self._renderer.text(messages, tools))
        return self._contexts[key]

    def _respelled(self, messages: list[Message], tools: list[dict[str, Any]] | None) -> list[Rendered]:
        """The last reply's own ids, under the text that the template gives it once it was parsed and written again."""
        at = next((at for at in reversed(range(1, len(messages))) if messages[at]["role"] == "assistant"), None)
        if at is None:
            return []
        said = meaning(messages[at])
        alike = [e for e in self._exchanges if len(e[0].messages) == at and meaning(e[0].message) == said]
        if not alike or any(call.text == messages[at].get("content") for call, _, _ in alike):
            return []
        opening = self._renderer.text(messages[:at], tools)
        whole = self._renderer.text(messages[: at + 1], tools, open_reply=False)
        if not whole.startswith(opening):
            return []
        written = whole[len(opening) :]
        for call, context, exchange in reversed(alike):
            has_stop_string = call.text != self._renderer.reply_text(call.sampled_ids)
            # Reasoning that the template drops must not come back through the ids.
            if context == opening and call.reasoning in written and not has_stop_string:
                return [Rendered(opening + self._as_far_as_sampled(written, messages[at], call), exchange.ids)]
        return []

    def _as_far_as_sampled(self, written: str, message: Message, call: Call) -> str:
        """The template's text for a reply, with the end of the turn only if the model sampled one."""
        writer = self._renderer.writer
        is_closed = call.sampled_ids[-1] in self._renderer.stop_ids
        return writer.ended(written, message) if is_closed else writer.until_end(written, message)
