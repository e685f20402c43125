"""One interface to a model and its optimizer under DeepSpeed's ZeRO 0 to 3."""

import datetime
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rl.config.learner import LearnerConfig
from rl.core.errors import UserError
from rl.learner.optimizer_plugin import OptimizerPlugin, hidden_matrices
from rl.learner.optimizer_trial import Profile
from rl.learner.parallel.expert import announce_experts, group_of
from rl.learner.sharded_optimizer import Dispatch
from rl.learner.shards import Shard
from rl.models.experts import stacked_experts
from rl.weights.naming import full_shape
from rl.weights.rendezvous import Rendezvous


def join(at: Rendezvous, rank: int, ranks: int, device: str, timeout_s: float) -> None:
    os.environ.update(DS_ACCELERATOR=device, RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_RANK="0")
    import deepspeed

    # Building this operator needs a C++ compiler and takes a minute. Gloo does the same work.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    if ranks == 1 and torch.distributed.is_initialized():
        # Under the local runtime one learner follows another in a process. DeepSpeed keeps handles to the first group.
        if torch.distributed.get_world_size() > 1:
            raise UserError("runtime: local cannot run inside torchrun.\nStart the script with python alone.")
        if device == "cuda" and torch.distributed.get_backend() == "gloo":
            raise UserError("runtime: local has trained on the CPU in this process.\nRestart Python to use the GPU.")
        at.discard()
        deepspeed.init_distributed(auto_mpi_discovery=False)
        return
    backend, timeout = "nccl" if device == "cuda" else "gloo", datetime.timedelta(seconds=timeout_s)
    store = at.store(rank, ranks, timeout)
    torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timeout)
    deepspeed.init_distributed(dist_backend=backend, auto_mpi_discovery=False, timeout=timeout)


def deepspeed_config(config: LearnerConfig, dtype: str, frozen: bool = False) -> dict[str, Any]:
    stage = config.stage(dtype)
    zero: dict[str, Any] = {"stage": stage, "reduce_bucket_size": 50_000_000}
    if config.offload != "none" and not frozen:
        zero["offload_optimizer"] = {"device": "cpu"}
    if config.offload == "all":
        zero["offload_param"] = {"device": "cpu"}
    settings = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        # At stage 0 `step` clips, because DeepSpeed would not report the norm.
        "gradient_clipping": config.max_grad_norm if stage else 0.0,
        "bf16": {"enabled": dtype == "bfloat16"},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,  # Its own needs a compiler, and torch's is fused too.
        # This timer would wait for the whole device at every forward pass, and so for any weights on their way out.
        "timers": {"throughput": {"enabled": False}},
    }
    for key, value in config.deepspeed.items():
        ours = settings.get(key)
        settings[key] = ours | value if isinstance(ours, dict) and isinstance(value, dict) else value
    return settings


def _initialize(module: nn.Module, settings: dict[str, Any], optimizer: Any = None) -> Any:
    import deepspeed
    from deepspeed.runtime import bf16_optimizer
    from deepspeed.runtime.zero.utils import ZERO_SUPPORTED_OPTIMIZERS

    bf16_optimizer.see_memory_usage = lambda *_, **__: None  # It prints twelve lines that no setting turns off.
    if Dispatch not in ZERO_SUPPORTED_OPTIMIZERS:  # The setting that allows others also prints a warning.
        ZERO_SUPPORTED_OPTIMIZERS.append(Dispatch)
    for experts in stacked_experts(module).values():
        # ZeRO-3 requires ranks to call the same modules, but a loop calls the activation for each expert with tokens.
        deepspeed.utils.set_z3_leaf_module(experts, True)
    exact = [(m, name, b) for m in module.modules() for name, b in m.named_buffers(recurse=False)]
    engine, *_ = deepspeed.initialize(model=module, optimizer=optimizer, config=settings)
    for owner, name, buffer in exact:  # Rotary frequencies must not be rounded to bfloat16.
        setattr(owner, name, buffer.to(engine.device))
    if settings["zero_optimization"]["stage"] == 3:
        _gather_convolutions_with_their_layers(module)
    return engine


def _gather_convolutions_with_their_layers(module: nn.Module) -> None:
    """ZeRO-3 gathers a module's weights when it is called, but recurrent layers only read their convolution's."""
    from deepspeed.runtime.zero import register_external_parameter

    for layer in module.modules():
        convolutions = [child for child in layer.children() if isinstance(child, nn.Conv1d)]
        for parameter in (p for convolution in convolutions for p in convolution.parameters()):
            register_external_parameter(layer, parameter)


def frozen(module: nn.Module, config: LearnerConfig, dtype: str, device: str) -> Any:
    """A module for scoring only. Under ZeRO-3 it is divided among the ranks too."""
    module.requires_grad_(False)
    if config.stage(dtype) < 3:
        return module.to(device)
    return _initialize(module, deepspeed_config(config, dtype, frozen=True))


@contextmanager
def partitioned_loading(config: LearnerConfig, dtype: str) -> Iterator[None]:
    """Under ZeRO-3, makes `from_pretrained` divide each tensor among the ranks as it is read."""
    from transformers import modeling_utils
    from transformers.integrations import HfDeepSpeedConfig
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    load = modeling_utils._load_state_dict_into_zero3_model

    def load_by_layer(model: Any, tensors: dict[str, Tensor], options: Any) -> tuple[list[str], set[str]]:
        """Given all at once, transformers would stack a copy of every layer's experts on every rank."""
        layers: dict[str, dict[str, Tensor]] = {}
        for name, tensor in tensors.items():
            layers.setdefault(next(filter(str.isdigit, name.split(".")), ""), {})[name] = tensor
        errors, missing = zip(*(load(model, layer, options) for layer in layers.values()), strict=True)
        return [error for some in errors for error in some], set.intersection(*missing)

    held = HfDeepSpeedConfig(deepspeed_config(config, dtype))  # transformers keeps only a weak reference.
    modeling_utils._load_state_dict_into_zero3_model = load_by_layer
    try:
        yield
    finally:
        modeling_utils._load_state_dict_into_zero3_model = load
        unset_hf_deepspeed_config()
        del held


def _parameter_groups(parameters: Mapping[str, nn.Parameter]) -> list[dict[str, Any]]:
    """One for each role, `policy` or `critic`, and more for divided experts, which ZeRO shards among fewer ranks."""
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as with_expert_groups

    roles: dict[str, list[nn.Parameter]] = {}
    for name, parameter in parameters.items():
        roles.setdefault(name.partition(".")[0], []).append(parameter)
    groups = [{"params": members, "role": role, "name": role} for role, members in roles.items()]
    return [group for group in with_expert_groups(groups) if group["params"]]


class Sharded:
    """A module and its optimizer, divided among the ranks.

    `span`, `own_span`, `read` and `write` touch only this rank's shard. Every other method is a collective: all ranks
    must call it, in the same order.
    """

    def __init__(self, module: nn.Module, config: LearnerConfig, dtype: str, profile: Profile) -> None:
        self._config = config
        self._stage = config.stage(dtype)
        self.parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self._experts: list[Any] = [parameter for parameter in self.parameters.values() if group_of(parameter)]
        if self._experts:
            announce_experts(module)
        groups = _parameter_groups(self.parameters)
        # DeepSpeed is about to replace the members of each group.
        group_numbers = {id(p): number for number, group in enumerate(groups) for p in group["params"]}
        self.optimizer = Dispatch(groups, OptimizerPlugin(config), profile)
        self.forward = _initialize(module, deepspeed_config(config, dtype), self.optimizer)
        hidden = hidden_matrices(module)
        self.optimizer.attach(
            [self._shard(name, name in hidden, group_numbers[id(p)]) for name, p in self.parameters.items()]
        )
        if self._stage == 0 and config.ranks == 1:
            self.forward.enable_backward_allreduce = False  # It would copy every gradient twice.

    def _shard(self, name: str, is_hidden: bool, group: int) -> Shard:
        parameter: Any = self.parameters[name]
        if self._stage == 3:
            zero = self.forward.optimizer
            sub_group, offset, _ = zero.grad_position[zero.get_param_id(parameter)]
            flat = partition = zero.fp32_partitioned_groups_flat[sub_group]
        elif self._stage:
            flat = partition = self.optimizer.param_groups[group]["params"][0]
            offset = parameter._hp_mapping.hp_fragment_address.start if parameter._hp_mapping else 0
        else:
            flat, partition, offset = parameter, self.optimizer.param_groups[group]["params"][0], 0
        span, own = self.span(parameter), self.own_span(parameter)
        return Shard(name, full_shape(parameter), is_hidden, span, own, flat, offset, partition)

    def backward(self, loss: Tensor, is_last: bool) -> None:
        self.forward.set_gradient_accumulation_boundary(is_last)
        # DeepSpeed averages over ranks, but the loss is already weighted for the whole batch.
        self.forward.backward(loss * self._config.ranks, scale_wrt_gas=False)

    def step(self, rates: Mapping[str, float]) -> float:
        """Applies the gradient at the rates of `policy` and `critic`. Returns its norm before clipping.

        That norm is the same on every rank. If it is not finite, they all discard the gradient instead. A role
        without a rate keeps its weights and its optimizer's state, step count included.
        """
        self.optimizer.rates = rates
        if self._stage:
            self.forward.step()
            return float(self.forward.get_global_grad_norm())
        norm = self._unsharded_norm()
        nn.utils.clip_grads_with_norm_(self.parameters.values(), self._config.max_grad_norm or torch.inf, norm)
        if not norm.isfinite():  # From stage 1 on, DeepSpeed does this itself.
            self.optimizer.rates = {}
        self.forward.step()
        return float(norm)

    def _unsharded_norm(self) -> Tensor:
        """At stage 0 every rank has the whole gradient, except for the experts of other ranks."""
        common = [p.grad for p in self.parameters.values() if p.grad is not None and not group_of(p)]
        norm = nn.utils.get_total_norm(common)
        if not self._experts:
            return norm
        squares = nn.utils.get_total_norm([p.grad for p in self._experts if p.grad is not None]).square()
        torch.distributed.all_reduce(squares, group=self._experts[0].expert_group.ranks)
        return (norm.square() + squares).sqrt()

    @contextmanager
    def gathered(self, parameters: list[Any]) -> Iterator[None]:
        """Makes these parameters whole on every rank, with all experts, for reading only."""
        from deepspeed.runtime.zero import GatheredParameters

        with ExitStack() as stack:
            # One at a time, since experts are sharded among other ranks than the rest.
            for parameter in parameters:
                stack.enter_context(GatheredParameters([parameter], enabled=self._stage == 3))
                if experts := group_of(parameter):
                    stack.callback(setattr, parameter, "data", parameter.data)
                    parameter.data = experts.gather(parameter.data)
            yield

    def gradient(self, parameter: Any) -> Tensor:
        """The whole gradient, between the last `backward` and `step`."""
        from deepspeed.utils import safe_get_full_grad

        gradient = parameter.get_full_hp_grad() if self._stage in (1, 2) else safe_get_full_grad(parameter)
        experts = group_of(parameter)
        return experts.gather(gradient) if experts else gradient

    def span(self, parameter: Any) -> range:
        """The elements of the whole flattened tensor whose float32 weights this rank holds."""
        if self._stage == 3:  # Every rank has an equal part of every tensor, and the last ones are padded.
            size = parameter.ds_tensor.ds_numel
            start = size * torch.distributed.get_rank(parameter.ds_process_group)
            stop = min(start + size, parameter.ds_numel)
        elif self._stage == 0:
            start, stop = 0, parameter.numel()
        elif parameter._hp_mapping:  # The tensors are laid end to end, and then cut into one part for each rank.
            address = parameter._hp_mapping.lp_fragment_address
            start, stop = address.start, address.start + address.numel
        else:
            return range(0)
        experts = group_of(parameter)
        first = experts.first_element(parameter) if experts else 0
        return range(first + start, first + stop)

    def own_span(self, parameter: Any) -> range:
        """The part of `span` that no other rank calls its own. Only at stage 0 do ranks hold the same elements."""
        held = self.span(parameter)
        if self._stage:
            return held
        experts = group_of(parameter)
        holders = experts.copies if experts else None
        place, count = torch.distributed.get_rank(holders), torch.distributed.get_world_size(holders)
        return held[len(held) * place // count : len(held) * (place + 1) // count]

    def read(self, parameter: Any, kind: str) -> Tensor:
        """The `span` of the float32 `weights`, or of an elementwise optimizer's state. Below stage 3 it is a view."""
        if kind != "weights":
            holding = next(h for h in self.optimizer.holdings() if self.parameters[h.name] is parameter)
            return holding.stepper.state_of(holding.name)[kind]
        if self._stage == 3:
            return self.forward.optimizer.get_local_fp32_param(parameter).data[: len(self.span(parameter))]
        return (parameter._hp_mapping.hp_fragment if self._stage else parameter).data.view(-1)

    def write(self, parameter: Any, kind: str, values: Tensor) -> None:
        """The reverse of `read`. The model computes with new weights only after `spread_weights`."""
        if self._stage < 3 or kind != "weights":
            self.read(parameter, kind).copy_(values)
            return
        padded = nn.functional.pad(values, (0, parameter.ds_tensor.ds_numel - len(values)))
        self.forward.optimizer.set_local_hp_param(padded, parameter)

    def spread_weights(self) -> None:
        """Brings the model's own weights up to date with the float32 ones, as the end of an update does."""
        if self._stage == 3:
            optimizer = self.forward.optimizer
            self.forward.empty_partition_cache()  # Small tensors stay whole between updates, with the old values.
            for group in range(len(optimizer.fp16_groups)):
                optimizer._reassign_or_swap_out_partitioned_parameters(group)
        elif self._stage:
            self.forward.optimizer.update_lp_params()
