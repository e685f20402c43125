"""`rl check --cluster`: one made-up update through the real learner, transport and engines."""

import asyncio
import dataclasses
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from rl.algorithms.credit import weigh
from rl.algorithms.objective import Likelihood
from rl.core.buckets import is_url
from rl.core.concurrency import first, together
from rl.core.errors import RunError, UserError
from rl.core.sequences import Path as TokenPath
from rl.core.sequences import Sequence
from rl.engine.client import EngineClient
from rl.engine.protocol import Output, Sampling
from rl.learner.memory import GIB
from rl.orchestrator.cluster import Cluster
from rl.orchestrator.engine_pool import EnginePool
from rl.orchestrator.placement import Placement
from rl.orchestrator.runtime.actor import Actor, EngineHandle
from rl.runs.folder import RunFolder
from rl.runs.monitoring.display import Display
from rl.trainer.actors import RunActors, reserved_actors
from rl.trainer.loop import learners_turn
from rl.trainer.prepared import Prepared
from rl.weights.probe import Probe, gap

_RATE = 1e-4  # Large, so that a tensor which is not applied stands out even in bfloat16.
_STREAMS, _TOKENS, _CONTEXT = 4, 48, 16
_UPDATES = 3
_SAMPLING_S = 900


class _Trial:
    """Each part of the check prints a line, and `failures` names those that failed."""

    def __init__(self, prepared: Prepared, actors: RunActors, display: Display) -> None:
        self._prepared, self._actors, self._learner, self._display = prepared, actors, actors.learner, display
        self._vocabulary = prepared.model.config().get_text_config().vocab_size
        limit, sampling = min(_TOKENS, prepared.max_seq_len // 2), Sampling.for_training(prepared.recipe.rollout)
        self._sampling = dataclasses.replace(sampling, max_new_tokens=limit, stop=())
        self.failures: list[str] = []

    def _verdict(self, name: str, passed: bool, text: str) -> None:
        self._display.say(f"  {'ok    ' if passed else 'FAILED'}  {name}: {text}", None if passed else "red")
        self.failures += [] if passed else [name]

    async def run(self) -> None:
        engines, probe = self._actors.engines, self._actors.probe
        if engines and probe:
            probe.untrained = await self._learner.probe(probe.ids)
            await self._sync_weights(engines, probe, 0)
            self._show_transport(engines, "first version")
            await self._compare_samples(engines, probe)
        await self._update(await self._learner.micro_batch_tokens())
        if engines and probe:
            await self._update_in_flight(engines, probe)
        for actor in (*self._learner.ranks, *(engines.actors if engines else ())):
            peaks = await actor.call("peak_memory", timeout_s=60)
            text = ", ".join(f"{size / GIB:.1f} GiB on the {place}" for place, size in peaks.items())
            self._verdict(f"peak memory of {actor.name}", True, text)

    async def _update(self, tokens: int) -> None:
        """Two micro-batches for each rank, since the second runs beside the first one's gradient."""
        length, random = min(tokens, self._prepared.max_seq_len), np.random.default_rng(0)
        count = 2 * len(self._learner.ranks) * max(1, tokens // length)
        rows = random.integers(self._vocabulary, size=(count, length), dtype=np.int32)
        sequences = weigh([Sequence([TokenPath(row, np.arange(1, length, dtype=np.int32))]) for row in rows])
        async with learners_turn(self._learner, self._actors.engines):
            norm = (await self._learner.update(sequences, Likelihood(), {"policy": _RATE}))["grad_norm"]
        if tokens > _CONTEXT or not np.isfinite(norm):
            self._verdict(
                "training", bool(np.isfinite(norm)), f"{rows.size:,} tokens gave a gradient of norm {norm:.3g}"
            )

    async def _sync_weights(self, engines: EnginePool, probe: Probe, version: int) -> None:
        expected = await self._learner.probe(probe.ids)
        await engines.sync_weights(await self._learner.publish(version), self._learner, expected, version > 0)
        await engines.settled()

    def _show_transport(self, engines: EnginePool, what: str) -> None:
        slowest = max(engines.take_reports(), key=lambda report: report.transfer_s + report.pause_s)
        self._verdict(
            f"transport, {what}",
            not slowest.direct_fault,
            f"{slowest.bytes / 1e6:,.1f} MB in {slowest.transfer_s:.2f} s, then a pause of {slowest.pause_s:.2f} s",
        )
        for name, (found, tolerance) in sorted(engines.probe_gaps.items()):
            self._verdict(f"probe of {name}, {what}", found <= tolerance, f"gap {found:.2g}, tolerance {tolerance:.2g}")

    async def _compare_samples(self, engines: EnginePool, probe: Probe) -> None:
        context = probe.ids[: min(_CONTEXT, self._sampling.max_new_tokens)]

        async def sample(actor: Actor) -> list[Output]:
            client = EngineClient(EngineHandle(actor))
            async with asyncio.timeout(_SAMPLING_S):
                return await together(client.generate(context, self._sampling, seed) for seed in range(_STREAMS))

        for actor, outputs in zip(engines.actors, await together(map(sample, engines.actors)), strict=True):
            sequences = [_sequence(context, output) for output in outputs]
            scored = await self._learner.score(sequences, self._sampling.temperature)
            ours = [value for output in outputs for value in output.logprobs]
            found = gap(ours, np.concatenate([outputs["logprobs"] for outputs in scored]).tolist())
            limit = engines.probe_gaps[actor.name][1] * 4 / min(1.0, self._sampling.temperature)
            self._verdict(f"sampling on {actor.name}", found <= limit, f"gap {found:.2g} over {len(ours)} tokens")

    async def _update_in_flight(self, engines: EnginePool, probe: Probe) -> None:
        crossed: set[str] = set()
        over = False

        async def stream(actor: Actor, seed: int) -> None:
            client, context = EngineClient(EngineHandle(actor)), probe.ids[: self._sampling.max_new_tokens]
            while not over:
                async with asyncio.timeout(_SAMPLING_S):
                    output = await client.generate(context, self._sampling, seed := seed + _STREAMS)
                crossed.update([actor.name] if len(set(output.versions)) > 1 else [])

        async def update() -> None:
            nonlocal over
            for version in range(1, 1 + _UPDATES):
                if version > 1:
                    await self._update(_CONTEXT)
                await self._sync_weights(engines, probe, version)
            over = True

        await together([update(), *(stream(actor, seed) for actor in engines.actors for seed in range(_STREAMS))])
        self._show_transport(engines, "after updates")
        text = f"{len(crossed)} of {engines.count} engines changed weights in the middle of a reply"
        self._verdict("update in flight", len(crossed) == engines.count, text)


def _sequence(context: list[int], output: Output) -> Sequence:
    ids = np.array(context + output.ids, np.int32)
    return Sequence([TokenPath(ids, np.arange(len(context), len(ids), dtype=np.int32), kept=output.kept)])


async def check_cluster(prepared: Prepared, placement: Placement, cluster: Cluster, display: Display) -> None:
    recipe = prepared.recipe
    strict = {
        "guard": recipe.guard.replace(weights="warn"),
        "supervision": recipe.supervision.replace(max_restarts=0),
    }
    prepared = dataclasses.replace(prepared, recipe=recipe.replace(**strict))
    faults: list[str] = []

    def report(kind: str, text: str, **_: Any) -> None:
        if kind != "start":
            faults.append(kind.replace("_", " "))
            display.warn(text)

    # Beside the run's folder, to show that the learner's nodes share that file system. Of a bucket, each rank tries
    # the run's own address.
    in_bucket = is_url(recipe.run_dir)
    parent = Path(tempfile.gettempdir()) if in_bucket else Path(recipe.run_dir).parent
    try:
        parent.mkdir(parents=True, exist_ok=True)
        scratch = RunFolder(Path(tempfile.mkdtemp(prefix="cluster-check-", dir=parent)))
    except OSError as error:
        raise UserError(f"run_dir: {error.filename} cannot be written: {error.strerror}.\nChoose another.") from error
    scratch.logs.mkdir()

    async def start_learner() -> None:
        for warning in await actors.learner.start(recipe.run_dir if in_bucket else scratch.path):
            display.warn(warning)

    reserved = reserved_actors(prepared, placement, cluster, scratch, {}, report, display, asyncio.Event())
    async with reserved as actors:
        await actors.start(start_learner, display)
        trial = _Trial(prepared, actors, display)
        await first(trial.run(), actors.supervisor.background.failure())
    if failed := dict.fromkeys(trial.failures + faults):
        raise RunError(f"The cluster failed the check: {'; '.join(failed)}.\nThe logs are in {scratch.logs}")
    shutil.rmtree(scratch.path, ignore_errors=True)
