"""The method `reward_model`: a classifier of whole replies from pairs, or of steps from labels."""

from collections import Counter, defaultdict
from typing import Any, Literal

from pydantic import NonNegativeFloat

from rl.algorithms.preferences import OutcomeReward, ProcessReward
from rl.config.algorithm import CriticConfig
from rl.config.recipe import Recipe
from rl.config.section import NonNegativeSchedule, Schedule
from rl.core.sequences import Sequence
from rl.learner.step import Objective, Outputs
from rl.methods.base import Artifact, Substage
from rl.methods.common.comparisons import labelled_steps, outcome_pair, steps_of
from rl.methods.common.encoder import RowEncoder
from rl.methods.common.pair_method import PairMethod, won
from rl.methods.common.row_method import Row, RowConfig
from rl.models.files import ModelFiles, classifier_of
from rl.orchestrator.learner_pool import LearnerPool
from rl.trainer.prepared import Example, Prepared


class RewardModelConfig(RowConfig):
    """The options of `reward_model`."""

    kind: Literal["outcome", "process"] = "outcome"
    """An `outcome` model learns from pairs, by the Bradley-Terry loss. A `process` model learns from labelled steps."""
    head_lr: NonNegativeSchedule = Schedule(value=3e-4)
    """The learning rate of the new head."""
    centre: NonNegativeFloat = 0.0
    """The weight of a penalty that keeps outcome scores near zero."""


class RewardModelling(PairMethod[RewardModelConfig]):
    """Trains a reward model, which the grader `reward_model` can then use."""

    Config = RewardModelConfig
    plays_episodes = False

    def __init__(self, name: str, config: RewardModelConfig) -> None:
        super().__init__(name, config)
        self._reads_steps = config.kind == "process"
        self.normalise = "tokens" if self._reads_steps else "sequences"

    @property
    def gives(self) -> tuple[Artifact, ...]:
        return ("reward_model",)

    @classmethod
    def expand(cls, name: str, keys: dict[str, Any]) -> list[Substage]:
        if keys.get("kind") == "process":  # Sampling gives no labels for steps.
            return [Substage(name, keys)]
        return super().expand(name, keys)

    def adjust(self, recipe: Recipe) -> Recipe:
        if recipe.learner.lora:  # A classifier is loaded whole.
            recipe = recipe.with_value(("learner", "lora", "export"), "merged")
        return super().adjust(recipe)

    def prepare(self, recipe: Recipe) -> Prepared:
        """It is trained as a critic is: through a head that gives each token a value."""
        classifier_of(ModelFiles.find(recipe.model).config())  # It refuses what could not be exported.
        prepared = super().prepare(recipe)
        prepared.critic, prepared.reward_kind = CriticConfig(lr=self.config.head_lr), self.config.kind
        return prepared

    def encode_pair(self, place: str, row: Row, encoder: RowEncoder) -> Sequence:
        return outcome_pair(place, row, encoder.for_classifier)

    def read(self, place: str, row: Row, encoder: RowEncoder) -> Example | None:
        if not self._reads_steps:
            return super().read(place, row, encoder)
        prompt, steps, labels = steps_of(place, row)
        about = {"prompt": prompt, "completion": str([steps, labels])}
        first_wrong = -1 if all(labels) else len(labels) - 1
        return Example(labelled_steps(place, row, encoder.for_classifier), about, len(steps), first_wrong)

    async def objective(self, sequences: list[Sequence], learner: LearnerPool) -> Objective:
        targets = sum(map(len, sequences))
        if self._reads_steps:
            return ProcessReward(batch_tokens=targets)
        return OutcomeReward(centre=self.config.centre, batch_tokens=targets)

    def correctness(self, sequence: Sequence, outputs: Outputs) -> float:
        if not self._reads_steps:
            return won(sequence.fields["side"] @ outputs["values"])
        # Whether it finds the first wrong step, or rightly finds none.
        return float(((outputs["values"] >= 0) == sequence.fields["labels"]).all())

    def baselines(self, train: list[Example], held_out: list[Example]) -> dict[str, list[float]]:
        if not self._reads_steps:
            return super().baselines(train, held_out)
        overall, by_length = Counter(example.label for example in train), defaultdict[int, Counter[int]](Counter)
        for example in train:
            by_length[example.length][example.label] += 1

        def is_commonest(example: Example, labels: Counter[int]) -> float:
            return float(labels.most_common(1)[0][0] == example.label)

        return {
            "majority": [is_commonest(example, overall) for example in held_out],
            "length only": [is_commonest(example, by_length.get(example.length, overall)) for example in held_out],
        }
