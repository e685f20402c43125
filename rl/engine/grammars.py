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

_CACHED_GRAMMARS = 64


class Grammars:
    """Compiles the grammars of one model's requests. Nothing is loaded until a request has one."""

    def __init__(self, model: ModelFiles) -> None:
        self._model = model
        self._compiled = functools.lru_cache(_CACHED_GRAMMARS)(self._compile)

    @functools.cached_property
    def vocabulary(self) -> "LLTokenizer":
        from rl.models.grammar import grammar_vocabulary

        tokenizer = self._model.tokenizer()
        logits = self._model.config().get_text_config().vocab_size
        return grammar_vocabulary(tokenizer, self._model.stop_ids(tokenizer), logits)

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher

        return LLMatcher(self.vocabulary, grammar)

    def matcher(self, request: Request) -> "LLMatcher":
        """It has read what another engine had sampled of the reply."""
        assert request.sampling.grammar is not None
        matcher = self._compiled(request.sampling.grammar).deep_copy()
        advance(matcher, request.context[len(request.context) - request.sampled :])
        return matcher


def advance(matcher: "LLMatcher", ids: Iterable[int]) -> None:
    for token in ids:
        if not matcher.is_stopped():  # After that comes only the end of the turn, which is no part of the grammar.
            matcher.consume_token(token)


def only_allowed(logits: Tensor, matcher: "LLMatcher") -> Tensor:
    """`logits`, with minus infinity for each token that cannot come next."""
    bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), count=len(logits), bitorder="little")
    return logits.masked_fill(torch.from_numpy(bits == 0).to(logits.device), -torch.inf)
