"""Which tokens a grammar allows next. Both backends use llguidance, so they allow the same."""

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from rl.engine.protocol import Request
from rl.models.files import ModelFiles

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class Grammars:
    """Compiles the grammars of one model's requests. Nothing is loaded until a request has one."""

    def __init__(self, model: ModelFiles) -> None:
        self._model = model

    @functools.cached_property
    def logits(self) -> int:
        """How many the model gives. Its tokenizer may have more tokens, or fewer."""
        return self._model.config().get_text_config().vocab_size

    @functools.cached_property
    def vocabulary(self) -> "LLTokenizer":
        from rl.models.grammar import grammar_vocabulary

        tokenizer = self._model.tokenizer()
        return grammar_vocabulary(tokenizer, self._model.stop_ids(tokenizer), self.logits)

    def matcher(self, request: Request) -> "LLMatcher":
        """It has read what another engine had sampled of the reply."""
        from llguidance import LLMatcher

        assert request.sampling.grammar is not None
        # Compiled for each request. Copies would share a lexer, so one that passed its limits would spoil them all.
        matcher = LLMatcher(self.vocabulary, request.sampling.grammar, log_level=0)
        advance(matcher, request.context[len(request.context) - request.sampled :])
        return matcher


def advance(matcher: "LLMatcher", ids: Iterable[int]) -> None:
    for token in ids:
        if not matcher.is_stopped():  # After that comes only the end of the turn, which is no part of the grammar.
            matcher.consume_token(token)


def fault_of(matcher: "LLMatcher | None") -> str | None:
    """A grammar can pass llguidance's limits in the middle of a reply. It then allows only the end of the turn."""
    return matcher.get_error().partition("\n")[0][:300] if matcher and matcher.is_error() else None


def only_allowed(logits: Tensor, matcher: "LLMatcher") -> Tensor:
    """`logits`, with minus infinity for each token that cannot come next."""
    bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), count=len(logits), bitorder="little")
    return logits.masked_fill(torch.from_numpy(bits == 0).to(logits.device), -torch.inf)
