"""Adapters on stacked experts, grouped products, and the buffers that travel with a mixture."""

import peft
import pytest
import torch
from safetensors.torch import load_file

from rl.config.learner import LoraConfig
from rl.core.errors import UserError
from rl.learner import export
from rl.learner.experts import group_products
from rl.learner.fast_paths import speed_up
from rl.learner.scorer import Scorer
from rl.models.files import ModelFiles
from rl.models.loading import DecoderLoader
from rl.weights import adapters
from rl.weights.naming import layout_of, skeleton, streamed_tensors, trained_parameters
from rl.weights.stored import merged_with_stored, stored_buffers
from tests.support import models

LORA = LoraConfig(rank=3, experts=True)
CONTEXT, SAMPLED = [5, 9, 200], list(range(30, 50))
CPU = torch.device("cpu")


def logprobs(model):
    return models.logprobs(model, CONTEXT, SAMPLED)


def adapted(files):
    model = DecoderLoader(files).load("float32")
    config = adapters.peft_config(model, LORA)
    adapters.add_adapter(model, config)
    return models.perturb(model, 0, "lora_B").eval(), config


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3", "gpt_oss", "gemma4_moe"])
def test_an_adapter_on_experts_is_the_same_in_peft_and_merged(tmp_path, family):
    files = ModelFiles(str(models.save_as_published(tmp_path / "base", family)))
    model, config = adapted(files)
    trained, ours = trained_parameters(model), logprobs(model)
    export.write_adapter(tmp_path / "adapter", config, files, [(name, p.data) for name, p in trained.items()])
    export.write_model(tmp_path / "merged", model, files, export.merged_tensors(model))
    theirs = peft.PeftModel.from_pretrained(models.load(files.name), tmp_path / "adapter", is_trainable=True).eval()
    for other in (theirs, models.load(tmp_path / "merged")):
        torch.testing.assert_close(logprobs(other), ours, atol=1e-4, rtol=0)
    assert all(torch.equal(t, trained[name]) for name, t in export.read_adapter(tmp_path / "adapter", files, trained))
    with adapters.without_adapter(model):
        torch.testing.assert_close(logprobs(model), logprobs(models.load(files.name)), atol=1e-4, rtol=0)

    # peft's gradients, written as an adapter, come back under our names.
    logprobs(theirs).sum().backward()
    for parameter in theirs.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.grad
    theirs.save_pretrained(tmp_path / "gradients")
    wanted = dict(export.read_adapter(tmp_path / "gradients", files, trained))
    for grouped in (False, True):
        group_products(model, grouped)
        for name, found in zip(trained, torch.autograd.grad(logprobs(model).sum(), [*trained.values()]), strict=True):
            assert (found - wanted[name]).norm() < 1e-4 * wanted[name].norm(), name


def test_what_vllm_merges_is_the_merged_export(tmp_path):
    files = ModelFiles(str(models.save(tmp_path / "base", "glm4_moe")))
    model, _ = adapted(files)
    export.write_model(tmp_path / "merged", model, files, export.merged_tensors(model))
    found = merged_with_stored(files, skeleton(files.config(), LORA), streamed_tensors(model).items(), CPU)
    torch.testing.assert_close(dict(found), load_file(tmp_path / "merged/model.safetensors"))


def test_routed_experts_get_an_adapter_on_request_or_where_peft_would_give_them_one():
    def adapted(family, **settings):
        return " ".join(trained_parameters(skeleton(models.build(family).config, LoraConfig(rank=2, **settings))))

    assert ".shared_experts.gate_proj." in adapted("glm4_moe", experts=False)
    assert ".experts." not in adapted("glm4_moe", experts=False) + adapted("glm4_moe", targets=["q_proj"])
    assert ".experts." in adapted("glm4_moe") and ".experts." not in adapted("mixtral")
    for family in ("llama", "llama4"):
        with pytest.raises(UserError, match=r"learner.lora.experts: llama.* has no stacked experts"):
            skeleton(models.build(family).config, LORA)


@pytest.mark.parametrize(("width", "implementation"), [(64, "grouped_mm"), (33, "eager")])
def test_products_are_grouped_unless_the_kernel_refuses_the_size(width, implementation):
    scorer = Scorer(models.build("qwen3_moe", moe_intermediate_size=width))
    assert scorer.choose_attention() is None
    warnings = speed_up(scorer, CPU, compiles=False).warnings
    assert scorer.policy.config._experts_implementation == implementation
    assert ["they run in a loop" in warning for warning in warnings] == [True] * (implementation == "eager")


def test_a_routing_bias_travels_in_float32_but_not_with_an_adapter(tmp_path):
    files = ModelFiles(str(models.save(tmp_path, "deepseek_v3")))
    model, loaded = skeleton(files.config()), DecoderLoader(files).load("bfloat16")
    layout, buffers = layout_of(model, torch.bfloat16), dict(stored_buffers(files, model))
    assert layout == layout_of(loaded, torch.bfloat16)
    assert [slot.name for slot in layout.slots if slot.dtype == torch.float32] == list(buffers) != []
    assert all(torch.equal(buffer, streamed_tensors(loaded)[name]) for name, buffer in buffers.items())
    assert not list(stored_buffers(files, skeleton(files.config(), LORA)))
