"""The defaults, which suit most models."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from rl.models.files import heads_of

if TYPE_CHECKING:
    from torch import Tensor


class Obstacle(NamedTuple):
    """Why vLLM cannot run a model, and what would let it."""

    cause: str
    remedy: str


class Family:
    """What the learner and the engines must know of an architecture, beyond what transformers does for them.

    The defaults read the fields that several unrelated families share, with one meaning. A field of one family, or one
    whose meaning varies, is read in that family's module.
    """

    vllm_has_lora = True
    """Whether vLLM can apply an adapter to it."""
    vllm_copies_directly: frozenset[str] = frozenset()
    """The last parts of the names of parameters that vLLM writes to without a weight loader."""

    def __init__(self, config: Any) -> None:
        self.config = config

    @property
    def logit_scale(self) -> float:
        """The factor on the output layer's products. The learner computes logits itself, so it must apply this too."""
        return 1.0

    @property
    def logit_cap(self) -> float | None:
        """After that factor, logits become `cap * tanh(logits / cap)`."""
        return getattr(self.config, "final_logit_softcapping", None)

    @property
    def attention_scale(self) -> float:
        """The factor on attention scores, for trials of kernels. A real pass gets it from the model's own layers."""
        _, _, head_size = heads_of(self.config)
        return getattr(self.config, "query_pre_attn_scalar", head_size) ** -0.5

    @property
    def attention_cap(self) -> float | None:
        """Like `logit_cap`, on attention scores. Flash attention and transformers' default kernel leave it out."""
        return getattr(self.config, "attn_logit_softcapping", None)

    def causal_config(self) -> Any:
        """For a decoder that transformers runs only beside a tower: a causal language model that is equal on text."""
        return self.config

    @property
    def vllm_arguments(self) -> dict[str, Any]:
        """What vLLM must be told so that it computes what transformers does."""
        return {}

    @property
    def vllm_needs_merged_adapter(self) -> bool:
        """Whether vLLM would pass over part of an adapter. Latent attention decodes with a copy of `kv_b_proj`."""
        return bool(getattr(self.config, "kv_lora_rank", None))

    def before_vllm_starts(self) -> None:
        """Runs in the engine's process, once vLLM is imported."""

    def vllm_obstacle(self, device: str, dtype: str) -> Obstacle | None:
        """Why vLLM cannot run it on this device in this dtype."""
        return None

    def for_vllm_reload(self, name: str, tensor: "Tensor") -> Iterator[tuple[str, "Tensor"]]:
        """One tensor of a checkpoint, in the form that a running vLLM takes it in."""
        yield name, tensor

    def for_vllm_adapter(self, name: str, tensor: "Tensor") -> "Tensor":
        """One tensor of an adapter, as it fits the weights that vLLM holds."""
        return tensor
