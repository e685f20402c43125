"""The methods that train on rows. Each says what a row becomes, what its loss is, and how it is scored."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from rl.algorithms.credit import weigh
from rl.algorithms.objective import Likelihood
from rl.algorithms.preferences import Dpo, OutcomeReward, ProcessReward
from rl.config.stage import DpoConfig, RewardModelConfig, SftConfig, Stage
from rl.core.sequences import Sequence
from rl.learner.step import Objective, Outputs
from rl.methods.common.comparisons import labelled_steps, outcome_pair, pair_of, preference, steps_of
from rl.methods.common.demonstrations import demonstration
from rl.models.files import ModelFiles, classifier_of
from rl.models.rendering import Renderer
from rl.rollout.classifier import RewardEncoder
from rl.runs.analysis.statistics import interval, student_interval

if TYPE_CHECKING:
    from rl.orchestrator.learner_pool import LearnerPool

Row = dict[str, Any]
_TIE = 1e-3  # A margin below this is rounding.


@dataclass
class Example:
    sequence: Sequence
    about: Row = field(default_factory=dict)
    """What identifies it beside its row's own columns, such as a prompt that was taken from both replies."""
    length: int = 0
    """All that a length-only baseline sees."""
    label: int = 0
    prompt: int = 0
    """A hash. Rows of one prompt are not independent, so they count as one in a score."""


@dataclass
class Method:
    renderer: Renderer
    encoder: RewardEncoder

    def read(self, place: str, row: Row) -> Example | None:
        """None for a row that teaches nothing."""
        raise NotImplementedError

    async def prepare(self, sequences: list[Sequence], learner: "LearnerPool") -> None:
        """Adds any fields that need the learner."""

    def update(self, sequences: list[Sequence]) -> tuple[list[Sequence], Objective]:
        raise NotImplementedError

    def correctness(self, sequence: Sequence, outputs: Outputs) -> float:
        raise NotImplementedError

    def baselines(self, train: list[Example], held_out: list[Example]) -> dict[str, list[float]]:
        """How each held-out row fares under rules that are fitted to the training rows, and read no text."""
        raise NotImplementedError

    def summarise(self, train: list[Example], held_out: list[Example], outputs: list[Outputs]) -> Row:
        scores = _by_prompt(held_out, [self.correctness(e.sequence, o) for e, o in zip(held_out, outputs, strict=True)])
        rivals = {name: _by_prompt(held_out, values) for name, values in self.baselines(train, held_out).items()}
        name = max(rivals, key=lambda name: fmean(rivals[name]))
        baseline = {"name": name, "score": fmean(rivals[name]), **_ends(interval(rivals[name]))}
        return {
            "score": fmean(scores),
            "n": len(scores),
            **_ends(interval(scores)),
            "rows": len(held_out),
            "baseline": baseline,
        }


def _ends(ends: tuple[float, float]) -> Row:
    return {"ci_low": ends[0], "ci_high": ends[1]}


def _by_prompt(examples: list[Example], values: list[float]) -> list[float]:
    grouped = defaultdict(list)
    for example, value in zip(examples, values, strict=True):
        grouped[example.prompt].append(value)
    return list(map(fmean, grouped.values()))


@dataclass
class Imitation(Method):
    stage: SftConfig

    def read(self, place: str, row: Row) -> Example:
        return Example(demonstration(place, row, self.renderer, self.stage.chat_template))

    def update(self, sequences: list[Sequence]) -> tuple[list[Sequence], Objective]:
        return weigh(sequences), Likelihood()

    def summarise(self, train: list[Example], held_out: list[Example], outputs: list[Outputs]) -> Row:
        """Higher scores are better everywhere, so the score is the log-probability of a token, and not the loss."""
        means = [float(scored["logprobs"].mean()) for scored in outputs]
        return {"score": fmean(means), "n": len(means), **_ends(student_interval(means)), "loss": -fmean(means)}


class _OnPairs(Method):
    def sequence(self, place: str, row: Row) -> Sequence:
        raise NotImplementedError

    def read(self, place: str, row: Row) -> Example | None:
        prompt, chosen, rejected = pair_of(place, row)
        if chosen == rejected:
            return None
        longer = int(np.sign(len(str(chosen)) - len(str(rejected))))
        return Example(self.sequence(place, row), {"prompt": prompt, "completion": str([chosen, rejected])}, longer)

    def baselines(self, train: list[Example], held_out: list[Example]) -> dict[str, list[float]]:
        way = 1 if sum(example.length for example in train) >= 0 else -1
        return {
            "length only": [(1 + way * example.length) / 2 for example in held_out],
            "chance": [0.5] * len(held_out),
        }


def _won(margin: float) -> float:
    return 0.5 if abs(margin) < _TIE else float(margin > 0)


@dataclass
class DirectPreference(_OnPairs):
    stage: DpoConfig

    def sequence(self, place: str, row: Row) -> Sequence:
        return preference(place, row, self.renderer, self.stage.chat_template)

    async def prepare(self, sequences: list[Sequence], learner: "LearnerPool") -> None:
        """The reference never changes, so each pair is scored by it once."""
        if new := [sequence for sequence in sequences if "reference_logprobs" not in sequence.fields]:
            for sequence, outputs in zip(new, await learner.score(new, 1.0, reference=True), strict=True):
                sequence.fill("reference_logprobs", outputs["logprobs"])

    def update(self, sequences: list[Sequence]) -> tuple[list[Sequence], Objective]:
        return weigh(sequences, "sequences"), Dpo(beta=self.stage.beta, batch_tokens=sum(map(len, sequences)))

    def correctness(self, sequence: Sequence, outputs: Outputs) -> float:
        return _won(sequence.fields["side"] @ (outputs["logprobs"] - sequence.fields["reference_logprobs"]))


@dataclass
class Outcome(_OnPairs):
    stage: RewardModelConfig

    def sequence(self, place: str, row: Row) -> Sequence:
        return outcome_pair(place, row, self.encoder)

    def update(self, sequences: list[Sequence]) -> tuple[list[Sequence], Objective]:
        return weigh(sequences, "sequences"), OutcomeReward(centre=self.stage.centre, batch_tokens=2 * len(sequences))

    def correctness(self, sequence: Sequence, outputs: Outputs) -> float:
        return _won(sequence.fields["side"] @ outputs["values"])


class Process(Method):
    def read(self, place: str, row: Row) -> Example:
        prompt, steps, labels = steps_of(place, row)
        about, wrong = {"prompt": prompt, "completion": str([steps, labels])}, -1 if all(labels) else len(labels) - 1
        return Example(labelled_steps(place, row, self.encoder), about, len(steps), wrong)

    def update(self, sequences: list[Sequence]) -> tuple[list[Sequence], Objective]:
        return weigh(sequences), ProcessReward(batch_tokens=sum(map(len, sequences)))

    def correctness(self, sequence: Sequence, outputs: Outputs) -> float:
        """Whether it finds the first wrong step, or rightly finds none."""
        return float(((outputs["values"] >= 0) == sequence.fields["labels"]).all())

    def baselines(self, train: list[Example], held_out: list[Example]) -> dict[str, list[float]]:
        overall, by_length = Counter(example.label for example in train), defaultdict[int, Counter[int]](Counter)
        for example in train:
            by_length[example.length][example.label] += 1
        rules = {"majority": lambda _: overall, "length only": lambda length: by_length.get(length, overall)}
        return {
            name: [float(rule(e.length).most_common(1)[0][0] == e.label) for e in held_out]
            for name, rule in rules.items()
        }


def method_of(stage: Stage, model: ModelFiles, renderer: Renderer) -> Method:
    encoder = RewardEncoder(model, renderer)
    if isinstance(stage, RewardModelConfig):
        classifier_of(model.config())  # It refuses what could not be exported.
        return Process(renderer, encoder) if stage.kind == "process" else Outcome(renderer, encoder, stage)
    if isinstance(stage, DpoConfig):
        return DirectPreference(renderer, encoder, stage)
    assert isinstance(stage, SftConfig)
    return Imitation(renderer, encoder, stage)
