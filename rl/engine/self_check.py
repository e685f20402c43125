"""A check at start-up of the part of vLLM that only a GPU can run: its newer model runner, with overlapping steps."""

from collections import defaultdict

import numpy as np

from rl.core.errors import RunError
from rl.engine.protocol import Backend, EngineSpec, Request, Sampling, Token
from rl.engine.routes import joined
from rl.weights.probe import UNTRAINED_LIMIT, Probe, gap

_STREAMS, _TOKENS = 4, 16
_MAX_STEPS = 100
_REMEDY = "Set VLLM_USE_V2_MODEL_RUNNER=0 and rollout.vllm.async_scheduling=false."


def require_consistent(backend: Backend, spec: EngineSpec) -> None:
    """Sampled tokens must get the log-probabilities that one pass over them gives, also across a drain."""
    limit = min(_TOKENS, spec.max_seq_len // 3)
    context = Probe.of(spec.model.tokenizer(), spec.max_seq_len, spec.dtype).ids[:limit]
    requests = [Request(f"check-{seed}", context, Sampling(limit), seed) for seed in range(_STREAMS)]
    for request in requests:
        backend.add(request, "check")
    replies: dict[str, list[Token]] = defaultdict(list)
    running = {request.id for request in requests}
    for step in range(_MAX_STEPS):
        for token in backend.drain() if step == limit // 2 else backend.step():
            replies[token.request].append(token)
        # Some backends end a reply at a stop token, and others only when they are told to.
        finished = {name for name in running if len(replies[name]) == limit}
        backend.remove(finished)
        running -= finished
    backend.remove(running)
    if not all(replies.values()):
        raise RunError(f"vLLM left a trial request unanswered.\n{_REMEDY}")
    if spec.records_routes and not all(_has_routes(len(context), tokens) for tokens in replies.values()):
        raise RunError(f"vLLM did not tell the experts of every token of a trial request.\n{_REMEDY}")

    sampled, scored = list[float](), list[float]()
    for tokens in replies.values():
        scores = backend.score(context + [token.id for token in tokens])
        for _ in range(_MAX_STEPS):
            if not scores.done():
                backend.step()
        sampled += [token.logprob for token in tokens]
        scored += scores.result(timeout=0)[-len(tokens) :]
    if (found := gap(sampled, scored)) > UNTRAINED_LIMIT:
        raise RunError(f"vLLM's log-probabilities differ by {found:.2g} between sampling and scoring.\n{_REMEDY}")


def _has_routes(context_length: int, tokens: list[Token]) -> bool:
    routes = joined(token.routes for token in tokens)
    if routes is None or len(routes) != context_length + len(tokens) - 1:
        return False
    # A layer that vLLM fails to record stays at zero, and so names one expert several times.
    return bool(np.diff(np.sort(routes, axis=2), axis=2).all())
