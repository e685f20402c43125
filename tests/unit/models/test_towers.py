"""A checkpoint with a tower gives its text decoder, and takes it back."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from rl.config.learner import LoraConfig
from rl.core.errors import UserError
from rl.learner import export, storage
from rl.learner.shape import ModelShape
from rl.methods.common.model_checks import max_seq_len_of, require_trainable
from rl.models.files import ModelFiles
from rl.models.loading import DecoderLoader
from rl.models.towers import decoder_config, stored_tensors
from rl.weights.adapters import add_adapter, peft_config
from rl.weights.naming import layout_of, skeleton, trained_parameters
from tests.support import models

CONTEXT, SAMPLED = list(range(5, 45)), list(range(100, 108))


def decoder_of(folder):
    return DecoderLoader(ModelFiles(str(folder))).load("float32")


@torch.no_grad()
def gap(first, second):
    return (models.logprobs(first, CONTEXT, SAMPLED) - models.logprobs(second, CONTEXT, SAMPLED)).abs().max()


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


def exported(folder, source, model):
    export.write_model(folder, model, ModelFiles(str(source)), export.merged_tensors(model))
    return folder


@pytest.mark.parametrize("family", models.TOWERS)
def test_the_decoder_is_the_whole_model_on_text_and_goes_back_into_it(tmp_path, family):
    source = models.save_with_tower(tmp_path / "source", family)
    files, decoder, original = ModelFiles(str(source)), decoder_of(source), models.load(source)
    require_trainable(files)
    assert gap(decoder, original) < 1e-5
    assert layout_of(decoder, torch.float32) == layout_of(skeleton(decoder_config(files)), torch.float32)

    models.perturb(decoder, 0)
    whole = models.load(exported(tmp_path / "export", source, decoder))
    assert type(whole) is type(original)
    assert gap(whole, decoder) < 1e-5 < 0.05 < gap(whole, original)
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("source", "export"))
    assert before.keys() == after.keys()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert sum(before[name].numel() for name in changed) == decoder.num_parameters() < original.num_parameters()
    assert not any("vis" in name or "projector" in name for name in changed)
    assert (tmp_path / "export/preprocessor_config.json").read_text() == '{"do_resize": false}'


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4_moe", "mistral3", "llama4"])
def test_peft_applies_the_adapter_to_the_whole_model_and_not_to_its_tower(tmp_path, family):
    source = models.save_with_tower(tmp_path / "source", family)
    files, decoder = ModelFiles(str(source)), decoder_of(source)
    config = peft_config(decoder, LoraConfig(rank=2))
    add_adapter(decoder, config)
    trained = trained_parameters(models.perturb(decoder, 0, "lora_B").eval())
    assert not any("router" in name for name in trained)
    export.write_adapter(tmp_path / "adapter", config, files, [(name, p.data) for name, p in trained.items()])

    whole = peft.PeftModel.from_pretrained(models.load(source), tmp_path / "adapter")
    assert gap(whole, decoder) < 1e-5 < 0.05 < gap(whole, models.load(source))
    assert sum("lora_" in name for name, _ in whole.named_parameters()) == len(trained)
    assert all(torch.equal(t, trained[name]) for name, t in export.read_adapter(tmp_path / "adapter", files, trained))


def test_a_sharded_export_keeps_the_bits_of_whatever_was_not_trained(tmp_path, monkeypatch):
    """As published: in bfloat16, in shards, with a head for drafting that transformers does not load."""
    source = models.save_with_tower(tmp_path / "source", "qwen3_5")
    tensors = {name: t.bfloat16() for name, t in load_file(source / "model.safetensors").items()}
    tensors["mtp.fc.weight"] = torch.randn(4, 4).bfloat16()
    (source / "model.safetensors").unlink()
    shard_of = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save_file({name: t for name, t in tensors.items() if shard_of[name] == shard}, source / shard, {"format": "pt"})
    (source / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))
    monkeypatch.setattr(storage, "_SHARD_BYTES", 1 << 19)

    decoder = models.perturb(decoder_of(source), 0)
    stored = stored_tensors(exported(tmp_path / "export", source, decoder))
    assert stored.keys() == tensors.keys() and len(set(stored.values())) > 1
    for name in (name for name in tensors if "language_model" not in name):
        assert torch.equal(load_file(stored[name])[name].view(torch.int16), tensors[name].view(torch.int16)), name
    assert gap(models.load(tmp_path / "export"), decoder) < 1e-5


def test_stacked_experts_stay_stacked(tmp_path):
    source = models.save_with_tower(tmp_path / "source", "qwen3_5_moe")
    stacked = {name: t.contiguous() for name, t in models.load(source).state_dict().items()}
    rewrite(source, lambda _: stacked)
    decoder = models.perturb(decoder_of(source), 0)
    assert stored_tensors(exported(tmp_path / "export", source, decoder)).keys() == stacked.keys()
    assert gap(models.load(tmp_path / "export"), decoder) < 1e-5


@pytest.mark.parametrize("has_head", [True, False])
def test_the_files_decide_on_tying_where_the_configurations_disagree(tmp_path, has_head):
    source = models.save_with_tower(tmp_path / "source", "mistral3")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    rewrite(source, lambda tensors: {name: t for name, t in tensors.items() if has_head or "lm_head" not in name})
    decoder = decoder_of(source)
    assert ("lm_head.weight" in trained_parameters(decoder)) == has_head
    assert gap(decoder, models.load(source)) < 1e-5
    assert gap(models.load(exported(tmp_path / "export", source, models.perturb(decoder, 0))), decoder) < 1e-5


def test_a_stored_copy_of_a_tied_head_is_not_exported_untrained(tmp_path):
    source = models.save_with_tower(tmp_path / "source", "gemma4")
    rewrite(source, lambda t: t | {"lm_head.weight": t["model.language_model.embed_tokens.weight"].clone()})
    decoder = models.perturb(decoder_of(source), 0)
    assert gap(models.load(exported(tmp_path / "export", source, decoder)), decoder) < 1e-5


def test_a_missing_tensor_is_not_replaced_by_random_numbers(tmp_path):
    models.save_with_tower(tmp_path, "mistral3")
    rewrite(tmp_path, lambda tensors: {name: t for name, t in tensors.items() if "layers.1.mlp.up" not in name})
    with pytest.raises(UserError, match=r"lacks 1 tensors .* model.layers.1.mlp.up_proj.weight"):
        decoder_of(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "cause"), [("mllama", "cannot run its text part"), ("paligemma", "later tokens")]
)
def test_a_text_part_that_is_no_causal_model_is_refused(tmp_path, model_type, cause):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(UserError, match=f"is a {model_type} model.*{cause}"):
        require_trainable(ModelFiles(str(tmp_path)))


def test_limits_and_estimates_are_the_decoders(tmp_path):
    files = ModelFiles(str(models.save_with_tower(tmp_path, "gemma4")))
    assert max_seq_len_of(files, None, 8) == 1024
    whole, alone = files.config(), models.build("gemma4").config
    assert ModelShape.of(whole) == ModelShape.of(alone)
