"""The defaults, which suit most models."""

from typing import Any

from rl.models.files import heads_of


class Family:
    """What the learner and the engines must know of an architecture, beyond what transformers does for them.

    The defaults read the fields that several unrelated families share, with one meaning. A field of one family, or one
    whose meaning varies, is read in that family's module.
    """

    vllm_has_lora = True
    """Whether vLLM can apply an adapter to it."""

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
