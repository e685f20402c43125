"""Reading kept sets from vLLM's processed log-probabilities, which are finite for just the tokens that it kept.

This works on both model runners, and only for the requests that ask. vLLM's own `return_sampling_mask` holds for a
whole engine, and makes it refuse greedy and untruncated requests, such as evaluation's and the probe's.
"""

import logging
from typing import Any

import numpy as np

from rl.core.kept_sets import MAX_TOP_K
from rl.engine.protocol import Sampling

log = logging.getLogger(__name__)

# Logits often tie in bfloat16, and vLLM's kernel for GPUs can keep more than top_k tokens at a tie for the last place.
_ROOM_FOR_TIES = 64
MAX_LOGPROBS = MAX_TOP_K + _ROOM_FOR_TIES


class KeptSetReader:
    """Knows which requests record their kept sets."""

    def __init__(self, vocabulary: int) -> None:
        self._vocabulary = vocabulary
        self._recording: set[str] = set()
        self._has_warned = False

    def add(self, request: str, sampling: Sampling) -> int:
        """Returns how many of the likeliest tokens' log-probabilities to ask for."""
        if not sampling.records_kept:
            return 0
        self._recording.add(request)
        return min(sampling.top_k + _ROOM_FOR_TIES, self._vocabulary)

    def remove(self, request: str) -> None:
        self._recording.discard(request)

    def read(self, request: str, reported: Any) -> np.ndarray | None:
        """From a token's `LogprobsLists`. The first column is the sampled token, and the rest are best first."""
        if request not in self._recording:
            return None
        ids, logprobs = reported.logprob_token_ids[0], reported.logprobs[0]
        size = np.count_nonzero(logprobs[1:] > -np.inf)
        kept = ids[1 : 1 + size].astype(np.int32)
        if size < len(ids) - 1 or size == self._vocabulary:
            return kept
        # vLLM may have kept more than it had room to report, even the sampled token.
        if not self._has_warned:
            self._has_warned = True
            missing = max(0.0, 1 - np.exp(logprobs[1:]).sum())
            log.warning("vLLM kept over %d tokens. Those not recorded have a probability of %.2g.", size - 1, missing)
        return np.union1d(kept, ids[:1]).astype(np.int32)
