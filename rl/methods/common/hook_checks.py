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


def try_algorithm(algorithm: AlgorithmConfig) -> None:
    """An advantage that takes a `Group` may read anything in an episode, so only real ones can try it."""
    advantage, correction = algorithm.advantage.plugin, algorithm.correction
    has_fields = takes_group(advantage.load())
    if not has_fields:
        advantages_of(advantage.build(), *[[1.0, 0.0]] * len(advantage.inputs()))
    for config in filter(None, (algorithm.loss, correction)):
        config.require_valid_throughout()
    try:
        PolicyObjective(algorithm.loss.plugin, correction=correction.plugin if correction else None)(_made_up_tokens())
    except UserError as error:
        misses_a_field = has_fields and isinstance(error.__cause__, KeyError)
        if not misses_a_field:
            raise


def _made_up_tokens() -> dict[str, Tensor]:
    values = torch.linspace(-1, -0.1, 6).view(2, 3)
    tokens = dict.fromkeys(("sampling_logprobs", "reference_logprobs", "advantages", "weight"), values)
    tokens |= dict.fromkeys(("ids", "turns", "versions", "staleness"), torch.zeros(2, 3, dtype=torch.int64))
    outputs = {"logprobs": values.clone().requires_grad_(), "entropy": values.neg().requires_grad_()}
    return tokens | outputs | {"mask": values < 0}


def try_curricula(prepared: Prepared) -> None:
    recipe = prepared.recipe
    for env, tasks in prepared.train.items():
        config = recipe.envs[env].curriculum
        if isinstance(config, OwnCurriculumConfig):
            curriculum = OwnCurriculum(config.plugin, env, tasks, recipe.seed)
            curriculum.record(tasks[curriculum.draw(0, 0).task], [1.0, 0.0])
            curriculum.restore(curriculum.state())
