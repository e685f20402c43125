"""Reservations on a real Ray cluster whose GPUs are only declared."""

import json
import os
import sys
import tempfile
from pathlib import Path

import pytest

from rl.orchestrator.runtime.ray.cluster import loopback_environment
from tests.integration.engine.test_engine import needs_vllm
from tests.support.runs import Started

PLACE = """
import asyncio, json, os, pathlib, sys
import ray.cluster_utils
from rl.workflows.loading import load_recipe
from rl.orchestrator.runtime.ray.cluster import connect_to_ray
from rl.orchestrator.placement import place_actors
from rl.trainer.prepared import Prepared

def where(_):
    return ray.get_runtime_context().get_node_id(), ray.get_gpu_ids(), os.environ.get("NCCL_SOCKET_IFNAME")

nodes = ray.cluster_utils.Cluster()
for options in ({"include_dashboard": False}, {}):
    nodes.add_node(num_cpus=3, num_gpus=8, **options)
os.environ["RAY_ADDRESS"] = nodes.address

with connect_to_ray() as cluster:
    from rl.orchestrator.runtime.ray.runtime import RayRuntime

    placed = {}
    for name in sys.argv[1:]:
        recipe = load_recipe(name, ["share_gpu=split"] * (name == "gpu-lora"))
        runtime = RayRuntime(place_actors(Prepared(recipe, None).demand, cluster), cluster, pathlib.Path("nowhere"))
        asyncio.run(runtime.reserve(sys.exit))
        actors = {s.name: runtime.spawn(s).handle for s in runtime.placement.specs if "GPU" in s.resources}
        placed[name] = {k: ray.get(actor.__ray_call__.remote(where), timeout=200) for k, actor in actors.items()}
        runtime.close()

    # Another job holds a GPU on each node, so no node has eight for the learner.
    other = ray.util.placement_group([{"GPU": 1}] * 2, "STRICT_SPREAD")
    ray.get(other.ready(), timeout=60)
    sys.modules[RayRuntime.__module__]._TOGETHER_TIMEOUT_S = 1
    placement = place_actors(Prepared(load_recipe("gpu-dapo", ["rollout.engines=1"]), None).demand, cluster)
    runtime = RayRuntime(placement, cluster, pathlib.Path("nowhere"))
    asyncio.run(runtime.reserve(print))
    pathlib.Path("placed.json").write_text(json.dumps(placed))
"""


@needs_vllm
@pytest.mark.long
def test_the_gpu_recipes_are_placed_on_a_cluster_of_two_nodes_with_declared_gpus(tmp_path):
    command = [sys.executable, "-c", PLACE, "gpu-lora", "gpu-gsm8k", "gpu-dapo"]
    declared = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(8)))}  # Ray checks its count against this.
    with (
        tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as home,
        Started(
            command, tmp_path, os.environ | declared | loopback_environment(Path(home)) | {"RAY_TMPDIR": home}
        ) as script,
    ):
        assert script.process.wait(400) == 0, script.output
    lora, gsm8k, dapo = json.loads((tmp_path / "placed.json").read_text()).values()
    assert lora["engine-0"] == lora["learner-0"] and len(lora["engine-0"][1]) == 1
    assert gsm8k["engine-0"] != gsm8k["learner-0"]
    assert sorted(len(ids) for _, ids, _ in dapo.values()) == [1] * 8 + [2] * 4
    assert len({(node, gpu) for node, ids, _ in dapo.values() for gpu in ids}) == 16
    assert len({node for name, (node, _, _) in dapo.items() if name.startswith("learner")}) == 1
    assert {interface for _, _, interface in dapo.values()} == {"lo"}
    assert "its ranks may talk over the network" in script.output
