"""The layouts in which a stage fits a cluster, best first."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from rl.config.learner import LearnerConfig
from rl.core.errors import UserError
from rl.learner.optimizer_trial import expected_profile
from rl.learner.parallel.expert import check_expert_parallel
from rl.methods.common.parallel_checks import sequence_parallel_obstacle, tensor_parallel_obstacle
from rl.methods.common.row_method import RowConfig
from rl.models.families import family_of
from rl.orchestrator.demand import Demand
from rl.orchestrator.placement import place_actors, require_supported
from rl.trainer.prepared import Prepared
from rl.workflows.sizing import speed
from rl.workflows.sizing.hardware import Hardware
from rl.workflows.sizing.needs import FrozenSize, Need, engine_room, needs_of

OFFLOADS = ("none", "optimizer", "all")
MICRO_BATCHES = (16384, 12288, 8192, 6144, 4096, 3072, 2048, 1024, 512, 256)
MOST_STALENESS = 4
"""More would often be faster, but the samples would be far from the policy that learns from them."""
_WORTH_STALENESS = 1.05  # A step of staleness must save this much time.
_LARGEST_GROUP = 64
_RANK_COUNTS = 32  # How many are tried. Larger clusters go in steps of several GPUs.
_HOST_FOR_GPU = 3  # Offloading is proposed only if a rank needs at most this many times its GPU on the host.


@dataclass(frozen=True)
class Layout:
    """A stage's demand on the GPUs, with every key that a plan decides."""

    demand: Demand
    seconds: float
    """Of a step, by `speed`."""

    @property
    def shares_gpus(self) -> bool:
        return self.demand.share_gpu != "never"

    @property
    def preference(self) -> tuple[bool, float]:
        """Lower is better. An asynchronous run shares GPUs only if it fits no other way."""
        return self.shares_gpus and self.demand.rollout.most_staleness > 0, self.seconds


def _sharing_in(demand: Demand) -> str:
    """`auto` takes turns unless a split has room to spare, so taking turns is what must fit."""
    return "never" if demand.share_gpu == "never" else "turns"


def _batches(prepared: Prepared) -> tuple[speed.Batch, speed.Batch]:
    """What the learner trains on in a step, and what the engines are asked for at once."""
    recipe, length = prepared.recipe, prepared.max_seq_len
    algorithm, evaluation, reply = recipe.algorithm, recipe.eval, recipe.rollout.max_new_tokens
    if isinstance(recipe.stage, RowConfig):
        tasks, reply = max(1, evaluation.tasks), evaluation.max_new_tokens or reply
        held_out = speed.Batch.of_episodes(tasks, evaluation.samples, reply, length)
        return speed.Batch.of_rows(recipe.stage.batch_size, length), held_out
    groups = getattr(recipe.stage, "tasks_per_step", algorithm.groups_per_step)  # A sampling stage has its own.
    batch = speed.Batch.of_episodes(groups, algorithm.group_size, reply, length)
    return replace(batch, updates=algorithm.minibatches, epochs=algorithm.epochs), batch


class Search:
    """One stage on one cluster. It changes how the work is divided, and never the batch, the lengths or LoRA."""

    def __init__(self, prepared: Prepared, hardware: Hardware) -> None:
        self.prepared, self.hardware = prepared, hardware
        self.workload = prepared.workload
        self.trains_on_rows = isinstance(prepared.recipe.stage, RowConfig)
        """If so, any engines only evaluate."""
        self._trained, self._sampled = _batches(prepared)
        self.demand = replace(prepared.demand, device="cuda", share_gpu="never")
        self._per_node, self._gpu_bytes = hardware.nodes[0], hardware.gpu_bytes

    def layouts(self, may_offload: bool = True) -> Iterator[Layout]:
        """Each can be placed, and fits with a margin. Those that offload come last."""
        frozen = self.frozen_parallelism
        if None in frozen.values() or (self.demand.has_engines and not self.fitting_tensor_parallel_sizes):
            return
        sized = {name: config.replace(tensor_parallel=frozen[name]) for name, config in self.demand.frozen.items()}
        demand = replace(self.demand, frozen=sized)
        gpus = self.hardware.count - sum(config.tensor_parallel for config in sized.values())
        for offload in OFFLOADS if may_offload and self.can_offload else OFFLOADS[:1]:
            found = [*self._apart(demand, gpus, offload), *self._sharing(demand, gpus, offload)]
            for layout in sorted(found, key=lambda layout: layout.preference):
                if self._holds(layout.demand):
                    yield layout

    @property
    def can_offload(self) -> bool:
        return self.demand.has_learner and expected_profile(self.demand.learner).is_elementwise

    def require_supported(self) -> None:
        """Raises for what no layout could cure, so that it is not blamed on the size of the cluster."""
        demand = replace(self.demand, rollout=self.demand.rollout.replace(tensor_parallel=1))
        require_supported(demand, "cuda", self.workload.dtype, "vllm" if self.uses_vllm else "transformers")

    def needs(self, demand: Demand) -> list[Need]:
        return needs_of(demand, demand.memory(self.workload, self._gpu_bytes), _sharing_in(demand))

    def _has_memory(self, demand: Demand) -> bool:
        memory = demand.memory(self.workload, self._gpu_bytes)
        offloads = demand.has_learner and demand.learner.offload != "none"
        if offloads and memory.learner_host > _HOST_FOR_GPU * self._gpu_bytes:
            return False
        return all(need.fits_with_margin(self._gpu_bytes) for need in needs_of(demand, memory, _sharing_in(demand)))

    def _holds(self, demand: Demand) -> bool:
        """Whether the cluster has the memory and a place for each actor."""
        if not self._has_memory(demand):
            return False
        memory = demand.memory(self.workload, self._gpu_bytes)
        try:
            place_actors(demand, self.hardware.cluster(demand.resources), memory)
        except UserError:  # This layout is passed over. If all are, the recipe as written shows the reason.
            return False
        return True

    # The sizes that the model allows.

    @functools.cached_property
    def uses_vllm(self) -> bool:
        has_obstacle = family_of(self.prepared.model.config()).vllm_obstacle("cuda", self.workload.dtype)
        return self.demand.rollout.backend != "transformers" and not has_obstacle

    def _tensor_parallel_sizes(self, config: Any) -> list[int]:
        """An engine's GPUs are on one node."""
        most = self._per_node if self.uses_vllm else 1
        return [n for n in range(1, most + 1) if not tensor_parallel_obstacle(config, n)]

    @functools.cached_property
    def tensor_parallel_sizes(self) -> list[int]:
        return self._tensor_parallel_sizes(self.workload.policy.config)

    def engine_need(self, tensor_parallel: int) -> Need:
        rollout = self.demand.rollout.replace(tensor_parallel=tensor_parallel)
        return self.needs(replace(self.demand, rollout=rollout, has_learner=False))[0]

    @functools.cached_property
    def fitting_tensor_parallel_sizes(self) -> list[int]:
        return [n for n in self.tensor_parallel_sizes if self.engine_need(n).fits_with_margin(self._gpu_bytes)]

    @functools.cached_property
    def sequence_parallel_sizes(self) -> list[int]:
        shapes = list(filter(None, (self.workload.policy, self.workload.reference, self.workload.critic)))
        sizes = range(1, min(_LARGEST_GROUP, self.hardware.count) + 1)
        return [n for n in sizes if not any(sequence_parallel_obstacle(shape, n) for shape in shapes)]

    @functools.cached_property
    def expert_parallel_sizes(self) -> list[int]:
        policy, sizes = self.workload.policy, [1]
        for size in range(2, min(policy.experts, _LARGEST_GROUP, self.hardware.count) + 1):
            with contextlib.suppress(UserError):  # A size that the learner refuses is not proposed.
                check_expert_parallel(policy.skeleton, self.demand.learner.replace(expert_parallel=size))
                sizes.append(size)
        return sizes

    @functools.cached_property
    def frozen_parallelism(self) -> dict[str, int | None]:
        """Each frozen model keeps its GPUs if it fits them, and else gets the fewest that hold it, if any do."""
        chosen = {}
        for name, config in self.demand.frozen.items():
            model = FrozenSize(name, config)
            sizes = self._tensor_parallel_sizes(model.config) if model.uses_vllm else [1]
            needs = {n: model.need(self.workload.dtype, self._gpu_bytes, n) for n in sizes}
            fitting = [n for n, need in needs.items() if need.fits_with_margin(self._gpu_bytes)]
            chosen[name] = config.tensor_parallel if config.tensor_parallel in fitting else min(fitting, default=None)
        return chosen

    # The learner.

    def learners(self, ranks: int, offload: str) -> Iterator[LearnerConfig]:
        """Every way to divide the work among `ranks`, each with its smallest micro-batch."""
        stages = range(OFFLOADS.index(offload) + 1, 4)
        sequence_sizes = [n for n in self.sequence_parallel_sizes if ranks % n == 0]
        expert_sizes = [n for n in self.expert_parallel_sizes if ranks % n == 0]
        for stage, sequence, expert, checkpointing in itertools.product(
            stages, sequence_sizes, expert_sizes, (False, True)
        ):
            # A rank must hold its part of the longest context in any case, so a smaller budget would save nothing.
            least = math.ceil(self.workload.max_seq_len / sequence / MICRO_BATCHES[-1]) * MICRO_BATCHES[-1]
            yield self.demand.learner.replace(
                ranks=ranks,
                zero_stage=stage,
                sequence_parallel=sequence,
                expert_parallel=expert,
                activation_checkpointing=checkpointing,
                micro_batch_tokens=least,
                offload=offload,
            )

    def _best_learner(self, demand: Demand, ranks: int, offload: str) -> tuple[LearnerConfig, float] | None:
        """The fastest that fits, and its time."""

        def fits(learner: LearnerConfig) -> bool:
            return self._has_memory(replace(demand, learner=learner))

        timed = []
        for smallest in filter(fits, self.learners(ranks, offload)):
            sizes = [size for size in MICRO_BATCHES if size > (smallest.micro_batch_tokens or 0)]
            larger = (smallest.replace(micro_batch_tokens=size) for size in sizes)
            learner = next(filter(fits, larger), smallest)
            timed.append((learner, speed.training_s(self.workload, self._trained, learner, self._per_node)))
        return min(timed, key=lambda pair: (self._spans_nodes(pair[0]), pair[1]), default=None)

    def _spans_nodes(self, learner: LearnerConfig) -> bool:
        """An all-to-all in every layer is for the network only if nothing else fits."""
        groups = learner.sequence_parallel, learner.expert_parallel
        return not all(speed.is_on_one_node(group, learner.ranks, self._per_node) for group in groups)

    def rank_counts(self, gpus: int) -> list[int]:
        step = 2 ** max(0, math.ceil(math.log2(max(1, gpus) / _RANK_COUNTS)))
        small = [2**power for power in range(step.bit_length() - 1)]
        return sorted({count for count in (*small, *range(step, gpus + 1, step), gpus) if 0 < count <= gpus})

    # The engines, and both together.

    def _apart(self, demand: Demand, gpus: int, offload: str) -> Iterator[Layout]:
        """Engines and ranks on GPUs of their own."""
        if not demand.has_learner:
            for count in self.rank_counts(gpus):
                yield from self._with_engines(demand, count, training=0.0)
            return
        if demand.has_engines:  # Any size that fits will do while the learner is chosen.
            rollout = demand.rollout.replace(tensor_parallel=self.fitting_tensor_parallel_sizes[0])
            demand = replace(demand, rollout=rollout)
        for ranks in self.rank_counts(gpus):
            best = self._best_learner(demand, ranks, offload)
            if best is None:
                continue
            learner, seconds = best
            if demand.has_engines:
                yield from self._with_engines(replace(demand, learner=learner), gpus - ranks, seconds)
            else:
                yield Layout(replace(demand, learner=learner), seconds)

    def _with_engines(self, demand: Demand, gpus: int, training: float) -> Iterator[Layout]:
        for size in self.fitting_tensor_parallel_sizes:
            places = min(gpus // size, sum(node // size for node in self.hardware.nodes)) - demand.servers
            engines = min(places, self._most_engines)
            if engines > 0:
                rollout = demand.rollout.replace(engines=engines, tensor_parallel=size)
                yield self._timed(replace(demand, rollout=rollout), training)

    def _sharing(self, demand: Demand, gpus: int, offload: str) -> Iterator[Layout]:
        """An engine beside each rank."""
        if not (demand.has_engines and demand.has_learner and 1 in self.fitting_tensor_parallel_sizes):
            return
        for ranks in self.rank_counts(min(gpus - demand.servers, self._most_engines)):
            rollout = demand.rollout.replace(engines=ranks, tensor_parallel=1)
            # On a single GPU, `auto` splits the memory if there is room for that.
            shared = replace(demand, rollout=rollout, share_gpu="auto" if gpus - demand.servers == 1 else "turns")
            if best := self._best_learner(shared, ranks, offload):
                yield self._timed(replace(shared, learner=best[0]), best[1])

    @property
    def _most_engines(self) -> int:
        """More would have no group to sample."""
        return 1 if self.prepared.recipe.deterministic else self._sampled.groups

    def _timed(self, demand: Demand, training: float) -> Layout:
        """With the least staleness that keeps both sides busy."""
        rollout, shares_gpus = demand.rollout, demand.share_gpu != "never"
        memory = demand.memory(self.workload, self._gpu_bytes)
        room = engine_room(demand, memory, self._gpu_bytes, _sharing_in(demand))
        engines = speed.Engines(rollout.engines, rollout.tensor_parallel, memory.engine_memory, room)

        if self.trains_on_rows:
            recipe = self.prepared.recipe
            evaluation = max(speed.sampling_s(self.workload, self._sampled, engines, staleness=0))
            return Layout(demand, training + evaluation / (recipe.eval.every or recipe.steps))
        times = {}
        for staleness in range(1, MOST_STALENESS + 1) if self.decides_staleness else [rollout.most_staleness]:
            sampling, longest_reply = speed.sampling_s(self.workload, self._sampled, engines, staleness)
            times[staleness] = speed.step_s(training, sampling, longest_reply, staleness, shares_gpus)
        best = min(times.values())
        staleness = min(value for value, seconds in times.items() if seconds <= best * _WORTH_STALENESS)
        return Layout(replace(demand, rollout=rollout.replace(max_staleness=staleness)), best)

    @property
    def decides_staleness(self) -> bool:
        """A recipe that asks for synchronous training or for `auto` keeps it, since that is a choice of algorithm."""
        trains_on_samples = self.demand.has_learner and not self.trains_on_rows and not self.prepared.recipe.serves
        return trains_on_samples and self.demand.rollout.max_staleness not in (0, "auto")
