"""Sequences that begin alike, such as the contexts of one conversation, with each shared prefix stored once."""

import bisect
from typing import Any, NamedTuple


class Entry(NamedTuple):
    """The first `shared` items of the entry numbered `parent`, and then `tail`. Without any, `parent` is -1."""

    parent: int
    shared: int
    tail: Any

    @property
    def length(self) -> int:
        return self.shared + len(self.tail)


class PrefixStore(list[Entry]):
    """Its entries' tails are all of one kind that can be sliced: text, lists or arrays. A parent comes first."""

    def parts(self, index: int, stop: int | None = None) -> list[Any]:
        """The slices that make up an entry's first `stop` items, in order. There is at least one."""
        end = self[index].length if stop is None else stop
        found = []
        while index >= 0:
            index, shared, tail = self[index]
            found.append(tail[: max(0, end - shared)])
            end = min(end, shared)
        return found[::-1]

    def matches(self, items: Any) -> list[int]:
        """For each entry, how many of its first items are also the first of `items`."""
        counts: list[int] = []
        for parent, shared, tail in self:
            if shared and counts[parent] < shared:
                counts.append(counts[parent])
                continue
            beside = items[shared : shared + len(tail)]
            counts.append(shared + (len(tail) if beside == tail else common_length(tail, beside)))
        return counts

    def entry_for(self, items: Any, counts: list[int] | None = None) -> Entry:
        """`items`, as a continuation of the entry that shares the most with it. `counts` are its `matches`."""
        counts = counts or self.matches(items)
        shared = max(counts, default=0)
        return Entry(counts.index(shared) if shared else -1, shared, items[shared:])


def common_length(one: Any, other: Any) -> int:
    """Of the prefix that they share. Whole slices are compared, which is far faster than a loop over items."""
    most = min(len(one), len(other))
    if one[:most] == other[:most]:
        return most
    return bisect.bisect_left(range(1, most + 1), True, key=lambda count: one[:count] != other[:count])
