"""From messages to token ids, without ever encoding sampled tokens again."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from rl.core.model import ModelFiles
from rl.core.types import THINK, Message


@dataclass(frozen=True)
class Rendered:
    """Text, with the exact ids that stand for it."""

    text: str
    ids: list[int]

    @property
    def opens_reasoning(self) -> bool:
        return self.text.rstrip().endswith(THINK)


class Renderer:
    def __init__(self, model: ModelFiles, template_kwargs: dict[str, Any] | None = None) -> None:
        self.tokenizer = model.tokenizer()
        self.stop_ids = set(model.stop_ids(self.tokenizer))
        self._template_kwargs = template_kwargs or {}
        self._added = set(self.tokenizer.added_tokens_decoder)

    def text(self, messages: list[Message], tools: list[dict[str, Any]] | None = None) -> str:
        """The context for the next reply. Without a chat template, it is the messages' text, a line each."""
        if not self.tokenizer.chat_template:
            return "\n".join(message["content"] for message in messages)
        return self.tokenizer.apply_chat_template(
            messages, tools=tools, add_generation_prompt=True, tokenize=False, **self._template_kwargs
        )

    def encode(self, text: str, earlier: Iterable[Rendered] = ()) -> Rendered:
        """Ids for `text`, beginning with those of the longest earlier exchange that it continues.

        A model can spell text with other tokens than the tokenizer would choose. Keeping its own lets
        the engine reuse its cache, and the learner compute a conversation once.
        """
        continued = [known for known in earlier if text.startswith(known.text)]
        if not continued:
            # A template writes BOS itself, so the tokenizer must not add a second one.
            return Rendered(text, self._ids(text, special=not self.tokenizer.chat_template))
        known = max(continued, key=lambda known: len(known.text))
        return Rendered(text, known.ids + self._continuation(known.ids[-1], text[len(known.text) :]))

    def _continuation(self, last: int, text: str) -> list[int]:
        if last in self._added:
            # Some tokenizers put a space before the start of a text, but not after a special token.
            ids = self._ids(self.decode([last]) + text)
            if ids[:1] == [last]:
                return ids[1:]
        return self._ids(text)

    def _ids(self, text: str, special: bool = False) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=special, verbose=False)

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def reply_text(self, ids: list[int], stop: Iterable[str] = ()) -> str:
        """What was sampled, up to the token or string that stopped it."""
        text = self.decode(ids[:-1] if ids and ids[-1] in self.stop_ids else ids)
        return text[: min((text.index(string) for string in stop if string in text), default=len(text))]
