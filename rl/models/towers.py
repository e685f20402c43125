"""Checkpoints that hold a text decoder beside a vision or audio tower.

The learner and the engines load only the decoder, as the plain causal language model that it is. The tower stays on
disk until an export copies it.
"""

import copy
import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl.core.errors import UserError
from rl.models.families import family_of
from rl.models.files import ModelFiles

_HEAD = "lm_head."


def has_tower(config: Any) -> bool:
    return not config.is_encoder_decoder and config.get_text_config() is not config


def loads_decoder_alone(config: Any) -> bool:
    """If not, a model with a tower can still be sampled from as a whole, but cannot be trained."""
    # A quantised checkpoint's configuration lists its layers by their names in the whole model.
    return has_tower(config) and not getattr(config, "quantization_config", None) and not decoder_obstacle(config)


def decoder_obstacle(config: Any) -> str | None:
    """Why the decoder of a model with a tower is not a causal language model by itself."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as causal

    decoder = family_of(config).causal_config()
    if decoder.model_type not in causal:
        return f"transformers cannot run its text part ({decoder.model_type}) alone"
    if getattr(decoder, "use_bidirectional_attention", None) in (True, "all"):
        return "its text part attends to later tokens too"
    return None


def text_config(config: Any) -> Any:
    """The decoder's configuration, as far as it can be told without weights. That is enough for checks and sizes."""
    if not loads_decoder_alone(config):
        return config
    decoder = copy.deepcopy(family_of(config).causal_config())
    decoder.tie_word_embeddings = any(_ties(config))
    return decoder


def decoder_config(files: ModelFiles) -> Any:
    """The configuration of the model that the learner and the engines run."""
    config = files.config()
    decoder = text_config(config)
    if decoder is not config and len(_ties(config)) > 1:
        # Which of the two counts varies between families, and Mistral 3 has checkpoints of both kinds.
        decoder.tie_word_embeddings = not any(_is_head(name) for name in stored_tensors(files.folder()))
    return decoder


def _ties(config: Any) -> set[bool]:
    """What the whole model and its text part each say of tying the head to the embedding."""
    parts = config, config.get_text_config()
    return {part.tie_word_embeddings for part in parts if hasattr(part, "tie_word_embeddings")}


def _is_head(name: str) -> bool:
    return f".{name}".endswith(f".{_HEAD}weight")


def stored_tensors(folder: Path) -> dict[str, Path]:
    """The file of each tensor that transformers would read. Mistral's folders also hold them in another format."""
    from safetensors import safe_open

    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.is_file():
        with safe_open(single, "pt") as stored:
            return dict.fromkeys(stored.keys(), single)
    if index.is_file():
        return {name: folder / file for name, file in json.loads(index.read_text())["weight_map"].items()}
    raise UserError(
        f"model: {folder} has no model.safetensors to take the text decoder's tensors from.\n"
        "Load it with transformers, and save it again."
    )


@dataclass(frozen=True)
class Nesting:
    """Where a decoder's tensors are among those of the whole model."""

    prefixes: dict[str, str]
    """From how a name begins in the decoder, such as `model.layers.`, to how it begins in the whole model."""

    @classmethod
    def find(cls, decoder: Any, names: Collection[str]) -> "Nesting":
        """From the whole model's `names`. They differ between families, and between files and memory."""
        path = next(name for name, module in decoder.named_modules() if module is decoder.get_input_embeddings())
        base_name, _, embedding = path.partition(".")  # Llama 4 misstates its `base_model_prefix`.
        own = list(decoder.get_submodule(base_name).state_dict())
        ending = f"{embedding}.weight"
        candidates = [name.removesuffix(ending) for name in names if f".{name}".endswith(f".{ending}")]
        if not candidates:
            raise UserError(
                f"model: the checkpoint has no tensor named {ending}, so its text decoder cannot be found.\n"
                "Load it with transformers, and save it again."
            )
        # A tower may have an embedding of the same name, but not the same layers.
        place = max(candidates, key=lambda prefix: sum(prefix + name in names for name in own))
        # Part by part, because a tower may lie under the same prefix as the decoder's layers.
        parts = {"".join(name.partition(".")[:2]) for name in own}
        prefixes = {f"{base_name}.{part}": place + part for part in sorted(parts)}
        if heads := sorted(filter(_is_head, names), key=len):
            prefixes[_HEAD] = heads[0].removesuffix("weight")
        return cls(prefixes)

    def outer(self, name: str) -> str:
        """The whole model's name for one of the decoder's."""
        prefix = next(prefix for prefix in self.prefixes if name.startswith(prefix))
        return self.prefixes[prefix] + name.removeprefix(prefix)

    def inner(self, name: str) -> str | None:
        """The decoder's name for one of the whole model's, or None if that is not part of the decoder."""
        for inner, outer in self.prefixes.items():
            if name.startswith(outer):
                return inner + name.removeprefix(outer)
        return None
