"""What is known about a run before weights load."""

from dataclasses import dataclass, field

import xxhash

from rl.config.schema import Recipe
from rl.core.errors import UserError
from rl.core.model import ModelFiles
from rl.core.sequences import Sequence
from rl.core.types import Task
from rl.data.tasks import TaskSet
from rl.learner.memory import Estimate, estimate


@dataclass
class Demonstrations:
    name: str
    train: dict[str, Sequence]
    held_out: list[Sequence]


@dataclass
class Prepared:
    recipe: Recipe
    model: ModelFiles
    critic_model: ModelFiles | None
    max_seq_len: int
    demonstrations: Demonstrations | None = None
    train: dict[str, TaskSet] = field(default_factory=dict)
    held_out: dict[str, list[Task]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def memory(self, gpu_bytes: float | None) -> Estimate:
        critic = self.critic_model and self.critic_model.config()
        return estimate(self.recipe, self.model.config(), critic, self.max_seq_len, gpu_bytes)

    def fingerprints(self) -> dict[str, str]:
        """What identifies each set of training data, by its key in the recipe."""
        ids = {f"envs.{env}": tasks.ids for env, tasks in self.train.items()}
        if self.demonstrations:
            ids = {f"stages.{self.demonstrations.name}": list(self.demonstrations.train)}
        return {key: xxhash.xxh3_64_hexdigest("\0".join(names).encode()) for key, names in ids.items()}

    def settle_long(self, problem: str) -> None:
        if self.recipe.rollout.long_prompts == "error":
            raise UserError(
                f"{problem}.\nRaise rollout.max_seq_len (now {self.max_seq_len}), "
                "or leave them out with rollout.long_prompts=drop."
            )
        self.warnings.append(f"{problem}. They are left out.")
