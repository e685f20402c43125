"""`rl check --plan`, and what plain `rl check` says of memory and parallelism. No test here needs weights."""

import shlex

import numpy as np
import pytest
import torch
import transformers
from hypothesis import HealthCheck, assume, example, given, settings
from hypothesis import strategies as st

import rl
from rl.cli import main
from rl.config.learner import LearnerConfig, LoraConfig
from rl.core.errors import UserError
from rl.core.sequences import Path
from rl.learner.memory import GIB, Workload, activation_bytes, engine_memory, estimate
from rl.learner.scorer import Scorer
from rl.learner.shape import ModelShape
from rl.learner.tree import build_tree
from rl.methods.common.parallel_checks import require_parallelism, tensor_parallel_obstacle
from rl.orchestrator.placement import place_actors
from rl.workflows.loading import load_training
from rl.workflows.pipeline.linking import Pipeline
from rl.workflows.planning import sharing_in, stage_needs
from rl.workflows.sizing.hardware import Hardware
from rl.workflows.sizing.outline import outline
from rl.workflows.stage import prepare_stage
from tests.support import helpers, models, shapes

ENVS = {"sums": {"use": "dataset", "train": "/on/the/other/cluster.jsonl", "graders": {"correct": "math"}}}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    return {name: str(shapes.save(folder, name)) for name in shapes.SHAPES}


def assert_fits(recipe, overrides, hardware):
    """Every stage loads, passes the checks of parallelism, has a place, and keeps the margin."""
    loaded = load_training(recipe, overrides)
    stages = [loaded.for_checking(name) for name in loaded.stages] if isinstance(loaded, Pipeline) else [loaded]
    for stage in stages:
        if stage.stage.use == "select":
            continue
        prepared = outline(stage)
        require_parallelism(prepared.model, stage)
        cluster = hardware.cluster(prepared.demand.resources)
        placement = place_actors(prepared.demand, cluster, prepared.memory(hardware.gpu_bytes))
        assert placement.device == "cuda"
        for need in stage_needs(prepared, hardware.gpu_bytes, sharing_in(placement)):
            assert need.bytes <= 0.92 * hardware.gpu_bytes and need.fits(hardware.gpu_bytes), need


@pytest.mark.parametrize(
    ("text", "nodes", "gib"),
    [
        *[(text, (8, 8), 79.6) for text in ("16xH100", "16 x h100", "H100:16", "h100x16", "16*H100", "16 H100s")],
        *[(text, (8, 8), 79.6) for text in ("2x8xH100", "16\u00d7H100-SXM5", "16x NVIDIA H100 80GB HBM3")],
        *[(text, (4,), 40) for text in ("4xA100-40GB", "4xA100-40", "A100_40G:4", "4x40GB", "4 x 40 GiB", "40GBx4")],
        ("12xA100", (8, 4), 80),
        ("8xA10G", (8,), 22.5),
        ("2xL40S", (2,), 45),
        ("2x4090", (2,), 24),
        ("RTX4090x2", (2,), 24),
        ("H200", (1,), 140.4),
        ("2xH100-NVL", (2,), 93.5),
        ("4xGB300-288GB", (4,), 288),
    ],
)
def test_gpus_are_read_as_people_type_them(text, nodes, gib):
    hardware = Hardware.parse(text)
    assert (hardware.nodes, hardware.gpu_bytes) == (nodes, gib * GIB)


@pytest.mark.parametrize(
    ("text", "per_node", "message"),
    [
        ("8", None, "kind of GPU is missing"),
        ("8xZ9", None, "not known.*\n.*4x48GB"),
        ("0xH100", None, "count must be"),
        ("1.5xH100", None, "not a count and one kind"),
        ("8xH100+8xA100", None, "not a count and one kind"),
        ("8x0GB", None, "no GPU has 0 GB"),
        ("8xH100", 0, "cannot have 0"),
        ("2x8xH100", 4, "--gpus-per-node is 4"),
    ],
)
def test_gpus_that_cannot_be_read_are_refused(text, per_node, message):
    with pytest.raises(UserError, match=message):
        Hardware.parse(text, per_node)


@pytest.mark.parametrize(
    ("name", "billions", "outside_embeddings"),
    [("Qwen3-8B", 8.2, 6.95), ("Qwen3-30B-A3B", 30.5, 29.9), ("Qwen2.5-7B", 7.61, 6.53), ("Qwen2.5-1.5B", 1.54, 1.31)],
)
def test_the_shapes_give_the_parameters_on_the_model_cards(name, billions, outside_embeddings):
    shape = ModelShape.of(shapes.config(name))
    assert shape.parameters.total / 1e9 == pytest.approx(billions, rel=0.003)
    assert (shape.parameters.total - shape.embeddings) / 1e9 == pytest.approx(outside_embeddings, rel=0.003)
    assert shape.active_parameters / 1e9 == pytest.approx(3.3 if shape.experts else billions, rel=0.02)


@pytest.mark.parametrize(
    ("recipe", "model", "gpus"),
    [
        ("gpu-8b-32k", "Qwen3-8B", "8xH100"),
        ("gpu-30b-moe", "Qwen3-30B-A3B", "16xH100"),
        ("gpu-dapo", "Qwen2.5-7B", "16xH100"),
        ("gpu-gsm8k", "Qwen2.5-1.5B", "2xH100"),
        ("gpu-lora", "Qwen2.5-1.5B", "1xL4"),
        ("r1", "Qwen2.5-7B", "16xH100"),
        ("rlhf", "Qwen2.5-1.5B", "3xH100"),
    ],
)
def test_the_shipped_recipes_fit_the_gpus_that_they_name(published, recipe, model, gpus):
    student = [f"stages.student.model={published['Qwen2.5-1.5B']}"] if recipe == "r1" else []
    assert_fits(recipe, [f"model={published[model]}", *student], Hardware.parse(gpus))


def test_the_large_recipes_use_every_gpu_and_keep_each_group_of_ranks_on_one_node(published):
    long, mixture = load_training("gpu-8b-32k"), load_training("gpu-30b-moe", [f"model={published['Qwen3-30B-A3B']}"])
    assert long.rollout.max_seq_len == 32768 and mixture.learner.replay_routing
    placement = place_actors(outline(mixture).demand, Hardware.parse("16xH100").cluster())
    assert [bundle["GPU"] for bundle in placement.bundles if "GPU" in bundle] == [8, 4, 4]


CHANGES = [
    "learner.lora=true",
    "algorithm.kl=0.01",
    "algorithm.use=ppo",
    "rollout.max_staleness=0",
    "rollout.tensor_parallel=3",
    "rollout.backend=transformers",
    "rollout.resources.fast=1",
    "share_gpu=split",
    "learner={ranks: 6, sequence_parallel: 3, offload: all}",
    "device=cpu",
    "dtype=float32",
    "runtime=local",
]


@pytest.mark.parametrize("examples", [8, pytest.param(300, marks=pytest.mark.long)])
def test_every_proposal_is_a_valid_recipe_that_has_a_place_and_fits(published, examples):
    @settings(max_examples=examples, suppress_health_check=[HealthCheck.too_slow])
    @given(
        model=st.sampled_from(["Qwen2.5-1.5B", "Qwen2.5-7B", "Qwen3-8B", "Qwen3-30B-A3B"]),
        gpus=st.builds("{}x{}".format, st.integers(1, 20), st.sampled_from(["H100", "L4", "48GB", "H200"])),
        per_node=st.sampled_from([8, 1, 3, 4]),
        length=st.sampled_from([1024, 9000, 32768]),
        changes=st.lists(st.sampled_from(CHANGES), unique=True, max_size=3),
    )
    @example(model="Qwen2.5-1.5B", gpus="2xH100", per_node=8, length=1024, changes=["deterministic=true"])
    @example(model="Qwen2.5-7B", gpus="1xH100", per_node=8, length=9000, changes=["learner.offload=all"])
    def holds(model, gpus, per_node, length, changes):
        assume(not {"dtype=float32", "learner.lora=true"} <= set(changes))  # vLLM refuses that on any cluster.
        recipe = {"model": published[model], "envs": ENVS, "algorithm": {"groups_per_step": 32}}
        recipe["rollout"] = {"max_seq_len": length, "max_new_tokens": length // 2}
        try:
            overrides = rl.check(recipe, *changes, plan=True, gpus=gpus, gpus_per_node=per_node)
        except UserError as error:
            assert str(error).startswith("Nothing fits"), error
        else:
            assert_fits(recipe, [*changes, *overrides], Hardware.parse(gpus, per_node))

    holds()


def test_the_command_judges_the_recipe_and_prints_a_line_that_then_fits(published, capsys):
    command = ["check", "gpu-dapo", f"model={published['Qwen3-30B-A3B']}/config.json", "--plan", "--gpus", "16xH100"]
    assert main(command) == 0
    printed = capsys.readouterr().out
    assert "30.5B parameters" in printed and "As written, it does not fit:\n  By estimate a learner rank" in printed
    pasted = shlex.split(printed.splitlines()[-1])
    assert {"learner.ranks=12", "learner.zero_stage=3", "learner.expert_parallel=4"} <= set(pasted)
    assert main([*command, *pasted]) == 0
    assert "As written, it fits, on 16 of 16 GPUs" in capsys.readouterr().out


def test_when_nothing_fits_each_remedy_does(published):
    recipe = {"model": published["Qwen3-8B"], "envs": ENVS}
    with pytest.raises(UserError, match=r"^Nothing fits 2 L4 of 22\.5 GiB: .* needs .* GiB") as refusal:
        rl.check(recipe, plan=True, gpus="2xL4")
    remedies = str(refusal.value).splitlines()[2:]
    assert any("L4" in remedy for remedy in remedies) and any("H100" in remedy for remedy in remedies)
    for remedy in remedies:
        hardware, _, overrides = remedy.partition(": ")
        gpus = "2xL4" if overrides else hardware.partition(" of ")[0]
        planned = rl.check(recipe, *overrides.split(), plan=True, gpus=gpus)
        assert_fits(recipe, [*overrides.split(), *planned], Hardware.parse(gpus))
        assert overrides or ("offloading" in remedy) == any("offload" in override for override in planned)


def test_a_pipeline_gets_overrides_for_each_stage_and_for_its_judge(published):
    small, large = published["Qwen2.5-1.5B"], published["Qwen2.5-32B"]
    recipe = {
        "model": published["Qwen2.5-7B"],
        "envs": ENVS,
        "stages": {
            "warm": {"use": "sft", "train": "absent.jsonl", "learner": {"ranks": 64}},
            "judged": {"use": "rl", "frozen": {"judge-2.5": {"model": large}}},
            "student": {"use": "distill", "mode": "traces", "model": small, "teacher": large},
        },
    }
    overrides = rl.check(recipe, plan=True, gpus="8xL40S")
    assert "stages.judged.frozen={judge-2.5: {tensor_parallel: 2}}" in overrides
    assert_fits(recipe, overrides, Hardware.parse("8xL40S"))


@pytest.mark.parametrize(
    "stage",
    [
        "{use: rl, algorithm: {use: ppo, kl: 0.1, critic: {model: '${model}'}}}",
        "{use: dpo, train: pairs.jsonl, envs: null}",
        "{use: distill, teacher: '${model}'}",
        "{use: rejection_sampling}",
    ],
)
def test_an_outline_asks_for_what_the_prepared_stage_does(project, stage):
    helpers.write_rows(project / "pairs.jsonl", [{"prompt": "Hi", "chosen": "Yes", "rejected": "No"}])
    recipe = load_training("recipe.yaml", [f"stages.only={stage}", "runtime=local"])
    outlined, prepared = outline(recipe), prepare_stage(recipe)
    assert (outlined.demand, outlined.workload) == (prepared.demand, prepared.workload)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"gpus_per_node": 4}, "--gpus, which is missing"),
        ({"gpus": "8xH100", "cluster": True}, "Use one of them"),
        ({"plan": True, "rewards": True}, "Plan first"),
        ({"plan": True, "gpus": "8xH100"}, r"model: the folder /elsewhere does not exist.*\n.*\n.*model=FOLDER"),
    ],
)
def test_a_plan_that_cannot_be_made_says_why(arguments, message):
    with pytest.raises(UserError, match=message):
        rl.check({"model": "/elsewhere", "envs": ENVS}, **arguments)


@pytest.mark.parametrize("text", ["{", "[]", "{}", '{"model_type": "qwen3", "hidden_size": "wide"}'])
def test_a_broken_config_is_the_users_error(tmp_path, text):
    helpers.write(tmp_path / "config.json", text)
    with pytest.raises(UserError, match=r"^model: "):
        rl.check({"model": str(tmp_path), "envs": ENVS}, plan=True, gpus="8xH100")


def test_what_no_cluster_could_run_is_not_blamed_on_its_size(published):
    with pytest.raises(UserError, match=r"^learner\.lora: on GPUs, vLLM has no adapters in float32"):
        recipe = {"model": published["Qwen2.5-1.5B"], "envs": ENVS, "dtype": "float32"}
        rl.check(recipe, "learner.lora={rank: 16}", plan=True, gpus="8xH100")


@pytest.mark.skipif(torch.cuda.is_available(), reason="It is about a machine without a GPU")
def test_a_plain_check_warns_of_memory_without_a_gpu_and_passes_with_the_plan(project, tiny, capsys):
    folder = shapes.save(project, "Qwen3-8B")
    models.tokenizer().save_pretrained(folder)
    (folder / "model.safetensors").symlink_to(tiny / "model.safetensors")  # A check never opens it.
    large = [f"model={folder}", "rollout.backend=auto"]
    rl.check("recipe.yaml", *large)
    assert "Warning: By estimate a learner rank needs 2" in capsys.readouterr().out
    rl.check("recipe.yaml", *large, *rl.check("recipe.yaml", *large, plan=True, gpus="8xH100"), gpus="8xH100")
    printed = capsys.readouterr().out
    assert "Warning: By estimate" not in printed and "ready to train on 8 H100" in printed
    rl.check("recipe.yaml", *large, gpus="8xA100-40GB")
    assert "by estimate it runs out of memory on 8 A100" in capsys.readouterr().out.splitlines()[-1]
    with pytest.raises(UserError, match="there is no GPU here"):
        rl.check("recipe.yaml", plan=True)


@pytest.mark.parametrize(
    ("family", "override", "message"),
    [
        (
            "llama",
            "rollout.tensor_parallel=3",
            "is 3, but it does not divide the model's 4 attention heads.\nUse 1, 2 or 4",
        ),
        ("llama", "frozen.judge={model: '${model}', tensor_parallel: 3}", "frozen.judge.tensor_parallel is 3"),
        ("llama", "learner={ranks: 3, sequence_parallel: 3}", "sequence_parallel is 3, but .* 4 attention heads"),
        ("lfm2", "learner={ranks: 2, sequence_parallel: 2}", "recurrent layers"),
        ("llama", "learner={ranks: 2, expert_parallel: 2}", "learner.expert_parallel: .* no experts"),
        ("qwen3_moe", "learner={ranks: 3, expert_parallel: 3}", "3 does not divide the model's 8 experts"),
        ("llama", "learner.replay_routing=true", "learner.replay_routing.* no experts"),
        ("llama", "learner.lora.experts=true", "learner.lora.experts.* no stacked experts"),
        ("llama", "learner.lora.experts=all", "^learner.lora.experts is 'all'. Use auto, true or false.$"),
        ("qwen3_moe", "learner.lora.targets=[q_proj, gate_proj]", "set learner.lora.experts=true"),
        ("llama", "learner={ranks: 6, sequence_parallel: 4}", "Use 1 or 2 or 3 or 6, or make learner.ranks a multiple"),
        ("llama", "learner.tensor_parallel=2", "rollout.tensor_parallel"),
    ],
)
def test_a_division_that_cannot_work_is_refused_before_any_data_is_read(tmp_path, family, override, message):
    with pytest.raises(UserError, match=message):
        rl.check({"model": str(models.save(tmp_path, family)), "envs": ENVS}, override)


@pytest.mark.parametrize(
    ("name", "changes", "accepted"),
    [
        ("Qwen3-8B", {}, [1, 2, 4, 8, 16]),
        ("Qwen2.5-7B", {}, [1, 2, 4]),  # 7 and 14 divide its 28 heads, but do not suit its 4 key heads.
        ("Qwen2.5-1.5B", {}, [1, 2, 4]),  # 6 and 12 suit its heads, but not its intermediate size.
        ("Qwen3-30B-A3B", {"moe_intermediate_size": 764, "intermediate_size": 7}, [1, 2, 4]),
        ("Qwen3-30B-A3B", {"num_experts": 2}, [1, 2]),
        ("Qwen3-8B", {"num_attention_heads": 24, "num_key_value_heads": 3}, [1]),  # Its vocabulary rules out 3.
    ],
)
def test_tensor_parallelism_follows_the_rules_of_vllms_layers(name, changes, accepted):
    config = shapes.config(name, **changes)
    assert [size for size in range(1, 17) if not tensor_parallel_obstacle(config, size)] == accepted


@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_moe"])
def test_activations_are_estimated_near_what_autograd_keeps(family):
    model, kept = models.build(family, num_hidden_layers=4), {}
    backbone = Scorer(model, None, False).policy
    backbone.use_trees(True)

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    ids = np.arange(33, dtype=np.int32)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        backbone(build_tree([Path(ids, ids[1:])], True))
    for parameter in model.parameters():
        kept.pop(parameter.untyped_storage().data_ptr(), None)
    measured = sum(tensor.untyped_storage().nbytes() for tensor in kept.values()) / 32
    assert 0.95 < activation_bytes(model.config, "float32") / measured < 1.5


def memory_of(name, length=32768, lora=None, **learner):
    workload = Workload(ModelShape.of(shapes.config(name), lora), "bfloat16", length)
    return estimate(workload, LearnerConfig(**{"ranks": 8, "micro_batch_tokens": 4096, "lora": lora} | learner))


def test_sequence_parallelism_divides_a_long_context_and_not_the_budget():
    whole, half = (memory_of("Qwen3-8B", sequence_parallel=size) for size in (1, 2))
    assert 0.5 < half.learner_activations / whole.learner_activations < 0.55
    assert half.learner_state == whole.learner_state
    whole, half = (memory_of("Qwen3-8B", 4096, sequence_parallel=size) for size in (1, 2))
    assert 1 < half.learner_activations / whole.learner_activations < 1.1


def test_expert_parallelism_divides_the_experts_that_zero_leaves_whole():
    experts = 48 * 128 * 3 * 2048 * 768
    whole, divided = (memory_of("Qwen3-30B-A3B", zero_stage=2, expert_parallel=size) for size in (1, 4))
    assert whole.learner_state - divided.learner_state == pytest.approx(2 * experts * 3 / 4)
    assert divided.learner_activations > whole.learner_activations


def test_an_adapter_on_the_experts_is_counted():
    without, adapted = (memory_of("Qwen3-30B-A3B", lora=LoraConfig(rank=8, experts=on)) for on in (False, True))
    added = 48 * 128 * 8 * (2 * (2048 + 2 * 768) + (768 + 2048))
    assert adapted.learner_state - without.learner_state == pytest.approx(added * (2 + 20 / 8))


def test_an_engines_cache_is_not_divided_below_one_head_or_if_it_is_latent():
    def caches(config):
        shape = ModelShape.of(config)
        return [engine_memory(shape, "bfloat16", 1, size, 80 * GIB).cache / shape.layers for size in (1, 4, 8)]

    assert caches(shapes.config("Qwen3-30B-A3B")) == [2048, 512, 512]
    assert caches(transformers.DeepseekV3Config(num_hidden_layers=4)) == [2 * (512 + 64)] * 3
