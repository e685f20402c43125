"""The `Policy` that environments call. It records each call's exact tokens."""

import pickle
from array import array
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from rl.core.errors import ContextOverflow
from rl.core.forms import ReplyForm
from rl.core.prefixes import Entry, PrefixStore
from rl.core.transcript import NO_ROUTES, Sample, Transcript
from rl.core.types import Call, Message, Reply, derive_seed
from rl.engine.protocol import Output, Sampling
from rl.models.chat.messages import meaning
from rl.models.drafts import Draft
from rl.models.rendering import Rendered, Renderer
from rl.rollout.listener import Listener

T = TypeVar("T")
Generate = Callable[..., Awaitable[Output]]
"""Takes a context's ids, a `Sampling` and a seed. It may also get `routes_from` and `on_tokens`."""
_LONGEST_TOKEN = 64  # Characters, on average. Tokenizing megabytes would hold up every other episode.


class _Context(NamedTuple):
    """The tokens of what a call asks, whole and as an entry of the transcript."""

    ids: list[int]
    entry: Entry


class _Prompt(NamedTuple):
    """What a call asks, as the template writes it. `said` and `written` are the entries of its messages and text."""

    said: Entry
    text: str
    written: Entry
    context: _Context


class _Exchange(NamedTuple):
    """A finished call, and the number of characters in its context."""

    call: Call
    context_characters: int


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
        self._transcript = Transcript()
        self._exchanges: list[_Exchange] = []
        self._texts = PrefixStore()
        """Each exchange's context with its reply, as text. Both are numbered as the transcript's calls are."""
        self._undecoded: list[tuple[Entry, list[int]]] = []
        self._latest_ids: tuple[list[int], list[int]] = [], []
        """The last exchange's context and reply. The next call most often continues them, and engines take lists."""
        self._offers: list[list[dict[str, Any]]] = []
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
        form: ReplyForm | None = None,
        listener: Listener | None = None,
    ) -> Reply:
        """See `Policy`. `form` and `listener` are for the gateway."""
        if not isinstance(messages, list | tuple) or not messages:
            raise TypeError('policy.chat takes a list of messages, such as [{"role": "user", "content": "Hi"}]')
        if max_new_tokens is not None and max_new_tokens < 1:
            raise ValueError(f"policy.chat needs max_new_tokens of 1 or more, not {max_new_tokens}")
        offered = self._offer(tools)
        said, context_text, written, context = self._prompt(list(messages), tools)
        room = self._max_seq_len - len(context.ids)
        if room < 1:
            raise ContextOverflow(
                f"the context has {len(context.ids)} tokens, and rollout.max_seq_len is {self._max_seq_len}"
            )
        sampling = self._sampling.narrowed(min(max_new_tokens or self.max_new_tokens, room), stop)
        if form:
            sampling = sampling.constrained(self._renderer.grammars.grammar(form, tools, context_text))
        if not train:
            sampling = sampling.untrained()
        if listener:
            listener.draft = Draft(self._renderer, context_text, len(context.ids), tools, sampling.stop)
        index = len(self._calls)
        self._calls.append(None)
        output = await self._sample(context, sampling, derive_seed(self._seed, index), listener)
        assert output.finish_reason is not None
        text = self._renderer.reply_text(output.ids, sampling.stop)
        counts = len(context.ids), len(output.ids)
        reply = self._renderer.parse(Reply(text, output.finish_reason, False, tools, *counts), context_text)

        view = self._transcript.add(said, *self._sampled(context, output))
        self._calls[index] = call = Call.of_view(view, **vars(reply) | {"tools": offered}, train=train)
        self._exchanges.append(_Exchange(call, len(context_text)))
        self._undecoded.append((written, output.ids))
        self._latest_ids = context.ids, output.ids
        return reply

    def count_tokens(self, messages: list[Message], tools: list[dict[str, Any]] | None = None) -> int:
        """The size of the context that `chat` would sample from."""
        return len(self._prompt(list(messages), tools).context.ids)

    def _prompt(self, messages: list[Message], tools: list[dict[str, Any]] | None) -> _Prompt:
        said = _copy(self._transcript.messages.entry_for(messages))
        if len(str(said.tail)) + len(str(tools)) > _LONGEST_TOKEN * self._max_seq_len:
            size = len(str(messages)) + len(str(tools))
            raise ContextOverflow(f"the context has {size} characters, and rollout.max_seq_len is {self._max_seq_len}")
        self._renderer.require_readable(calls=bool(tools))
        text = self._renderer.text(messages, tools) if self._exchanges else self._opening(messages, tools).text
        self._decode_replies()
        matches = self._texts.matches(text)
        return _Prompt(said, text, self._texts.entry_for(text, matches), self._context(messages, tools, text, matches))

    async def _sample(self, context: _Context, sampling: Sampling, seed: int, listener: Listener | None) -> Output:
        options: dict[str, Any] = {}
        if known_routes := self._known_routes(context):
            options["routes_from"] = known_routes
        if listener and listener.changed:
            options["on_tokens"] = listener.hear
        output = await self._generate(context.ids, sampling, seed, **options)
        if listener:
            listener.hear(output.ids)
        return output

    def _decode_replies(self) -> None:
        """Completes `_texts`. Only a later call needs that, and most episodes have none."""
        for context, ids in self._undecoded:
            self._texts.append(context._replace(tail=context.tail + self._renderer.decode(ids)))
        self._undecoded.clear()

    def _sampled(self, context: _Context, output: Output) -> tuple[Entry, Sample, Entry]:
        """A call's ids, sample and routes, for the transcript."""
        parent, shared, new_ids = context.entry
        known = self._known_routes(context)
        ids = Entry(parent, shared, new_ids + array("i", output.ids))
        routes = NO_ROUTES if output.routes is None else Entry(parent if known else -1, known, output.routes)
        return ids, Sample.of(len(output.ids), output.logprobs, output.versions, output.kept), routes

    def _offer(self, tools: list[dict[str, Any]] | None) -> list[dict[str, Any]] | None:
        """A list of its own for the call, of schemas that all calls with these tools share."""
        if tools is None:
            return None
        tools = list(tools)
        if tools not in self._offers:
            self._offers.append(_copy(tools))
        return list(self._offers[self._offers.index(tools)])

    def _known_routes(self, context: _Context) -> int:
        """How many of its positions have routes from an earlier call. The last predicts the reply, so it is new."""
        parent, shared, _ = context.entry
        return min(shared, self._transcript.routes[parent].length, len(context.ids) - 1) if shared else 0

    def _opening(self, messages: list[Message], tools: list[dict[str, Any]] | None) -> Rendered:
        key = repr((messages, tools))
        if key not in self._contexts:
            self._contexts[key] = self._renderer.encode(self._renderer.text(messages, tools))
        return self._contexts[key]

    def _context(
        self, messages: list[Message], tools: list[dict[str, Any]] | None, text: str, matches: list[int]
    ) -> _Context:
        """It begins with the ids of the longest earlier exchange that it continues, as the model sampled them."""
        if not self._exchanges:
            return self._with_entry(self._opening(messages, tools).ids)
        continued = [(count, number) for number, count in enumerate(matches) if count == self._texts[number].length]
        verbatim = {number for _, number in continued}
        rewritten = self._respelled(messages, tools, verbatim)
        respelled = [(len(own), number) for own, number in rewritten if text.startswith(own)]
        if not (respelled or continued):
            return self._with_entry(self._renderer.encode(text).ids)
        characters, number = max([*respelled, *continued], key=lambda found: found[0])

        is_latest = number == len(self._exchanges) - 1
        if is_latest:
            ids = [*self._latest_ids[0], *self._latest_ids[1]]
        else:
            ids = self._exchanges[number].call.view.ids().tolist()
        shared = len(ids)
        ids += self._renderer.continuation(ids[-1], text[characters:])
        if is_latest:  # Nothing later can share more, so there is no need to search.
            return _Context(ids, Entry(number, shared, array("i", ids[shared:])))
        return self._with_entry(ids)

    def _with_entry(self, ids: list[int]) -> _Context:
        return _Context(ids, self._transcript.ids.entry_for(array("i", ids)))

    def _respelled(
        self, messages: list[Message], tools: list[dict[str, Any]] | None, verbatim: set[int]
    ) -> list[tuple[str, int]]:
        """The last reply's exchange, under the text that the template gives it once it was parsed and written again.

        `verbatim` are the exchanges that the context continues as they were sampled.
        """
        at = next((at for at in reversed(range(1, len(messages))) if messages[at]["role"] == "assistant"), None)
        if at is None:
            return []
        asked = {n: self._exchanges[n].call for n, entry in enumerate(self._transcript.messages) if entry.length == at}
        if asked and all(number in verbatim and self._is_closed(call) for number, call in asked.items()):
            return []  # The usual case, which so costs one rendering of the conversation instead of three.
        said = meaning(messages[at])
        alike = {number: call for number, call in asked.items() if meaning(call.message) == said}
        if not alike or any(call.text == messages[at].get("content") for call in alike.values()):
            return []
        opening = self._renderer.text(messages[:at], tools)
        whole = self._renderer.text(messages[: at + 1], tools, open_reply=False)
        if not whole.startswith(opening):
            return []
        written = whole[len(opening) :]
        for number, call in reversed(alike.items()):
            context = "".join(self._texts.parts(number, self._exchanges[number].context_characters))
            has_stop_string = call.text != self._renderer.reply_text(call.view.sampled_ids())
            # Reasoning that the template drops must not come back through the ids.
            if context == opening and call.reasoning in written and not has_stop_string:
                return [(opening + self._as_far_as_sampled(written, messages[at], call), number)]
        return []

    def _as_far_as_sampled(self, written: str, message: Message, call: Call) -> str:
        """The template's text for a reply, with the end of the turn only if the model sampled one."""
        writer = self._renderer.writer
        return writer.ended(written, message) if self._is_closed(call) else writer.until_end(written, message)

    def _is_closed(self, call: Call) -> bool:
        return self._transcript.ids[call.view.number].tail[-1] in self._renderer.stop_ids


def _copy(value: T) -> T:
    """A deep copy, several times faster than `copy.deepcopy`."""
    return pickle.loads(pickle.dumps(value))
