"""A transformers model, run over prefix trees, giving a log-probability for each target."""

import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl.core.errors import UserError
from rl.core.sequences import Path
from rl.learner.backbone import Backbone
from rl.learner.head import Head
from rl.learner.parallel.sequence import ALONE, RowShare, SequenceGroup
from rl.learner.transfer import to_device
from rl.learner.tree import Tree, build_tree

log = logging.getLogger(__name__)


class Critic(nn.Module):
    """A value for each node: from its own model if it has one, and otherwise from the policy's layers."""

    def __init__(self, policy: Any, own: Any = None, bias: bool = True) -> None:
        super().__init__()
        self.backbone = None if own is None else Backbone(own)
        source = policy if own is None else own
        self.head = nn.Linear(source.config.get_text_config().hidden_size, 1, bias=bias, dtype=source.dtype)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)


class Scorer(nn.Module):
    """The module that the learner trains. It stays in evaluation mode, so dropout is off."""

    def __init__(
        self, model: Any, critic: Critic | None = None, float32_head: bool = False, group: SequenceGroup = ALONE
    ) -> None:
        """The ranks of `group` must be called with the same paths, and each returns the whole result."""
        super().__init__()
        self.policy = Backbone(model)
        self.head = Head(model, float32_head)
        self.critic = critic
        self._group = group
        for backbone in self.backbones:
            backbone.group = group
        self.eval()

    @property
    def backbones(self) -> list[Backbone]:
        return [module for module in self.modules() if isinstance(module, Backbone)]

    def forward(
        self, paths: list[Path] | Tree, temperature: float = 1.0, entropy_gradient: bool = False
    ) -> dict[str, Tensor]:
        """`logprobs`, `entropy` and a critic's `values` for every target, in order."""
        tree = paths if isinstance(paths, Tree) else build_tree(paths, self.policy.shares_prefixes)
        hidden, predictions = self.policy(tree), tree.predictions
        pairs = to_device(predictions.of_target, hidden.device)
        rows = to_device(predictions.rows[predictions.of_target], hidden.device)
        share = RowShare(predictions, self._group)
        logprobs, entropy = self.head(hidden, share.predictions, temperature, entropy_gradient)
        outputs = {
            "logprobs": share.all_pairs(logprobs).index_select(0, pairs),
            "entropy": share.all_rows(entropy).index_select(0, rows),
        }
        if self.critic:
            states = self.critic.backbone(tree) if self.critic.backbone else hidden
            outputs["values"] = share.all_rows(self.critic.head(states).float().squeeze(1)).index_select(0, rows)
        return outputs

    def _use_trees(self, share: bool) -> None:
        for backbone in self.backbones:
            backbone.use_trees(share)

    @torch.no_grad()
    def choose_attention(self) -> str | None:
        """Turns trees on if they reproduce the model's own output. If not, returns the reason."""
        model, device = self.policy.model, self.head.weight.device
        ids = np.random.default_rng(0).integers(self.policy.config.vocab_size, size=(3, 16), dtype=np.int32)
        ids[1, :6] = ids[0, :6]
        paths = [Path(row, np.arange(1, len(row))) for row in ids]
        self._use_trees(False)
        batch = torch.from_numpy(ids).long().to(device)
        logits = model(input_ids=batch, use_cache=False).logits[:, :-1].float()
        expected = logits.log_softmax(dim=2).gather(2, batch[:, 1:, None]).flatten()
        tolerance = 1e-3 if self.head.weight.dtype == torch.float32 else 0.15

        def agrees() -> bool:
            gap = (self(paths)["logprobs"] - expected).abs().mean()
            if torch.distributed.is_initialized():  # Every rank must make the same choice.
                torch.distributed.all_reduce(gap, torch.distributed.ReduceOp.MAX)
            return bool(gap < tolerance)

        if (obstacle := next(filter(None, map(Backbone.tree_obstacle, self.backbones)), None)) is None:
            self._use_trees(True)
            try:
                obstacle = None if agrees() else "a tree gave other log-probabilities than plain sequences"
            except NotImplementedError as error:
                obstacle = str(error)
        if obstacle and self._group.size > 1:
            raise UserError(
                f"learner.sequence_parallel: {type(model).__name__} cannot be split over ranks, because {obstacle}.\n"
                "Set it to 1. For long contexts, use learner.activation_checkpointing."
            )
        if obstacle:
            log.warning("Using plain sequences instead of prefix trees: %s.", obstacle)
            self._use_trees(False)
            if not agrees():
                raise UserError(
                    f"model: {type(model).__name__} changes its logits in a way that the learner does not "
                    "reproduce, so gradients would be wrong.\nUse another architecture."
                )
        return obstacle
