"""Finding tasks that have the same numbers, operators and data, and nearly the same words."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from rl.core.types import Task
from rl.data.likeness import parts

_LEAST_SHARED = 0.75
_LEAST_PHRASES = 12
# Where more tasks than this have the same facts, as in classification, that is no sign of a copy.
_LARGEST_FAMILY = 4
_SAMPLE = 1000
_DECISIVE = frozenset(
    """
    zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen
    eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety hundred thousand million billion dozen
    first second third fourth fifth last half quarter once twice double triple plus minus times divided sum product
    difference quotient add subtract multiply divide more less fewer most least largest smallest maximum minimum odd
    even and or no not never t cannot without true false
    """.split()  # noqa: SIM905
)

Phrase = tuple[str, str, str]


def reworded(
    facts: np.ndarray, task_at: Callable[[int], Task], among: np.ndarray | None = None
) -> Iterator[tuple[int, int]]:
    """The index of each task that rewords an earlier one, and the index of that one. `among` limits the facts."""
    order = np.argsort(facts, kind="stable")
    values, starts, sizes = np.unique(facts[order], return_index=True, return_counts=True)
    small = (values != 0) & (sizes > 1) & (sizes <= _LARGEST_FAMILY)
    if among is not None:
        small &= np.isin(values, among)
    if not small.any():
        return
    stock = _stock_phrases(facts, task_at)
    for start, size in zip(starts[small], sizes[small], strict=True):
        earlier: list[tuple[int, list[str], set[Phrase]]] = []
        for index in order[start : start + size].tolist():
            words = parts(task_at(index)).question
            decisive, own = [word for word in words if word in _DECISIVE], _phrases(words) - stock
            alike = (other for other, theirs, phrases in earlier if theirs == decisive and _alike(own, phrases))
            if (original := next(alike, None)) is None:
                earlier.append((index, decisive, own))
            else:
                yield index, original


def _phrases(words: list[str]) -> set[Phrase]:
    return set(zip(words, words[1:], words[2:], strict=False))


def _alike(first: set[Phrase], second: set[Phrase]) -> bool:
    shared = len(first & second)
    return shared >= max(_LEAST_PHRASES, _LEAST_SHARED * (len(first) + len(second) - shared))


def _stock_phrases(facts: np.ndarray, task_at: Callable[[int], Task]) -> set[Phrase]:
    """The phrases of shared instructions, which would make any two short questions look alike."""
    uses: Counter[Phrase] = Counter()
    families: defaultdict[Phrase, set[int]] = defaultdict(set)
    for index in np.random.default_rng(0).permutation(len(facts))[:_SAMPLE].tolist():
        words = parts(task_at(index)).question
        for phrase in _phrases(words[:300]) | _phrases(words[-300:]):
            uses[phrase] += 1
            families[phrase].add(int(facts[index]))
    return {phrase for phrase, count in uses.items() if count > 2 or len(families[phrase]) > 1}
