"""Turning on the learner's compiled and GPU-only code. A path that fails its trial gives way, with a warning."""

import functools
import importlib.util
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rl.core.errors import describe
from rl.learner import experts, trials
from rl.learner.backbone import Backbone
from rl.learner.compiler import Compiler, for_any_size
from rl.learner.kernels import Blocks, Flash, Flex
from rl.learner.mixers import Packed, Rows
from rl.learner.scorer import Scorer
from rl.models.experts import stacked_experts

log = logging.getLogger(__name__)

# Of an error's norm, relative to the result's. Rounding stays well below these, and a wrong mask far above.
_TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 0.05}


class FastPaths:
    """Tries each fast path on a scorer, and turns on those that agree with plain torch."""

    def __init__(self, scorer: Scorer, device: torch.device) -> None:
        self._scorer, self._device, self._dtype = scorer, device, scorer.head.weight.dtype
        self.errors: dict[str, float] = {}
        """Each path that is in use, and its distance from plain torch."""
        self.warnings: list[str] = []

    def attention(self, exact: bool = False) -> None:
        for backbone in self._scorer.backbones:
            if not backbone.shares_prefixes:
                continue
            options: dict[str, Any] = {"has_sinks": backbone.has_sinks, "ranks": backbone.group.size}
            trial = functools.partial(trials.attention, backbone.config, self._device, self._dtype, **options)
            if self._agree("FlexAttention", "attention runs in slower blocks", trial, (Flex, True), (Blocks, True)):
                backbone.kernels.add(Flex)
            # Its backward pass adds in no fixed order, and it has no float32, no cap on the scores and no sinks.
            if exact or self._dtype != torch.bfloat16 or backbone.family.attention_cap or backbone.has_sinks:
                continue
            if getattr(backbone.config, "kv_lora_rank", None):  # Its values must be as large as its keys.
                continue
            if self._agree("Flash attention", "plain sequences count as trees", trial, (Flash, False), (Blocks, False)):
                backbone.kernels.add(Flash)

    def mixers(self) -> None:
        """transformers picks the fused kernels itself, and silently drops the boundaries where one takes none."""
        for backbone in self._scorer.backbones:
            if not (backbone.shares_prefixes and backbone.mixers):
                continue
            trial = functools.partial(trials.mixers, backbone, self._device)
            if self._agree("Packing for recurrent layers", "they run on padded rows", trial, (Packed,), (Rows,)):
                backbone.layout = Packed

    def experts(self) -> None:
        for backbone in self._scorer.backbones:
            if not stacked_experts(backbone.model):
                continue
            trial = functools.partial(experts.trial, backbone.model, self._device)
            if self._agree("Grouping the experts' products", "they run in a loop", trial, (True,), (False,)):
                experts.group_products(backbone.model, True)

    def head(self, compiler: Compiler = for_any_size) -> None:
        trial = functools.partial(trials.head, self._scorer.head, self._device)
        if self._agree("The fused head", "log-probabilities take several passes", trial, (compiler,), (None,)):
            self._scorer.head.fuse(compiler)

    def layers(self, compiler: Compiler = for_any_size, adapter: Any = None) -> None:
        trial = functools.partial(trials.layer, self._scorer.policy, self._device, adapter)
        if self._agree("Compiling the layers", "they run uncompiled", trial, (compiler,), (None,)):
            trials.compile_each(trials.layers_of(self._scorer.policy), compiler)

    def norms(self, compiler: Compiler = for_any_size) -> None:
        """For models whose layers cannot be compiled whole."""
        norms: list[nn.Module] = [m for m in self._scorer.modules() if type(m).__name__.endswith("RMSNorm")]
        trial = functools.partial(trials.norms, norms, self._device, self._dtype)
        if norms and self._agree("Compiling the norms", "they run uncompiled", trial, (compiler,), (None,)):
            trials.compile_each(norms, compiler)

    @torch.enable_grad()
    def _agree(self, name: str, otherwise: str, trial: Callable[..., list[Tensor]], fast: Any, plain: Any) -> bool:
        """Whether `trial` gives the same with the arguments `fast` as with `plain`."""

        def results(arguments: Any) -> list[Tensor]:
            with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
                torch.manual_seed(0)
                return [result.detach().float() for result in trial(*arguments)]

        try:
            pairs = zip(results(fast), results(plain), strict=True)
            error = float(torch.stack([(found - wanted).norm() / wanted.norm() for found, wanted in pairs]).max())
            fault = None if error < _TOLERANCE[self._dtype] else f"its results are off by {error:.2g}"
        except Exception as failure:
            log.warning("%s failed its trial", name, exc_info=True)
            fault = describe(failure).splitlines()[0]
        fault = self._any_fault(fault)
        if fault:
            self.warnings.append(f"{name} does not work here, so {otherwise}: {fault}")
        else:
            log.info("%s is within %.2g of plain torch", name, error)
            self.errors[name] = error
        return not fault

    def _any_fault(self, fault: str | None) -> str | None:
        """Ranks that share a tree must choose alike, since the attention kernel decides how it is padded and split."""
        group = self._scorer.policy.group
        if group.size == 1:
            return fault
        faults: list[str | None] = [None] * group.size
        torch.distributed.all_gather_object(faults, fault, group.process_group)
        return next(filter(None, faults), None)


def _has_plain_layers(backbone: Backbone) -> bool:
    """Whether they all attend over a tree, and are so alike that the trial of one speaks for the rest."""
    return backbone.shares_prefixes and not backbone.mixers and not backbone.config.is_heterogeneous


def speed_up(
    scorer: Scorer,
    device: torch.device,
    compiles: bool,
    adapter: Any = None,
    divided: bool = False,
    exact: bool = False,
) -> FastPaths:
    """Turns on what suits the device. `divided` is for ZeRO-3, and `exact` for runs that must repeat bit for bit."""
    paths = FastPaths(scorer, device)
    paths.experts()
    if device.type == "cuda":
        paths.attention(exact)
        # Every mixer begins with a convolution, which heeds boundaries only in this package's kernel.
        if importlib.util.find_spec("causal_conv1d"):
            paths.mixers()
    if not compiles:
        return paths
    paths.head()
    # A compiled layer keeps views of its weights, which ZeRO-3 could then not free. The routing of experts, and the
    # loops of recurrent layers, would be compiled anew for every batch.
    has_experts = any(name.endswith("experts") for name, _ in scorer.named_modules())
    if divided or has_experts or not _has_plain_layers(scorer.policy):
        paths.norms()
    else:
        paths.layers(adapter=adapter)
    return paths
