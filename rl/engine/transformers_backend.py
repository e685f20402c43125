"""A small batched sampler on plain transformers, for machines without vLLM."""

from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl.core.logits import float32_logits
from rl.engine.grammars import Grammars, advance, fault_of, only_allowed
from rl.engine.protocol import EngineSpec, Request, Sampling, Token
from rl.engine.transformers_attention import use_grouped_decoding
from rl.engine.transformers_prefill import can_share_prefix, forward, left_padded, prefill_shared
from rl.engine.transformers_routes import RouteRecorder
from rl.engine.truncation import likeliest, only
from rl.models.families import family_of
from rl.models.loading import DecoderLoader
from rl.weights.adapters import add_adapter, peft_config
from rl.weights.layout import Source
from rl.weights.naming import streamed_tensors

_MAX_SEQUENCES = 128
_MAX_TOKENS = 65536


@dataclass
class _Sequence:
    """A request, with its random generator and its tokens so far."""

    request: Request
    random: torch.Generator
    matcher: Any
    """Its place in its grammar, if it has one."""
    ids: list[int] = field(default_factory=list)
    routes: np.ndarray | None = None
    """Those of the positions that its last pass computed."""

    @property
    def reach(self) -> int:
        return len(self.request.context) + self.request.sampling.max_new_tokens

    def draw(self, logits: Tensor) -> "_Drawn":
        allowed = only_allowed(logits, self.matcher) if self.matcher else logits
        return _sample(allowed, self.request.sampling, self.random)

    def append(self, token: int) -> None:
        self.ids.append(token)
        if self.matcher:
            advance(self.matcher, [token])


class _Drawn(NamedTuple):
    """A token and its log-probability, each of shape [1] and still on the device."""

    token: Tensor
    logprob: Tensor
    candidates: Tensor | None = None
    """If its kept set is recorded, the `top_k` likeliest ids, with -1 in place of each that top-p dropped."""


@dataclass
class _Cohort:
    """Sequences that began together, and so share one left-padded cache."""

    sequences: list[_Sequence]
    cache: Any
    mask: Tensor

    def keep(self, rows: list[int]) -> None:
        index = torch.tensor(rows, device=self.mask.device)
        self.cache.reorder_cache(index)
        self.mask = self.mask[index]


class TransformersBackend:
    """The `Backend` that samples with plain transformers."""

    def __init__(self, spec: EngineSpec) -> None:
        self._device = torch.device(spec.device)
        model = DecoderLoader(spec.model).load(spec.dtype)
        if family_of(model.config).attention_cap:
            model.set_attn_implementation("eager")  # The default kernel leaves the cap out.
        use_grouped_decoding(model)
        if spec.lora:
            add_adapter(model, peft_config(model, spec.lora))
        if spec.float32_logits:
            head = model.get_output_embeddings()
            head.forward = lambda hidden: float32_logits(hidden, head.weight, head.bias)
        self._model = model.to(self._device).eval()
        self._parameters = streamed_tensors(self._model)
        self._recorder = RouteRecorder(self._model) if spec.records_routes else None
        self._shares_prefix = can_share_prefix(self._model) and not self._recorder  # That needs a single pass.
        self._grammars = Grammars(spec.model)
        self._waiting: list[_Sequence] = []
        self._cohorts: list[_Cohort] = []

    def add(self, request: Request, salt: str) -> None:
        matcher = self._grammars.matcher(request) if request.sampling.grammar else None
        self._waiting.append(_Sequence(request, torch.Generator(self._device).manual_seed(request.seed), matcher))

    @torch.no_grad()
    def score(self, ids: list[int]) -> Future[list[float]]:
        row = torch.tensor(ids, device=self._device)
        logits = self._model(input_ids=row[None], use_cache=False).logits[0, :-1].float()
        future: Future[list[float]] = Future()
        future.set_result(logits.log_softmax(dim=1).gather(1, row[1:, None])[:, 0].tolist())
        return future

    @torch.no_grad()
    def step(self) -> list[Token]:
        logits = [self._decode(cohort) for cohort in self._cohorts]
        if admitted := self._admit():
            logits.append(self._prefill(admitted))
        sequences = [sequence for cohort in self._cohorts for sequence in cohort.sequences]
        rows = [row for of_cohort in logits for row in of_cohort]
        drawn = [sequence.draw(row) for sequence, row in zip(sequences, rows, strict=True)]
        if not drawn:
            return []
        ids = torch.cat([one.token for one in drawn]).tolist()  # One wait for the device.
        logprobs = torch.cat([one.logprob for one in drawn]).tolist()
        for sequence, token in zip(sequences, ids, strict=True):
            sequence.append(token)
        return [
            Token(s.request.id, s.ids[-1], logprob, s.routes, _kept_set(one.candidates), fault_of(s.matcher))
            for s, logprob, one in zip(sequences, logprobs, drawn, strict=True)
        ]

    def drain(self) -> list[Token]:
        return []

    def _admit(self) -> list[_Sequence]:
        active = [sequence for cohort in self._cohorts for sequence in cohort.sequences]
        room, admitted = _MAX_TOKENS - sum(sequence.reach for sequence in active), 0
        for sequence in self._waiting[: _MAX_SEQUENCES - len(active)]:
            room -= sequence.reach
            if room < 0 and (active or admitted):
                break
            admitted += 1
        # Every cohort costs a pass for each token, so a trickle of arrivals waits to form a larger one.
        if len(self._cohorts) >= 4:
            return []
        chosen, self._waiting = self._waiting[:admitted], self._waiting[admitted:]
        return chosen

    def cache_use(self) -> float:
        return min(1.0, sum(cohort.mask.numel() for cohort in self._cohorts) / _MAX_TOKENS)

    def _prefill(self, sequences: list[_Sequence]) -> Tensor:
        """Computes each distinct context once, then copies its cache to the sequences that share it."""
        distinct: dict[tuple[int, ...], int] = {}
        rows = [distinct.setdefault((*s.request.context, *s.ids), len(distinct)) for s in sequences]
        if self._shares_prefix:
            cache, mask, logits = prefill_shared(self._model, list(distinct))
        else:
            cache, mask, logits = forward(self._model, *left_padded(list(distinct), self._device), None)
        cohort = _Cohort(sequences, cache, mask)
        if self._recorder:
            routes = self._recorder.take(len(distinct))
            for sequence, row in zip(sequences, rows, strict=True):
                sequence.routes = routes[row, -(len(sequence.request.context) + len(sequence.ids)) :]
        cohort.keep(rows)
        self._cohorts.append(cohort)
        return logits[rows]

    def _decode(self, cohort: _Cohort) -> Tensor:
        cohort.mask = torch.nn.functional.pad(cohort.mask, (0, 1), value=1)
        ids = torch.tensor([sequence.ids[-1:] for sequence in cohort.sequences], device=self._device)
        cohort.cache, _, logits = forward(self._model, ids, cohort.mask, cohort.cache)
        if self._recorder:
            for sequence, routes in zip(cohort.sequences, self._recorder.take(len(logits)), strict=True):
                sequence.routes = routes
        return logits

    def remove(self, requests: Iterable[str]) -> None:
        gone = set(requests)
        self._waiting = [sequence for sequence in self._waiting if sequence.request.id not in gone]
        for cohort in self._cohorts:
            rows = [row for row, sequence in enumerate(cohort.sequences) if sequence.request.id not in gone]
            if 0 < len(rows) < len(cohort.sequences):
                cohort.keep(rows)
            cohort.sequences = [cohort.sequences[row] for row in rows]
        self._cohorts = [cohort for cohort in self._cohorts if cohort.sequences]

    @torch.no_grad()
    def load(self, source: Source) -> None:
        for name, tensor in source.tensors():
            self._parameters[name].copy_(tensor)

    def recompute(self) -> None:
        self._waiting[:0] = [sequence for cohort in self._cohorts for sequence in cohort.sequences]
        self._cohorts = []

    def set_asleep(self, asleep: bool) -> None:
        self.recompute()
        self._model.to("cpu" if asleep else self._device)
        self._parameters = streamed_tensors(self._model)  # Moving a model replaces its buffers.
        if self._device.type == "cuda":
            torch.cuda.empty_cache()


def _sample(logits: Tensor, sampling: Sampling, random: torch.Generator) -> _Drawn:
    if sampling.temperature == 0:
        token = logits.argmax(dim=0, keepdim=True)
        return _Drawn(token, logits.log_softmax(dim=0)[token])
    scores, candidates = logits / sampling.temperature, None
    if sampling.top_k > 0 or sampling.top_p < 1:
        top_k = sampling.top_k if 0 < sampling.top_k < len(scores) else len(scores)
        best, ids = likeliest(scores, top_k, sampling.top_p if sampling.top_p < 1 else None)
        scores = only(scores, best, ids)
        if sampling.records_kept:
            candidates = ids.int().masked_fill(best == -torch.inf, -1)
    logprobs = scores.log_softmax(dim=0)
    # A search of the cumulative sum is faster on a CPU, but would change what a stored run samples once resumed.
    token = torch.multinomial(logprobs.exp(), 1, generator=random)
    return _Drawn(token, logprobs[token], candidates)


def _kept_set(candidates: Tensor | None) -> np.ndarray | None:
    if candidates is None:
        return None
    ids = candidates.cpu().numpy()
    return ids[ids >= 0]
