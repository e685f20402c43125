"""One rank of the learner. All ranks are called alike, and each works on its share."""

import dataclasses
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl.config.learner import LearnerConfig
from rl.core.buckets import require_writable
from rl.core.heap import reuse_freed_memory, settle_heap
from rl.core.plugins import Plugin
from rl.core.sequences import Sequence
from rl.core.transfers import staged
from rl.core.types import derive_seed
from rl.learner import checkpoint, export, step, zero
from rl.learner.checkpoint_files import CheckpointReader, CheckpointWriter
from rl.learner.export import Tensors
from rl.learner.fast_paths import speed_up
from rl.learner.memory import token_budget
from rl.learner.optimizer_trial import try_optimizer
from rl.learner.parallel.expert import check_expert_parallel, divide_experts
from rl.learner.parallel.saved_views import free_experts_between_passes
from rl.learner.parallel.sequence import SequenceGroup
from rl.learner.routing import without_routes
from rl.learner.scorer import Critic, Scorer
from rl.learner.token_recorder import TokenMetrics, TokenRecorder
from rl.models.files import ModelFiles
from rl.models.loading import DecoderLoader
from rl.weights import adapters
from rl.weights.direct import Sender
from rl.weights.layout import Layout
from rl.weights.manifest import Part
from rl.weights.naming import layout_of, streamed_tensors
from rl.weights.publisher import Publisher
from rl.weights.rendezvous import Rendezvous
from rl.weights.snapshot import DeviceSnapshot


@dataclass(frozen=True)
class LearnerSpec:
    """All that a rank needs to build its models."""

    model: ModelFiles
    config: LearnerConfig
    device: str = "cpu"
    dtype: str = "float32"
    seed: int = 0
    reference: bool = False
    critic: bool = False
    critic_model: ModelFiles | None = None
    deterministic: bool = False
    teacher: ModelFiles | None = None
    """It takes the reference model's place."""
    reward_kind: str | None = None
    """If set, the critic's head is the result, and the model is exported as a sequence classifier."""
    float32_logits: bool = False
    transport: Plugin | None = None
    """How engines may get weights faster than over ZeroMQ."""
    method: Plugin | None = None
    """A user's, whose file must be imported before an objective that it defines can be unpickled."""


class LearnerRank:
    """Trains, scores, saves and publishes its share of the model."""

    def __init__(self, host: str, secret: bytes, has_spare_memory: Callable[[], bool] = lambda: True) -> None:
        self._host = host
        self._publisher = Publisher(host, secret)
        self._part: Part | None = None
        self._updates = 0
        self._load_warnings: list[str] = []
        self._writer = CheckpointWriter(has_spare_memory)

    def close(self) -> None:
        """For a rank whose process goes on. No file is written after this."""
        self._writer.close()
        self._publisher.close()

    def sees(self, path: Path) -> bool:
        return path.exists()

    def reach(self, url: str) -> None:
        """Raises unless this node may write to the run's bucket."""
        require_writable(url, f"run_dir, on the learner's node {self._host}")

    def open(self) -> Rendezvous:
        return Rendezvous.open(self._host)

    def join(self, spec: LearnerSpec, at: Rendezvous, rank: int) -> None:
        self._rank, self._ranks = rank, spec.config.ranks
        self._writer.timeout_s = spec.config.timeout_s
        if spec.device == "cpu":
            reuse_freed_memory()
        if spec.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True, warn_only=True)
        zero.join(at, rank, self._ranks, spec.device, spec.config.timeout_s)

    def build(self, spec: LearnerSpec) -> list[str]:
        """Loads the model. Returns a warning for each thing that it must do in a slower way."""
        self._spec, self._updates, self._part = spec, 0, None
        config = spec.config
        if spec.method:
            spec.method.load()
        self._group = SequenceGroup.join(config.sequence_parallel, config.timeout_s)
        self._replica = self._rank // config.sequence_parallel
        self._build_policy()
        self._layout = layout_of(self._model, getattr(torch, spec.dtype))
        self._share = self._layout.share(self._rank, self._ranks)
        self._sender: Sender | None = None
        if spec.transport:
            self._sender = Sender(spec.transport, DeviceSnapshot(self._share, spec.device, self._ranks))
        obstacle = self.scorer.choose_attention()
        warnings = [f"The learner uses plain sequences instead of prefix trees, because {obstacle}."] * bool(obstacle)
        warnings += self._speed_up(self.scorer, self._adapter)
        budget = self._token_budget() * self._group.size
        has_mixers = any(backbone.mixers for backbone in self.scorer.backbones)
        self._division = step.Division(budget, not obstacle, self._replica, config.replicas, has_mixers)
        for backbone in self.scorer.backbones:
            if config.activation_checkpointing:
                backbone.checkpoint_activations()
            elif config.stage(spec.dtype) == 3:
                free_experts_between_passes(backbone.model)
        self._reference = self.sharded.forward
        if spec.teacher or (spec.reference and not config.lora):
            warnings += self._build_reference(uses_trees=not obstacle)
        settle_heap(700)  # Python's default, since a cycle here may hold tensors.
        return warnings

    def _build_policy(self) -> None:
        """With its adapter, its critic and their optimizer."""
        spec, config = self._spec, self._spec.config
        profile = try_optimizer(config, spec.device)
        torch.manual_seed(spec.seed)
        self._model = self._load(spec.model)
        check_expert_parallel(self._model, config)
        self._adapter = adapters.peft_config(self._model, config.lora, spec.model.name) if config.lora else None
        if self._adapter:
            adapters.add_adapter(self._model, self._adapter)
        own_critic = self._load(spec.critic_model, with_head=False) if spec.critic_model else None
        critic = Critic(self._model, own_critic, not spec.reward_kind) if spec.critic else None
        self.scorer = self._scorer(self._model, critic)
        if config.replay_routing:
            self.scorer.policy.replay.attach(self._model)
        self.sharded = zero.Sharded(self.scorer, config, spec.dtype, profile)

    def _build_reference(self, uses_trees: bool) -> list[str]:
        """The teacher, or else a frozen copy of the untrained policy. Returns its warnings."""
        spec = self._spec
        frozen = self._scorer(self._load(spec.teacher or spec.model))
        self._reference = zero.frozen(frozen, spec.config, spec.dtype, spec.device)
        if spec.teacher:
            frozen.choose_attention()
        else:
            frozen.policy.use_trees(uses_trees)
        return self._speed_up(frozen)

    def _scorer(self, model: Any, critic: Critic | None = None) -> Scorer:
        """Divided among the ranks by sequence and by expert."""
        scorer = Scorer(model, critic, self._spec.float32_logits, self._group)
        for backbone in scorer.backbones:
            divide_experts(backbone.model, self._spec.config.expert_parallel)
        return scorer

    def _speed_up(self, scorer: Scorer, adapter: Any = None) -> list[str]:
        spec, config = self._spec, self._spec.config
        # The compiler picks kernels by timing them, so two runs could round differently.
        compiles = spec.device == "cuda" and not spec.deterministic if config.compile == "auto" else config.compile
        divided = config.stage(spec.dtype) == 3
        return speed_up(scorer, torch.device(spec.device), compiles, adapter, divided, spec.deterministic).warnings

    def _token_budget(self) -> int:
        spec, config = self._spec, self._spec.config
        gpu_bytes = torch.cuda.get_device_properties(0).total_memory if spec.device == "cuda" else None
        fitting = token_budget(self._model.config, spec.dtype, gpu_bytes, config.activation_checkpointing)
        budgets = [config.micro_batch_tokens or fitting] * self._ranks
        torch.distributed.all_gather_object(budgets, budgets[0])  # GPUs may differ, but ranks must pack alike.
        return min(budgets)

    def _load(self, files: ModelFiles, with_head: bool = True) -> Any:
        loader = DecoderLoader(files)
        with zero.partitioned_loading(self._spec.config, self._spec.dtype):
            return loader.load(self._spec.dtype, with_head)

    def accumulate(
        self, sequences: list[Sequence], objective: step.Objective, recorder: TokenRecorder | None = None
    ) -> dict[str, float]:
        forward, backward = self.sharded.forward, self.sharded.backward
        sums = step.accumulate(forward, sequences, objective, backward, self._division, recorder)
        replica = self._group.process_group if self._group.size > 1 else None
        return sums | self.scorer.policy.replay.take_counts(torch.device(self._spec.device), replica)

    def update(
        self,
        sequences: list[Sequence],
        objective: step.Objective,
        rates: Mapping[str, float],
        recorder: TokenRecorder | None = None,
    ) -> tuple[dict[str, float], float]:
        """One optimizer update. Returns this rank's sums, and the norm of the whole gradient."""
        # So the count is the random state, and the ranks of a replica compute the same loss.
        torch.manual_seed(derive_seed(self._spec.seed, self._updates, self._replica))
        sums = self.accumulate(sequences, objective, recorder)
        if math.isfinite(norm := self.sharded.step(rates)):
            self._updates, self._part = self._updates + 1, None
        # The ranks of a replica have the same sums, which must count once.
        return (sums if self._group.index == 0 else {}), norm

    def update_and_record(
        self, sequences: list[Sequence], objective: step.Objective, rates: Mapping[str, float], places: list[int]
    ) -> tuple[dict[str, float], float, dict[int, TokenMetrics]]:
        """Like `update`. It also returns the token metrics of the sequences at these places, by place."""
        reports = self._group.index == 0  # The ranks of a replica have the same outputs.
        recorder = TokenRecorder({place: sequences[place] for place in places if reports})
        sums, norm = self.update(sequences, objective, rates, recorder)
        return sums, norm, recorder.read()

    def repeat(self, sequences: list[Sequence]) -> np.ndarray:
        """The log-probabilities of one micro-batch, the same on every rank, to compare devices by."""
        pieces = [Sequence([path]) for sequence in sequences for path in sequence.paths]
        alone = dataclasses.replace(self._division, rank=0, ranks=1)
        scored = step.score(self.sharded.forward, [pieces[i] for i in alone.mine(pieces)[0]], 1.0, alone)
        return np.concatenate([outputs["logprobs"] for outputs in scored])

    def micro_batch_tokens(self) -> int:
        return self._division.budget // self._group.size

    def score(self, sequences: list[Sequence], temperature: float, reference: bool) -> list[step.Outputs] | None:
        """Under the policy or the reference model. Of a whole batch, only rank 0 returns the result."""
        is_share = isinstance(sequences, step.Share)
        if reference:
            sequences = step.Share(without_routes(sequences)) if is_share else without_routes(sequences)
        with adapters.without_adapter(self._model) if reference else nullcontext():
            forward = self._reference if reference else self.sharded.forward
            scored = step.score(forward, sequences, temperature, self._division)
        return scored if is_share or self._rank == 0 else None

    def release_memory(self) -> None:
        """Hands the GPU memory of past activations back, for an engine that shares the GPU."""
        if self._spec.device == "cuda":
            torch.cuda.empty_cache()

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Each tensor that engines need, whole until the next is taken."""
        for name, tensor in streamed_tensors(self._model).items():
            with self.sharded.gathered([tensor]):
                yield name, tensor.data

    def publish(self) -> tuple[Layout, Part]:
        """Offers this rank's share of the weights to engines."""
        if self._part is None:
            self._part = self._publisher.publish(self._share, self._tensors(), self._sender)
        return self._layout, self._part

    def save(self, folder: Path | str, with_optimizer: bool = True) -> None:
        """To a folder or a URL. Returns when training may go on, and the files are whole once `has_saved`."""
        updates = self._updates if with_optimizer else 0
        pieces, optimizer = checkpoint.contents(self.sharded, updates)
        self._writer.write(folder, pieces, self._rank, self._ranks, updates, optimizer)

    def has_saved(self) -> bool:
        return self._writer.is_done()

    def load(self, folder: Path | str) -> int:
        """Returns how many bytes this rank has read."""
        saved = CheckpointReader(folder, self._spec.config.timeout_s)
        self._load_warnings = checkpoint.restore(self.sharded, saved)
        self._updates, self._part = saved.updates, None
        return saved.bytes_read

    def load_warnings(self) -> list[str]:
        """About what the last `load` could not take over."""
        return self._load_warnings

    def export(self, folder: Path | str) -> None:
        """To a folder or a URL."""
        with staged(folder, self._spec.config.timeout_s) as local:
            self._export(local)

    def _export(self, folder: Path) -> None:
        lora, source = self._spec.config.lora, self._spec.model
        merged = export.merged_tensors(self._model, self.sharded.gathered)
        if kind := self._spec.reward_kind:
            export.write_classifier(folder, self._model, source, self._classifier_tensors(merged), kind)
        elif lora is None or lora.export == "merged":
            export.write_model(folder, self._model, source, merged)
        else:
            tensors = [(name, tensor.to("cpu", copy=True)) for name, tensor in self._tensors()]
            if self._rank == 0:
                export.write_adapter(folder, self._adapter, source, tensors)

    def _classifier_tensors(self, merged: Tensors) -> Iterator[tuple[str, Tensor]]:
        assert self.scorer.critic
        yield from (pair for pair in merged if pair[0].startswith(f"{self._model.base_model_prefix}."))
        with self.sharded.gathered([head := self.scorer.critic.head.weight]):
            yield "score.weight", head.data
