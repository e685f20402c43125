"""Where actors go, and what they reserve."""

import json
import os
import sys
import tempfile
from pathlib import Path

import pytest
import transformers

from rl.config.load import load_recipe
from rl.core.errors import UserError
from rl.learner.memory import GIB, estimate
from rl.orchestrator.cluster import Cluster, loopback_environment
from rl.orchestrator.placement import make_plan
from tests.runs import Started
from tests.test_engine import needs_vllm

pytestmark = needs_vllm


def qwen2(hidden, inner, heads, key_heads, tied):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": 28, "vocab_size": 152064}
    return transformers.Qwen2Config(
        num_attention_heads=heads, num_key_value_heads=key_heads, tie_word_embeddings=tied, **sizes
    )


SMALL, LARGE = qwen2(1536, 8960, 12, 2, True), qwen2(3584, 18944, 28, 4, False)


def gpus(*counts, gib=80):
    return Cluster([{"CPU": 16.0, "GPU": float(count)} for count in counts], False, "127.0.0.1", gib * GIB)


def test_gpus_go_to_ranks_and_to_engines_by_tensor_parallelism(project):
    overrides = ["rollout.backend=auto", "rollout.engines=2", "rollout.tensor_parallel=2", "learner.ranks=4"]
    plan = make_plan(load_recipe("recipe.yaml", overrides), gpus(4, 4))
    assert (plan.device, plan.dtype, plan.sharing) == ("cuda", "bfloat16", None)
    assert [bundle["GPU"] for bundle in plan.bundles if "GPU" in bundle] == [1, 1, 1, 1, 2, 2]
    with pytest.raises(UserError, match=r"needs 8 GPU \(4 learner x 1, 2 engine x 2\), but the cluster has 6"):
        make_plan(load_recipe("recipe.yaml", overrides), gpus(4, 2))
    with pytest.raises(UserError, match="2 GPU on one node"):
        make_plan(load_recipe("recipe.yaml", overrides), gpus(*[1] * 8))


@pytest.mark.parametrize(("gib", "mode"), [(22.5, "split"), (15, "turns")])
def test_a_single_gpu_is_split_if_both_fit_and_else_taken_in_turns(gib, mode):
    recipe = load_recipe("gpu-lora")
    memory = estimate(recipe, SMALL, None, 1024)
    sharing = make_plan(recipe, gpus(1, gib=gib), memory).sharing
    assert sharing.mode == mode
    assert memory.engine <= sharing.engine_share * gib * GIB <= gib * GIB - memory.learner_state


@pytest.mark.parametrize(("name", "config"), [("gpu-gsm8k", SMALL), ("gpu-dapo", LARGE)])
def test_the_recipes_for_80_gb_cards_fit_them_by_estimate(name, config):
    recipe = load_recipe(name)
    memory = estimate(recipe, config, None, recipe.rollout.max_seq_len)
    assert 20 * GIB < memory.learner < 70 * GIB and memory.engine < 70 * GIB


PLACE = """
import asyncio, json, os, pathlib, sys
import ray.cluster_utils
from rl.config.load import load_recipe
from rl.orchestrator.cluster import connect
from rl.orchestrator.placement import make_plan

def seat(_):
    return ray.get_runtime_context().get_node_id(), ray.get_gpu_ids()

nodes = ray.cluster_utils.Cluster()
for options in ({"include_dashboard": False}, {}):
    nodes.add_node(num_cpus=3, num_gpus=8, **options)
os.environ["RAY_ADDRESS"] = nodes.address

with connect() as cluster:
    from rl.orchestrator.fleet import Fleet

    placed = {}
    for name in sys.argv[1:]:
        recipe = load_recipe(name, ["share_gpu=split"] * (name == "gpu-lora"))
        fleet = Fleet(make_plan(recipe, cluster), cluster, pathlib.Path("nowhere"))
        asyncio.run(fleet.reserve())
        actors = {s.name: fleet.spawn(s).handle for s in fleet.plan.seats if "GPU" in s.resources}
        placed[name] = {k: ray.get(actor.__ray_call__.remote(seat), timeout=200) for k, actor in actors.items()}
        fleet.close()
    pathlib.Path("placed.json").write_text(json.dumps(placed))
"""


def test_the_gpu_recipes_are_placed_on_a_cluster_of_two_nodes_with_declared_gpus(tmp_path):
    command = [sys.executable, "-c", PLACE, "gpu-lora", "gpu-gsm8k", "gpu-dapo"]
    with (
        tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as home,
        Started(command, tmp_path, os.environ | loopback_environment(Path(home)) | {"RAY_TMPDIR": home}) as script,
    ):
        assert script.process.wait(400) == 0, script.output
    lora, gsm8k, dapo = json.loads((tmp_path / "placed.json").read_text()).values()
    assert lora["engine-0"] == lora["learner-0"] and len(lora["engine-0"][1]) == 1
    assert gsm8k["engine-0"] != gsm8k["learner-0"]
    assert sorted(len(ids) for _, ids in dapo.values()) == [1] * 8 + [2] * 4
    assert len({(node, gpu) for node, ids in dapo.values() for gpu in ids}) == 16
