"""Recording routes in the workers of vLLM's older model runner, which has no `enable_return_routed_experts`."""

from typing import Any

import numpy as np
from vllm.model_executor.layers.fused_moe.routed_experts_capturer import (
    RoutedExpertsCapturer,
    bind_routed_experts_capturer,
)
from vllm.v1.kv_cache_interface import FullAttentionSpec, UniformTypeKVCacheSpecs

from rl.core.errors import RunError


class RouteCache:
    """Keeps each token's experts at the place that its keys and values have in the KV cache.

    Whatever a request reads from that cache then has the routes that computed it, whether it came from a cached
    prefix, an earlier chunk of the prompt or a second pass after preemption.
    """

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        config, cache = runner.vllm_config, runner.kv_cache_config
        self._capturer = RoutedExpertsCapturer(config.scheduler_config.max_num_batched_tokens, config)
        bind_routed_experts_capturer(runner.get_model(), self._capturer)
        self._group = _full_attention_group(cache.kv_cache_groups)
        block_size = cache.kv_cache_groups[self._group].kv_cache_spec.block_size
        self._blocks = np.zeros(
            (cache.num_blocks, block_size, *self._capturer.shape_per_token), self._capturer.output_dtype_name
        )
        self._slots = self._blocks.reshape(-1, *self._capturer.shape_per_token)
        self._execute_model, runner.execute_model = runner.execute_model, self._execute_and_record

    def _execute_and_record(self, scheduled: Any, *arguments: Any, **named: Any) -> Any:
        for copy in scheduled.kv_cache_block_copies or ():  # For a prefix that ends inside a block.
            self._blocks[copy.dst_block_id] = self._blocks[copy.src_block_id]
        output = self._execute_model(scheduled, *arguments, **named)
        if tokens := scheduled.total_num_scheduled_tokens:
            slots = self._runner.input_batch.block_table[self._group].slot_mapping.gpu[:tokens]
            self._slots[slots.cpu().numpy()] = self._capturer.snapshot_routing_data(tokens).cpu().numpy()
        return output

    def read(self, request: str, start: int, end: int) -> np.ndarray:
        """For positions of a request that was in the last step: [positions, all layers, top_k]."""
        batch = self._runner.input_batch
        table = batch.block_table[self._group]
        blocks = table.get_numpy_array()[batch.req_id_to_index[request]]
        numbers, offsets = np.divmod(np.arange(start, end), table.block_size)
        return self._slots[blocks[numbers].astype(np.int64) * table.block_size + offsets]


def _full_attention_group(groups: list[Any]) -> int:
    """Layers with a window, or with a recurrent state, give up the places of earlier tokens."""
    for index, group in enumerate(groups):
        spec = group.kv_cache_spec
        specs = spec.kv_cache_specs.values() if isinstance(spec, UniformTypeKVCacheSpecs) else [spec]
        if all(isinstance(spec, FullAttentionSpec) for spec in specs):
            return index
    raise RunError(
        "learner.replay_routing: vLLM's older model runner can record routes only for a model with a layer of full "
        "attention.\nSet rollout.backend=transformers."
    )
