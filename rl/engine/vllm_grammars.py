"""Our grammars as the backend of vLLM's structured outputs, which masks the logits.

vLLM's own backends need its tokenizer, know one end of a turn, and cannot take up a reply that another engine began.
"""

from typing import Any

from rl.engine.grammars import Grammars
from rl.engine.protocol import Request


class GrammarBackend:
    """What vLLM's `StructuredOutputManager` calls."""

    def __init__(self, grammars: Grammars, manager: Any) -> None:
        self._grammars = grammars
        self._added: dict[str, Request] = {}
        manager.backend = self
        manager._use_async_grammar_compilation = False  # Its threads exist only with a tokenizer.

    def constrain(self, parameters: Any, request: Request) -> None:
        """For `SamplingParams` that vLLM has checked already, since that check would ask for its tokenizer."""
        from vllm.sampling_params import StructuredOutputsParams

        self._added[request.id] = request
        parameters.structured_outputs = StructuredOutputsParams(grammar=request.id)

    def compile_grammar(self, kind: Any, request_id: str, stop_token_ids: Any = None) -> Any:
        from vllm.v1.structured_output.backend_guidance import GuidanceGrammar

        vocabulary = self._grammars.vocabulary
        return GuidanceGrammar(self._grammars.matcher(self._added.pop(request_id)), vocabulary, vocabulary.vocab_size)

    def allocate_token_bitmask(self, sequences: int) -> Any:
        from llguidance.torch import allocate_token_bitmask

        return allocate_token_bitmask(sequences, self._grammars.vocabulary.vocab_size)

    def destroy(self) -> None:
        """It holds nothing that needs closing."""
