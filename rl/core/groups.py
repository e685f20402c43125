"""Groups of episodes as the driver holds them: a reference to the episodes, and a few figures about each."""

import itertools
import pickle
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import xxhash

from rl.core.errors import Crash
from rl.core.prefixes import common_length
from rl.core.transcript import CallView
from rl.core.types import Draw, Episode, Outcome, Rollout, Score, Task

ENDINGS = ("stop", "length", "context", "tool", "turns", "time", "error")
_EXCERPT_CHARACTERS = 2000
_keys = itertools.count()


class Reference:
    """Stands for a value in the runtime's object store, which lasts as long as this does.

    An actor gets the value when `handle` is among the arguments of its call. A pickled reference is only its `key`,
    by which the actor finds that argument. A value that the driver has anyway is its own handle.
    """

    def __init__(self, handle: Any, size: int = 0) -> None:
        self.key, self.handle, self.size = next(_keys), handle, size

    def __getstate__(self) -> dict[str, int]:
        return {"key": self.key}


class TokenSpan(NamedTuple):
    """A process reward: the trained tokens `start` to `end` of an episode, and their score."""

    start: int
    end: int
    value: float


@dataclass
class Replayed:
    """What an episode took from the journal instead of sampling it."""

    calls: int = 0
    tokens: int = 0
    fresh_start: bool = False
    """Whether it had calls there that could not be used."""
    fault: str | None = None
    """Why its own calls could not be written there."""


@dataclass
class RolloutSummary(Outcome):
    """All that the driver needs to know about a `Rollout`, whose members of the same names these are."""

    place: str
    tokens: int
    versions: set[int]
    truncated: bool
    tool_counts: tuple[int, int]
    turns: int
    ending: str
    sampled_tokens: int
    """Unlike `tokens`, it counts untrained calls too."""
    longest_reply: int
    surprise: float
    """The negative sum of its trained tokens' log-probabilities."""
    cost: int
    """About how many tokens it adds to the learner's work, where its group shares a prompt."""
    reply_digest: int
    excerpt: str
    """The start of its completion."""
    error: str | None
    infrastructure_failed: bool
    scores: dict[str, Score]
    lost: bool
    crash: Crash | None
    tool_crashes: dict[str, Crash]
    spans: dict[str, list[TokenSpan]] = field(default_factory=dict)
    """By grader, where the spans of its score lie."""
    replayed: Replayed | None = None
    """None where its calls are not journalled."""


Played = Rollout | RolloutSummary
Summarised = tuple[bytes, tuple[int, list[RolloutSummary]]]
"""What a worker returns: a group for the object store, and for the driver its size and summaries."""


@dataclass
class RolloutGroup:
    """The episodes of one draw. `dropped` says why they will not be trained."""

    draw: Draw
    task: Task
    episodes: Reference
    """To what `pack` made of them."""
    rollouts: list[RolloutSummary]
    dropped: str | None = None

    @classmethod
    def of(cls, draw: Draw, task: Task, rollouts: list[Rollout]) -> "RolloutGroup":
        """For episodes that are in this process anyway."""
        packed = pack(rollouts)
        return cls(draw, task, Reference(packed, len(packed)), summarise(rollouts))

    @property
    def graded(self) -> list[RolloutSummary]:
        return [rollout for rollout in self.rollouts if rollout.failure is None]


def pack(rollouts: list[Rollout]) -> bytes:
    """As they travel. The task stays behind, since it may hold a plugin's objects, and scores are the driver's."""
    parts = [
        (r.episode.calls, r.episode.info, r.episode.out_of_context, r.error, r.infrastructure_failed) for r in rollouts
    ]
    return pickle.dumps(parts, pickle.HIGHEST_PROTOCOL)


def pack_and_summarise(rollouts: list[Rollout]) -> Summarised:
    packed = pack(rollouts)
    return packed, (len(packed), summarise(rollouts))


def unpack(packed: bytes, task: Task | None = None) -> list[Rollout]:
    task = task or Task("", [])
    return [
        Rollout(Episode(task, calls, info, out_of_context), error, infrastructure_failed)
        for calls, info, out_of_context, error, infrastructure_failed in pickle.loads(packed)
    ]


def summarise(rollouts: list[Rollout]) -> list[RolloutSummary]:
    """Of one group."""
    views = [[call.view for call in rollout.trained_calls] for rollout in rollouts]
    prompts = [own[0].ids(own[0].context_length) for own in views if own]
    shared = min((common_length(prompts[0], prompt) for prompt in prompts), default=0)
    saved = shared - shared // max(1, len(prompts))
    return [_summary(rollout, own, saved) for rollout, own in zip(rollouts, views, strict=True)]


def _summary(rollout: Rollout, views: list[CallView], saved: int) -> RolloutSummary:
    distinct = sum(view.new_length for view in views)
    return RolloutSummary(
        place=rollout.place,
        tokens=rollout.tokens,
        versions=rollout.versions,
        truncated=rollout.truncated,
        tool_counts=rollout.tool_counts,
        turns=len(views),
        ending=ending_of(rollout),
        sampled_tokens=sum(call.view.sample.tokens for call in rollout.episode.calls),
        longest_reply=max((view.sample.tokens for view in views), default=0),
        surprise=-sum(sum(view.sample.logprobs) for view in views),
        cost=max(1, distinct - saved),
        reply_digest=reply_digest([call.text for call in rollout.trained_calls]),
        excerpt=rollout.episode.completion[:_EXCERPT_CHARACTERS],
        error=rollout.error,
        infrastructure_failed=rollout.infrastructure_failed,
        scores=rollout.scores,
        lost=rollout.lost,
        crash=rollout.crash,
        tool_crashes=rollout.tool_crashes,
    )


def ending_of(rollout: Rollout) -> str:
    return ending(rollout.error, rollout.episode.out_of_context, rollout.truncated, rollout.episode.info)


def ending(error: str | None, out_of_context: bool, truncated: bool, info: dict[str, Any]) -> str:
    """Why an episode ended, as one of `ENDINGS`."""
    if error:
        return "error"
    if out_of_context:
        return "context"
    ended = info.get("ended")  # An `AgentEnv` says which of its limits it met.
    if isinstance(ended, str) and ended in ENDINGS:
        return ended
    if ended == "calls":  # A harness's `max_calls`.
        return "turns"
    return "length" if truncated or ended == "tokens" else "stop"


def reply_digest(texts: list[str]) -> int:
    """The same in every process, for replies that differ only in the space around them."""
    return xxhash.xxh3_64_intdigest("\0".join(text.strip() for text in texts).encode(errors="surrogatepass"))
