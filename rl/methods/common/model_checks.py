"""Whether a model can be trained as the recipe asks, from its configuration alone."""

from rl.config.recipe import Recipe
from rl.core.errors import UserError
from rl.models.families import family_of
from rl.models.files import ModelFiles, is_classifier
from rl.models.routers import Routers
from rl.models.towers import decoder_obstacle, has_tower
from rl.weights.adapters import adapts_experts
from rl.weights.naming import skeleton

_DEFAULT_MAX_SEQ_LEN = 4096


def require_trainable(model: ModelFiles) -> None:
    model.require_plain_weights()
    config = model.config()
    if is_classifier(config):
        raise UserError(f"model: {model.name} is a classifier.\nPut it under `frozen`, for the grader reward_model.")
    if config.is_encoder_decoder:
        raise UserError(
            f"model: {model.name} is a {config.model_type} model, but only text decoders can be trained.\n"
            "Use a text-only causal language model."
        )
    if has_tower(config) and (obstacle := decoder_obstacle(config)):
        raise UserError(
            f"model: {model.name} is a {config.model_type} model, of which only a text decoder could be trained, "
            f"but {obstacle}.\nUse another architecture."
        )


def max_seq_len_of(model: ModelFiles, given: int | None, reply: int) -> int:
    limit = getattr(model.config().get_text_config(), "max_position_embeddings", None) or 1 << 30
    length = given or min(limit, max(_DEFAULT_MAX_SEQ_LEN, reply + _DEFAULT_MAX_SEQ_LEN // 2))
    if length > limit:
        raise UserError(f"rollout.max_seq_len is {length}, but the model has {limit} positions.\nLower it.")
    return length


def require_room_for_prompt(reply: int, max_seq_len: int) -> None:
    if reply >= max_seq_len:
        raise UserError(
            f"max_new_tokens is {reply}, which leaves no room for a prompt in sequences of {max_seq_len} tokens.\n"
            "Lower it, or raise rollout.max_seq_len as far as the model allows."
        )


def require_replayable(model: ModelFiles, recipe: Recipe) -> None:
    if not recipe.learner.replay_routing:
        return
    Routers.of(model.config())  # It refuses dense models, and routers that cannot be steered.
    if recipe.device != "cpu" and recipe.rollout.vllm.get("enable_prefix_caching") is False:
        raise UserError(
            "learner.replay_routing: on GPUs, vLLM records its choice of experts only with its prefix cache.\n"
            "Remove rollout.vllm.enable_prefix_caching, or set device=cpu."
        )


def require_lora(model: ModelFiles, recipe: Recipe) -> None:
    if recipe.learner.lora:
        skeleton(model.config(), recipe.learner.lora)  # It refuses unknown targets.
        may_use_vllm = recipe.rollout.backend == "vllm" or (recipe.rollout.backend == "auto" and not recipe.is_local)
        if not (recipe.envs and may_use_vllm) or family_of(model.config()).vllm_has_lora:
            return
        if not adapts_experts(skeleton(model.config()), recipe.learner.lora):  # Such an adapter is merged.
            raise UserError(
                f"learner.lora: vLLM has no adapters for {model.config().model_type}.\n"
                "Set rollout.backend=transformers."
            )
