"""Everything that touches DeepSpeed: one interface to a model and its optimizer under ZeRO 0 to 3."""

import datetime
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from rl.config.recipe import LearnerConfig
from rl.core.errors import UserError
from rl.weights.rendezvous import Rendezvous

MOMENTS = ("exp_avg", "exp_avg_sq")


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

    exact = [(m, name, b) for m in module.modules() for name, b in m.named_buffers(recurse=False)]
    engine, *_ = deepspeed.initialize(model=module, optimizer=optimizer, config=settings)
    for owner, name, buffer in exact:  # Rotary frequencies must not be rounded to bfloat16.
        setattr(owner, name, buffer.to(engine.device))
    return engine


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


class Sharded:
    """Every method is a collective: all ranks must call it, in the same order."""

    def __init__(self, module: nn.Module, config: LearnerConfig, dtype: str) -> None:
        self._config = config
        self._stage = config.stage(dtype)
        self.parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        roles: dict[str, list[nn.Parameter]] = {}
        for name, parameter in self.parameters.items():
            roles.setdefault(name.partition(".")[0], []).append(parameter)
        groups = [{"params": parameters, "role": role} for role, parameters in roles.items()]
        self._adam = torch.optim.AdamW(groups, 0.0, config.betas, weight_decay=config.weight_decay, fused=True)
        self.forward = _initialize(module, deepspeed_config(config, dtype), self._adam)
        if self._stage == 0 and config.ranks == 1:
            self.forward.enable_backward_allreduce = False  # It would copy every gradient twice.

    def backward(self, loss: Tensor, is_last: bool) -> None:
        self.forward.set_gradient_accumulation_boundary(is_last)
        # DeepSpeed averages over ranks, but the loss is already weighted for the whole batch.
        self.forward.backward(loss * self._config.ranks, scale_wrt_gas=False)

    def step(self, rates: Mapping[str, float]) -> float:
        """Applies the gradient at the rates of `policy` and `critic`. Returns its norm before clipping.

        That norm is the same on every rank. If it is not finite, they all discard the gradient instead.
        """
        for group in self._adam.param_groups:
            group["lr"] = rates.get(group["role"], 0.0)
        if self._stage:
            self.forward.step()
            return float(self.forward.get_global_grad_norm())
        norm = nn.utils.clip_grad_norm_(self.parameters.values(), self._config.max_grad_norm or torch.inf)
        if not norm.isfinite():  # From stage 1 on, DeepSpeed does this itself.
            self._adam.zero_grad(set_to_none=True)
        self.forward.step()
        return float(norm)

    def gathered(self, parameters: list[Any], modify: bool = False) -> AbstractContextManager[Any]:
        import deepspeed

        if self._stage < 3:
            return nullcontext()
        return deepspeed.zero.GatheredParameters(parameters, modifier_rank=0 if modify else None)

    def gradient(self, parameter: Any) -> Tensor:
        """The whole gradient, between the last `backward` and `step`."""
        from deepspeed.utils import safe_get_full_grad

        if self._stage in (1, 2):
            return parameter.get_full_hp_grad()
        return safe_get_full_grad(parameter)

    def read(self, parameter: Any, kind: str) -> Tensor:
        """The whole float32 `weights`, or one of `MOMENTS`."""
        from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

        if self._stage == 0:
            return parameter.data if kind == "weights" else self._adam.state[parameter][kind]
        if kind == "weights":
            return safe_get_full_fp32_param(parameter)
        return safe_get_full_optimizer_state(parameter, kind)

    def write(self, parameter: Any, kind: str, value: Tensor) -> None:
        value, moment = value.to(self.forward.device), None if kind == "weights" else kind
        if not moment:
            with self.gathered([parameter], modify=True):
                parameter.data.copy_(value)
        if self._stage == 3:  # DeepSpeed's own setter fails where the ranks do not divide the tensor evenly.
            size = parameter.ds_tensor.numel()
            mine = value.flatten()[size * torch.distributed.get_rank() :][:size]
            self.forward.optimizer.set_local_hp_param(nn.functional.pad(mine, (0, size - len(mine))), parameter, moment)
        elif self._stage:
            parameter.set_full_hp_param(value, moment)
        elif moment:
            self._adam.state[parameter][moment].copy_(value)

    def set_update_count(self, count: int) -> None:
        for state in self._adam.state.values():
            state["step"].fill_(count)

    def forget_updates(self) -> None:
        for state in self._adam.state.values():
            for value in state.values():
                value.zero_()
