"""The engine: one thread that steps a backend, labels tokens and swaps weights between steps."""

import functools
import logging
import queue
import sys
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np
import torch

from rl.core.errors import RunError, TransferFault, describe
from rl.core.heap import reuse_freed_memory
from rl.core.kept_sets import MAX_TOP_K, KeptSets
from rl.core.types import FinishReason
from rl.engine.lockstep import Lockstep
from rl.engine.protocol import Backend, EngineSpec, Output, Request, Token, UpdateReport
from rl.engine.routes import joined
from rl.engine.self_check import require_consistent
from rl.models.families import family_of
from rl.models.towers import decoder_config
from rl.weights.direct import Direct
from rl.weights.layout import Source, Staged
from rl.weights.manifest import Chunk, Relay, WeightManifest
from rl.weights.naming import layout_of, skeleton
from rl.weights.receiver import Receiver
from rl.weights.transports.base import Recipient

log = logging.getLogger(__name__)

_MAX_COMMANDS = 65536
_START_TIMEOUT_S = 3600
_SWAP_TIMEOUT_S = 900


@dataclass
class _Running:
    """A request in the backend, with its client and its tokens so far."""

    request: Request
    client: str
    ids: list[int]


@dataclass
class _Outbox:
    """The outputs that one client has not collected yet."""

    outputs: dict[str, Output]
    is_due: bool = False
    routes: dict[str, list[np.ndarray]] = field(default_factory=dict)
    """Each request's, in the pieces that its tokens brought."""

    def contents(self) -> list[Output]:
        for request, pieces in self.routes.items():
            routes = joined(pieces)
            # Kernels list a token's experts in no fixed order, and equal choices must look equal to the learner.
            self.outputs[request].routes = None if routes is None else np.sort(routes, axis=2)
        return list(self.outputs.values())


class Engine:
    """Every public method is safe to call from any thread."""

    def __init__(self, spec: EngineSpec, secret: bytes, host: str = "127.0.0.1") -> None:
        self.version = 0
        self._spec = _with_working_backend(spec)
        self._tokenizer = spec.model.tokenizer()
        self._stop_ids = set(spec.model.stop_ids(self._tokenizer))
        if spec.backend != "classifier":  # Those are never updated.
            self._layout = layout_of(skeleton(decoder_config(spec.model), spec.lora), getattr(torch, spec.dtype))
        self._asleep = False
        self._receiver = Receiver(secret, host=host, deltas=spec.deltas)
        self._recipient = Recipient(spec.name, uuid.uuid4().hex, spec.tensor_parallel, spec.device, host)
        self._loaded: object = None
        self._half_loaded = False
        self._loads = 0
        self._updating = threading.Lock()
        self._commands: queue.Queue[tuple[Callable[[], Any], Future[Any]] | None] = queue.Queue(_MAX_COMMANDS)
        self._running: dict[str, _Running] = {}
        self._outboxes: dict[str, _Outbox] = defaultdict(lambda: _Outbox({}))
        self._delivery = threading.Condition()
        self._failure: str | None = None
        self._busy_since: float | None = None
        self._cache_use = 0.0
        self._scores: Future[list[float]] | None = None
        started = self._on_thread(self._start_backend)
        self._thread = threading.Thread(target=self._loop, name="engine", daemon=True)
        self._thread.start()
        started.result(_START_TIMEOUT_S)

    def submit(self, client: str, requests: list[Request]) -> None:
        self._on_thread(lambda: self._admit(client, requests))

    def cancel(self, requests: list[str]) -> None:
        self._on_thread(lambda: self._remove([name for name in requests if name in self._running]))

    def collect(self, client: str, wait_s: float) -> list[Output]:
        """The client's new tokens, as soon as a request ends, one that streams has any, or `wait_s` has passed."""
        with self._delivery:
            self._delivery.wait_for(lambda: self._failure or self._outboxes[client].is_due, wait_s)
            self._require_healthy()
            outbox = self._outboxes.pop(client)
        return outbox.contents()

    def forget(self, clients: str) -> None:
        """Drops the requests and tokens of every client whose name begins so."""

        def drop() -> None:
            self._remove([name for name, running in self._running.items() if running.client.startswith(clients)])
            with self._delivery:
                for client in [client for client in self._outboxes if client.startswith(clients)]:
                    del self._outboxes[client]

        self._on_thread(drop)

    def check(self, stuck_s: float) -> dict[str, float]:
        """How full it is. Raises if the engine has failed, or has spent this long on one step."""
        self._require_healthy()
        if (since := self._busy_since) and time.monotonic() - since > stuck_s:
            raise RunError(f"The engine has been in one step for over {stuck_s:g} s (supervision.stuck_s).")
        return {"requests": len(self._running), "cache": self._cache_use if self._running else 0.0}

    def score(self, ids: list[int]) -> list[float]:
        return self._on_thread(lambda: self._score(ids)).result(_SWAP_TIMEOUT_S).result(_SWAP_TIMEOUT_S)

    def relay_address(self) -> str:
        return self._receiver.address

    def update(
        self,
        manifest: WeightManifest,
        recompute: bool = False,
        relay: Relay | None = None,
        direct: bool = False,
        probe: list[int] | None = None,
        afresh: bool = False,
    ) -> UpdateReport:
        """Fetches and verifies a version while generation goes on, then swaps it in between two tokens.

        Running sequences keep their KV cache, unless `recompute`. With `direct`, it first tries the transport that
        the manifest names. `probe` is scored under the new weights. `afresh` trusts nothing that the engine holds.
        """
        manifest.layout.require(self._layout)

        with self._updating:
            began, fault = time.monotonic(), None
            if afresh:
                self._loaded = None
            swap = functools.partial(self._swap_in, manifest, recompute=recompute, probe=probe)
            received, bad_chunks, pause_s = manifest.layout.size, 0, None
            if _contents(manifest) == self._loaded and direct:
                received, pause_s = 0, swap(None)
            elif direct:
                try:
                    pause_s = swap(self._direct(manifest))
                except TransferFault as error:
                    log.warning("Version %d did not come by its transport: %s", manifest.version, error.cause)
                    fault = error.cause if error.lasting else None
            if pause_s is None:
                received, bad_chunks = self._receiver.fetch(manifest, relay, afresh), self._receiver.bad_chunks
                assert self._receiver.buffer is not None
                is_new = _contents(manifest) != self._loaded
                pause_s = swap(Staged(manifest.layout, self._receiver.buffer.place) if is_new else None)
            transfer_s = time.monotonic() - began - pause_s
            scores = self._scores.result(_SWAP_TIMEOUT_S) if probe and self._scores else None
        return UpdateReport(
            manifest.version, received, transfer_s, pause_s, len(self._running), fault, bad_chunks, scores
        )

    def _direct(self, manifest: WeightManifest) -> Direct:
        offers = [part.offer for part in manifest.parts]
        ask = functools.partial(self._receiver.ask_transports, manifest)
        return Direct.request(manifest.layout, offers, self._recipient, ask)

    def _swap_in(
        self, manifest: WeightManifest, source: Source | None, recompute: bool, probe: list[int] | None
    ) -> float:
        """Returns how long generation paused. Without a `source`, only the version's number is new."""
        outcome = self._on_thread(lambda: self._swap(manifest, source, recompute, probe)).result(_SWAP_TIMEOUT_S)
        if isinstance(outcome, TransferFault):
            raise outcome
        return outcome

    def abandon(self, version: int) -> None:
        """Ends any fetch of this version or an earlier one, whose publisher is gone."""
        self._receiver.abandoned = version

    def set_asleep(self, asleep: bool) -> None:
        """A sleeping engine leaves the GPU to the learner. Requests wait, and none is lost."""

        def change() -> None:
            self._deliver(self._backend.drain())
            self._backend.set_asleep(asleep)
            self._asleep = asleep

        self._on_thread(change).result(_SWAP_TIMEOUT_S)

    def close(self) -> None:
        """Any thread that waits for it gets an error."""
        self.abandon(sys.maxsize)
        with self._delivery:
            self._failure = self._failure or "it was closed"
            self._delivery.notify_all()
        self._commands.put(None, timeout=10)
        self._thread.join(timeout=60)
        self._receiver.close()

    def _require_healthy(self) -> None:
        if self._failure:
            raise RunError(f"The engine failed: {self._failure}")

    def _on_thread(self, command: Callable[[], Any]) -> Future[Any]:
        self._require_healthy()
        future: Future[Any] = Future()
        self._commands.put((command, future), timeout=_SWAP_TIMEOUT_S)
        return future

    def _loop(self) -> None:
        while True:
            has_work = self._running or (self._scores and not self._scores.done())
            can_step = not (self._failure or self._asleep or self._half_loaded)
            if has_work and can_step and self._commands.empty():
                self._guarded(self._step, Future())
            elif item := self._commands.get():
                self._guarded(*item)
            else:
                return

    def _guarded(self, work: Callable[[], Any], future: Future[Any]) -> None:
        """Any failure is final: the weights may be half loaded, and must never serve."""
        self._busy_since = time.monotonic()
        try:
            self._require_healthy()
            future.set_result(work())
        except Exception as error:
            if not self._failure:
                log.exception("The engine failed")
            with self._delivery:
                self._failure = self._failure or describe(error)
                self._delivery.notify_all()
            future.set_exception(error)
            if self._scores and not self._scores.done():  # No further step will answer it.
                self._scores.set_exception(error)
        self._busy_since = None

    def _start_backend(self) -> None:
        self._backend: Backend
        if self._spec.device == "cpu":
            reuse_freed_memory()
        if self._spec.backend == "vllm":
            from rl.engine.vllm_backend import VllmBackend

            self._backend = VllmBackend(self._spec, sorted(self._stop_ids))
        elif self._spec.backend == "classifier":
            from rl.engine.classifier_backend import ClassifierBackend

            self._backend = cast(Backend, ClassifierBackend(self._spec))
        else:
            from rl.engine.transformers_backend import TransformersBackend

            self._backend = TransformersBackend(self._spec)
        if self._spec.overlaps_steps:
            require_consistent(self._backend, self._spec)
        if self._spec.deterministic:
            self._backend = Lockstep(self._backend)

    def _admit(self, client: str, requests: list[Request]) -> None:
        for request in requests:
            length = len(request.context) + (0 if request.sampling.reading else request.sampling.max_new_tokens)
            if not request.context or length > self._spec.max_seq_len:
                error = f"a request needs a context, and at most {self._spec.max_seq_len} tokens in all"
                self._refuse(client, Output(request.id, error=error))
            elif request.sampling.records_kept and not 0 < request.sampling.top_k <= MAX_TOP_K:
                self._refuse(client, Output(request.id, error=f"kept sets need a top_k from 1 to {MAX_TOP_K}"))
            elif request.min_version > self.version:
                self._refuse(client, Output(request.id, behind=True))
            else:
                self._running[request.id] = _Running(request, client, [])
                self._backend.add(request, f"load-{self._loads}")

    def _refuse(self, client: str, output: Output) -> None:
        with self._delivery:
            self._outboxes[client].outputs[output.id] = output
            self._wake(client)

    def _score(self, ids: list[int]) -> Future[list[float]]:
        self._scores = self._backend.score(ids)
        return self._scores

    def _step(self) -> None:
        self._deliver(self._backend.step())
        self._cache_use = self._backend.cache_use()

    def _deliver(self, tokens: list[Token]) -> None:
        with self._delivery:
            finished = [token.request for token in tokens if self._record(token)]
        self._remove(finished)

    def _record(self, token: Token) -> bool:
        running = self._running[token.request]
        running.ids.append(token.id)
        output = self._output(running.client, token.request)
        if token.grammar_fault:
            output.grammar_fault = token.grammar_fault
            self._wake(running.client)
            return True
        output.ids.append(token.id)
        output.logprobs.append(token.logprob)
        output.versions.append(self.version)
        if token.routes is not None:
            self._record_routes(running, token.routes)
        if token.kept is not None:
            output.kept = output.kept or KeptSets()
            output.kept.append(token.kept.tobytes())
        output.finish_reason = self._finish_reason(running)
        if output.finish_reason or running.request.streams:
            self._wake(running.client)
        return output.finish_reason is not None

    def _record_routes(self, running: _Running, routes: np.ndarray) -> None:
        request = running.request
        end = len(request.context) + len(running.ids) - 1
        # A backend may repeat positions that it computed again. They keep the experts that they were sampled with.
        start = request.routes_from if len(running.ids) == 1 else max(request.routes_from, end - 1)
        count = max(0, end - start)
        if len(routes) < count:
            raise RunError(f"The backend gave the experts of {len(routes)} positions, where {count} were due.")
        self._outboxes[running.client].routes.setdefault(request.id, []).append(routes[len(routes) - count :])

    def _finish_reason(self, running: _Running) -> FinishReason | None:
        request, ids = running.request, running.ids
        if ids[-1] in self._stop_ids:
            return "stop"
        if stops := request.sampling.stop:
            # A token is at least one byte, so a stop string that ends here lies within this many.
            reach = max(len(stop.encode()) for stop in stops) + 1
            earlier = request.context[len(request.context) - min(reach, request.sampled) :]
            tail = self._tokenizer.decode((earlier + ids[-reach:])[-reach:])
            if any(stop in tail for stop in stops):
                return "stop"
        return "length" if len(ids) >= request.sampling.max_new_tokens else None

    def _output(self, client: str, request: str) -> Output:
        outputs = self._outboxes[client].outputs
        return outputs.get(request) or outputs.setdefault(request, Output(request))

    def _wake(self, client: str) -> None:
        if not self._outboxes[client].is_due:
            self._outboxes[client].is_due = True
            self._delivery.notify_all()

    def _remove(self, requests: list[str]) -> None:
        if requests:
            self._backend.remove(requests)
        for request in requests:
            del self._running[request]

    def _swap(
        self, manifest: WeightManifest, source: Source | None, recompute: bool, probe: list[int] | None
    ) -> float | TransferFault:
        began = time.monotonic()
        waiting: list[Request] = []
        if source:
            self._deliver(self._backend.drain())  # Under the old version, which computed them.
            try:
                self._backend.load(source)
            except TransferFault as fault:  # Returned, because whatever is raised on this thread is final.
                self._loaded, self._half_loaded = None, True
                return fault
            self._loaded, self._half_loaded, self._loads = _contents(manifest), False, self._loads + 1
            # A request with no token yet counts as new, so it must not find the old version's cache.
            waiting = [running.request for running in self._running.values() if not running.ids]
            self._backend.remove([request.id for request in waiting])
            if recompute:
                self._backend.recompute()
        self.version = manifest.version
        if probe:  # Ahead of the queue, which may be minutes long.
            self._score(probe)
        for request in waiting:
            self._backend.add(request, f"load-{self._loads}")
        return time.monotonic() - began if source else 0.0


def _with_working_backend(spec: EngineSpec) -> EngineSpec:
    """A run chooses its backend for the policy, and a frozen model or one under evaluation may be of another family."""
    obstacle = family_of(spec.model.config()).vllm_obstacle(spec.device, spec.dtype) if spec.backend == "vllm" else None
    if obstacle is None:
        return spec
    log.warning("%s is sampled with transformers: %s. To use vLLM, %s.", spec.model.name, *obstacle)
    return replace(spec, backend="transformers")


def _contents(manifest: WeightManifest) -> list[Chunk]:
    return [chunk for part in manifest.parts for chunk in part.chunks]
