"""Trying a researcher's plugins on made-up numbers before weights load. A broken one raises `UserError`."""

import torch
from torch import Tensor

from rl.algorithms.credit import advantages_of
from rl.algorithms.objective import PolicyObjective
from rl.config.algorithm import AlgorithmConfig
from rl.config.env import OwnCurriculumConfig
from rl.core.api import takes_group
from rl.core.errors import UserError
from rl.data.own_curriculum import OwnCurriculum
from rl.trainer.prepared import Prepared


def try_algorithm(algorithm: AlgorithmConfig) -> list[str]:
    """Returns warnings. An advantage that takes a `Group` may read anything there, so only real episodes can try it."""
    advantage, correction = algorithm.advantage.plugin, algorithm.correction
    has_fields = takes_group(advantage.load())
    if not has_fields:
        advantages_of(advantage.build(), *[[1.0, 0.0]] * len(advantage.inputs()))
    for config in filter(None, (algorithm.loss, correction)):
        config.require_valid_throughout()
    objective = PolicyObjective(algorithm.loss.plugin, correction=correction.plugin if correction else None)
    try:
        return _broken_rules(objective)
    except UserError as error:
        misses_a_field = has_fields and isinstance(error.__cause__, KeyError)
        if not misses_a_field:
            raise
        return []


def _broken_rules(objective: PolicyObjective) -> list[str]:
    warnings, name = [], f"algorithm.loss: {objective.loss.use}"
    beside_worse, beside_better = _slopes(objective, [1.0, -1.0])[0], _slopes(objective, [1.0, 3.0])[0]
    if not torch.allclose(beside_worse, beside_better, equal_nan=True):
        warnings.append(
            f"{name} mixes rows, so its gradient depends on which episodes share a micro-batch. "
            "Compare episodes in the advantage, or with algorithm.whiten."
        )
    if objective.zero_without_advantage and _slopes(objective, [0.0, 0.0]).any():
        warnings.append(
            f"{name} has a gradient where advantages are zero, which is lost because it promises "
            "zero_without_advantage. Remove that."
        )
    return warnings


def _slopes(objective: PolicyObjective, advantages: list[float]) -> Tensor:
    """The gradient at the model's outputs, for two made-up episodes with these advantages."""
    values = torch.linspace(-1, -0.1, 6).view(2, 3)
    tokens = dict.fromkeys(("sampling_logprobs", "reference_logprobs", "weight"), values)
    tokens |= dict.fromkeys(("ids", "turns", "versions", "staleness"), torch.zeros(2, 3, dtype=torch.int64))
    tokens |= {"advantages": torch.tensor(advantages)[:, None].repeat(1, 3), "mask": values < 0}
    outputs = {"logprobs": values.clone().requires_grad_(), "entropy": values.neg().requires_grad_()}
    with torch.random.fork_rng(devices=[]):  # A loss may draw random numbers.
        loss, _ = objective(tokens | outputs)
    return torch.cat(torch.autograd.grad(loss, list(outputs.values()), materialize_grads=True), dim=1)


def try_curricula(prepared: Prepared) -> None:
    recipe = prepared.recipe
    for env, tasks in prepared.train.items():
        config = recipe.envs[env].curriculum
        if isinstance(config, OwnCurriculumConfig):
            curriculum = OwnCurriculum(config.plugin, env, tasks, recipe.seed)
            curriculum.record(tasks[curriculum.draw(0, 0).task], [1.0, 0.0])
            curriculum.restore(curriculum.state())
