"""An episode's tokens and messages, each stored once. Its calls are views of this.

Numbers are in the standard library's arrays, so that a grader's process need not import numpy.
"""

import itertools
from array import array
from collections.abc import Iterable
from typing import Any, NamedTuple

from rl.core.kept_sets import KeptSets
from rl.core.prefixes import Entry, PrefixStore

LIST_FIELDS = ("messages", "context_ids", "sampled_ids", "logprobs", "versions")
"""The fields of a `Call` that are made from its view when they are first read."""
NO_ROUTES = Entry(-1, 0, ())


class Sample(NamedTuple):
    """What is known about a reply's tokens, which are the last `tokens` of its call's ids."""

    tokens: int
    logprobs: "array[float]"
    versions: list[tuple[int, int]]
    """Each version, and how many tokens in a row it sampled."""
    kept: KeptSets | None = None
    """What each was drawn from, if top-p or top-k truncated the distribution and the call is trained."""

    @classmethod
    def of(cls, tokens: int, logprobs: list[float], versions: Iterable[int], kept: KeptSets | None = None) -> "Sample":
        single = array("f", logprobs)  # Engines compute in float32, so this seldom loses anything.
        exact = single if single.tolist() == logprobs else array("d", logprobs)
        return cls(tokens, exact, [(version, len(list(run))) for version, run in itertools.groupby(versions)], kept)


class Transcript:
    """Each of its members has an entry for each call, in the order that the calls ended."""

    def __init__(self) -> None:
        self.messages = PrefixStore()
        self.ids = PrefixStore()
        """A call's context, and then its reply. Only the context is ever shared with the parent."""
        self.routes = PrefixStore()
        """The experts chosen at each of a call's ids but the last, as numpy arrays, if the engine records them."""
        self.samples: list[Sample] = []

    def add(self, messages: Entry, ids: Entry, sample: Sample, routes: Entry = NO_ROUTES) -> "CallView":
        self.messages.append(messages)
        self.ids.append(ids)
        self.routes.append(routes)
        self.samples.append(sample)
        return CallView(self, len(self.samples) - 1)

    def add_lists(
        self,
        messages: list[Any],
        context_ids: list[int],
        sampled_ids: list[int],
        logprobs: list[float],
        versions: list[int],
        kept: KeptSets | None = None,
    ) -> "CallView":
        context = self.ids.entry_for(array("i", context_ids))
        context.tail.extend(sampled_ids)
        sample = Sample.of(len(sampled_ids), list(logprobs), versions, kept)
        return self.add(self.messages.entry_for(list(messages)), context, sample)


class CallView(NamedTuple):
    """One call's part of a transcript."""

    transcript: Transcript
    number: int

    @property
    def sample(self) -> Sample:
        return self.transcript.samples[self.number]

    @property
    def length(self) -> int:
        """Of the context and the reply together."""
        return self.transcript.ids[self.number].length

    @property
    def context_length(self) -> int:
        return self.length - self.sample.tokens

    @property
    def new_length(self) -> int:
        """Of the part of its context and reply that no earlier call holds."""
        return len(self.transcript.ids[self.number].tail)

    def ids(self, stop: int | None = None) -> "array[int]":
        """The context and the reply, or the first `stop` of those."""
        return array("i", b"".join(self.transcript.ids.parts(self.number, stop)))

    def route_parts(self) -> list[Any] | None:
        """Joined, they have a row for each of its ids but the last."""
        routes = self.transcript.routes
        if not routes[self.number].length:
            return None
        return [part for part in routes.parts(self.number) if len(part)]

    def continues(self, earlier: "CallView") -> bool:
        """Whether its context begins with the other's context and reply."""
        parent, shared, _ = self.transcript.ids[self.number]
        if self.transcript is earlier.transcript and parent == earlier.number:
            return shared == earlier.length
        return earlier.length <= self.context_length and self.ids(earlier.length) == earlier.ids()

    def messages(self) -> list[Any]:
        return list(itertools.chain.from_iterable(self.transcript.messages.parts(self.number)))

    def context_ids(self) -> list[int]:
        return self.ids(self.context_length).tolist()

    def sampled_ids(self) -> list[int]:
        tail = self.transcript.ids[self.number].tail
        return tail[len(tail) - self.sample.tokens :].tolist()

    def logprobs(self) -> list[float]:
        return self.sample.logprobs.tolist()

    def versions(self) -> list[int]:
        versions: list[int] = []
        for version, count in self.sample.versions:
            versions += [version] * count
        return versions
