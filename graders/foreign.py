"""Reward functions written for TRL and verl, called as those libraries call them. Neither is imported."""

import asyncio
import copy
import difflib
import inspect
import math
import numbers
from collections import defaultdict
from collections.abc import Callable, Mapping
from statistics import fmean
from typing import Any

import rl

_TRL_INPUTS = ("prompts", "completions", "completion_ids")
_TRL_HIDDEN_COLUMNS = ("prompt", "completion", "completion_ids")


class _Function:
    """A user's function, sync or async, with options bound."""

    def __init__(self, name: str, function: Callable[..., Any], options: dict[str, Any]) -> None:
        if not callable(function):
            raise rl.UserError(f"{name} is not a function, and makes none.\nName a reward function.")
        self.name, self._function, self._options = name, function, options
        parameters = inspect.signature(function).parameters.values()
        self.named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        self.takes_anything = any(p.kind is p.VAR_KEYWORD for p in parameters)
        # One loop for all calls, since a function may keep a client that is tied to it.
        self._runner = asyncio.Runner()
        for option in options.keys() - self.named.keys():
            # These functions nearly all take **kwargs, which would swallow a misspelt option.
            close = difflib.get_close_matches(option, self.named.keys() - options.keys(), n=1, cutoff=0.8)
            if close or not self.takes_anything:
                remedy = f"Did you mean {close[0]}?" if close else f"It takes: {', '.join(self.named)}."
                raise rl.UserError(f"{name} has no option {option}. {remedy}")

    def lacks(self, arguments: Mapping[str, Any]) -> list[str]:
        given = {*arguments, *self._options}
        return [name for name, p in self.named.items() if p.default is p.empty and name not in given]

    def __call__(self, arguments: Mapping[str, Any]) -> Any:
        taken = {name: value for name, value in arguments.items() if self.takes_anything or name in self.named}
        result = self._function(**taken | self._options)
        return self._runner.run(result) if inspect.iscoroutine(result) else result


def _text(episode: rl.Episode) -> str:
    """The last reply as it was sampled, reasoning included."""
    return episode.messages[-1]["content"] if episode.calls else ""


def _numeric(values: Mapping[str, Any]) -> dict[str, float]:
    # NumPy's and torch's scalars are not all `numbers.Real`.
    plain = {name: value.item() if getattr(value, "ndim", None) == 0 else value for name, value in values.items()}
    return {name: float(value) for name, value in plain.items() if isinstance(value, numbers.Real)}


class _UnknownState(rl.UserError, AttributeError):
    """Also an AttributeError, so that `getattr` with a default works."""


class _TrainerState:
    def __init__(self, **known: Any) -> None:
        vars(self).update(known)

    def __getattr__(self, name: str) -> Any:
        raise _UnknownState(f"it reads trainer_state.{name}. Give it in the option trainer_state: {{{name}: ...}}")


@rl.grader(group=True)
class Trl:
    """A TRL reward function, or a factory of one. Further options are passed to it."""

    def __init__(
        self,
        function: rl.Function,
        conversational: bool | None = None,
        optional_columns: tuple[str, ...] = (),
        trainer_state: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        target = rl.load_function(function)
        self._function = _Function(function, target, options)
        if inspect.isclass(target) or not (self._function.takes_anything or self._function.named.keys() & _TRL_INPUTS):
            if missing := self._function.lacks({}):
                raise rl.UserError(
                    f"{function} takes no completions, so it is taken for a factory, and it needs {missing[0]}.\n"
                    "Add that option, or name a TRL reward function."
                )
            self._function = _Function(function, target(**options), {})
        self._conversational, self._optional, self._state = conversational, optional_columns, trainer_state or {}

    def __call__(self, episodes: list[rl.Episode]) -> list[rl.Score]:
        metrics: dict[str, list[float]] = defaultdict(list)
        extras: dict[str, list[Any]] = defaultdict(list)
        step = max((max(call.versions, default=0) for e in episodes for call in e.calls), default=0)
        arguments = self._columns(episodes) | {
            **dict(zip(_TRL_INPUTS, map(list, zip(*map(self._inputs, episodes), strict=True)), strict=True)),
            "trainer_state": _TrainerState(**{"global_step": step} | self._state),
            "log_extra": lambda column, values: extras[column].extend(values),
            "log_metric": lambda name, value: metrics[name].append(float(value)),
        }
        if missing := self._function.lacks(arguments):
            raise rl.UserError(
                f"it needs the column {missing[0]!r}, but this row has: {', '.join(episodes[0].task.data) or 'none'}. "
                f"If some rows leave it empty on purpose, set optional_columns: [{missing[0]}]"
            )
        rewards = self._function(arguments)
        if not hasattr(rewards, "__len__") or len(rewards) != len(episodes):
            raise rl.UserError(f"it must return one reward for each completion, but gave {str(rewards)[:80]}")
        means = {name: fmean(values) for name, values in metrics.items()}
        own = [_numeric({name: v[i] for name, v in extras.items() if i < len(v)}) for i in range(len(episodes))]
        return [
            rl.Score.not_applicable() if reward is None or math.isnan(reward) else rl.Score(reward, parts=means | parts)
            for reward, parts in zip(rewards, own, strict=True)
        ]

    def _columns(self, episodes: list[rl.Episode]) -> dict[str, Any]:
        names = dict.fromkeys([*(name for e in episodes for name in e.task.data), *self._optional])
        return {name: [e.task.data.get(name) for e in episodes] for name in names if name not in _TRL_HIDDEN_COLUMNS}

    def _inputs(self, episode: rl.Episode) -> tuple[Any, Any, list[int]]:
        """The prompt, the completion and its ids."""
        ids = [token for call in episode.calls if call.train for token in call.sampled_ids]
        prompt, opening = episode.task.data.get("prompt"), episode.task.messages
        if not (self._conversational or (self._conversational is None and not isinstance(prompt, str))):
            return prompt if isinstance(prompt, str) else opening[-1]["content"], _text(episode), ids
        turns = episode.messages[len(opening) :] if episode.messages[: len(opening)] == opening else []
        return opening, turns or [{"role": "assistant", "content": _text(episode)}], ids


@rl.grader
class Verl:
    """A verl `compute_score` function, on rows with verl's columns. Further options are passed to it."""

    def __init__(self, function: rl.Function, reward_fn_key: str = "data_source", **options: Any) -> None:
        self._function, self._key = _Function(function, rl.load_function(function), options), reward_fn_key
        if missing := self._function.lacks(
            dict.fromkeys(("data_source", "solution_str", "ground_truth", "extra_info"))
        ):
            raise rl.UserError(
                f"{function} needs {missing[0]}, but gets data_source, solution_str, ground_truth and extra_info.\n"
                "Add it as an option, or name a function that scores one reply."
            )

    def __call__(self, episode: rl.Episode) -> rl.Score:
        row = copy.deepcopy(episode.task.data)
        reward_model, extra_info = row["reward_model"], row.get("extra_info") or {}
        for column, value in (("reward_model", reward_model), ("extra_info", extra_info)):
            if not isinstance(value, dict):
                raise rl.UserError(f"the column {column} must hold a mapping, as in verl, not {str(value)[:80]!r}")
        result = self._function(
            {
                "data_source": row[self._key],
                "solution_str": _text(episode),
                "ground_truth": reward_model.get("ground_truth"),
                # A turn is the user's or the assistant's.
                "extra_info": extra_info | {"num_turns": 2 * len(episode.calls), "rollout_reward_scores": {}},
            }
        )
        if not isinstance(result, Mapping):
            return rl.Score(result)
        if "score" not in result:
            raise rl.UserError(f"it returned a dict without the key score, only: {', '.join(map(str, result))}")
        return rl.Score(result["score"], parts=_numeric({k: v for k, v in result.items() if k != "score"}))
