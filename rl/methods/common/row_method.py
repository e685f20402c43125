"""The base of methods that train on rows. Each says what a row becomes, what its loss is, and how it is scored."""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from statistics import fmean
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from rl.algorithms.credit import weigh
from rl.config.recipe import Recipe
from rl.config.stage import StageConfig
from rl.core.errors import UserError
from rl.core.plugins import DataSource, Function
from rl.core.sequences import Sequence
from rl.data.reading import Chores
from rl.data.row_env import Share
from rl.learner.step import Objective, Outputs
from rl.methods.base import Artifact, Method
from rl.methods.common.encoder import RowEncoder
from rl.methods.common.example_source import ExampleSource
from rl.methods.common.preflight import preflight
from rl.methods.common.read_examples import RowFiles, read_examples
from rl.orchestrator.learner_pool import LearnerPool
from rl.runs.analysis.statistics import interval
from rl.trainer.actors import RunActors
from rl.trainer.batches import BatchSource
from rl.trainer.evaluation import Evaluation
from rl.trainer.loop import Evaluator, learners_turn
from rl.trainer.prepared import Example, Prepared

Row = dict[str, Any]
Sources = Annotated[list[DataSource], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class RowConfig(StageConfig):
    """The options of every method that trains on rows. Extend it to add more."""

    train: Sources = Field(min_length=1)
    """The training rows: a file, a pattern with `*`, a data set on the hub or an earlier stage, or a list of them."""
    eval: list[DataSource] | DataSource | None = None
    """Held-out rows. A mapping here is the recipe's section `eval` instead."""
    columns: dict[str, str | Literal[False]] = {}
    """Which of your columns holds what, as in `{prompt: my_question}`. See docs/data.md."""
    filter: Function | dict[str, Any] | None = None
    """Keeps only the rows whose columns have these values, or for which this function returns true."""
    transform: Function | None = None
    """A function from a row to another, or to None to leave it out."""
    skip_unusable: Share = 0.0
    """Leaves out rows that cannot be used, up to this share of them, and lists their places."""
    eval_share: Share = 0.0
    """Holds out this share of the prompts of `train`, each with all its rows."""
    batch_size: PositiveInt = 32
    """Rows in a step, over all ranks."""
    epochs: PositiveFloat = 1.0
    """Passes over the rows. It sets `steps`, unless the recipe does. In a pipeline, giving it overrides the `steps`
    that the stages share.
    """
    dedupe: bool = True
    """Removes repeated rows, and rows whose prompts evaluation asks."""


C = TypeVar("C", bound=RowConfig)


def require_own_name(stage: str, envs: Collection[str]) -> None:
    """For a stage that records a held-out score under its own name."""
    if stage in envs:
        raise UserError(
            f"stages.{stage}: its held-out score would share a name with envs.{stage}.\nRename one of them."
        )


class RowMethod(Method[C]):
    """Trains on the rows of `train`. Define `read` and `objective`, and `correctness` to score held-out rows.

    Reading files, removing duplicates, shuffling and resuming are done for it. Any `envs` only evaluate.
    """

    Config: ClassVar[type[StageConfig]] = RowConfig
    takes: ClassVar[Mapping[str, Artifact]] = {"train": "sft"}
    needs_envs = False
    needs_reference: ClassVar[bool] = False
    """Whether each sequence gets the field `reference_logprobs`, from the model that the stage began with."""
    normalise: Literal["tokens", "sequences"] = "tokens"
    """What counts equally in a batch. It decides the field `weight`, which adds up to 1."""

    def read(self, place: str, row: Row, encoder: RowEncoder) -> Example | None:
        """None for a row that teaches nothing. For a bad one, raise a `UserError` that begins with `place`."""
        raise NotImplementedError(f"{type(self).__name__} must define read(self, place, row, encoder)")

    async def objective(self, sequences: list[Sequence], learner: LearnerPool) -> Objective:
        """The loss of this batch. `await learner.score(sequences, 1.0)` gives log-probabilities, if it needs some."""
        raise NotImplementedError(f"{type(self).__name__} must define objective(self, sequences, learner)")

    def correctness(self, sequence: Sequence, outputs: Outputs) -> float:
        """From 0 to 1, for a held-out row. `outputs` has each target's `logprobs`."""
        raise UserError(f"stages.{self.name}: this method scores no held-out rows.\nRemove `eval` and `eval_share`.")

    def baselines(self, train: list[Example], held_out: list[Example]) -> dict[str, list[float]]:
        """How each held-out row fares under rules that are fitted to the training rows, and read no text."""
        return {"chance": [0.5] * len(held_out)}

    def summarise(self, train: list[Example], held_out: list[Example], outputs: list[Outputs]) -> Row:
        """The line of `evals.jsonl`: the mean correctness, beside that of the best baseline."""
        values = [self.correctness(e.sequence, scored) for e, scored in zip(held_out, outputs, strict=True)]
        scores = _by_prompt(held_out, values)
        rivals = {name: _by_prompt(held_out, values) for name, values in self.baselines(train, held_out).items()}
        best = max(rivals, key=lambda name: fmean(rivals[name]))
        baseline = {"name": best, **_mean_with_interval(rivals[best])}
        return {**_mean_with_interval(scores), "n": len(scores), "rows": len(held_out), "baseline": baseline}

    @classmethod
    def inherit(cls, values: dict[str, Any], own: set[str]) -> None:
        # Environments without graders only supply prompts, so they cannot evaluate.
        values["envs"] = {name: env for name, env in values.get("envs", {}).items() if env.get("graders")}
        (options,) = values["stages"].values()
        if "epochs" in options and "steps" not in own:
            values.pop("steps", None)

    def adjust(self, recipe: Recipe) -> Recipe:
        require_own_name(self.name, recipe.envs)
        return recipe

    def prepare(self, recipe: Recipe) -> Prepared:
        config = self.config
        prepared, renderer, evaluated = preflight(recipe)
        prepared.needs_reference, prepared.evaluates_on_learner = self.needs_reference, True
        if config.eval or config.eval_share:
            prepared.scores.append(self.name)

        read = functools.partial(self.read, encoder=RowEncoder(prepared.model, renderer))
        chores = Chores(f"stages.{self.name}", config.columns, config.filter, config.transform, config.skip_unusable)
        held_out = [config.eval] if isinstance(config.eval, str) else config.eval or []
        files = RowFiles(self.name, config.train, held_out, config.eval_share, config.dedupe, chores)
        read_examples(prepared, files, read, renderer, evaluated)
        rows = len(prepared.examples)
        if rows and "steps" not in recipe.model_fields_set:
            prepared.recipe = recipe.replace(steps=math.ceil(config.epochs * rows / min(config.batch_size, rows)))
        return prepared

    def batch_source(self, prepared: Prepared, actors: RunActors) -> BatchSource:
        async def update(sequences: list[Sequence]) -> tuple[list[Sequence], Objective]:
            await self._add_reference(sequences, actors.learner)
            return weigh(sequences, self.normalise), await self.objective(sequences, actors.learner)

        return ExampleSource(self.name, prepared.examples, self.config.batch_size, prepared.recipe.seed, update)

    def evaluators(self, prepared: Prepared, actors: RunActors) -> list[Evaluator]:
        held_out = prepared.held_out_examples
        sequences = [example.sequence for example in held_out]

        async def score_held_out(version: int) -> Evaluation:
            async with learners_turn(actors.learner, actors.engines):
                await self._add_reference(sequences, actors.learner)
                outputs = await actors.learner.score(sequences, 1.0)
            row = self.summarise(list(prepared.examples.values()), held_out, outputs)
            return Evaluation([{"env": self.name, **row, "samples": 1, "failed": 0}], [])

        evaluators = super().evaluators(prepared, actors)
        return [*evaluators, score_held_out] if held_out else evaluators

    async def _add_reference(self, sequences: list[Sequence], learner: LearnerPool) -> None:
        """The reference never changes, so each sequence is scored by it once."""
        new = [sequence for sequence in sequences if "reference_logprobs" not in sequence.fields]
        if self.needs_reference and new:
            for sequence, outputs in zip(new, await learner.score(new, 1.0, reference=True), strict=True):
                sequence.fill("reference_logprobs", outputs["logprobs"])


def _mean_with_interval(values: list[float]) -> Row:
    low, high = interval(values)
    return {"score": fmean(values), "ci_low": low, "ci_high": high}


def _by_prompt(examples: list[Example], values: list[float]) -> list[float]:
    grouped = defaultdict(list)
    for example, value in zip(examples, values, strict=True):
        grouped[example.prompt].append(value)
    return list(map(fmean, grouped.values()))
