"""A transformers model, run over prefix trees, giving a log-probability for each target."""

import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from rl.core.errors import UserError
from rl.core.sequences import Path
from rl.learner import attention
from rl.learner.head import Head
from rl.learner.tree import Tree, build_tree

log = logging.getLogger(__name__)


class Backbone(nn.Module):
    """A model's layers, without its head. Uses plain padded sequences where a tree would be wrong."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.config = model.config.get_text_config()
        self.shares_prefixes = False
        self._native = "eager" if getattr(self.config, "attn_logit_softcapping", None) else None
        self._native = self._native or model.config._attn_implementation

    def use_trees(self, share: bool) -> None:
        self.shares_prefixes = share
        self.model.set_attn_implementation(attention.NAME if share else self._native)

    def forward(self, tree: Tree) -> Tensor:
        """The last hidden state of each node."""
        device = self.model.get_input_embeddings().weight.device
        if not self.shares_prefixes:
            # Padding comes last, so no causal layer lets it reach a real token, recurrent ones included.
            lengths = np.diff(np.flatnonzero(tree.positions == 0), append=len(tree)).tolist()
            ids = pad_sequence(list(torch.from_numpy(tree.ids).split(lengths)), batch_first=True).to(device)
            hidden = self.model.base_model(input_ids=ids, use_cache=False).last_hidden_state
            return hidden[torch.arange(ids.shape[1], device=device) < torch.tensor(lengths, device=device)[:, None]]
        width = getattr(self.config, "head_dim", None) or self.config.hidden_size // self.config.num_attention_heads
        nodes = attention.TreeAttention(tree, device, width)
        output = self.model.base_model(
            input_ids=nodes.ids[None], position_ids=nodes.positions[None], use_cache=False, tree=nodes
        )
        if not nodes.windows or (self._has_windows() and nodes.windows == {None}):
            raise NotImplementedError("its layers do not pass their attention, or its window, to transformers")
        return output.last_hidden_state[0]

    def _has_windows(self) -> bool:
        kinds = getattr(self.config, "layer_types", None)
        return "sliding_attention" in kinds if kinds else bool(getattr(self.config, "sliding_window", None))

    def tree_obstacle(self) -> str | None:
        """What in the architecture rules a tree out, as far as its configuration tells."""
        kinds = set(getattr(self.config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
        if kinds or getattr(self.model, "_is_stateful", False):
            return f"it has {', '.join(sorted(kinds)) or 'recurrent'} layers"
        if not self.model._supports_attention_backend:
            return "it has its own attention code"
        return None


class Scorer(nn.Module):
    """The module that the learner trains. It stays in evaluation mode, so dropout is off."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.policy = Backbone(model)
        self.head = Head(model)
        self.eval()

    def forward(self, paths: list[Path], temperature: float = 1.0) -> dict[str, Tensor]:
        """`logprobs` and `entropy` for every target, in order, and the number of `nodes` computed."""
        tree = build_tree(paths, self.policy.shares_prefixes)
        hidden = self.policy(tree)
        predictors, rows = (
            torch.from_numpy(a).to(hidden.device) for a in np.unique(tree.predictors, return_inverse=True)
        )
        targets = torch.from_numpy(tree.targets).to(hidden.device)
        logprobs, entropy = self.head(hidden[predictors], rows, targets, temperature)
        return {"logprobs": logprobs, "entropy": entropy, "nodes": torch.tensor(len(tree))}

    @torch.no_grad()
    def choose_attention(self) -> str | None:
        """Turns trees on if they reproduce the model's own output. If not, returns the reason."""
        model, device = self.policy.model, self.head.weight.device
        ids = np.random.default_rng(0).integers(self.policy.config.vocab_size, size=(3, 16), dtype=np.int32)
        ids[1, :6] = ids[0, :6]
        paths = [Path(row, np.arange(1, len(row))) for row in ids]
        self.policy.use_trees(False)
        batch = torch.from_numpy(ids).long().to(device)
        logits = model(input_ids=batch, use_cache=False).logits[:, :-1].float()
        expected = logits.log_softmax(dim=2).gather(2, batch[:, 1:, None]).flatten()
        tolerance = 1e-3 if self.head.weight.dtype == torch.float32 else 0.15

        def agrees() -> bool:
            gap = (self(paths)["logprobs"] - expected).abs().mean()
            if torch.distributed.is_initialized():  # Every rank must make the same choice.
                torch.distributed.all_reduce(gap, torch.distributed.ReduceOp.MAX)
            return bool(gap < tolerance)

        if (obstacle := self.policy.tree_obstacle()) is None:
            self.policy.use_trees(True)
            try:
                obstacle = None if agrees() else "a tree gave other log-probabilities than plain sequences"
            except NotImplementedError as error:
                obstacle = str(error)
        if obstacle:
            log.warning("Using plain sequences instead of prefix trees: %s.", obstacle)
            self.policy.use_trees(False)
            if not agrees():
                raise UserError(
                    f"model: {type(model).__name__} changes its logits in a way that the learner does not "
                    "reproduce, so gradients would be wrong.\nUse another architecture."
                )
        return obstacle
