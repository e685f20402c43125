"""Whether a model can be divided among GPUs as the recipe asks, from its configuration alone."""

from collections.abc import Callable, Iterator
from typing import Any

from rl.config.recipe import Recipe
from rl.core.errors import UserError
from rl.learner.parallel.expert import check_expert_parallel
from rl.learner.shape import ModelShape, expert_count, first_field
from rl.methods.common.model_checks import require_replayable
from rl.models.files import ModelFiles, head_shapes, is_classifier

Obstacle = Callable[[int], str | None]
"""Why a model cannot be divided among that many GPUs."""

_LARGEST_SUGGESTED = 16
_VOCABULARY_PADDING = 64  # vLLM pads to a multiple of this, and then divides.
# Fields of a configuration that vLLM's layers divide evenly, or else assert.
_DIVIDED_BY_VLLM = {
    "linear_num_key_heads": "key heads of linear attention",
    "linear_num_value_heads": "value heads of linear attention",
    "num_heads": "heads",
    "mamba_n_heads": "Mamba heads",
    "mamba_num_heads": "Mamba heads",
}


def tensor_parallel_obstacle(config: Any, size: int) -> str | None:
    """Why vLLM would refuse to divide the model among `size` GPUs."""
    config = config.get_text_config()
    has_attention = first_field(config, "num_attention_heads")
    for heads, key_heads, _ in head_shapes(config) if has_attention else ():
        if heads % size:
            return f"it does not divide the model's {heads} attention heads"
        if key_heads % size and size % key_heads:  # With more GPUs than key heads, each head is repeated.
            return f"it neither divides the model's {key_heads} key heads, nor is a multiple of them"
    for what, count in _divided_sizes(config):
        if count % size:
            return f"it does not divide the model's {what}"
    if 0 < expert_count(config) < size:
        return f"the model has only {expert_count(config)} experts"
    return None


def _divided_sizes(config: Any) -> Iterator[tuple[str, int]]:
    for name, what in _DIVIDED_BY_VLLM.items():
        yield f"{first_field(config, name)} {what}", first_field(config, name)
    widths = ["intermediate_size", "n_inner"]
    if expert_count(config):
        widths = ["moe_intermediate_size", "shared_expert_intermediate_size", "intermediate_size_mlp"]
        # Many mixtures state a dense width that none of their layers has.
        has_dense_layers = first_field(config, "first_k_dense_replace") or getattr(config, "mlp_only_layers", None)
        if has_dense_layers or not first_field(config, "moe_intermediate_size"):
            widths.append("intermediate_size")
    for name in widths:
        yield f"{name} of {first_field(config, name):,}", first_field(config, name)
    padded = -(-config.vocab_size // _VOCABULARY_PADDING) * _VOCABULARY_PADDING
    yield f"padded vocabulary of {padded:,}", padded


def sequence_parallel_obstacle(shape: ModelShape, size: int) -> str | None:
    if size > 1 and shape.splitting_obstacle:
        return f"this {shape.config.model_type} model cannot be split over ranks: {shape.splitting_obstacle}"
    for heads, _, _ in head_shapes(shape.config):
        if heads % size:
            return f"it does not divide the model's {heads} attention heads"
    return None


def require_parallelism(model: ModelFiles, recipe: Recipe) -> None:
    """Refuses here what vLLM or the learner would refuse minutes later, once the weights have loaded."""
    config = model.config()
    require_replayable(model, recipe)
    if recipe.envs:
        _require_tensor_parallel("rollout", config, recipe.rollout.tensor_parallel)
    for name, frozen in recipe.local_models.items():
        if frozen.tensor_parallel > 1:
            _require_tensor_parallel(f"frozen.{name}", ModelFiles(frozen.model).config(), frozen.tensor_parallel)
    learner = recipe.learner
    if learner.sequence_parallel > 1 or learner.expert_parallel > 1:
        shape = ModelShape.of(config)
        require_sequence_parallel(shape, learner.sequence_parallel)
        check_expert_parallel(shape.skeleton, learner)


def require_sequence_parallel(shape: ModelShape, size: int, role: str = "") -> None:
    """`role` names a model that the learner holds beside the policy."""
    _require("learner.sequence_parallel", size, lambda n: sequence_parallel_obstacle(shape, n), role)


def _require_tensor_parallel(section: str, config: Any, size: int) -> None:
    if not is_classifier(config):  # vLLM does not run those.
        _require(f"{section}.tensor_parallel", size, lambda n: tensor_parallel_obstacle(config, n))


def _require(key: str, size: int, obstacle: Obstacle, role: str = "") -> None:
    cause = obstacle(size) if size > 1 else None
    if cause is None:
        return
    *smaller, largest = [str(n) for n in range(1, _LARGEST_SUGGESTED + 1) if n == 1 or not obstacle(n)]
    remedy = f"Use {', '.join(smaller)} or {largest}." if smaller else "Remove it."
    whose = f"for {role}, " if role else ""
    raise UserError(f"{key} is {size}, but {whose}{cause}.\n{remedy}")
