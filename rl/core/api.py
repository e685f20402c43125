"""What plugins implement, and what they are handed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar, get_args, overload

from rl.core.types import Episode, Message, Reply, Score, Task

if TYPE_CHECKING:
    from random import Random

    from torch import Tensor

T = TypeVar("T")
Need = Literal["entropy", "reference_logprobs"]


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

    replayable: bool = False
    """Whether an episode may be run again on the replies that it already got, after a crash. Its tools then run a
    second time, so they must be harmless to repeat, and should give the same results.
    """

    def tasks(self, split: str) -> Iterable[Task]:
        """The tasks of `split`, which is "train" or "eval". Either may be empty."""
        raise NotImplementedError(f"{type(self).__name__} must define tasks(self, split)")

    async def run(self, task: Task, policy: Policy) -> dict[str, Any] | None:
        """Plays one episode, and may return JSON for graders. By default it asks for one reply."""
        await (policy.chat(task.messages, tools=task.tools) if task.tools else policy.chat(task.messages))
        return None

    def is_one_call(self, task: Task) -> bool:
        """Whether `run` asks once for this task, without waiting. A deterministic run then batches the group."""
        return asks_once(self)


def asks_once(env: type | Env) -> bool:
    """Whether each episode is one call, made at once, with nothing returned."""
    return getattr(env if isinstance(env, type) else type(env), "run", None) is Env.run


@dataclass(frozen=True)
class Tokens:
    """What a loss sees: each episode's trained tokens, padded. Every shape is [sequences, tokens]."""

    logprobs: Tensor
    """Under the weights being trained. It has a gradient, as has `entropy`."""
    old_logprobs: Tensor
    """Under the policy that the update should stay near."""
    sampling_logprobs: Tensor
    """As the engine reported them."""
    advantages: Tensor
    mask: Tensor
    """False on padding, where the other fields are zero."""
    _: KW_ONLY
    ids: Tensor | None = None
    """The sampled token ids."""
    turns: Tensor | None = None
    """Which of its episode's trained calls each token is in, from 0."""
    versions: Tensor | None = None
    """The version of the weights that sampled each token."""
    staleness: Tensor | None = None
    """How many steps the learner is ahead of that version."""
    entropy: Tensor | None = None
    """Of the policy at each token. It is None unless the loss `needs` it."""
    reference_logprobs: Tensor | None = None
    """Under the run's first model. It is None unless the loss `needs` it."""
    fields: Mapping[str, Tensor] = field(default_factory=dict)
    """What an `@rl.advantage` attached, by name."""


@dataclass(frozen=True)
class Group:
    """What an `@rl.advantage` sees: those episodes of one task that got a reward."""

    task: Task
    episodes: list[Episode]
    rewards: Tensor
    """Shape [episodes], in float64."""
    scores: list[dict[str, Score]]
    """For each episode, each grader's score by its name in the recipe."""


class Curriculum:
    """Picks an environment's training tasks. The constructor's arguments are its options."""

    def pick(self, tasks: Sequence[Task], step: int, rng: Random) -> Task:
        """The task of the next group, which is sampled on the weights of `step`. `rng` is seeded for this pick."""
        raise NotImplementedError(f"{type(self).__name__} must define pick(self, tasks, step, rng)")

    def record(self, task: Task, rewards: list[float]) -> None:
        """Gets a group's rewards when a step takes it, or drops it."""

    def state(self) -> Any:
        """What it has learned, as JSON, for each checkpoint."""

    def restore(self, state: Any) -> None:
        """Takes that back when the run resumes or rolls back."""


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
def loss(*, zero_without_advantage: bool = False, needs: Need | Iterable[Need] = ()) -> Callable[[T], T]: ...
def loss(function: Any = None, /, *, zero_without_advantage: bool = False, needs: Need | Iterable[Need] = ()) -> Any:
    """Marks a function from `Tokens` to each token's loss, shaped [sequences, tokens].

    It may also return that with a dict of metrics, each a tensor of the same shape.
    `zero_without_advantage` promises no gradient for a sequence whose advantages are all zero, so
    that the learner may skip it. `needs` asks for `entropy` or `reference_logprobs`, which cost extra work.
    """
    wanted = frozenset([needs] if isinstance(needs, str) else needs)
    if not wanted <= set(get_args(Need)):
        raise ValueError(f"needs takes only {' and '.join(get_args(Need))}. The other fields are always there")

    def mark(target: Any) -> Any:
        target.zero_without_advantage, target.loss_needs = zero_without_advantage, wanted
        return target

    return mark if function is None else mark(function)


def needs_of(target: object) -> frozenset[Need]:
    """What `@rl.loss` recorded."""
    return getattr(target, "loss_needs", frozenset())


def advantage(function: T, /) -> T:
    """Marks an advantage that takes a `Group`, instead of only its rewards.

    It returns an entry for each episode: a number, or a tensor with a value for each trained token. An entry may
    also be a dict of those, with `advantages` and any fields of its own for the loss.
    """
    function.takes_group = True  # type: ignore[attr-defined]
    return function


def takes_group(target: object) -> bool:
    return getattr(target, "takes_group", False)
