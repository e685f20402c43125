"""What runs inside each of vLLM's workers: loading a decoder without its tower, updating weights and reading routes."""

import functools
import logging
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import replace, set_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import SKIP_TENSORS
from vllm.platforms import current_platform

from rl.core.errors import RunError, TransferFault
from rl.engine.vllm_backend import DECODER_FORMAT
from rl.engine.vllm_cpu import allow_small_blocks, keep_plain_experts, truncate_without_sorting
from rl.engine.vllm_routes import RouteCache
from rl.models.families import Family, family_of
from rl.models.files import ModelFiles
from rl.models.loading import stored_nesting
from rl.models.towers import decoder_config
from rl.weights.layout import Source
from rl.weights.naming import published_form, skeleton
from rl.weights.stored import merged_with_stored

if TYPE_CHECKING:
    from rl.config.learner import LoraConfig

# vLLM warns of rotary tables and tied heads, which have no weights of their own. A real gap raises an error below.
logging.getLogger("vllm.model_executor.model_loader.reload.layerwise").addFilter(
    lambda record: "Failed to load weights" not in str(record.msg)
)
if current_platform.is_cpu():  # Here, because every worker imports this module before it builds its cache.
    allow_small_blocks()
    keep_plain_experts()
    truncate_without_sorting()


@register_model_loader(DECODER_FORMAT)
class DecoderAlone(DefaultModelLoader):
    """Reads a checkpoint that has a tower as if it held only the text decoder."""

    def __init__(self, load_config: Any) -> None:
        super().__init__(replace(load_config, load_format="safetensors"))

    def get_all_weights(self, model_config: Any, model: Any) -> Generator[tuple[str, Tensor], None, None]:
        nesting = stored_nesting(ModelFiles(model_config.model, as_stored=True))
        for name, tensor in super().get_all_weights(model_config, model):
            if inner := nesting.inner(name):
                yield inner, tensor


class WeightLoader:
    """vLLM mixes this into its worker class."""

    model_runner: Any
    vllm_config: Any

    @functools.cached_property
    def _skeleton(self) -> Any:
        return skeleton(decoder_config(ModelFiles(self.vllm_config.model_config.model)))

    @functools.cached_property
    def _family(self) -> Family:
        return family_of(self._skeleton.config)

    def record_routes(self) -> None:
        self._routes = RouteCache(self.model_runner)

    def read_routes(self, spans: list[tuple[str, int, int]]) -> list[np.ndarray]:
        """For each request, first position and end. All workers have the same, so only the first answers."""
        return [self._routes.read(*span) for span in spans] if get_tensor_model_parallel_rank() == 0 else []

    def _new_tensors(self, source: Source, lora: "LoraConfig | None") -> Iterator[tuple[str, Tensor]]:
        tensors = source.tensors(get_tensor_model_parallel_rank())
        if lora:
            files, adapted = ModelFiles(self.vllm_config.model_config.model), skeleton(self._skeleton.config, lora)
            tensors = merged_with_stored(files, adapted, tensors, self.model_runner.device)
        else:
            tensors = published_form(self._skeleton, tensors)
        for name, tensor in tensors:
            yield from self._family.for_vllm_reload(name, tensor)

    @torch.no_grad()
    def load_new_weights(self, source: Source, lora: "LoraConfig | None" = None) -> tuple[str, bool] | None:
        """With `lora`, the source is an adapter, to be merged into the model's stored weights.

        Returns the arguments of a `TransferFault`. vLLM takes any exception, even a returned one, for a failure.
        """
        model, loaded, fault = self.model_runner.get_model(), None, None
        expected = {name for name, _ in model.named_parameters()}
        SKIP_TENSORS.update(self._family.vllm_copies_directly)  # Those keep their storage during the reload.
        with set_current_vllm_config(self.vllm_config):
            # Kernels keep weights in packed forms, which this pair of calls undoes and redoes.
            initialize_layerwise_reload(model)
            # That leaves out the scales which quantisation derives from the weights.
            expected &= {name for name, _ in model.named_parameters()}
            try:
                loaded = model.load_weights(self._new_tensors(source, lora))
            except TransferFault as error:
                fault = error.cause, error.lasting
            dropped = _never_reached(model)
            finalize_layerwise_reload(model, self.vllm_config.model_config)
            self._repack(model)
        if loaded is not None and (missed := sorted(expected - (set(loaded) - dropped))):
            raise RunError(
                f"vLLM took no new weights for {len(missed)} tensors, such as {missed[0]}.\n"
                "Set rollout.backend=transformers, or train with learner.lora."
            )
        return fault

    def _repack(self, model: Any) -> None:
        """Two packed forms are left out of vLLM's reload, without an error."""
        tied = self.vllm_config.model_config.hf_text_config.tie_word_embeddings
        for module in model.modules():
            method = getattr(module, "quant_method", None)
            if method and tied and isinstance(module, ParallelLMHead):  # It gets no tensor of its own.
                method.process_weights_after_loading(module)
            if current_platform.is_cpu() and (kernel := getattr(method, "moe_kernel", None)):
                kernel.fused_experts.process_weights_after_loading(module)


def _never_reached(model: Any) -> set[str]:
    """The parameters, before a reload is finalised, that no weight loader was called for.

    Some models copy into them directly, and report them as loaded. They have no storage then, so the old values return.
    """
    names = set()
    for prefix, module in model.named_modules():
        reached = {name for name, _ in get_layerwise_info(module).loaded_weights}
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.is_meta and name not in reached:
                names.add(f"{prefix}.{name}")
    return names
