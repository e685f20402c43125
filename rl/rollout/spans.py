"""From characters of a reply to the tokens that spelled them."""

import bisect
import functools
import threading
from collections.abc import Callable

from rl.core.errors import UserError
from rl.core.groups import TokenSpan
from rl.core.types import Rollout, Span
from rl.models.files import ModelFiles
from rl.models.rendering import Renderer

Spans = dict[str, list[TokenSpan]]
"""By grader, the spans that cover any trained token."""

_BLOCK_TOKENS = 32
_BROKEN = "\ufffd"  # What a token that ends inside a character decodes to.


class Spelling:
    """How many characters a reply's first tokens spell. It decodes short blocks, and never a long prefix."""

    def __init__(self, ids: list[int], decode: Callable[[list[int]], str]) -> None:
        self._ids, self._decode = ids, decode
        # Blocks begin between characters. Each is decoded after the one before, which may change its first space.
        self._starts, self._before, self._leads = [0], [0], [0]
        for end in range(_BLOCK_TOKENS, len(ids), _BLOCK_TOKENS):
            text = self._text(len(self._starts) - 1, end)
            if not text.endswith(_BROKEN):
                self._before.append(self._before[-1] + len(text) - self._leads[-1])
                self._leads.append(len(decode(ids[self._starts[-1] : end])))
                self._starts.append(end)

    def _text(self, block: int, end: int) -> str:
        return self._decode(self._ids[self._starts[max(0, block - 1)] : end])

    def characters(self, count: int) -> int:
        """The whole characters in the first `count` tokens."""
        block = bisect.bisect_right(self._starts, count) - 1
        return self._before[block] + len(self._text(block, count).rstrip(_BROKEN)) - self._leads[block]

    def _search(self, find: Callable[..., int], characters: int) -> int:
        """Bisects the blocks, which needs no decoding, and then the tokens of one."""
        block = max(0, find(self._before, characters) - 1)
        end = self._starts[block + 1] if block + 1 < len(self._starts) else len(self._ids) + 1
        return find(range(len(self._ids) + 1), characters, self._starts[block], end, key=self.characters)

    def tokens(self, span: Span) -> range:
        """Those that overlap the span. One without an end takes in the reply's EOS too."""
        start = self._search(bisect.bisect_right, span.start) - 1 if span.start > 0 else 0
        while start and self.characters(start - 1) == self.characters(start):
            start -= 1
        if span.end is None:
            return range(start, len(self._ids))
        return range(start, min(len(self._ids), self._search(bisect.bisect_left, span.end)))


class SpanLocator:
    """Finds the tokens that scores' spans cover. It loads the tokenizer only if a grader gives any."""

    def __init__(self, model: ModelFiles) -> None:
        self._model = model
        self._lock = threading.Lock()

    @functools.cached_property
    def _renderer(self) -> Renderer:
        return Renderer(self._model)

    def locate(self, rollouts: list[Rollout]) -> list[Spans]:
        with self._lock:
            return [{} if rollout.failure else self._of_rollout(rollout) for rollout in rollouts]

    def _of_rollout(self, rollout: Rollout) -> Spans:
        calls = rollout.episode.calls
        trained = [call.view.sample.tokens * call.train for call in calls]
        spellings: dict[int, Spelling] = {}
        found: Spans = {}
        for grader, score in rollout.scores.items():
            for span in score.spans:
                if not -len(calls) <= span.call < len(calls):
                    raise UserError(
                        f"A grader gave {span}, but the episode has {len(calls)} calls.\nCorrect the grader."
                    )
                index = span.call % len(calls)
                if not trained[index] or (span.end is not None and span.end <= span.start):
                    continue
                if index not in spellings:
                    spellings[index] = Spelling(calls[index].view.sampled_ids(), self._renderer.decode)
                tokens, before = spellings[index].tokens(span), sum(trained[:index])
                if tokens:
                    found.setdefault(grader, []).append(
                        TokenSpan(before + tokens.start, before + tokens.stop, span.value)
                    )
        return found
