"""Which characters of a reply each token spelled, and each token's figures."""

import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any

from tokenizers import Tokenizer

from rl.core.errors import UserError
from rl.models.files import ModelFiles
from rl.runs.folder import RunFolder

Record = dict[str, Any]
Decode = Callable[[list[int]], str]

_BROKEN = "\ufffd"  # What a token that ends inside a character decodes to.
_LONGEST_RUN = 32  # Of tokens that spell nothing apart. A character has at most four bytes, but they may straddle.


class Speller:
    """Cuts one run's replies into tokens. It loads the tokenizer when it is first needed."""

    def __init__(self, run: RunFolder, warn: Callable[[str], None]) -> None:
        self._run, self._warn = run, warn
        self._lock = threading.Lock()
        self._piece = functools.cache(lambda token: self._decode([token]))  # Bounded by the vocabulary.

    def tokens(self, call: Record) -> Record:
        """`lengths` counts characters. `beyond` names the last tokens, such as EOS, which the text leaves out."""
        text, ids = call["text"], call["sampled_ids"]
        with self._lock:
            spelled = self._spell(text, ids) if self._decoder else None
        lengths, beyond = spelled or _estimate(text, len(ids), call["finish_reason"] == "stop")
        return {
            "lengths": lengths,
            "beyond": beyond,
            "isEstimate": spelled is None,
            "versions": [[version, len(list(run))] for version, run in itertools.groupby(call["versions"])],
            "logprobs": [None if value is None else round(value, 4) for value in call["logprobs"]],
        }

    def _spell(self, text: str, ids: list[int]) -> tuple[list[int], list[str]] | None:
        """None if these tokens do not spell this text, as when the model's folder now holds another tokenizer."""
        lengths: list[int] = []
        at = 0
        while at < len(text):
            found = self._next_run(text, at, ids[len(lengths) : len(lengths) + _LONGEST_RUN])
            if found is None:
                return None
            count, characters = found
            lengths += [0] * (count - 1) + [characters]  # A character belongs to the token that completes it.
            at += characters
        return lengths, [self._piece(token) for token in ids[len(lengths) :]]

    def _next_run(self, text: str, at: int, ids: list[int]) -> tuple[int, int] | None:
        """The fewest tokens that spell whole characters at this place, and how many characters those are."""
        for count in range(1, len(ids) + 1):
            piece = self._piece(ids[0]) if count == 1 else self._decode(ids[:count])
            if piece.endswith(_BROKEN) and count < len(ids) and self._joins_next(piece, ids[: count + 1]):
                continue
            # SentencePiece drops the space before whatever is decoded first.
            for spelling in (piece, f" {piece}"):
                if spelling and text.startswith(spelling, at):
                    return count, len(spelling)
                if len(text) - at < len(spelling) and spelling.startswith(text[at:]):  # A stop string begins in it.
                    return count, len(text) - at
            if piece and not piece.endswith(_BROKEN):
                return None
        return None

    def _joins_next(self, piece: str, ids: list[int]) -> bool:
        """Whether the last token adds to the unfinished character at the end of `piece`, which the others spell."""
        return self._decode(ids).strip() != (piece + self._piece(ids[-1])).strip()

    def _decode(self, ids: list[int]) -> str:
        assert self._decoder
        return self._decoder(ids)

    @functools.cached_property
    def _decoder(self) -> Decode | None:
        run = self._run
        try:
            files = ModelFiles(str(run.fetch(run.model, weights=False))) if run.model.is_dir() else run.base_model()
            return _decoder_of(files)
        except UserError as error:
            cause = str(error).splitlines()[0]
            self._warn(f"Without the tokenizer, the borders between a reply's tokens are estimated. {cause}")
            return None


def _decoder_of(files: ModelFiles) -> Decode:
    path = files.folder(weights=False) / "tokenizer.json"
    if path.is_file():  # Importing transformers would keep the first episode waiting for several seconds.
        return functools.partial(Tokenizer.from_file(str(path)).decode, skip_special_tokens=False)
    return functools.partial(files.tokenizer().decode, skip_special_tokens=False, clean_up_tokenization_spaces=False)


def _estimate(text: str, count: int, was_stopped: bool) -> tuple[list[int], list[str]]:
    """Tokens of equal length, of which the last is taken to be the one that stopped the reply."""
    beyond = ["end"] if was_stopped and count > bool(text) else []
    count -= len(beyond)
    cuts = [len(text) * number // count for number in range(count + 1)] if count else []
    return [end - start for start, end in itertools.pairwise(cuts)], beyond
