"""The part of a weight update that runs inside each of vLLM's workers."""

import functools
import logging
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload
from vllm.platforms import current_platform

from rl.core.errors import RunError, TransferFault
from rl.engine.vllm_cpu import allow_small_blocks
from rl.models.files import ModelFiles
from rl.weights.layout import Source
from rl.weights.naming import published_form, skeleton

# vLLM warns of rotary tables and tied heads, which have no weights of their own. A real gap raises an error below.
logging.getLogger("vllm.model_executor.model_loader.reload.layerwise").addFilter(
    lambda record: "Failed to load weights" not in str(record.msg)
)
if current_platform.is_cpu():  # Here, because every worker imports this module before it builds its cache.
    allow_small_blocks()


class WeightLoader:
    """vLLM mixes this into its worker class."""

    model_runner: Any
    vllm_config: Any

    @functools.cached_property
    def _skeleton(self) -> Any:
        return skeleton(ModelFiles(self.vllm_config.model_config.model).config())

    @torch.no_grad()
    def load_new_weights(self, source: Source) -> tuple[str, bool] | None:
        """Returns the arguments of a `TransferFault`. vLLM takes any exception, even a returned one, for a failure."""
        model, loaded, fault = self.model_runner.get_model(), None, None
        expected = {name for name, _ in model.named_parameters()}
        with set_current_vllm_config(self.vllm_config):
            # Kernels keep weights in packed forms, which this pair of calls undoes and redoes.
            initialize_layerwise_reload(model)
            # That leaves out the scales which quantisation derives from the weights.
            expected &= {name for name, _ in model.named_parameters()}
            try:
                tensors = source.tensors(get_tensor_model_parallel_rank())
                loaded = model.load_weights(published_form(self._skeleton, tensors))
            except TransferFault as error:
                fault = error.cause, error.lasting
            finalize_layerwise_reload(model, self.vllm_config.model_config)
            # Two packed forms are left out of that, without an error.
            tied = self.vllm_config.model_config.hf_text_config.tie_word_embeddings
            for module in model.modules():
                method = getattr(module, "quant_method", None)
                if method and tied and isinstance(module, ParallelLMHead):  # It gets no tensor of its own.
                    method.process_weights_after_loading(module)
                if current_platform.is_cpu() and (kernel := getattr(method, "moe_kernel", None)):
                    kernel.fused_experts.process_weights_after_loading(module)
        if loaded is not None and (missed := sorted(expected - set(loaded))):
            raise RunError(f"vLLM found no new weights for {len(missed)} tensors, such as {missed[0]}.")
        return fault
