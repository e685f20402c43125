"""Watching and overriding the experts that a transformers model's routers choose.

Families differ in how they score experts and weigh the chosen ones, but all choose with one `topk` over [tokens,
experts]. Only that call is intercepted, so the gate weights and their gradient still come from the model's own code.
"""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rl.core.errors import UserError, describe
from rl.models.loading import empty_decoder

_REMEDY = "Set learner.replay_routing=false."
_TRIAL_TOKENS = 3


class _Choosing(TorchFunctionMode):
    """Within it, `choose` gets each choice among this many experts, and returns the one to use."""

    def __init__(self, experts: int, choose: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._experts, self._choose = experts, choose

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Routers that first choose among groups of experts do so on tensors of other shapes.
        if func not in (torch.topk, Tensor.topk) or args[0].shape[1:] != (self._experts,):
            return func(*args, **kwargs)
        scores = args[0]
        chosen = self._choose(func(scores.detach(), *args[1:], **kwargs).indices)
        return torch.return_types.topk((scores.gather(1, chosen), chosen))


@dataclass(frozen=True)
class Routers:
    """The modules of a mixture that choose experts, in the order of their layers."""

    names: tuple[str, ...]
    experts: int
    top_k: int

    @classmethod
    def of(cls, config: Any) -> "Routers":
        """Runs each router without weights, and refuses a model whose choices cannot be intercepted."""
        model = empty_decoder(copy.deepcopy(config))  # Building a model writes to its configuration.
        kind = model.config.model_type
        blocks = {name: module for name, module in model.named_modules() if hasattr(module, "experts")}
        if not blocks:
            raise UserError(f"learner.replay_routing: {kind} has no experts that are routed.\n{_REMEDY}")
        if getattr(model.config, "topk_method", None) == "group_limited_greedy":
            raise UserError(
                f"learner.replay_routing: with topk_method group_limited_greedy, {kind} gives no weight to an expert "
                f"outside the groups that it chose itself.\n{_REMEDY}"
            )
        try:
            found = [_find_router(name, block, model.config.hidden_size) for name, block in blocks.items()]
            names, experts, top_k = zip(*found, strict=True)
            if len({*zip(experts, top_k, strict=True)}) > 1:
                raise ValueError("its layers differ in their numbers of experts")
        except Exception as error:
            raise UserError(
                f"learner.replay_routing: the routers of {kind} cannot be replayed: "
                f"{describe(error).splitlines()[0]}\n{_REMEDY}"
            ) from error
        return cls(names, experts[0], top_k[0])

    @property
    def layers(self) -> list[int]:
        """Each one's number among all the model's layers, some of which may be dense."""
        return [int(next(filter(str.isdigit, name.split(".")))) for name in self.names]

    def intercept(self, model: nn.Module, choose: Callable[[int, Tensor], Tensor]) -> None:
        """From now on, `choose` gets a router's place in `names` and its choice, [tokens, top_k], and may change it."""
        for place, name in enumerate(self.names):
            _intercept(model.get_submodule(name), self.experts, functools.partial(choose, place))


def _intercept(router: nn.Module, experts: int, choose: Callable[[Tensor], Tensor]) -> None:
    forward = router.forward

    def intercepted(*arguments: Any, **named: Any) -> Any:
        with _Choosing(experts, choose):
            return forward(*arguments, **named)

    router.forward = intercepted


def _find_router(name: str, block: Any, width: int) -> tuple[str, int, int]:
    """The name of the module that chooses for a block without storage, among how many experts, and how many of them."""
    weight = next(block.experts.parameters())
    experts = len(block.experts) if isinstance(block.experts, nn.ModuleList | nn.ModuleDict) else len(weight)
    router = block
    for child, module in block.named_children():
        # A plain linear layer only scores, and leaves the choice to the block.
        if child in ("gate", "router") and type(module) is not nn.Linear:
            name, router = f"{name}.{child}", module

    shapes: list[torch.Size] = []

    def note(chosen: Tensor) -> Tensor:
        shapes.append(chosen.shape)
        return chosen

    _intercept(router, experts, note)
    hidden = weight.new_empty(_TRIAL_TOKENS, width)
    if hasattr(block, "self_attn"):  # In Gemma 4 the decoder layer holds the experts itself.
        router(hidden)
    else:
        block.experts.forward = lambda rows, *_, **__: rows  # Theirs may need the values of the choice.
        block(hidden[None])
    if len(shapes) != 1 or shapes[0][0] != _TRIAL_TOKENS:
        raise ValueError("they do not choose each token's experts by one top-k")
    return name, experts, shapes[0][1]
