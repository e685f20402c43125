"""Plugins whose numeric options may be schedules."""

import dataclasses
import inspect
from collections.abc import Callable, Collection
from typing import Any, get_args, get_origin

import pydantic

from rl.config.section import BadKey, Schedule, Use
from rl.core.errors import UserError
from rl.core.plugins import Plugin


class ScheduledUse(Use):
    """The plugin itself only ever gets plain numbers."""

    @property
    def plugin(self) -> Plugin:
        """With each schedule at its `value`."""
        return self._with(lambda schedule: schedule.value)

    def plugin_at(self, step: int, run_steps: int) -> Plugin:
        return self._with(lambda schedule: schedule.at(step, run_steps))

    def require_valid_throughout(self) -> None:
        """So that a schedule does not leave an option's range only at the end of a long run."""
        for end in (min, max):
            try:
                self._with(lambda schedule, end=end: end(schedule.extremes)).checked_options()  # type: ignore[misc]
            except UserError as error:
                raise UserError(
                    f"{error}\nIts schedule reaches that. Set its `final`, which is 0 by default."
                ) from error

    @property
    def schedules(self) -> dict[str, Schedule]:
        """An option that is meant to take a dict still gets its dict."""
        written = super().plugin
        dicts = {name: value for name, value in written.options.items() if isinstance(value, dict)}
        numbers = {name for name, p in written.parameters().items() if _is_number(p)} if dicts else set()
        return {name: self._schedule(name, value) for name, value in dicts.items() if name in numbers}

    def _with(self, value_of: Callable[[Schedule], float]) -> Plugin:
        written = super().plugin
        values = {name: value_of(schedule) for name, schedule in self.schedules.items()}
        return dataclasses.replace(written, options=written.options | values)

    def _schedule(self, name: str, value: dict[str, Any]) -> Schedule:
        try:
            return Schedule.model_validate(value)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            cause = fault.get("ctx", {}).get("error")
            key, text = (cause.key, cause) if isinstance(cause, BadKey) else (fault["loc"][0], f"{fault['msg']}.")
            raise UserError(
                f"{self._key}.{name}.{key}: {text}\nWrite a number, or a schedule such as "
                "{schedule: linear, value: 0.3, final: 0.1}."
            ) from error


def _is_number(parameter: inspect.Parameter) -> bool:
    if parameter.annotation is parameter.empty:
        return isinstance(parameter.default, int | float) and not isinstance(parameter.default, bool)
    return _allows_float(parameter.annotation)


def _allows_float(annotation: Any) -> bool:
    """Also inside `Annotated` or a union, but not as the items of a container."""
    is_container = isinstance(get_origin(annotation), type) and issubclass(get_origin(annotation), Collection)
    return annotation is float or (not is_container and any(map(_allows_float, get_args(annotation))))
