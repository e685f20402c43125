"""What every section of a recipe shares: strict keys, plugins and schedules."""

import math
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    PrivateAttr,
    TypeAdapter,
    model_serializer,
    model_validator,
)

from rl.core.errors import nearest
from rl.core.objects import KEEP_OBJECT
from rl.core.plugins import Kind, Plugin

_OUT_OF_SCOPE = ("pipeline_parallel", "fp8")
# What other systems call our keys.
_ELSEWHERE = {
    "learning_rate": "learner.lr",
    "max_steps": "steps",
    "output_dir": "run_dir",
    **dict.fromkeys(("kl_coef", "beta"), "algorithm.kl"),
    **dict.fromkeys(("num_generations", "n"), "algorithm.group_size"),
    **dict.fromkeys(("max_completion_length", "max_tokens"), "rollout.max_new_tokens"),
    **dict.fromkeys(
        ("expert_parallel", "expert_parallel_size", "expert_model_parallel_size"), "learner.expert_parallel"
    ),
    **dict.fromkeys(
        (
            "sequence_parallel",
            "sequence_parallel_size",
            "ulysses_sequence_parallel_size",
            "context_parallel",
            "context_parallel_size",
        ),
        "learner.sequence_parallel",
    ),
}
UNSUPPORTED = "Inflight does not support this. Remove it; the README lists the limits."

Strings = Annotated[
    list[Annotated[str, Field(min_length=1)]],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]
# An optional section: `true` takes its defaults, and `false` turns it off.
Switch = BeforeValidator(lambda value: {} if value is True else None if value is False else value)


def _auto_or_switch(value: Any) -> Any:
    if value not in ("auto", True, False):  # pydantic would report each of the two types by itself.
        raise ValueError("Use auto, true or false")
    return value


AutoOrSwitch = Annotated[Literal["auto"] | bool, BeforeValidator(_auto_or_switch)]


class BadKey(ValueError):
    """A fault in one key of the section being validated."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class Section(BaseModel):
    """A part of a recipe. It refuses unknown keys, and cannot be changed: `replace` and `with_value` give copies."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        validate_default=True,
    )

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def with_value(self, keys: tuple[str, ...], value: Any) -> Self:
        """A copy with one key changed, such as `("envs", "math", "weight")`."""
        return _with_value(self, keys, value)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict) or cls.model_config["extra"] == "allow":
            return values
        for key, value in values.items():
            if key not in cls.model_fields:
                if str(key).startswith(_OUT_OF_SCOPE):
                    raise BadKey(key, UNSUPPORTED)
                raise BadKey(key, f"there is no such key. {cls._hint(str(key))}")
            if isinstance(value, bool) and cls.model_fields[key].annotation in (int, float):
                raise BadKey(key, f"this must be a number, not {str(value).lower()}.")
        return values

    @classmethod
    def _hint(cls, key: str) -> str:
        key = _ELSEWHERE.get(key, key)
        sections = {name: f.annotation for name, f in cls.model_fields.items() if hasattr(f.annotation, "model_fields")}
        below = [f"{name}.{key}" for name, section in sections.items() if key in getattr(section, "model_fields", ())]
        found = [key] if "." in key else below
        return f"Did you mean {' or '.join(found)}?" if found else nearest(key, cls.model_fields)


def _with_value(holder: Any, keys: tuple[str, ...], value: Any) -> Any:
    if not keys:
        return value
    key, rest = keys[0], keys[1:]
    if isinstance(holder, dict):
        return holder | {key: _with_value(holder.get(key), rest, value)}
    return holder.replace(**{key: _with_value(getattr(holder, key), rest, value)})


PluginName = Annotated[str, KEEP_OBJECT]


class Use(Section):
    """A plugin. Keys that are not fields are the plugin's own options."""

    model_config = ConfigDict(extra="allow")
    kind: ClassVar[Kind]

    use: PluginName
    """The plugin: a registered name, `package.module:name` or `file.py:name`. Its options go beside this key."""
    _key: str = PrivateAttr("")
    _folder: str = PrivateAttr(".")

    @model_validator(mode="before")
    @classmethod
    def _bare_name(cls, value: Any) -> Any:
        return {"use": value} if isinstance(value, str) else value

    @property
    def plugin(self) -> Plugin:
        return Plugin(self.kind, self.use, dict(self.model_extra or {}), self._key, self._folder)


class Schedule(Section):
    """A number that changes with the step. A plain number is a constant one."""

    schedule: Literal["constant", "linear", "cosine", "wsd"] = "constant"
    """The shape after the warm-up. `wsd` holds `value`, and then falls linearly."""
    value: float
    """The value after the warm-up."""
    final: float = 0.0
    """The value at the end."""
    warmup: NonNegativeInt = 0
    """The number of steps in which it rises linearly to `value`."""
    steps: PositiveInt | None = None
    """The step at which it reaches `final`. By default, the run's last step."""
    decay: PositiveInt | None = None
    """For `wsd`, the number of steps in which it falls. By default, a tenth of `steps`."""

    @model_validator(mode="before")
    @classmethod
    def _bare_number(cls, value: Any) -> Any:
        return value if isinstance(value, dict | Schedule) else {"value": value}

    @model_validator(mode="after")
    def _keys_apply(self) -> Self:
        if self.schedule == "constant" and (self.final or self.steps):
            raise BadKey("schedule", "a constant has no final value or end. Set it to linear, cosine or wsd.")
        if self.schedule != "wsd" and self.decay:
            raise BadKey("decay", "only the schedule wsd takes this. Remove it, or use `steps`.")
        return self

    @model_serializer(mode="wrap")
    def _as_typed(self, dump: Any) -> Any:
        return self.value if self.is_constant else dump(self)

    @classmethod
    def of(cls, value: "float | Schedule") -> "Schedule":
        return cls.model_validate(value)

    def at(self, step: int, run_steps: int) -> float:
        """The value after `step` completed steps. It reaches `final` when the last one is complete."""
        end = self.steps or run_steps
        if step < self.warmup:
            return self.value * (step + 1) / self.warmup
        if self.schedule == "constant":
            return self.value
        start = max(self.warmup, end - (self.decay or math.ceil(end / 10)) if self.schedule == "wsd" else 0)
        progress = min(1.0, max(0.0, (step - start) / max(1, end - start)))
        left = (1 + math.cos(math.pi * progress)) / 2 if self.schedule == "cosine" else 1 - progress
        return self.final + (self.value - self.final) * left

    @property
    def is_constant(self) -> bool:
        return self.schedule == "constant" and not self.warmup

    @property
    def extremes(self) -> tuple[float, ...]:
        """Every value that it takes lies between two of these."""
        first = self.value / max(1, self.warmup)
        return (first, self.value) if self.schedule == "constant" else (first, self.value, self.final)

    @property
    def is_zero(self) -> bool:
        return not self.value and not self.final


def _not_negative(schedule: Schedule) -> Schedule:
    if min(schedule.value, schedule.final) < 0:
        raise ValueError("It cannot be negative")
    return schedule


def _positive(schedule: Schedule) -> Schedule:
    if schedule.is_zero:
        raise ValueError("It must be above 0")
    return schedule


NonNegativeSchedule = Annotated[Schedule, AfterValidator(_not_negative)]
PositiveSchedule = Annotated[NonNegativeSchedule, AfterValidator(_positive)]
"""It may start from 0, or fall to it."""


def plain_if_constant(kind: Any) -> BeforeValidator:
    """Validates a key as this kind of schedule, but leaves a constant a float, which is what plugins read there."""
    adapter = TypeAdapter(kind)

    def validate(value: Any) -> float | Schedule:
        schedule = adapter.validate_python(value)
        return schedule.value if schedule.is_constant else schedule

    return BeforeValidator(validate)


PositiveOrSchedule = Annotated[float | Schedule, plain_if_constant(PositiveSchedule)]
