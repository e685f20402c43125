"""Expert parallelism: each rank of a group holds some of every layer's experts, and tokens travel to them.

DeepSpeed supplies the groups of ranks, the all-to-all, and ZeRO for the experts. The model keeps its own routers and
expert modules, with their names. DeepSpeed's AutoEP layer would replace both, and knows only a few families.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rl.config.learner import LearnerConfig
from rl.core.errors import UserError
from rl.models.experts import stacked_experts
from rl.weights.naming import full_shape

# ZeRO's options that DeepSpeed cannot combine with experts, each with the value that it needs.
_REQUIRED = {
    "contiguous_gradients": True,
    "reduce_scatter": True,
    "zero_hpz_partition_size": 1,
    "zero_quantized_gradients": False,
}


def check_expert_parallel(model: nn.Module, config: LearnerConfig) -> None:
    """Raises if the policy cannot be divided so. A model on the meta device will do."""
    if config.expert_parallel == 1:
        return
    if obstacle := _obstacle(model, config.expert_parallel, config.ranks):
        raise UserError(f"learner.expert_parallel: {obstacle}")
    given = config.deepspeed.get("zero_optimization", {})
    for key, value in _REQUIRED.items():
        if given.get(key, value) != value:
            raise UserError(
                f"learner.deepspeed.zero_optimization.{key}: DeepSpeed cannot combine this with "
                "learner.expert_parallel.\nRemove one of them."
            )


def divide_experts(model: nn.Module, size: int) -> None:
    """Keeps this rank's experts only. A teacher or critic whose experts cannot be divided is left whole."""
    if size == 1 or _obstacle(model, size, torch.distributed.get_world_size()):
        return
    group = ExpertGroup(size)
    for module in stacked_experts(model).values():
        count = _count(module)
        for name, parameter in list(module.named_parameters()):
            module.register_parameter(name, group.share_of(parameter))
        module.num_experts = count // size
        module.forward = _Exchange(module.forward, group, count)


def group_of(parameter: Tensor) -> "ExpertGroup | None":
    """None unless the parameter holds a share of some experts."""
    return getattr(parameter, "expert_group", None)


def announce_experts(module: nn.Module) -> None:
    """Makes DeepSpeed add up each expert's gradient only among the ranks that hold that expert.

    It does so only for a module that contains one of its own layers, so this adds one that is empty and never runs.
    """
    from deepspeed.module_inject.auto_ep_layer import AutoEPMoELayer

    class Marker(AutoEPMoELayer):
        """Has no parameters, and needs no groups of its own."""

        num_experts = 0

        def __init__(self) -> None:
            nn.Module.__init__(self)

        def set_deepspeed_parallelism(self, *_: Any, **__: Any) -> None:
            """`ExpertGroup` has made the groups."""

    module.add_module("expert_parallel", Marker())


class ExpertGroup:
    """Consecutive ranks that hold one copy of the experts between them."""

    def __init__(self, size: int) -> None:
        from deepspeed.utils import groups

        self.size, self._name = size, f"ep_size_{size}"
        if self._name not in groups._get_expert_parallel_group_dict():
            groups._create_expert_and_data_parallel(size)
        self.ranks = groups._get_expert_parallel_group(self._name)
        self.copies = groups._get_expert_data_parallel_group(self._name)
        """The ranks, one of each group, that hold the same experts as this one. ZeRO divides them among these."""
        self.rank = torch.distributed.get_rank(self.ranks)

    def share_of(self, whole: Any) -> nn.Parameter:
        """This rank's experts, marked as DeepSpeed marks its own."""
        from deepspeed.runtime.zero import GatheredParameters

        with GatheredParameters([whole]):  # It does nothing below ZeRO-3.
            share: Any = nn.Parameter(whole.data.chunk(self.size)[self.rank].clone(), whole.requires_grad)
        share.expert_group, share.whole_shape = self, full_shape(whole)
        share.allreduce, share.group_name = False, self._name
        share.ds_zero_placement_family, share.ds_zero_partition_group_name = "autoep_expert", self._name
        if hasattr(whole, "ds_tensor"):
            share.ds_zero_partition_process_group = self.copies
            whole.convert_to_zero_parameters(param_list=[share])
            whole.ds_tensor = None  # DeepSpeed's closures keep the parameter alive until the next collection.
        return share

    def first_element(self, parameter: Tensor) -> int:
        """Where this rank's share begins in the flattened tensor of all experts."""
        return math.prod(full_shape(parameter)) // self.size * self.rank

    def gather(self, share: Tensor) -> Tensor:
        """The tensor of all experts, from each rank's share."""
        whole = share.new_empty(len(share) * self.size, *share.shape[1:])
        torch.distributed.all_gather(list(whole.chunk(self.size)), share.contiguous(), self.ranks)
        return whole


class _Exchange:
    """An expert module's `forward`: sends tokens to the ranks of their experts, and mixes the answers."""

    def __init__(self, run_local: Callable[..., Tensor], group: ExpertGroup, experts: int) -> None:
        self._run_local, self._group, self._experts = run_local, group, experts
        self._held = experts // group.size

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Shapes: [tokens, hidden], and twice [tokens, top_k]."""
        from deepspeed.module_inject.auto_ep_layer import _AllToAllV, compute_split_plan

        ranks, top_k = self._group.ranks, top_k_index.shape[1]
        plan = compute_split_plan(top_k_index, self._experts, self._group.size, self._held, ranks)
        by_expert = top_k_index.flatten().argsort(stable=True)
        sent = hidden_states.index_select(0, by_expert // top_k)
        received = _AllToAllV.apply(ranks, sent, plan.input_splits, plan.output_splits)
        results = self._run(received, plan.local_counts_by_source)
        answers = _AllToAllV.apply(ranks, results, plan.output_splits, plan.input_splits)
        by_token = answers.index_select(0, by_expert.argsort()).unflatten(0, top_k_index.shape)
        return (by_token * top_k_weights.unsqueeze(2)).sum(dim=1).to(hidden_states.dtype)

    def _run(self, rows: Tensor, counts: Tensor) -> Tensor:
        """`counts` is [senders, this rank's experts], and `rows` are in that order."""
        experts = torch.arange(self._held, device=rows.device).repeat(self._group.size)
        experts = experts.repeat_interleave(counts.flatten().long(), output_size=len(rows))
        # With a spare row, a rank that receives no token still has gradients, and so joins the backward collectives.
        rows, experts = nn.functional.pad(rows, (0, 0, 0, 1)), nn.functional.pad(experts, (0, 1))
        return self._run_local(rows, experts.unsqueeze(1), rows.new_ones(len(rows), 1))[:-1]


def _count(module: nn.Module) -> int:
    return full_shape(next(module.parameters()))[0]


def _obstacle(model: nn.Module, size: int, ranks: int) -> str | None:
    modules = stacked_experts(model).values()
    if not modules:
        return f"{type(model).__name__} has no experts that the learner can divide.\nRemove the key."
    for module in modules:
        count = _count(module)
        if any("." in name or full_shape(parameter)[0] != count for name, parameter in module.named_parameters()):
            return f"not every weight of {type(module).__name__} belongs to one expert.\nRemove the key."
        if count % size:
            divisors = " or ".join(str(n) for n in range(1, count + 1) if count % n == ranks % n == 0)
            return f"{size} does not divide the model's {count} experts.\nUse {divisors}, or change learner.ranks."
    return None
