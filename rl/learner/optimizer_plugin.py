"""Calling the plugin `learner.optimizer` for some of the trained tensors, and stepping what it returns."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from rl.core.errors import UserError, describe
from rl.weights.naming import full_shape

if TYPE_CHECKING:
    from rl.config.learner import LearnerConfig

# Each element's update depends on that element alone. Adagrad's does too, but it makes its state when it is built.
_ELEMENTWISE = (
    torch.optim.Adadelta,
    torch.optim.Adam,
    torch.optim.Adamax,
    torch.optim.AdamW,
    torch.optim.NAdam,
    torch.optim.RAdam,
    torch.optim.RMSprop,
    torch.optim.SGD,
)
_SET_BY_THE_LEARNER = ("params", "names", "lr")


def hidden_matrices(model: nn.Module) -> set[str]:
    """The names of the matrices inside the layers: of linear layers, routers, stacked experts and their adapters."""
    found = set()
    for name, parameter in model.named_parameters():
        path, _, leaf = name.rpartition(".")
        shape, owner = full_shape(parameter), model.get_submodule(path)
        is_in_a_layer = any(part.isdigit() for part in path.split("."))
        if not is_in_a_layer or len(shape) < 2 or min(shape[-2:]) == 1:
            continue
        # Some norms and all experts' biases have two dimensions too, and a convolution has three.
        is_table = isinstance(owner, nn.Embedding) or "norm" in type(owner).__name__.lower()
        is_linear = len(shape) == 2 and leaf == "weight" and not is_table
        is_stack = len(shape) == 3 and "experts" in path
        if is_linear or is_stack:
            found.add(name)
    return found


class OptimizerPlugin:
    """The recipe's function, with its options bound."""

    def __init__(self, config: "LearnerConfig") -> None:
        self.config = config
        self._function = config.optimizer.plugin.build()

    def build(self, tensors: Mapping[str, Tensor], role: str, hidden: bool, lr: float | None = None) -> "Stepper":
        """`hidden` says whether the tensors are hidden matrices, which never come together with others."""
        lr = lr or self.config.lr.value or 1.0  # Never 0, or the ratios between the groups' rates would be lost.
        parameters = {name: nn.Parameter(tensor) for name, tensor in tensors.items()}
        group = {
            "params": list(parameters.values()),
            "lr": lr,
            "betas": self.config.betas,
            "weight_decay": self.config.weight_decay,
            "role": role,
            "hidden": hidden,
            "names": {parameter: name for name, parameter in parameters.items()},
        }
        try:
            optimizer = self._function([group])
        except Exception as error:
            given = next(iter(tensors)) + (" and others" if len(tensors) > 1 else "")
            remedy = 'Correct it. It must take any tensor, and `groups[0]["hidden"]` tells the hidden matrices apart.'
            raise self.fault(f"failed when given {given}: {describe(error)}", remedy) from error
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise self.fault(f"returned {type(optimizer).__name__}.", "Return one torch.optim.Optimizer.")
        taken = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        if taken != set(map(id, parameters.values())):
            remedy = "Put each in one group. To freeze a tensor, give its group an lr of 0."
            raise self.fault("does not optimize exactly the tensors that it is given.", remedy)
        if not all("lr" in group for group in optimizer.param_groups):
            raise self.fault("has a group without `lr`.", "Keep that key, since the learner sets it for each update.")
        return Stepper(optimizer, parameters, lr)

    def fault(self, cause: str, remedy: str) -> UserError:
        return UserError(f"learner.optimizer: {self.config.optimizer.use} {cause}\n{remedy}")


class Stepper:
    """One optimizer that the plugin has returned. Its parameters hold weights only during a step."""

    def __init__(self, optimizer: torch.optim.Optimizer, parameters: dict[str, nn.Parameter], lr: float) -> None:
        self.optimizer, self.parameters = optimizer, parameters
        self.rate_scales = [float(group["lr"]) / lr for group in optimizer.param_groups]
        """Each group's rate over the learner's."""
        self._groups = {id(p): group for group in optimizer.param_groups for p in group["params"]}
        self._as_built = {
            id(group): {key: repr(value) for key, value in group.items() if key not in _SET_BY_THE_LEARNER}
            for group in optimizer.param_groups
        }
        self._nothing = next(iter(parameters.values())).new_empty(0)
        for parameter in parameters.values():
            parameter.data = self._nothing

    @property
    def claims_elementwise(self) -> bool:
        """Whether it says that it may be given flat pieces of its tensors. State that it has made already is whole."""
        is_declared = getattr(self.optimizer, "elementwise", type(self.optimizer) in _ELEMENTWISE)
        return bool(is_declared) and not any(self.optimizer.state.values())

    def keep_only(self, names: Collection[str]) -> None:
        self.parameters = {name: parameter for name, parameter in self.parameters.items() if name in names}
        kept = set(map(id, self.parameters.values()))
        for group in self.optimizer.param_groups:
            group["params"] = [parameter for parameter in group["params"] if id(parameter) in kept]

    @torch.no_grad()
    def step(self, rate: float, tensors: Mapping[str, tuple[Tensor, Tensor | None]]) -> None:
        """Takes the weights and the gradient of each parameter, and updates those weights in place."""
        for group, scale in zip(self.optimizer.param_groups, self.rate_scales, strict=True):
            group["lr"] = rate * scale
        for name, parameter in self.parameters.items():
            parameter.data, parameter.grad = tensors[name]
        self.optimizer.step()
        for name, parameter in self.parameters.items():
            weights, _ = tensors[name]
            if parameter.data_ptr() != weights.data_ptr():  # It has assigned to `.data`.
                weights.copy_(parameter.data)
            parameter.grad, parameter.data = None, self._nothing

    def state_of(self, name: str) -> dict[str, Any]:
        return self.optimizer.state.get(self.parameters[name], {})

    def group_state_of(self, name: str) -> dict[str, Any]:
        """What steps have written into its group, where some optimizers count them. The rest is the recipe's to say."""
        group = self._groups[id(self.parameters[name])]
        as_built = self._as_built[id(group)]
        return {
            key: value
            for key, value in group.items()
            if key not in _SET_BY_THE_LEARNER and (torch.is_tensor(value) or repr(value) != as_built.get(key))
        }

    def restore(self, name: str, state: dict[str, Any], group_state: dict[str, Any]) -> None:
        """From tensors on the host, which go where `Optimizer.load_state_dict` would put them."""
        parameter = self.parameters[name]
        group = self._groups[id(parameter)]
        counts_on_host = not (group.get("fused") or group.get("capturable"))

        def placed(values: dict[str, Any]) -> dict[str, Any]:
            return {
                key: value if key == "step" and counts_on_host else _on(parameter.device, value)
                for key, value in values.items()
            }

        self.optimizer.state[parameter] = placed(state)
        group.update(placed(group_state))


def _on(device: torch.device, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _on(device, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_on(device, item) for item in value)
    return value.to(device) if torch.is_tensor(value) else value
