"""What a kind of stage implements. A plugin's method is found and run exactly as those beside this file are."""

from collections.abc import Mapping
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

from rl.config.recipe import Recipe
from rl.config.stage import StageConfig
from rl.runs.folder import RunFolder
from rl.runs.monitoring.display import Display
from rl.trainer.actors import RunActors
from rl.trainer.batches import BatchSource
from rl.trainer.evaluation import EvalSpec, Evaluation, evaluate
from rl.trainer.loop import Evaluator
from rl.trainer.prepared import Prepared

C = TypeVar("C", bound=StageConfig)

Artifact = Literal["policy", "reward_model", "sft", "pairs", "runs"]
"""What passes from stage to stage: a model, a file of rows, or whole run folders."""

DATA_FILES: dict[str, str] = {"sft": "sft.jsonl", "pairs": "pairs.jsonl"}
"""In a stage's `data` folder."""

RECIPE_KEYS = Recipe.model_fields.keys() - {"stages", "run_dir", "job", "serve", "tune"}
"""Those that a stage may set for itself, beside its method's options."""


def is_recipe_key(key: str, value: Any) -> bool:
    """`eval` is a stage's held-out file, or else the recipe's section."""
    return key in RECIPE_KEYS and (key != "eval" or isinstance(value, dict))


class Substage(NamedTuple):
    """One of the stages that an entry of `stages` comes to, before validation."""

    name: str
    keys: dict[str, Any]
    model_option: str | None = None
    """One of `keys`, whose model it runs instead of the pipeline's."""


class Method(Generic[C]):
    """A kind of stage: its options, its checks, where its batches come from, and how it is evaluated.

    The trainer does the rest, so every method resumes, fails over and is monitored in the same way. An instance holds
    no state but its options. To train on rows of data, extend `RowMethod` instead.
    """

    Config: ClassVar[type[StageConfig]] = StageConfig
    """Its options."""
    takes: ClassVar[Mapping[str, Artifact]] = {}
    """The options that may name an earlier stage, each with what it takes from there."""
    needs_envs: ClassVar[bool] = True
    needs_graders: ClassVar[bool] = True
    plays_episodes: ClassVar[bool] = True
    """If not, the recipe's `envs` and `frozen` are ignored."""
    runs_loop: ClassVar[bool] = True
    """If not, no actor is started, and `finish` does all its work."""

    def __init__(self, name: str, config: C) -> None:
        self.name, self.config = name, config

    @property
    def gives(self) -> tuple[Artifact, ...]:
        """What later stages can take from it."""
        return ("policy",)

    @classmethod
    def options_taking(cls, artifact: Artifact) -> list[str]:
        return [key for key, taken in cls.takes.items() if taken == artifact]

    @classmethod
    def expand(cls, name: str, keys: dict[str, Any]) -> list[Substage]:
        """A method that must first sample its data puts a stage for that before itself."""
        return [Substage(name, keys)]

    @classmethod
    def inherit(cls, values: dict[str, Any], own: set[str]) -> None:
        """Removes what does not suit it from a pipeline's shared keys. `own` are the keys that the stage set."""

    def adjust(self, recipe: Recipe) -> Recipe:
        """The recipe with whatever this method implies. It is the last step of loading."""
        return recipe

    def prepare(self, recipe: Recipe) -> Prepared:
        """Reads the data and makes every check, without loading weights. `rl check` is this."""
        raise NotImplementedError(f"{type(self).__name__} must define prepare(self, recipe)")

    def require_scores(self, scores: list[str]) -> None:
        """Raises if its options name a held-out score that is not among these, which are all that it will have."""

    def batch_source(self, prepared: Prepared, actors: RunActors) -> BatchSource:
        """Where each step's batch and objective come from."""
        raise NotImplementedError(f"{type(self).__name__} must define batch_source(self, prepared, actors)")

    def evaluators(self, prepared: Prepared, actors: RunActors) -> list[Evaluator]:
        """Each is called with the version to score. By default, the graded environments are played."""
        workers, spec = actors.workers, EvalSpec.of(prepared.recipe)
        graded = {env: tasks for env, tasks in prepared.held_out.items() if spec.envs[env].graders}
        if not workers or not graded:
            return []

        async def play_held_out(version: int) -> Evaluation:
            result = await evaluate(spec, graded, lambda request: workers.run(request, version))
            for row in result.rows:
                # Replies that break a grader may just be untrained. An environment that never ends is a bug.
                if row["env_errors"] == len(graded[row["env"]]) * row["samples"]:
                    workers.failures.require_some_worked(row["env"])
            return result

        return [play_held_out]

    def finish(self, prepared: Prepared, run: RunFolder, display: Display) -> dict[str, Any]:
        """Writes whatever else the stage gives, after its last step. Returns entries for `run.json`."""
        return {}
