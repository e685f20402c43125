"""Where actors go, and what they reserve."""

from collections import Counter
from types import SimpleNamespace

import pytest

from rl.core.errors import UserError
from rl.learner.memory import GIB
from rl.orchestrator.cluster import Cluster
from rl.orchestrator.placement import place_actors
from rl.runs.monitoring.display import Display
from rl.trainer.prepared import Prepared
from rl.workflows.loading import load_recipe
from rl.workflows.planning import show_memory, show_placement
from tests.integration.engine.test_engine import BUILDS
from tests.support import shapes

pytestmark = pytest.mark.skipif(not BUILDS, reason="vLLM is not installed")


SMALL = shapes.config("Qwen2.5-1.5B")


def prepared(recipe, config=None, max_seq_len=1024):
    return Prepared(recipe, SimpleNamespace(config=lambda: config), max_seq_len)


def place(recipe, cluster, memory=None):
    return place_actors(prepared(recipe).demand, cluster, memory)


def gpus(*counts, gib=80):
    return Cluster([{"CPU": 16.0, "GPU": float(count)} for count in counts], False, "127.0.0.1", gib * GIB)


def test_gpus_go_to_ranks_and_to_engines_by_tensor_parallelism(project):
    overrides = ["rollout.backend=auto", "rollout.engines=2", "rollout.tensor_parallel=2", "learner.ranks=4"]
    placement = place(load_recipe("recipe.yaml", overrides), gpus(4, 4))
    assert (placement.device, placement.dtype, placement.colocation) == ("cuda", "bfloat16", None)
    assert [bundle["GPU"] for bundle in placement.bundles if "GPU" in bundle] == [4, 2, 2]
    assert [bundle["GPU"] for bundle in placement.ranks_apart.bundles if "GPU" in bundle] == [1, 1, 1, 1, 2, 2]
    with pytest.raises(UserError, match=r"needs 8 GPU \(4 learner x 1, 2 engine x 2\), but the cluster has 6"):
        place(load_recipe("recipe.yaml", overrides), gpus(4, 2))
    with pytest.raises(UserError, match="2 GPU on one node"):
        place(load_recipe("recipe.yaml", overrides), gpus(*[1] * 8))


@pytest.mark.parametrize(
    ("nodes", "ranks", "by_node"),
    [((8, 8), 8, [8]), ((8, 8, 8), 12, [8, 4]), ((2, 6, 4), 7, [6, 1]), ((1,) * 3, 2, [1, 1])],
)
def test_ranks_take_as_few_nodes_as_they_can(project, nodes, ranks, by_node):
    placement = place(load_recipe("recipe.yaml", [f"learner.ranks={ranks}"]), gpus(*nodes))
    assert list(Counter(spec.bundle for spec in placement.of("learner")).values()) == by_node
    assert sorted({spec.bundle for spec in placement.specs}) == list(range(len(placement.bundles)))


@pytest.mark.parametrize(
    ("overrides", "count", "direct"),
    [
        ([], 2, None),
        ([], 1, "ipc"),
        (["rollout.transport=collective"], 2, "collective"),
        (["rollout.transport=collective"], 1, "ipc"),
        (["rollout={transport: collective, engines: 2}", "learner.ranks=2", "share_gpu=split"], 2, None),
        (["learner.lora=true"], 1, None),
    ],
)
def test_nccl_is_never_used_on_a_shared_gpu(project, capsys, overrides, count, direct):
    recipe = load_recipe("recipe.yaml", overrides)
    placement = place(recipe, gpus(count))
    assert (placement.transport and placement.transport.use) == direct
    show_placement(prepared(recipe), placement, Display())
    assert ("NCCL cannot" in capsys.readouterr().out) == ("collective" in str(overrides) and direct != "collective")


def test_fp8_needs_gpus_and_is_corrected_for_unless_the_recipe_says_otherwise(project):
    overrides = ["rollout={quantization: fp8, backend: vllm}"]
    recipe = load_recipe("recipe.yaml", overrides)
    assert recipe.algorithm.correction.use == "truncated"
    assert load_recipe("recipe.yaml", [*overrides, "algorithm.correction=null"]).algorithm.correction is None
    assert place(recipe, gpus(2)).dtype == "bfloat16"
    with pytest.raises(UserError, match="needs vLLM on GPUs"):
        place(recipe, gpus(0))


@pytest.mark.parametrize(
    ("dtype", "has_them", "chosen"),
    [("auto", True, "float32"), ("fastest", True, "bfloat16"), ("fastest", False, "float32")],
)
def test_a_cpu_uses_bfloat16_only_if_the_recipe_asks_and_the_processor_has_it(
    project, monkeypatch, dtype, has_them, chosen
):
    monkeypatch.setattr("rl.orchestrator.placement.has_bfloat16_products", lambda: has_them)
    assert place(load_recipe("recipe.yaml", [f"dtype={dtype}"]), gpus(0)).dtype == chosen


def test_the_keys_for_speed_take_the_words_that_people_type(project):
    recipe = load_recipe("recipe.yaml", ["rollout={deltas: off, quantization: FP8}", "learner.compile=off"])
    assert (recipe.rollout.deltas, recipe.rollout.quantization, recipe.learner.compile) == ("never", "fp8", False)
    assert load_recipe("recipe.yaml", ["rollout.quantization=none"]).rollout.quantization is None
    with pytest.raises(UserError, match="Use auto, true or false"):
        load_recipe("recipe.yaml", ["learner.compile=always"])


def test_host_memory_counts_two_snapshots_and_a_staging_buffer_for_each_engine(project, capsys):
    """Qwen2.5-32B has 65.5 GB of weights, and each of 24 processes is given 2 GiB."""
    config = shapes.config("Qwen2.5-32B")
    recipe = load_recipe(
        "recipe.yaml", ["rollout={engines: 4, tensor_parallel: 4}", "learner={ranks: 8, zero_stage: 3}"]
    )
    memory = prepared(recipe, config).memory(None)
    assert prepared(recipe).demand.host_bytes(memory) - 24 * 2 * GIB == pytest.approx(6 * 65.5e9, rel=0.01)
    show_memory(prepared(recipe, config), gpus(24), Display())
    assert "Estimated host memory beside them: 414." in capsys.readouterr().out


@pytest.mark.parametrize(("gib", "mode"), [(22.5, "split"), (15, "turns")])
def test_a_single_gpu_is_split_if_both_fit_and_else_taken_in_turns(gib, mode):
    recipe = load_recipe("gpu-lora")
    memory = prepared(recipe, SMALL).memory(gib * GIB)
    colocation = place(recipe, gpus(1, gib=gib), memory).colocation
    assert colocation.mode == mode
    assert memory.engine <= colocation.engine_share * gib * GIB <= gib * GIB - memory.learner_state
