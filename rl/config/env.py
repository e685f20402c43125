"""An environment's entry in a recipe."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from rl.config.grader import GraderConfig
from rl.config.section import NonNegativeSchedule, Schedule, Section, Switch, Use
from rl.core.plugins import RESERVED


class CurriculumConfig(Section):
    """Draws a task less often while its episodes keep getting the same score from the first grader."""

    floor: Annotated[float, Field(ge=0.01, le=1)] = 0.1
    """The lowest chance of being drawn. The chance is 4 / (4 + repeats), and one group with mixed scores
    restores it.
    """


class OwnCurriculumConfig(Use):
    """A subclass of `rl.Curriculum`, with its options."""

    kind = "curriculum"


class EnvConfig(Use):
    """A source of tasks, with its graders. One without training tasks, or with weight 0, is only evaluated."""

    kind = "env"
    graders: dict[str, GraderConfig] = {}
    """The reward functions, by name. RL needs at least one."""
    weight: NonNegativeSchedule = Schedule(value=1)
    """Its share of the groups, relative to the other environments."""
    timeout_s: PositiveFloat = 3600.0
    """The timeout of an episode, including its wait for the engine."""
    replayable: bool | None = None
    """Whether an interrupted episode is run again on its journalled replies, which also runs its tools again. By
    default the environment's class decides. See docs/faults.md.
    """
    max_tasks: PositiveInt = 2_000_000
    """How many tasks of each split are read."""
    dedupe: Literal["near", "exact", "none"] = "near"
    """Which duplicate tasks are removed. See docs/data.md."""
    curriculum: Annotated[CurriculumConfig | OwnCurriculumConfig | None, Switch] = None
    """Draws uninformative tasks less often. With `use`, a plugin picks the tasks instead. See docs/research.md."""

    @field_validator("curriculum", mode="before")
    @classmethod
    def _shipped_or_plugin(cls, value: Any) -> Any:
        """Chosen here, since pydantic would report a fault once for each of the two."""
        if isinstance(value, dict) and "use" in value:
            return OwnCurriculumConfig.model_validate(value)
        return value if isinstance(value, bool | Section | None) else CurriculumConfig.model_validate(value)


RESERVED.update({config.kind: tuple(config.model_fields) for config in (GraderConfig, EnvConfig)})
