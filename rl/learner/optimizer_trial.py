"""Trying an optimizer on small made-up tensors: whether it works, whether it resumes, and how it may be sharded."""

import functools
import json
import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rl.config.learner import LearnerConfig
from rl.core.errors import UserError, describe
from rl.learner import optimizer_state
from rl.learner.checkpoint_files import Piece
from rl.learner.optimizer_plugin import OptimizerPlugin, Stepper
from rl.learner.optimizer_state import Holding

_HIDDEN = {
    "policy.model.model.layers.0.mlp.up_proj.weight": (48, 32),
    "policy.model.model.layers.0.mlp.down_proj.weight": (32, 48),
}
_OTHERS = {"policy.model.model.embed_tokens.weight": (64, 32), "policy.model.model.norm.weight": (32,)}
_RATE = 0.01
_STEPS = 4
_CUT = slice(5, 29)  # Of each flattened tensor, as a rank's shard might be.
_NEEDS_A_GPU = re.compile("cuda|gpu|triton", re.IGNORECASE)


@dataclass(frozen=True)
class Traits:
    """How an optimizer treats one kind of tensor."""

    name: str
    """Its class and the keys of its state."""
    is_elementwise: bool
    state_bytes: float
    """For each element."""


@dataclass(frozen=True)
class Profile:
    """What the trial has found out."""

    hidden: Traits
    others: Traits

    @property
    def name(self) -> str:
        """Two optimizers of one name can take over each other's state, whatever their files and options."""
        return " with ".join(dict.fromkeys((self.hidden.name, self.others.name)))

    @property
    def is_elementwise(self) -> bool:
        return self.hidden.is_elementwise and self.others.is_elementwise


_ADAMW_TRAITS = Traits("AdamW (exp_avg, exp_avg_sq, step)", is_elementwise=True, state_bytes=8)
ADAMW = Profile(_ADAMW_TRAITS, _ADAMW_TRAITS)
_recent: deque[tuple[tuple[Any, str], Profile]] = deque(maxlen=8)


def try_optimizer(config: LearnerConfig, device: str) -> Profile:
    """Raises `UserError` for one that is broken, or that these settings would make wrong."""
    profile = _profile(config, device)
    if not profile.is_elementwise:
        require_no_offload(config)
    return profile


def check_optimizer(config: LearnerConfig) -> list[str]:
    """For the driver, which tries it on the CPU. Returns warnings."""
    profile, warnings = _profile_on_cpu(config)
    if not profile.is_elementwise:
        require_no_offload(config)
    return warnings


def expected_profile(config: LearnerConfig) -> Profile:
    """For estimates, which ask many times. One that needs a GPU counts as AdamW."""
    plugin = config.optimizer.plugin
    asked = plugin.load(), repr(plugin.options)
    for known, profile in _recent:
        if known == asked:
            return profile
    profile, _ = _profile_on_cpu(config)
    _recent.append((asked, profile))
    return profile


def require_no_offload(config: LearnerConfig) -> None:
    """For an optimizer that needs whole tensors, whose state and matrix products would be on the host."""
    passed_on = config.deepspeed.get("zero_optimization", {}).get("offload_optimizer") or {}
    if config.offload != "none" or passed_on.get("device", "none") != "none":
        raise UserError(
            f"learner.offload: the optimizer {config.optimizer.use} needs whole tensors, and only an elementwise one "
            "can be offloaded.\nRemove that, and save memory with learner.ranks or learner.lora. Or use adamw."
        )


def _profile_on_cpu(config: LearnerConfig) -> tuple[Profile, list[str]]:
    try:
        return _profile(config, "cpu"), []
    except UserError as error:
        if not (error.__cause__ and _NEEDS_A_GPU.search(str(error.__cause__))):
            raise
        warning = (
            f"learner.optimizer does not run on a CPU: {describe(error.__cause__)}\n"
            "The learner tries it on its own device. The memory estimate is that of AdamW."
        )
        return ADAMW, [warning]


def _profile(config: LearnerConfig, device: str) -> Profile:
    if config.optimizer.use == "adamw":  # The tests try it.
        return ADAMW
    plugin = OptimizerPlugin(config)
    return Profile(_Trial(plugin, True, device).traits(), _Trial(plugin, False, device).traits())


class _Trial:
    """Of the optimizer for hidden matrices, or of that for the other tensors."""

    def __init__(self, plugin: OptimizerPlugin, hidden: bool, device: str) -> None:
        self._plugin, self._hidden, self._device = plugin, hidden, device
        self._shapes: dict[str, tuple[int, ...]] = dict(_HIDDEN if hidden else _OTHERS)

    def traits(self) -> Traits:
        weights = self._random(0)
        stepper = self._build(weights)
        self._require_our_rate(stepper)
        claims_elementwise = stepper.claims_elementwise
        self._step(stepper, weights, range(_STEPS))
        self._require_progress(stepper, weights)
        self._require_independent_tensors(weights)
        self._require_resuming(weights)
        is_elementwise = claims_elementwise and self._works_on_shards(stepper, weights)

        keys = sorted({str(key) for name in weights for key in stepper.state_of(name)})
        state = sum(_bytes_in(stepper.state_of(name)) for name in weights)
        elements = sum(tensor.numel() for tensor in weights.values())
        return Traits(f"{type(stepper.optimizer).__name__} ({', '.join(keys)})", is_elementwise, state / elements)

    def _require_our_rate(self, stepper: Stepper) -> None:
        faster = self._build(self._random(0), 2 * _RATE)
        if not torch.allclose(torch.tensor(faster.rate_scales), torch.tensor(stepper.rate_scales)):
            remedy = "Pass the groups on to the optimizer, or make each rate a multiple of their `lr`."
            raise self._plugin.fault("ignores learner.lr.", remedy)

    def _require_progress(self, stepper: Stepper, weights: dict[str, Tensor]) -> None:
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            remedy = "Correct its `step`. If it keeps a gradient for a later step, it must clone it."
            raise self._plugin.fault(f"made weights NaN or infinite within {_STEPS} steps.", remedy)
        if any(stepper.rate_scales) and _agree(weights, self._random(0)):
            raise self._plugin.fault(f"changed no weight in {_STEPS} steps.", "Update the parameters in place.")

    def _require_independent_tensors(self, expected: dict[str, Tensor]) -> None:
        first, second = expected
        weights = self._random(0)
        self._step(self._build(weights), weights, range(_STEPS), disturbed=second)
        if not _agree({first: weights[first]}, expected):
            raise self._plugin.fault(
                "updates one tensor by what it sees of another, but no rank has them all.",
                "Keep each tensor's statistics apart. To clip by the global norm, use learner.max_grad_norm.",
            )

    def _require_resuming(self, expected: dict[str, Tensor]) -> None:
        weights = self._random(0)
        before = self._build(weights)
        self._step(before, weights, range(_STEPS // 2))
        after = self._build(weights)
        for name, shape in self._shapes.items():
            try:
                record, pieces = optimizer_state.encode(Holding(before, name, shape))
                record = json.loads(json.dumps(record))
            except TypeError as error:
                remedy = "Keep only tensors, numbers and text there, or lists and dicts of those."
                raise self._plugin.fault(f"cannot be saved: {error}.", remedy) from error
            optimizer_state.restore(Holding(after, name, shape), record, functools.partial(_read, pieces))
        self._step(after, weights, range(_STEPS // 2, _STEPS))
        if not _agree(weights, expected):
            remedy = "Keep all that changes in `self.state[parameter]` or in the groups, and not in attributes."
            raise self._plugin.fault("takes other steps after its state is saved and loaded.", remedy)

    def _works_on_shards(self, whole: Stepper, expected: dict[str, Tensor]) -> bool:
        """A class of torch's may fail too, through a hook. It then gets whole tensors."""
        stepper, shards = self._build(self._random(0)), _cut(self._random(0))
        cause = "gives another update on a flat piece of a tensor"
        try:
            self._step(stepper, shards, range(_STEPS), is_cut=True)
            span = range(_CUT.start, _CUT.stop)
            for name, shape in self._shapes.items():
                optimizer_state.encode(Holding(stepper, name, shape, span, span))
            if _agree(shards, _cut(expected)):
                return True
        except (UserError, TypeError) as error:
            cause = f"fails on a flat piece of a tensor: {error.__cause__ or error}"
        if hasattr(whole.optimizer, "elementwise"):
            remedy = "Remove that attribute, and it will be given whole tensors."
            raise self._plugin.fault(f"says that it is `elementwise`, but {cause}.", remedy)
        return False

    def _build(self, weights: dict[str, Tensor], lr: float = _RATE) -> Stepper:
        with self._seeded(0):
            return self._plugin.build(weights, "policy", self._hidden, lr)

    def _step(
        self, stepper: Stepper, weights: dict[str, Tensor], steps: range, is_cut: bool = False, disturbed: str = ""
    ) -> None:
        for step in steps:
            gradients = _cut(self._random(step + 1)) if is_cut else self._random(step + 1)
            if disturbed:
                gradients[disturbed] = 10 * gradients[disturbed].abs()
            try:
                with self._seeded(step):
                    stepper.step(_RATE, {name: (weights[name], gradients[name]) for name in weights})
            except Exception as error:
                raise self._plugin.fault(f"failed in a step: {describe(error)}", "Correct it.") from error
            for gradient in gradients.values():  # DeepSpeed too uses their memory again.
                gradient.fill_(torch.nan)

    def _random(self, seed: int) -> dict[str, Tensor]:
        generator = torch.Generator().manual_seed(seed)
        return {name: torch.randn(shape, generator=generator).to(self._device) for name, shape in self._shapes.items()}

    @contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        """An optimizer may draw random numbers. The learner seeds each update too."""
        on_gpu = self._device == "cuda"
        with torch.random.fork_rng(devices=[torch.cuda.current_device()] if on_gpu else []):
            torch.default_generator.manual_seed(seed)
            if on_gpu:
                torch.cuda.manual_seed(seed)
            yield


def _cut(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.flatten()[_CUT].clone() for name, tensor in tensors.items()}


def _agree(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> bool:
    """Up to rounding, which is far below a step at the trial's rate."""
    return all(torch.allclose(tensor, expected[name], rtol=0, atol=2e-6) for name, tensor in actual.items())


def _read(pieces: dict[str, Piece], kind: str, name: str, shape: tuple[int, ...], span: range) -> Tensor:
    return pieces[kind].values[span.start : span.stop].to("cpu", torch.float32, copy=True)


def _bytes_in(state: Any) -> int:
    if isinstance(state, dict | list | tuple):
        return sum(map(_bytes_in, state.values() if isinstance(state, dict) else state))
    return state.nbytes if torch.is_tensor(state) and state.dim() else 0
