"""What is known about a stage before weights load."""

import functools
import json
from dataclasses import dataclass, field
from typing import Any

import xxhash

from rl.config.algorithm import CriticConfig
from rl.config.recipe import Recipe
from rl.core.errors import UserError
from rl.core.sequences import Sequence
from rl.core.types import Task
from rl.data.tasks import TaskSet
from rl.learner.memory import Estimate, Workload
from rl.learner.shape import ModelShape
from rl.models.files import ModelFiles
from rl.orchestrator.demand import Demand


@dataclass
class Example:
    """What a row becomes: a sequence to train on. The other fields are optional, and serve evaluation."""

    sequence: Sequence
    about: dict[str, Any] = field(default_factory=dict)
    """What identifies it beside its row's own columns, such as a prompt that was taken from both replies."""
    length: int = 0
    """All that a length-only baseline sees."""
    label: int = 0
    prompt: int = 0
    """A hash, which Inflight sets. Rows of one prompt are not independent, so they count as one in a score."""

    def fingerprint(self) -> str:
        """By its tokens, since a file may be edited or moved."""
        arrays = [array for path in self.sequence.paths for array in (path.ids, path.targets)]
        if "labels" in self.sequence.fields:
            arrays.append(self.sequence.fields["labels"])
        return xxhash.xxh3_64_hexdigest(b"".join(array.tobytes() for array in arrays))


@dataclass
class Prepared:
    """What a method's `prepare` found, and what it asks of the learner."""

    recipe: Recipe
    """With whatever depends on the data filled in, such as the steps of an epoch."""
    model: ModelFiles
    max_seq_len: int = 0

    train: dict[str, TaskSet] = field(default_factory=dict)
    held_out: dict[str, list[Task]] = field(default_factory=dict)
    replayable: set[str] = field(default_factory=set)
    """The environments of `train` whose calls are journalled."""
    training_digest: str = ""
    """Set by Inflight for the journal: of all that decides which weights a batch leads to."""
    examples: dict[str, Example] = field(default_factory=dict)
    """The training rows by their places, for a method that trains on rows."""
    held_out_examples: list[Example] = field(default_factory=list)
    scores: list[str] = field(default_factory=list)
    """The names of the held-out scores that the stage will record."""

    has_learner: bool = True
    needs_reference: bool = False
    teacher: ModelFiles | None = None
    """It takes the reference model's place."""
    critic: CriticConfig | None = None
    critic_model: ModelFiles | None = None
    reward_kind: str | None = None
    """If set, the critic's head is the result, and the model is exported as a classifier."""
    evaluates_on_learner: bool = False
    """If so, training waits for each evaluation."""

    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def demand(self) -> Demand:
        recipe = self.recipe
        return Demand(
            recipe.learner,
            recipe.rollout,
            has_learner=self.has_learner,
            has_engines=bool(recipe.envs),
            graders=recipe.grading.workers,
            servers=recipe.serve.engines if recipe.serves else 0,
            frozen=recipe.local_models,
            device=recipe.device,
            dtype=recipe.dtype,
            share_gpu=recipe.share_gpu,
        )

    @functools.cached_property
    def workload(self) -> Workload:
        """Not to be read before `prepare` has returned."""
        lora = self.recipe.learner.lora
        policy = ModelShape.of(self.model.config(), lora)
        reference = policy if self.needs_reference and not lora else None  # Under LoRA, the adapter is switched off.
        if self.teacher:
            reference = ModelShape.of(self.teacher.config())
        critic = ModelShape.of(self.critic_model.config()) if self.critic_model else None
        dtype = "float32" if self.recipe.dtype == "float32" else "bfloat16"  # As it would be on GPUs.
        return Workload(policy, dtype, self.max_seq_len, reference, critic)

    def memory(self, gpu_bytes: float | None) -> Estimate:
        return self.demand.memory(self.workload, gpu_bytes)

    def fingerprints(self) -> dict[str, str]:
        """What identifies each set of training data, by its key in the recipe."""
        ids = {f"envs.{env}": tasks.ids for env, tasks in self.train.items()}
        if self.examples:
            ids = {f"stages.{self.recipe.stage_name}": [example.fingerprint() for example in self.examples.values()]}
        return {key: xxhash.xxh3_64_hexdigest("\0".join(names).encode()) for key, names in ids.items()}

    def held_out_fingerprint(self) -> str:
        rows = [example.fingerprint() for example in self.held_out_examples]
        return fingerprint(*self.held_out.values(), beside=rows)

    def settle_long(self, problem: str) -> None:
        if self.recipe.rollout.long_prompts == "error":
            raise UserError(
                f"{problem}.\nRaise rollout.max_seq_len (now {self.max_seq_len}), "
                "or leave them out with rollout.long_prompts=drop."
            )
        self.warnings.append(f"{problem}. They are left out.")


def fingerprint(*sets: list[Task], beside: object = None) -> str:
    """Of tasks' contents, and of anything else that decides their scores."""
    tasks = [[(task.id, task.messages, task.data) for task in own] for own in sets]
    return xxhash.xxh3_64_hexdigest(json.dumps([tasks, beside], default=str).encode())
