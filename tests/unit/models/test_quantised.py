"""Quantised weights are made plain with their true values, or refused by name."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from rl.core.errors import UserError
from rl.models import dequantised
from rl.models.files import ModelFiles
from tests.support import models, quantising

FP8 = {"quant_method": "fp8"}
BLOCKS = FP8 | {"weight_block_size": [128, 128]}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return tmp_path / "assets/inflight/dequantised"


@pytest.fixture
def folder_of(tmp_path):
    def folder_of(settings, tensors, dtype="float32"):
        (folder := tmp_path / "model").mkdir(exist_ok=True)
        config = {"model_type": "llama", "dtype": dtype} | ({"quantization_config": settings} if settings else {})
        (folder / "config.json").write_text(json.dumps(config))
        save_file(tensors, folder / "model.safetensors")
        return ModelFiles.find(str(folder))

    return folder_of


def tensors_of(files):
    files.require_plain_weights()
    return {name: tensor for path in files.folder().glob("*.safetensors") for name, tensor in load_file(path).items()}


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("settings", "shape", "block", "scale_name", "scale_shape"),
    [
        (BLOCKS, (256, 384), (128, 128), "weight_scale_inv", None),
        (BLOCKS, (192, 320), (128, 128), "weight_scale_inv", None),  # 2 scales divide 192 rows evenly, but wrongly.
        (BLOCKS, (3, 192, 256), (128, 128), "weight_scale_inv", None),
        (FP8, (64, 64), (64, 64), "weight_scale_inv", ()),
        (FP8, (64, 64), (64, 64), "weight_scale", (1,)),
        (FP8, (3, 64, 64), (64, 64), "weight_scale", (3,)),
        ({"quant_method": "fbgemm_fp8"}, (64, 64), (1, 64), "weight_scale", None),
        ({"quant_method": "fbgemm_fp8"}, (3, 64, 64), (64, 1), "weight_scale", None),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, (64, 64), (1, 64), "weight_scale", (64,)),
        (
            compressed(type="float", strategy="block", block_structure=[32, 64]),
            (80, 128),
            (32, 64),
            "weight_scale",
            None,
        ),
    ],
)
def test_fp8_values_are_multiplied_by_their_own_scales(folder_of, settings, shape, block, scale_name, scale_shape):
    values, scales, true = quantising.fp8(shape, block)
    stored = {"a.weight": values, f"a.{scale_name}": scales if scale_shape is None else scales.reshape(scale_shape)}
    for_activations = {name: torch.ones(1) for name in ("a.input_scale", "a.activation_scale", "attn.k_scale")}
    plain = {"router.weight": torch.randn(4, 4), "router.scale": torch.randn(4)}
    found = tensors_of(folder_of(settings, stored | for_activations | plain))
    torch.testing.assert_close(found, {"a.weight": true} | plain, atol=0, rtol=0)


def test_known_bytes_give_known_numbers(folder_of):
    stored = {
        "a.weight": torch.tensor([[0x38, 0xC4] * 16], dtype=torch.uint8).view(torch.float8_e4m3fn),  # 1 and -3.
        "a.weight_scale_inv": torch.tensor([[125]], dtype=torch.uint8),
        "b.weight": torch.tensor([[0xF1] * 16], dtype=torch.uint8).view(torch.int8),  # 0.5 and -6.
        "b.scale": torch.tensor([[128]], dtype=torch.uint8).view(torch.float8_e8m0fnu),
    }
    found = tensors_of(folder_of({"quant_method": "mxfp8"}, stored, dtype=None))
    assert {name: (tensor.dtype, tensor.tolist()) for name, tensor in found.items()} == {
        "a.weight": (torch.bfloat16, [[0.25, -0.75] * 16]),
        "b.weight": (torch.bfloat16, [[1.0, -12.0] * 16]),
    }


@pytest.mark.parametrize("scheme", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8", "MXFP4"])
def test_what_compressed_tensors_wrote_is_read_as_it_would_read_it(folder_of, scheme):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    torch.manual_seed(0)
    # Whole blocks, since it too divides a matrix evenly among its scales when it reads one.
    model = torch.nn.Sequential(torch.nn.Linear(256, 384, bias=False, dtype=torch.bfloat16))
    apply_quantization_config(model, config := QuantizationConfig(config_groups={scheme: ["Linear"]}))
    model[0].weight_scale.data.copy_(2.0 ** torch.randint(-7, -4, model[0].weight_scale.shape))
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    files = folder_of(config.model_dump(mode="json"), dict(model.state_dict()), "bfloat16")
    compressor.decompress_model(model)
    assert model[0].weight.any()
    torch.testing.assert_close(tensors_of(files), {"0.weight": model[0].weight.data}, atol=0, rtol=0)


@pytest.mark.parametrize(("family", "quantise"), [("qwen3_moe", "to_block_fp8"), ("gpt_oss", "to_mxfp4")])
def test_a_whole_model_loads_from_the_copy_with_its_true_values(tmp_path, monkeypatch, family, quantise):
    monkeypatch.setattr(dequantised, "_SHARD_BYTES", 300_000)
    true = getattr(quantising, quantise)(folder := models.save(tmp_path / "model", family))
    files = ModelFiles.find(str(folder))
    torch.testing.assert_close(tensors_of(files), true, atol=0, rtol=0)
    assert len(list(files.folder().glob("*.safetensors"))) > 2 and not hasattr(files.config(), "quantization_config")

    plain = models.save(tmp_path / "plain", family)
    save_file({name: tensor.contiguous() for name, tensor in true.items()}, plain / "model.safetensors")
    torch.testing.assert_close(models.load(files.folder()).state_dict(), models.load(plain).state_dict())
    assert ModelFiles(str(files.folder())).tokenizer().chat_template == models.TEMPLATE

    served = ModelFiles.find(str(folder), as_stored=True)
    assert served.folder() == folder and served.config().quantization_config


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "awq"}, "awq"),
        ({"quant_method": "gptq"}, "gptq"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"bits": 4, "group_size": 64}, "4-bit integers"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "ModelOpt NVFP4"),
        (compressed(type="int", num_bits=8), "compressed-tensors INT8"),
        (compressed(type="float", num_bits=4, group_size=16), "compressed-tensors NVFP4"),
        (compressed(type="float") | {"transform_config": {"config_groups": {}}}, "compressed-tensors with transforms"),
    ],
)
def test_other_formats_are_refused_by_name(folder_of, settings, name):
    with pytest.raises(UserError, match=f"quantised with {name}, .*\n.*unquantised version"):
        folder_of(settings, {"a.weight": torch.zeros(2, 2)}).require_plain_weights()


VALUES = torch.zeros(192, 256, dtype=torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("settings", "tensors", "fault"),
    [
        (None, {"weight": VALUES, "weight_scale": torch.ones(1)}, "has no quantization_config"),
        (BLOCKS, {"weight": VALUES}, "a.weight .* belongs to no pair"),
        (BLOCKS, {"weight": VALUES.float(), "weight_scale_inv": torch.ones(2, 2)}, "belongs to no pair"),
        (BLOCKS, {"weight": VALUES, "weight_scale": torch.ones(1), "weight_zero_point": torch.ones(1)}, "zero_point"),
        (BLOCKS, {"weight": VALUES, "weight_scale_inv": torch.ones(3, 4)}, "does not fit its scales"),
        (FP8, {"weight": VALUES, "weight_scale_inv": torch.ones(2, 2)}, "does not fit its scales"),
        (FP8, {"weight": VALUES.view(torch.int8), "weight_scale": torch.ones(1)}, "neither FP8 nor MXFP4"),
    ],
)
def test_tensors_that_would_need_a_guess_are_refused(folder_of, cache, settings, tensors, fault):
    files = folder_of(settings, {f"a.{name}": tensor for name, tensor in tensors.items()})
    for ask in (files.require_plain_weights, files.folder) if settings else (files.folder,):
        with pytest.raises(UserError, match=fault):
            ask()
    assert not list(cache.glob("*/"))


def test_the_copy_is_made_once_and_again_when_the_weights_change(folder_of, monkeypatch):
    written, write = [], dequantised._write_weights
    monkeypatch.setattr(dequantised, "_write_weights", lambda *arguments: written.append(write(*arguments)))
    for scale in (2.0, 3.0):
        files = folder_of(FP8, {"a.weight": torch.ones(2, 2).to(VALUES.dtype), "a.weight_scale": torch.tensor(scale)})
        with ThreadPoolExecutor(4) as pool:
            assert [found["a.weight"][0, 0] for found in pool.map(tensors_of, [files] * 4)] == [scale] * 4
    assert len(written) == 2


def test_a_full_disk_and_a_killed_writer_leave_no_half_copy(folder_of, cache, monkeypatch):
    files = folder_of(FP8, {"a.weight": VALUES, "a.weight_scale": torch.ones(1)})
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"GB free.\n.*HF_ASSETS_CACHE"):
        nearly_full = shutil.disk_usage(".")._replace(free=1000)
        patch.setattr(shutil, "disk_usage", lambda _: nearly_full)
        files.folder()
    (lock,) = cache.iterdir()
    (partial := lock.with_suffix(".partial")).mkdir()
    (partial / "model-00009.safetensors").write_text("cut short")
    assert list(tensors_of(files)) == ["a.weight"] and not partial.exists()
