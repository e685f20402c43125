"""Writing a trained model or adapter as a folder that transformers and vLLM load."""

import copy
import dataclasses
import itertools
import json
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from rl.core.errors import RunError
from rl.learner.storage import rank_and_count, write_shards
from rl.models.files import ModelFiles, classifier_of, pad_id
from rl.models.loading import empty_decoder, loaded_nesting, stored_nesting
from rl.models.towers import has_tower, stored_tensors
from rl.models.turns import ends_of_turn
from rl.weights import adapters
from rl.weights.naming import persistent_buffers, published_form
from rl.weights.stored import StoredDecoder

Tensors = Iterable[tuple[str, Tensor]]
_PROCESSOR_FILES = ("*processor_config.json", "chat_template.json")


def merged_tensors(
    model: Any, gathered: Callable[[list[Any]], AbstractContextManager[Any]] = nullcontext
) -> Iterator[tuple[str, Tensor]]:
    """Every parameter of the model, with the adapter added in if there is one. Each is whole until the next."""
    adapted = adapters.adapted_weights(model)
    for wrapped_name, parameter in model.named_parameters():
        name = wrapped_name.replace(".base_layer.", ".")
        if weight := adapted.get(name):
            with gathered([weight.base, weight.a, weight.b]):
                yield name, weight.merged()
        elif ".lora_" not in name:
            with gathered([parameter]):
                yield name, parameter.data


def write_model(folder: Path, model: Any, source: ModelFiles, tensors: Tensors) -> None:
    """Under the architecture of `source`, with its tower if it has one. Every rank must call this."""
    tensors, is_nested = _with_buffers(model, tensors), has_tower(source.config())
    _write_weights(folder, _with_tower(source, tensors) if is_nested else published_form(model, tensors))
    if rank_and_count()[0] != 0:
        return
    if is_nested:
        _copy_configurations(folder, source, model.config)
    else:
        copy.deepcopy(model.config).save_pretrained(folder)
    _write_tokenizer(folder, source)


def write_classifier(folder: Path, model: Any, source: ModelFiles, tensors: Tensors, reward_kind: str) -> None:
    """A reward model reads only text, so it gets no tower. Every rank must call this."""
    # A decoder that was loaded from beside a tower would go back to the names that it had there.
    namer = empty_decoder(model.config) if has_tower(source.config()) else model
    _write_weights(folder, published_form(namer, _with_buffers(model, tensors)))
    if rank_and_count()[0] != 0:
        return
    config = copy.deepcopy(model.config)
    config.architectures, config.num_labels = [classifier_of(config)], 1
    config.reward_kind, config.pad_token_id = reward_kind, pad_id(config, source.tokenizer())
    config.save_pretrained(folder)
    _write_tokenizer(folder, source)


def write_adapter(folder: Path, config: Any, source: ModelFiles, tensors: Tensors) -> None:
    """An adapter for `source` as it is published, and so for the whole model if it has a tower."""
    if has_tower(source.config()):
        nesting = loaded_nesting(source)
        tensors = [(nesting.outer(name), tensor) for name, tensor in tensors]
        # A tower has layers of the same names, to which peft would add adapters too.
        linear = [name.partition(".lora_A.")[0] for name, _ in tensors if ".lora_A." in name]
        layers = {re.sub(r"\d+(?=\\\.)", r"\\d+", re.escape(name)) for name in linear}
        config = dataclasses.replace(config, target_modules="|".join(sorted(layers)))
    adapters.write_adapter(folder, config, tensors)
    source.tokenizer().save_pretrained(folder)


def read_adapter(folder: Path, source: ModelFiles, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
    """What `write_adapter` wrote, by the decoder's own names."""
    inner = list(names)
    outer = list(map(loaded_nesting(source).outer, inner)) if has_tower(source.config()) else inner
    return zip(inner, adapters.read_adapter(folder, outer), strict=True)


def _with_buffers(model: Any, tensors: Tensors) -> Tensors:
    return itertools.chain(tensors, persistent_buffers(model).items())


def _with_tower(source: ModelFiles, tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
    """The tensors of `source` under its own names: the decoder's from `tensors`, and all others as they are stored."""
    decoder, nesting, untouched = StoredDecoder(source), stored_nesting(source), stored_tensors(source.folder())
    for name, tensor in tensors:
        for inner, piece in decoder.pieces(name, tensor):
            if untouched.pop(outer := nesting.outer(inner), None) is None:
                raise RunError(f"The trained tensor {outer} has no place in {source.name}, so it cannot be exported.")
            yield outer, piece
    for name, path in untouched.items():
        if nesting.inner(name) != "lm_head.weight":  # A copy of a tied head would be the untrained embedding.
            with safe_open(path, "pt") as file:
                yield name, file.get_tensor(name)


def _write_weights(folder: Path, tensors: Tensors) -> None:
    files = write_shards(folder, "model", tensors)
    if rank_and_count()[0] != 0:
        return
    if len(set(files.values())) == 1:
        (folder / next(iter(files.values()))).rename(folder / "model.safetensors")
    else:
        index = {"metadata": {}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1))


def _copy_configurations(folder: Path, source: ModelFiles, decoder: Any) -> None:
    """Those of the whole model and its processor. Only the dtype is new, so that loading rounds nothing by default."""
    config = json.loads((source.folder() / "config.json").read_text())
    for section in (config, config.get("text_config", {})):
        section.pop("torch_dtype", None)
        section["dtype"] = str(decoder.dtype).removeprefix("torch.")
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    for pattern in _PROCESSOR_FILES:
        for path in source.folder().glob(pattern):
            shutil.copyfile(path, folder / path.name)


def _write_tokenizer(folder: Path, source: ModelFiles) -> None:
    """With the chat template, and the tokens that end a reply."""
    tokenizer = source.tokenizer()
    tokenizer.save_pretrained(folder)
    generation = source.folder() / "generation_config.json"
    settings = json.loads(generation.read_text()) if generation.is_file() else {}
    listed = settings.get("eos_token_id", tokenizer.eos_token_id)
    if set(ends_of_turn(tokenizer)) - set(listed if isinstance(listed, list) else [listed]):
        settings["eos_token_id"] = source.stop_ids(tokenizer)  # It was trained to stop there.
    if settings:
        (folder / generation.name).write_text(json.dumps(settings, indent=2) + "\n")
