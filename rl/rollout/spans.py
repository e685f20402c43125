"""From characters of a reply to the tokens that spelled them."""

import bisect

from rl.core.errors import UserError
from rl.core.types import Episode, Span
from rl.models.rendering import Renderer


def target_range(episode: Episode, span: Span, renderer: Renderer) -> range:
    """The episode's trained tokens that overlap the span. One without an end takes in the reply's EOS too."""
    if not -len(episode.calls) <= span.call < len(episode.calls):
        raise UserError(f"A grader gave {span}, but the episode has {len(episode.calls)} calls.\nCorrect the grader.")
    call = episode.calls[span.call]
    if not call.train or (span.end is not None and span.end <= span.start):
        return range(0)
    ids = call.sampled_ids

    def spelled(count: int) -> int:
        return len(renderer.decode(ids[:count]).rstrip("\ufffd"))  # A token can end inside a character.

    counts = range(len(ids) + 1)
    start = bisect.bisect_right(counts, span.start, key=spelled) - 1 if span.start > 0 else 0
    while start and spelled(start - 1) == spelled(start):
        start -= 1
    end = len(ids) if span.end is None else min(len(ids), bisect.bisect_left(counts, span.end, key=spelled))
    before = sum(len(earlier.sampled_ids) for earlier in episode.calls[: span.call] if earlier.train)
    return range(before + start, before + end)
