"""The learner's ranks, as one object."""

import asyncio
import itertools
import os
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Iterable
from pathlib import Path
from typing import Any, NoReturn, TypeGuard

import numpy as np

from rl.core.concurrency import together
from rl.core.errors import FULL_DISK, DiskFull, RunError, UserError
from rl.core.groups import Reference
from rl.core.sequences import Path as TokenPath
from rl.core.sequences import Sequence
from rl.core.stored_sequences import EpisodeKey, StoredSequence, attach_fields, divide, handles_of
from rl.learner.rank import LearnerSpec
from rl.learner.share import Derive, Figures
from rl.learner.step import Objective, Outputs
from rl.learner.token_recorder import TokenMetrics
from rl.orchestrator.runtime.actor import START_TIMEOUT_S, Actor, ActorLost, ActorSilent
from rl.orchestrator.supervisor import HEARTBEAT_S, Supervisor
from rl.weights.manifest import WeightManifest

Update = list[Sequence] | list[StoredSequence]
"""The sequences of one optimizer update. Every rank gets whole ones, but loads only its own share of stored ones."""
Recording = dict[EpisodeKey, TokenMetrics | None]
"""The episodes whose token metrics are wanted. The first update that trains one fills in its value."""

_ASK_AGAIN_S = 0.1


class LearnerLost(RunError):
    """A rank failed, and the others cannot go on without it."""


class LearnerPool:
    """Every call goes to all the ranks. If one is lost, the call raises `LearnerLost`."""

    def __init__(self, supervisor: Supervisor, spec: LearnerSpec) -> None:
        self.ranks: list[Actor] = []
        self._supervisor, self._runtime, self._spec = supervisor, supervisor.runtime, spec
        self._calls = self._busy = 0

    async def start(self, run_dir: Path | str) -> list[str]:
        """Replaces any ranks by new ones with the untrained model. Returns their warnings."""
        self.stop()
        self.ranks = [self._runtime.spawn(spec) for spec in self._runtime.placement.of("learner")]
        if not self.ranks:  # A stage that only samples. Every call then goes to nobody.
            return []
        await self._together(map(self._supervisor.announce, self.ranks))
        await self._require_shared(run_dir)
        (at,) = await self._together([self.ranks[0].call("call", "open", timeout_s=START_TIMEOUT_S)])
        await self._together(
            rank.call("call", "join", self._spec, at, index, timeout_s=START_TIMEOUT_S)
            for index, rank in enumerate(self.ranks)
        )
        by_rank = await self._all("build", self._spec, timeout_s=START_TIMEOUT_S)
        return list(dict.fromkeys(warning for warnings in by_rank for warning in warnings))

    @property
    def is_busy(self) -> bool:
        return self._busy > 0

    def stop(self) -> None:
        for rank in self.ranks:
            self._runtime.kill(rank)
        self.ranks = []

    async def watch(self) -> NoReturn:
        """Raises when an idle rank dies or falls silent. A rank at work has that work's deadline instead."""
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            calls, busy = self._calls, self._busy
            try:
                await together(rank.require_alive(self._supervisor.stuck_s) for rank in self.ranks if not busy)
            except ActorLost as error:
                if not isinstance(error, ActorSilent) or calls == self._calls:
                    raise LearnerLost(error) from error

    async def _require_shared(self, run_dir: Path | str) -> None:
        if isinstance(run_dir, str):  # A bucket, which each rank writes to by itself.
            await self._all("reach", run_dir, timeout_s=START_TIMEOUT_S)
            return
        with tempfile.NamedTemporaryFile(dir=run_dir, prefix=".shared-") as mark:
            seen = await self._all("sees", Path(mark.name), timeout_s=START_TIMEOUT_S)
        if not all(seen):
            raise UserError(
                f"run_dir: the node of learner rank {seen.index(False)} cannot see {run_dir}, so no checkpoint "
                "would be whole.\nPut run_dir in a bucket, or on a file system that the nodes share."
            )

    async def _all(self, method: str, *arguments: Any, timeout_s: float | None = None) -> list[Any]:
        timeout_s = timeout_s or self._spec.config.timeout_s
        return await self._together(rank.call("call", method, *arguments, timeout_s=timeout_s) for rank in self.ranks)

    async def _together(self, calls: Iterable[Awaitable[Any]]) -> list[Any]:
        self._calls, self._busy = self._calls + 1, self._busy + 1
        try:
            return await together(calls)
        except RunError as error:
            cause = error if isinstance(error, ActorLost) else await self._death() or error
            raise LearnerLost(cause) from cause
        finally:
            self._busy -= 1

    async def _death(self) -> ActorLost | None:
        """When a rank dies, the first to report is often another, with an error from its collective."""
        checks = (rank.call("check", 0, timeout_s=2 * HEARTBEAT_S) for rank in self.ranks)
        outcomes = await asyncio.gather(*checks, return_exceptions=True)
        return next((outcome for outcome in outcomes if type(outcome) is ActorLost), None)

    async def probe(self, ids: list[int]) -> list[float]:
        sequence = Sequence([TokenPath(np.array(ids, np.int32), np.arange(1, len(ids), dtype=np.int32))])
        return (await self.score([sequence], 1.0))[0]["logprobs"].tolist()

    async def repeat(self, sequences: Update) -> list[np.ndarray]:
        """One micro-batch's log-probabilities from each rank. Ranks that cannot check each other compute them twice."""
        results = await self._repeat_once(sequences)
        config = self._spec.config
        # The ranks of a replica compute together, and so do ranks that divide the experts among them.
        are_independent = config.replicas > 1 and config.ranks > config.expert_parallel
        return results if are_independent else results + await self._repeat_once(sequences)

    async def _repeat_once(self, sequences: Update) -> list[np.ndarray]:
        if not _are_stored(sequences):
            return await self._all("repeat", self._runtime.put(sequences))
        first_group = list(itertools.takewhile(lambda sequence: sequence.group is sequences[0].group, sequences))
        return await self._on_shares("repeat", [first_group] * len(self.ranks))

    def _shares(self, sequences: list[StoredSequence]) -> list[slice]:
        """For each rank, its replica's."""
        config = self._spec.config
        return [share for share in divide(sequences, config.replicas) for _ in range(config.sequence_parallel)]

    async def _on_shares(self, method: str, shares: list[list[StoredSequence]], *arguments: Any) -> list[Any]:
        return await self._together(
            self._on_share(rank, method, share, *arguments) for rank, share in zip(self.ranks, shares, strict=True)
        )

    def _on_share(self, rank: Actor, method: str, share: list[StoredSequence], *arguments: Any) -> Awaitable[Any]:
        return rank.call("call_on_share", method, arguments, *_fetching(share), timeout_s=self._spec.config.timeout_s)

    async def derive_fields(
        self, sequences: list[StoredSequence], derives: list[Derive], temperature: float, reference: bool = False
    ) -> list[Figures]:
        """Scores each sequence, and gives it the fields that its function derives. They stay in the object store."""
        shares, config = self._shares(sequences), self._spec.config
        results = await self._together(
            rank.call_storing(
                "derive_fields",
                derives[share],
                temperature,
                reference,
                *_fetching(sequences[share]),
                timeout_s=config.timeout_s,
            )
            for rank, share in zip(self.ranks, shares, strict=True)
        )
        figures = []
        for rank in range(0, len(self.ranks), config.sequence_parallel):  # A replica's ranks all give the same.
            handle, own = results[rank]
            attach_fields(sequences[shares[rank]], Reference(handle), own)
            figures += own
        return figures

    async def micro_batch_tokens(self) -> int:
        return (await self._all("micro_batch_tokens"))[0]

    async def score(self, sequences: list[Sequence], temperature: float, reference: bool = False) -> list[Outputs]:
        """Each sequence's `logprobs`, `entropy` and a critic's `values`."""
        return (await self._all("score", self._runtime.put(sequences), temperature, reference))[0]

    async def release_memory(self) -> None:
        await self._all("release_memory")

    async def update(
        self, sequences: Update, objective: Objective, rates: dict[str, float], recording: Recording | None = None
    ) -> dict[str, float]:
        """One optimizer update. Returns `grad_norm`, and the step's sums over all ranks."""
        if _are_stored(sequences):
            results = await self._update_stored(sequences, objective, rates, recording or {})
        else:
            results = await self._all("update", self._runtime.put(sequences), objective, rates)
        sums: Counter[str] = Counter()
        for rank_sums, _ in results:
            sums.update(rank_sums)
        return {**sums, "grad_norm": results[0][1]}

    async def _update_stored(
        self, sequences: list[StoredSequence], objective: Objective, rates: dict[str, float], recording: Recording
    ) -> list[tuple[dict[str, float], float]]:
        missing = {episode for episode, metrics in recording.items() if metrics is None}

        async def update_share(rank: Actor, share: list[StoredSequence]) -> tuple[dict[str, float], float]:
            places = [place for place, sequence in enumerate(share) if sequence.episode in missing]
            sums, norm, recorded = await self._on_share(rank, "update_and_record", share, objective, rates, places)
            recording.update({share[place].episode: metrics for place, metrics in recorded.items()})
            return sums, norm

        shares = [sequences[share] for share in self._shares(sequences)]
        return await self._together(itertools.starmap(update_share, zip(self.ranks, shares, strict=True)))

    async def publish(self, version: int) -> WeightManifest:
        results = await self._all("publish")
        return WeightManifest(version, results[0][0], tuple(part for _, part in results))

    async def save(self, folder: Path | str, with_optimizer: bool = True) -> None:
        await self.begin_saving(folder, with_optimizer)
        await self.finish_saving()

    async def begin_saving(self, folder: Path | str, with_optimizer: bool = True) -> None:
        """Returns when training may go on."""
        await self._write("save", folder, with_optimizer)

    async def finish_saving(self) -> None:
        """Asks again and again, since a rank takes one call at a time, and one that waited would hold up training."""
        timeout_s = self._spec.config.timeout_s
        deadline = time.monotonic() + timeout_s
        while not all(await self._write("has_saved")):
            if time.monotonic() > deadline:
                raise LearnerLost(f"The checkpoint was not written within {timeout_s:g} s (learner.timeout_s).")
            await asyncio.sleep(_ASK_AGAIN_S)

    async def load(self, folder: Path | str) -> None:
        await self._all("load", folder)
        by_rank = await self._all("load_warnings")
        for warning in dict.fromkeys(warning for warnings in by_rank for warning in warnings):
            self._supervisor.report("optimizer", warning)

    async def export(self, folder: Path | str) -> None:
        await self._write("export", folder)

    async def _write(self, method: str, *arguments: Any) -> list[Any]:
        try:
            return await self._all(method, *arguments)
        except LearnerLost as error:  # Libraries wrap the system's error in their own, so only its text is left.
            if any(os.strerror(code) in str(error) for code in FULL_DISK):
                raise DiskFull(error) from error
            raise


def _are_stored(sequences: Update) -> TypeGuard[list[StoredSequence]]:
    return bool(sequences) and isinstance(sequences[0], StoredSequence)


def _fetching(sequences: list[StoredSequence]) -> tuple[Any, ...]:
    """The last arguments of a call in which a rank loads these sequences."""
    handles = handles_of(sequences)
    return sequences, list(handles), *handles.values()
