"""Settings that go to vLLM or DeepSpeed unchanged, less those that would break a guarantee."""

from collections.abc import Mapping
from typing import Any

from rl.config.section import UNSUPPORTED, BadKey

_MISMATCH = "the engine's log-probabilities would no longer be the learner's. Remove it."
_STEP = "the learner divides and accumulates batches itself. Use learner.micro_batch_tokens."

_VLLM = {
    "model": "set `model` at the top of the recipe.",
    "dtype": "set `dtype` at the top of the recipe.",
    "seed": "set `seed` at the top of the recipe.",
    "max_model_len": "set rollout.max_seq_len.",
    "tensor_parallel_size": "set rollout.tensor_parallel.",
    "data_parallel_size": "set rollout.engines.",
    "enable_lora": "set learner.lora.",
    "quantization": "set rollout.quantization.",
    "worker_extension_cls": "weight updates need it. Remove it.",
    **dict.fromkeys(
        ("logprobs_mode", "generation_config", "override_generation_config", "logits_processors", "hf_overrides"),
        _MISMATCH,
    ),
    "return_sampling_mask": "the kept tokens are recorded without it. Set rollout.top_p or rollout.top_k.",
    "enable_expert_parallel": "set rollout.tensor_parallel. learner.expert_parallel divides the learner's experts.",
    **dict.fromkeys(("pipeline_parallel_size", "speculative_config"), UNSUPPORTED),
}
_DEEPSPEED = {
    **dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), _STEP),
    **dict.fromkeys(("optimizer", "scheduler"), "set learner.lr, learner.betas and learner.weight_decay."),
    **dict.fromkeys(("fp16", "bf16.enabled", "torch_autocast"), "set `dtype` at the top of the recipe."),
    **dict.fromkeys(("pipeline", "tensor_parallel"), UNSUPPORTED),
    "sequence_parallel_size": "set learner.sequence_parallel.",
    "expert_parallel": "set learner.expert_parallel.",
    "gradient_clipping": "set learner.max_grad_norm.",
    "zero_optimization.stage": "set learner.zero_stage.",
}


def check_vllm(settings: dict[str, Any]) -> dict[str, Any]:
    return _refuse(settings, _VLLM)


def check_deepspeed(settings: dict[str, Any]) -> dict[str, Any]:
    return _refuse(settings, _DEEPSPEED)


def _refuse(settings: dict[str, Any], reserved: Mapping[str, str], prefix: str = "") -> dict[str, Any]:
    for key, value in settings.items():
        if prefix + key in reserved:
            raise BadKey(prefix + key, f"this cannot be passed through: {reserved[prefix + key]}")
        if isinstance(value, dict):
            _refuse(value, reserved, f"{prefix}{key}.")
    return settings
