"""From messages to token ids and back, without ever encoding sampled tokens again."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rl.config.chat import ChatConfig
from rl.core.errors import UserError
from rl.core.tool_calls import Schema
from rl.core.types import Message, Reply
from rl.models.chat import samples
from rl.models.chat.replies import Exchange, ReplyWriter
from rl.models.chat.template import ChatTemplate
from rl.models.files import ModelFiles
from rl.models.parsers import candidate_parsers
from rl.models.parsing.builtin import BuiltinParser
from rl.models.parsing.channels import segments_of
from rl.models.round_trip import RoundTrip, choose_parser
from rl.models.turns import find_turn_ends

if TYPE_CHECKING:
    from rl.models.grammar import GrammarWriter


@dataclass(frozen=True)
class Rendered:
    """Text, with the exact ids that stand for it."""

    text: str
    ids: list[int]


class Renderer:
    """A model's tokenizer, chat template and parser. `key` is the recipe's section that `config` came from."""

    def __init__(self, model: ModelFiles, config: ChatConfig | None = None, key: str = "rollout") -> None:
        self._config, self._key, self._name = config or ChatConfig(), key, model.name
        self.tokenizer = model.tokenizer()
        self.stop_ids = set(model.stop_ids(self.tokenizer))
        self.template = ChatTemplate(self.tokenizer, self._config.chat_template_kwargs, self._config.tools_as_text)
        self.has_template = self.template.exists
        self._added = set(self.tokenizer.added_tokens_decoder)

    def text(self, messages: list[Message], tools: list[Schema] | None = None, open_reply: bool = True) -> str:
        """The context for the next reply."""
        return self.template.text(messages, tools, open_reply)

    @functools.cached_property
    def writer(self) -> ReplyWriter:
        stops = [self.decode([token]) for token in self.stop_ids]
        return ReplyWriter(self.template, find_turn_ends(self.template), stops)

    @functools.cached_property
    def round_trip(self) -> RoundTrip:
        parsers = candidate_parsers(self._config.parser, self.template, self.writer)
        return choose_parser(parsers, self._as_sampled, self.template.dialect)

    @functools.cached_property
    def grammars(self) -> "GrammarWriter":
        from rl.models.grammar import GrammarWriter

        return GrammarWriter(self)

    @functools.cached_property
    def writes_segments(self) -> bool:
        """Whether a reply is a series of messages with headers, as gpt-oss's is."""
        return self.has_template and segments_of(self.template.reply_alone(samples.reply(samples.ANSWER))) is not None

    def _as_sampled(self, messages: list[Message], tools: list[Schema] | None) -> Iterator[Exchange]:
        for context, reply in self.writer.exchanges(messages, tools):
            ids = self.continuation(self.encode(context).ids[-1], reply)
            ends = [at for at, token in enumerate(ids) if token in self.stop_ids]
            yield Exchange(context, self.decode(ids[: ends[0]] if ends else ids))

    def require_readable(self, calls: bool) -> None:
        """Refuses a model whose reasoning, or whose `calls`, would be taken for its answer."""
        trip, key = self.round_trip, self._key
        is_chosen = self._config.parser != "auto"
        by = f" by the parser {trip.name}" if is_chosen else ""
        remedy = f"{'Correct or change' if is_chosen else 'Name a parser for its format in'} {key}.parser"
        if trip.answer_fault and (self.template.dialect.markers or self.template.dialect.reasoning_field):
            raise UserError(
                f"{self._name}: its reasoning cannot be read back{by}: {trip.answer_fault}.\n"
                f"{remedy}, as docs/models.md shows."
            )
        if calls and trip.call_fault:
            as_text = "" if is_chosen else f", or set {key}.tools_as_text=true to use a format that Inflight reads"
            raise UserError(
                f"{self._name}: its tool calls cannot be read back{by}: {trip.call_fault}.\n"
                f"{remedy}, as docs/models.md shows{as_text}."
            )

    def parse(self, reply: Reply, context: str) -> Reply:
        """`reply`, with what only this model's format can tell about its text."""
        opened = self.template.dialect.inline_markers.is_left_open(context)
        parsed = self.round_trip.parser(reply.text, context, reply.tools)
        # Keeping it with every reply would store each text three times.
        is_evident = parsed == BuiltinParser().read(reply.text, opened, reply.tools)
        return dataclasses.replace(reply, opened_reasoning=opened, parsed=None if is_evident else parsed.to_json())

    def encode(self, text: str, earlier: Iterable[Rendered] = ()) -> Rendered:
        """Ids for `text`, beginning with those of the longest earlier exchange that it continues.

        A model can spell text with other tokens than the tokenizer would choose. Keeping its own lets
        the engine reuse its cache, and the learner compute a conversation once.
        """
        continued = [known for known in earlier if text.startswith(known.text)]
        if not continued:
            # A template writes BOS itself, so the tokenizer must not add a second one.
            return Rendered(text, self._ids(text)) if self.has_template else self.encode_plain(text)
        known = max(continued, key=lambda known: len(known.text))
        return Rendered(text, known.ids + self.continuation(known.ids[-1], text[len(known.text) :]))

    def encode_plain(self, text: str) -> Rendered:
        return Rendered(text, self._ids(text, special=True))

    def continuation(self, last: int, text: str) -> list[int]:
        """Ids for `text` where it follows the token `last`."""
        # Some tokenizers put a space before the start of a text, so it is encoded after something else.
        for lead in (self.decode([last]) if last in self._added else "", "\n"):
            before, ids = self._ids(lead), self._ids(lead + text)
            if lead and ids[: len(before)] == before:
                return ids[len(before) :]
        return self._ids(text)

    def _ids(self, text: str, special: bool = False) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=special, verbose=False)

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def reply_text(self, ids: list[int], stop: Iterable[str] = ()) -> str:
        """What was sampled, up to the token or string that stopped it."""
        text = self.decode(ids[:-1] if ids and ids[-1] in self.stop_ids else ids)
        return text[: min((text.index(string) for string in stop if string in text), default=len(text))]
