"""What plugins implement, and what they are handed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, overload

from rl.core.types import Message, Reply, Task

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")


class Policy(Protocol):
    """The model being trained, as an environment sees it."""

    async def chat(
        self,
        messages: list[Message],
        *,
        tools: list[dict[str, Any]] | None = None,
        max_new_tokens: int | None = None,
        stop: Sequence[str] = (),
        train: bool = True,
    ) -> Reply:
        """Samples one reply. Stateless, and safe to call concurrently.

        `tools` are JSON schemas for the chat template, and `stop` adds to the recipe's stop strings.
        A call with `train=False` gets no gradient.
        """
        ...


def within_limit(policy: Policy, wanted: int | None) -> int | None:
    """A `max_new_tokens` that may lower the recipe's limit on a reply, but never raises it."""
    return min(filter(None, (wanted, getattr(policy, "max_new_tokens", None))), default=None)


class Env:
    """Lists tasks, and drives the policy through each. The constructor's arguments are its options.

    One instance serves many episodes at once, so keep an episode's state inside `run`.
    """

    def tasks(self, split: str) -> Iterable[Task]:
        """The tasks of `split`, which is "train" or "eval". Either may be empty."""
        raise NotImplementedError(f"{type(self).__name__} must define tasks(self, split)")

    async def run(self, task: Task, policy: Policy) -> dict[str, Any] | None:
        """Plays one episode, and may return JSON for graders. By default it asks for one reply."""
        await (policy.chat(task.messages, tools=task.tools) if task.tools else policy.chat(task.messages))
        return None


def asks_once(env: type | Env) -> bool:
    """Whether each episode is one call, made at once, with nothing returned."""
    return getattr(env if isinstance(env, type) else type(env), "run", None) is Env.run


@dataclass(frozen=True)
class Tokens:
    """What a loss sees: each episode's trained tokens, padded. Every shape is [sequences, tokens]."""

    logprobs: Tensor
    """Under the weights being trained. The only field with a gradient."""
    old_logprobs: Tensor
    """Under the policy that the update should stay near."""
    sampling_logprobs: Tensor
    """As the engine reported them."""
    advantages: Tensor
    mask: Tensor
    """False on padding, where the other fields are zero."""


@dataclass(frozen=True)
class GraderTraits:
    """What `@rl.grader` records on a grader."""

    minimum: float = 0.0
    group: bool = False
    timeout_s: float = 30.0


@overload
def grader(function: T, /) -> T: ...
@overload
def grader(*, minimum: float = 0.0, group: bool = False, timeout_s: float = 30.0) -> Callable[[T], T]: ...
def grader(function: Any = None, /, *, minimum: float = 0.0, group: bool = False, timeout_s: float = 30.0) -> Any:
    """Marks a function, or a class with `__call__`, as a grader. It may be sync or async.

    It takes an `Episode` and returns a float or a `Score`; with `group=True`, a list of each.
    A reply that makes it crash, or stall past `timeout_s`, scores `minimum`.
    """

    def mark(target: Any) -> Any:
        target.grader_traits = GraderTraits(minimum, group, timeout_s)
        return target

    return mark if function is None else mark(function)


def traits_of(target: object) -> GraderTraits:
    inner = getattr(target, "func", None)  # Of a `functools.partial`.
    return getattr(target, "grader_traits", getattr(inner, "grader_traits", GraderTraits()))


@overload
def loss(function: T, /) -> T: ...
@overload
def loss(*, zero_without_advantage: bool = False) -> Callable[[T], T]: ...
def loss(function: Any = None, /, *, zero_without_advantage: bool = False) -> Any:
    """Marks a function from `Tokens` to each token's loss, shaped [sequences, tokens].

    `zero_without_advantage` promises no gradient for a sequence whose advantages are all zero, so
    that the learner may skip it.
    """

    def mark(target: Any) -> Any:
        target.zero_without_advantage = zero_without_advantage
        return target

    return mark if function is None else mark(function)
