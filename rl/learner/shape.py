"""How large a model is, and how it is made up, from its configuration alone."""

import copy
import functools
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from rl.learner.backbone import Backbone
from rl.models.files import heads_of, is_classifier
from rl.models.towers import decoder_obstacle, text_config
from rl.weights.naming import skeleton

if TYPE_CHECKING:
    from rl.config.learner import LoraConfig

_MOST_RECENT = 32
_WITHOUT_CACHE = {"linear_attention", "conv", "mamba", "mlp", "moe"}  # Kinds in a configuration's `layer_types`.


def first_field(config: Any, *names: str) -> int:
    """A size that families name differently, or 0. Where it differs between layers, the largest."""
    for name in names:
        layers = config.per_layer_config if config.is_heterogeneous else [config]
        values = [getattr(layer, name, None) for layer in layers]
        sizes = [max(value, default=0) if isinstance(value, list) else value or 0 for value in values]
        if max(sizes) > 0:
            return max(sizes)
    return 0


def inner_size(config: Any) -> int:
    """The width inside a dense feed-forward layer."""
    return first_field(config, "intermediate_size") or 4 * config.hidden_size


def expert_count(config: Any) -> int:
    """Routed experts in a layer. A dense model has 0."""
    count = first_field(config, "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
    return count if count > 1 and getattr(config, "enable_moe_block", True) else 0


def active_experts(config: Any) -> int:
    """How many experts each token goes to."""
    return first_field(config, "num_experts_per_tok", "top_k_experts", "moe_k") if expert_count(config) else 0


@dataclass(frozen=True)
class Parameters:
    """Counts of parameters. Those of routed experts are apart, since expert parallelism divides only them."""

    dense: int = 0
    experts: int = 0

    def __add__(self, other: "Parameters") -> "Parameters":
        return Parameters(self.dense + other.dense, self.experts + other.experts)

    @property
    def total(self) -> int:
        return self.dense + self.experts

    def on_rank(self, expert_parallel: int) -> float:
        """What a rank computes with, before ZeRO divides anything."""
        return self.dense + self.experts / expert_parallel


@dataclass(frozen=True)
class ModelShape:
    """The sizes that memory and speed depend on."""

    config: Any = field(compare=False, repr=False)
    """That of the text decoder."""
    skeleton: Any = field(compare=False, repr=False)
    """The model without storage. It is shared, so it must not be changed."""
    parameters: Parameters
    """With the adapter, if there is one."""
    trained: Parameters
    largest_layer: Parameters
    embeddings: int
    """Parameters outside the layers: the embedding, and the head unless it is tied."""
    layers: int
    hidden: int
    inner: int
    vocabulary: int
    heads: int
    key_heads: int
    head_size: int
    caching_layers: int
    """Those with a KV cache. A recurrent layer's state does not grow with the context."""
    latent_size: int
    """With latent attention, what is cached for a token in place of its keys and values."""
    experts: int
    active_experts: int

    @classmethod
    def of(cls, config: Any, lora: "LoraConfig | None" = None) -> "ModelShape":
        key = config.to_json_string(use_diff=False), lora.model_dump_json() if lora else None
        if key not in _recent:
            _recent[key] = cls._counted(config, lora)
            if len(_recent) > _MOST_RECENT:
                del _recent[next(iter(_recent))]
        return _recent[key]

    @classmethod
    def _counted(cls, config: Any, lora: "LoraConfig | None") -> "ModelShape":
        model = _empty_model(config, lora)
        config = text_config(config).get_text_config()
        experts = expert_count(config)
        counts = {name: _count(name, parameter, experts) for name, parameter in model.named_parameters()}
        trained = [counts[name] for name, parameter in model.named_parameters() if parameter.requires_grad]
        by_layer: dict[str, Parameters] = {}
        for name, count in counts.items():
            layer = next(filter(str.isdigit, name.split(".")), "")
            by_layer[layer] = by_layer.get(layer, Parameters()) + count
        embeddings = by_layer.pop("", Parameters()).total

        kinds = Counter(getattr(config, "layer_types", None) or ())
        heads, key_heads, head_size = heads_of(config)
        latent = first_field(config, "kv_lora_rank")
        return cls(
            config,
            model,
            parameters=sum(counts.values(), Parameters()),
            trained=sum(trained, Parameters()),
            largest_layer=max(by_layer.values(), key=lambda count: count.total, default=Parameters()),
            embeddings=embeddings,
            layers=config.num_hidden_layers,
            hidden=config.hidden_size,
            inner=inner_size(config),
            vocabulary=config.vocab_size,
            heads=heads,
            key_heads=key_heads,
            head_size=head_size,
            caching_layers=config.num_hidden_layers - sum(kinds[kind] for kind in _WITHOUT_CACHE),
            latent_size=latent and latent + first_field(config, "qk_rope_head_dim"),
            experts=experts,
            active_experts=active_experts(config),
        )

    @functools.cached_property
    def splitting_obstacle(self) -> str | None:
        """Why no sequence can be split over ranks, as far as can be told without running the model."""
        backbone = Backbone(skeleton(copy.deepcopy(self.config)))  # It changes the model that it is given.
        if backbone.mixers:
            return "it has recurrent layers, which must see a whole sequence"
        return backbone.tree_obstacle()

    @property
    def active_parameters(self) -> float:
        """Those that one token passes through."""
        share = self.active_experts / self.experts if self.experts else 0
        return self.parameters.dense + self.parameters.experts * share


_recent: dict[tuple[str, str | None], ModelShape] = {}
"""A check asks for the same few shapes many times, and building a large model's skeleton takes a second."""


def _empty_model(config: Any, lora: "LoraConfig | None") -> Any:
    from transformers import AutoModel

    if is_classifier(config) or decoder_obstacle(config):
        with torch.device("meta"):  # A frozen model need not be a causal language model.
            return AutoModel.from_config(config)
    return skeleton(config, lora)


def _count(name: str, parameter: torch.Tensor, experts: int) -> Parameters:
    is_stacked = parameter.dim() == 3 and parameter.shape[0] == experts
    if experts and (is_stacked or "experts" in name.split(".")):
        return Parameters(experts=parameter.numel())
    return Parameters(dense=parameter.numel())
