"""What an engine is asked, what it answers, and what a backend must provide."""

from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

import numpy as np

from rl.core.kept_sets import GRAMMAR_LIMIT, MAX_TOP_K, NUCLEUS_LIMIT, KeptSets
from rl.models.files import ModelFiles

if TYPE_CHECKING:
    from rl.config.learner import LoraConfig
    from rl.config.rollout import RolloutConfig
    from rl.core.types import FinishReason
    from rl.weights.layout import Source


@dataclass(frozen=True)
class Reading:
    """What a classifier is asked. It answers with a token for each position and label, whose `logprob` is the logit."""

    positions: tuple[int, ...]
    """Where a decoder is read. An encoder pools by itself."""
    token_types: tuple[int, ...] = ()


@dataclass(frozen=True)
class Sampling:
    """How a reply's tokens are drawn, and where it ends."""

    max_new_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    stop: tuple[str, ...] = ()
    reading: Reading | None = None
    records_kept: bool = False
    """Whether the output tells which tokens top-p and top-k kept. It needs a `top_k`, which bounds their number."""
    grammar: str | None = None
    """In llguidance's Lark. Only tokens that it allows are drawn."""

    @classmethod
    def for_training(cls, config: "RolloutConfig", step: int = 0, steps: int | None = None) -> "Sampling":
        """After `step` of a run's `steps`. Without those, a scheduled temperature is at its `value`."""
        schedule = config.temperature_schedule
        temperature = schedule.at(step, steps) if steps else schedule.value
        top_k = max(0, config.top_k)
        if config.top_p < 1 and not top_k:
            top_k = NUCLEUS_LIMIT
        return cls(config.max_new_tokens, temperature, config.top_p, top_k, tuple(config.stop), records_kept=top_k > 0)

    def untrained(self) -> "Sampling":
        """The same distribution, for a reply that no learner will score."""
        return replace(self, records_kept=False) if self.records_kept else self

    def narrowed(self, max_new_tokens: int, stop: Iterable[str]) -> "Sampling":
        """With one call's own limit, and its further stop strings."""
        extra = [stop] if isinstance(stop, str) else stop
        stops = (*self.stop, *filter(None, extra))
        return Sampling(max_new_tokens, self.temperature, self.top_p, self.top_k, stops, records_kept=self.records_kept)

    def constrained(self, grammar: str) -> "Sampling":
        """The learner must renormalise over the allowed tokens, so they are recorded as kept sets.

        Inside a string a grammar allows nearly the whole vocabulary, so only the likeliest are kept, as under top-p.
        """
        if not self.temperature:
            return replace(self, grammar=grammar)
        top_k = min(self.top_k, MAX_TOP_K) if self.top_k > 0 else GRAMMAR_LIMIT
        return replace(self, grammar=grammar, top_k=top_k, records_kept=True)


@dataclass(frozen=True)
class Request:
    """One reply to generate, from a context of token ids."""

    id: str
    context: list[int]
    sampling: Sampling
    seed: int
    sampled: int = 0
    """How many of the context's last tokens are the reply so far, which another engine began."""
    min_version: int = 0
    cohort: int | None = None
    """In a deterministic run, requests that were submitted together and have the same one form a batch."""
    routes_from: int = 0
    """How many leading positions the caller needs no routes for, because it has them already."""
    streams: bool = False
    """Whether the client is woken for each token, and not only for the last."""


@dataclass
class Output:
    """A request's tokens since the last output. The final one has a `finish_reason`, or says what went wrong."""

    id: str
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    finish_reason: "FinishReason | None" = None
    error: str | None = None
    behind: bool = False
    """The engine does not have the request's `min_version` yet."""
    routes: np.ndarray | None = None
    """The experts that a mixture chose, if the engine records them: [positions, expert layers, top_k], each position's
    in rising order. A whole reply has those of `(context + ids[:-1])[routes_from:]`, or None if that is empty.
    """
    kept: KeptSets | None = None
    """A set for each of `ids`, if the request records them."""
    grammar_fault: str | None = None
    """Why its grammar could not be followed to the end. No other engine would do better."""


class Token(NamedTuple):
    """One sampled token, as a backend reports it."""

    request: str
    id: int
    logprob: float
    routes: np.ndarray | None = None
    """Those of the position that predicted it. A request's first token also brings the context's, from `routes_from`
    on or earlier.
    """
    kept: np.ndarray | None = None
    """The ids that it was drawn from, as int32, if its request records them."""
    grammar_fault: str | None = None


class UpdateReport(NamedTuple):
    """What an update of the weights cost an engine, and what went wrong on the way."""

    version: int
    bytes: int
    transfer_s: float
    pause_s: float
    requests: int = 0
    """How many the engine has, running or waiting."""
    direct_fault: str | None = None
    """Why weights can no longer come by the learner's transport."""
    bad_chunks: int = 0
    """How many arrived damaged, and were fetched again."""
    probe: list[float] | None = None


@dataclass(frozen=True)
class EngineSpec:
    """All that is needed to start an engine, in any process."""

    model: ModelFiles
    backend: Literal["vllm", "transformers", "classifier"]
    max_seq_len: int
    device: str = "cpu"
    dtype: str = "float32"
    tensor_parallel: int = 1
    seed: int = 0
    lora: "LoraConfig | None" = None
    gpu_share: float | None = None
    """The part of the GPU's memory that it may use, if a learner uses the rest."""
    sleeps: bool = False
    vllm: dict[str, Any] = field(default_factory=dict)
    deterministic: bool = False
    name: str = "engine"
    deltas: Literal["auto", "always", "never"] = "auto"
    quantization: Literal["fp8"] | None = None
    float32_logits: bool = False
    conservative: bool = False
    """Whether vLLM must run with its older model runner, one step at a time, and small batches."""
    records_routes: bool = False
    """Whether outputs tell which experts a mixture chose."""

    @property
    def overlaps_steps(self) -> bool:
        """Whether vLLM runs with its defaults for GPUs, which no CPU can test."""
        return (self.backend, self.device) == ("vllm", "cuda") and not (self.conservative or self.deterministic)


class Backend(Protocol):
    """Runs the model. Every call comes from the engine's one thread."""

    def add(self, request: Request, salt: str) -> None:
        """Queues a request, which may share cached context only with others of the same `salt`."""

    def score(self, ids: list[int]) -> Future[list[float]]:
        """The log-probability of each token after the first, from no cache. It may take some steps."""

    def step(self) -> list[Token]:
        """Advances the batch, by at most one token a request. Log-probabilities follow temperature and truncation."""

    def drain(self) -> list[Token]:
        """Ends the steps that are under way, and begins none. Their tokens are of the weights that it holds now."""

    def cache_use(self) -> float:
        """The share of its room for KV caches that running requests hold."""

    def remove(self, requests: Iterable[str]) -> None:
        """Forgets requests, finished or not."""

    def load(self, source: "Source") -> None:
        """Copies in new weights, after `drain`. The caches of running requests are left as they are."""

    def recompute(self) -> None:
        """Discards the caches of running requests, so that they are built again."""

    def set_asleep(self, asleep: bool) -> None:
        """Frees GPU memory, or takes it back. Running requests survive, but their caches do not."""
