"""One rank of the learner. All ranks are called alike, and each works on its share."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from rl.config.schema import LearnerConfig
from rl.core.model import ModelFiles
from rl.core.sequences import Sequence
from rl.learner import step, storage, zero
from rl.learner.packing import pack
from rl.learner.rendezvous import Rendezvous
from rl.learner.scorer import Scorer
from rl.weights.layout import Layout
from rl.weights.naming import layout_of, trained_parameters
from rl.weights.publisher import Publisher
from rl.weights.release import Part

_DEFAULT_MICRO_BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}


@dataclass(frozen=True)
class LearnerSpec:
    model: ModelFiles
    config: LearnerConfig
    device: str = "cpu"
    dtype: str = "float32"
    seed: int = 0


class LearnerRank:
    def __init__(self, host: str, secret: bytes) -> None:
        self._host = host
        self._publisher = Publisher(host, secret)
        self._part: Part | None = None
        self._updates = 0

    def open(self) -> Rendezvous:
        """Called on rank 0 alone."""
        return Rendezvous.open(self._host)

    def join(self, spec: LearnerSpec, at: Rendezvous, rank: int) -> None:
        self._rank, self._ranks = rank, spec.config.ranks
        at.join(rank, self._ranks, spec.device, spec.config.timeout_s)

    def build(self, spec: LearnerSpec) -> str | None:
        """Loads the model. Returns why prefix trees are not in use, if they are not."""
        self._spec, self._updates, self._part = spec, 0, None
        torch.manual_seed(spec.seed)
        with zero.partitioned_loading(spec.config, spec.dtype):
            self._model = AutoModelForCausalLM.from_pretrained(spec.model.folder(), dtype=getattr(torch, spec.dtype))
        self.scorer = Scorer(self._model)
        self.sharded = zero.Sharded(self.scorer, spec.config, spec.dtype)
        self._layout = layout_of(self._model, getattr(torch, spec.dtype))
        return self.scorer.choose_attention()

    def accumulate(self, sequences: list[Sequence], objective: step.Objective) -> dict[str, float]:
        budget = self._spec.config.micro_batch_tokens or _DEFAULT_MICRO_BATCH_TOKENS[self._spec.device]
        mine = pack(sequences, budget, self._ranks, self.scorer.policy.shares_prefixes)[self._rank]
        micro_batches = [[sequences[index] for index in indices] for indices in mine]
        return step.accumulate(self.sharded.forward, micro_batches, objective, self.sharded.backward)

    def update(self, sequences: list[Sequence], objective: step.Objective, lr: float) -> tuple[dict[str, float], float]:
        """One optimizer update. Returns this rank's sums, and the norm of the whole gradient."""
        sums = self.accumulate(sequences, objective)
        self._updates += 1
        self._part = None
        return sums, self.sharded.step(lr)

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Each tensor that engines need, whole until the next is taken."""
        for name, parameter in trained_parameters(self._model).items():
            with self.sharded.gathered([parameter]):
                yield name, parameter.data

    def publish(self) -> tuple[Layout, Part]:
        """Offers this rank's share of the weights to engines."""
        if self._part is None:
            self._part = self._publisher.publish(self._layout.share(self._rank, self._ranks), self._tensors())
        return self._layout, self._part

    def save(self, folder: Path) -> None:
        for kind in ("weights", *(zero.MOMENTS if self._updates else ())):
            parameters = self.sharded.parameters.items()
            storage.write_shards(folder, kind, ((name, self.sharded.read(p, kind)) for name, p in parameters))
        if self._rank == 0:
            (folder / "learner.json").write_text(json.dumps({"updates": self._updates}))

    def load(self, folder: Path) -> None:
        self._updates, self._part = json.loads((folder / "learner.json").read_text())["updates"], None
        if self._updates:
            # The optimizer makes its state at its first update, so run an empty one to have it there.
            self.accumulate([], _NoObjective())
            self.sharded.step(lr=0.0)
            self.sharded.set_update_count(self._updates)
        for kind in ("weights", *(zero.MOMENTS if self._updates else ())):
            saved = storage.ShardReader(folder, kind)
            for name, parameter in self.sharded.parameters.items():
                self.sharded.write(parameter, kind, saved[name])

    def export(self, folder: Path) -> None:
        storage.write_model(folder, self._model, self._spec.model, self._tensors())


class _NoObjective:
    temperature = 1.0

    def __call__(self, tokens: Any) -> Any:
        raise AssertionError("an empty batch has no loss")
