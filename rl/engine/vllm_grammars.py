"""Our grammars as the backend of vLLM's structured outputs, which masks the logits. Importing this imports vLLM.

vLLM's own backends need its tokenizer, know one end of a turn, and cannot take up a reply that another engine began.
"""

from typing import Any

import numpy as np
from llguidance import LLMatcher
from llguidance.torch import allocate_token_bitmask
from torch import Tensor
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.structured_output.backend_guidance import GuidanceGrammar

from rl.engine.grammars import Grammars, fault_of
from rl.engine.protocol import Request


class _Grammar(GuidanceGrammar):
    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        """Always true, or vLLM would end the request without a reason. `GrammarBackend.fault` reports it."""
        super().accept_tokens(request_id, tokens)
        return True

    def fill_bitmask(self, bitmask: Tensor, index: int) -> None:
        """llguidance's mask is as wide as the tokenizer, and vLLM's buffer on a GPU only as wide as the logits."""
        bitmask.numpy()[index] = np.frombuffer(self.ll_matcher.compute_bitmask(), np.int32, count=bitmask.shape[1])


class GrammarBackend:
    """What vLLM's `StructuredOutputManager` calls."""

    def __init__(self, grammars: Grammars, manager: Any) -> None:
        self._grammars = grammars
        self._matchers: dict[str, LLMatcher] = {}
        manager.backend = self
        manager._use_async_grammar_compilation = False  # Its threads exist only with a tokenizer.

    def constrain(self, parameters: Any, request: Request) -> None:
        """For `SamplingParams` that vLLM has checked already, since that check would ask for its tokenizer."""
        self._matchers[request.id] = self._grammars.matcher(request)
        parameters.structured_outputs = StructuredOutputsParams(grammar=request.id)

    def fault(self, request_id: str) -> str | None:
        return fault_of(self._matchers.get(request_id))

    def remove(self, request_id: str) -> None:
        self._matchers.pop(request_id, None)

    def compile_grammar(self, kind: Any, request_id: str, stop_token_ids: Any = None) -> _Grammar:
        return _Grammar(self._matchers[request_id], self._grammars.vocabulary, self._grammars.logits)

    def allocate_token_bitmask(self, sequences: int) -> Tensor:
        return allocate_token_bitmask(sequences, self._grammars.logits)

    def destroy(self) -> None:
        """It holds nothing that needs closing."""
