"""What is known about a run before weights load."""

import json
from dataclasses import dataclass, field

import xxhash

from rl.config.recipe import Recipe
from rl.core.errors import UserError
from rl.core.types import Task
from rl.data.tasks import TaskSet
from rl.learner.memory import Estimate, estimate
from rl.methods.common.row_method import Example, Method
from rl.models.files import ModelFiles


@dataclass
class Examples:
    name: str
    method: Method
    train: dict[str, Example]
    held_out: list[Example]


@dataclass
class Prepared:
    recipe: Recipe
    model: ModelFiles
    critic_model: ModelFiles | None
    max_seq_len: int
    teacher: ModelFiles | None = None
    examples: Examples | None = None
    train: dict[str, TaskSet] = field(default_factory=dict)
    held_out: dict[str, list[Task]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def memory(self, gpu_bytes: float | None) -> Estimate:
        critic = self.critic_model and self.critic_model.config()
        teacher = self.teacher and self.teacher.config()
        return estimate(self.recipe, self.model.config(), critic, self.max_seq_len, gpu_bytes, teacher)

    def fingerprints(self) -> dict[str, str]:
        """What identifies each set of training data, by its key in the recipe."""
        ids = {f"envs.{env}": tasks.ids for env, tasks in self.train.items()}
        if self.examples:  # By their tokens, since a file may be edited or moved.
            ids = {f"stages.{self.examples.name}": list(map(_of_example, self.examples.train.values()))}
        return {key: xxhash.xxh3_64_hexdigest("\0".join(names).encode()) for key, names in ids.items()}

    def held_out_fingerprint(self) -> str:
        rows = list(map(_of_example, self.examples.held_out if self.examples else ()))
        return fingerprint(*self.held_out.values(), beside=rows)

    def settle_long(self, problem: str) -> None:
        if self.recipe.rollout.long_prompts == "error":
            raise UserError(
                f"{problem}.\nRaise rollout.max_seq_len (now {self.max_seq_len}), "
                "or leave them out with rollout.long_prompts=drop."
            )
        self.warnings.append(f"{problem}. They are left out.")


def _of_example(example: Example) -> str:
    arrays = [array for path in example.sequence.paths for array in (path.ids, path.targets)]
    labels = example.sequence.fields.get("labels", arrays[0][:0])
    return xxhash.xxh3_64_hexdigest(b"".join(array.tobytes() for array in (*arrays, labels)))


def fingerprint(*sets: list[Task], beside: object = None) -> str:
    """Of tasks' contents, and of anything else that decides their scores."""
    tasks = [[(task.id, task.messages, task.data) for task in own] for own in sets]
    return xxhash.xxh3_64_hexdigest(json.dumps([tasks, beside], default=str).encode())
