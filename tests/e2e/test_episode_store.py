"""Stored episodes on real Ray: as ranks load them, and when the worker, node or writer that had them is lost."""

import asyncio
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

import rl
from rl.config.episodes import EpisodesConfig
from rl.config.resilience import SupervisionConfig
from rl.core.groups import Reference, RolloutGroup
from rl.core.types import Draw, Rollout
from rl.orchestrator import actors
from rl.orchestrator.background import BackgroundTasks
from rl.orchestrator.episode_store import EpisodeStore
from rl.orchestrator.placement import ActorSpec, Placement
from rl.orchestrator.runtime.actor import ObjectLost
from rl.orchestrator.runtime.protocol import connect, new_runtime
from rl.orchestrator.supervisor import Supervisor
from rl.runs.storage.episodes import read_episodes
from rl.runs.storage.records import episode_record
from tests.support.runs import ROOT, Started, ray_head, ray_node, rows, token_metrics_of, train, train_here

IDS = list(range(100_000))  # Too many to come with a reply.


async def lose_everything(cluster, folder):
    """A writer in a worker's role stands for an environment worker: it stores whatever it is given."""
    actors.CLASSES["env"] = actors.WriterActor
    runtime = new_runtime(cluster, Placement("cpu", "float32", "vllm", (ActorSpec("env", 9, {"CPU": 0.1}, 0),)), folder)
    started = []
    supervisor = Supervisor(runtime, SupervisionConfig(), BackgroundTasks(), lambda *_, **event: started.append(event))
    store, task = EpisodeStore(supervisor, EpisodesConfig(), folder / "scratch", print), rl.Task("t", "?")
    call = rl.Call("", messages=[], sampled_ids=IDS)
    group = RolloutGroup.of(Draw("toy", "t", 0), task, [Rollout(rl.Episode(task, [call]))])
    worker = runtime.spawn(ActorSpec("env", 0, {"far": 1}, 0))

    async def stored():
        handle, _ = await worker.call_storing("keep", group.episodes.handle, timeout_s=120)
        assert not runtime.is_safe(handle)
        return Reference(handle)

    await store.start()
    early, late, group.episodes = await stored(), await stored(), await store.secure(await stored())
    raylet = psutil.Process((await worker.call("place", timeout_s=60))["pid"]).parent()
    runtime.kill(worker)
    assert runtime.is_safe((await store.secure(early)).handle)
    raylet.kill()
    with pytest.raises(ObjectLost):
        await store.secure(late)

    os.kill(started[0]["pid"], signal.SIGKILL)
    await store.write(folder / "episodes.gz", [group], [episode_record(group.draw, 0, group.rollouts[0])])
    (episode,) = read_episodes(folder / "episodes.gz")
    assert episode["calls"][0]["sampled_ids"] == IDS and started[-1]["pid"] != started[0]["pid"]
    await supervisor.background.close()


@pytest.mark.long
def test_a_group_outlives_its_worker_its_node_and_the_writer(tmp_path):
    with ray_head("--num-cpus=1") as env, ray_node(env, {"far": 1}):
        command = [sys.executable, "-m", __name__, tmp_path]
        with Started(command, tmp_path, env | {"PYTHONPATH": str(ROOT)}) as driver:
            assert driver.process.wait(240) == 0, driver.output


@pytest.mark.long
@pytest.mark.parametrize("parallel", [1, 2])
def test_ranks_that_load_their_own_shares_train_as_one_rank_does(project, parallel):
    """Each kind of field that the learner derives is stored by one rank, and then needed by another."""
    settings = [
        "algorithm={use: ppo, kl: 0.1, minibatches: 2, epochs: 2, groups_per_step: 3, group_size: 3}",
        *("deterministic=true", "steps=2", "eval.tasks=0"),
    ]
    train_here(*settings, "run_dir=one")
    train(project, *settings, "learner.ranks=2", f"learner.sequence_parallel={parallel}")
    for one, two in zip(rows(project / "one", "metrics"), rows(project / "run", "metrics"), strict=True):
        for key in ("reward", "trained_tokens", "loss", "grad_norm", "value_loss", "kl"):
            assert two[key] == pytest.approx(one[key], rel=0.01, abs=1e-5), key
        assert one["grad_norm"] > 0
    lines = list(zip(token_metrics_of(project / "one", 1), token_metrics_of(project / "run", 1), strict=True))
    assert len(lines) == 9
    for one, two in lines:
        assert (two["task"], two["episode"]) == (one["task"], one["episode"])
        for key in ("advantages", "entropy", "logprobs"):
            assert two[key] == pytest.approx(one[key], abs=2e-3), key


if __name__ == "__main__":
    with connect(is_local=False) as joined:
        asyncio.run(lose_everything(joined, Path(sys.argv[1])))
