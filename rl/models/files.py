"""Locating a model's files, and the facts about it that need no weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl.core.buckets import is_url
from rl.core.errors import UserError
from rl.core.transfers import fetch_model
from rl.models import hub, scales
from rl.models.quantised import REMEDY, Quantisation, quantisation_of, read_settings
from rl.models.tokenizer import has_tokenizer, load_tokenizer

_tokenizer_is_enough = ContextVar("tokenizer_is_enough", default=False)


@contextmanager
def tokenizers_only() -> Iterator[None]:
    """For work that reads text and runs no model. Within it, a folder needs neither weights nor a configuration."""
    token = _tokenizer_is_enough.set(True)
    try:
        yield
    finally:
        _tokenizer_is_enough.reset(token)


@dataclass(frozen=True)
class ModelFiles:
    """A folder or a hub name. `revision` makes every node of a run use the same files."""

    name: str
    revision: str | None = None
    as_stored: bool = False
    """For a model that is only sampled from. Its engine reads quantised weights itself."""

    @classmethod
    def find(cls, name: str, weights: bool = True, as_stored: bool = False) -> "ModelFiles":
        """Downloads no weights. Without `weights`, a tokenizer is all that the folder must hold."""
        folder, is_local = cls(name).folder(weights=False), Path(name).is_dir()
        if weights and not _tokenizer_is_enough.get():
            _require_model(folder, is_local)
        elif not has_tokenizer(folder):
            raise UserError(f"model: {folder} holds no tokenizer.\nName a folder that transformers saved.")
        return cls(name, None if is_local or is_url(name) else folder.name, as_stored)

    def folder(self, weights: bool = True) -> Path:
        """The model on this machine, downloaded if need be. For quantised weights, it is a plain copy."""
        folder = self._stored_folder(weights)
        if not weights or self.as_stored:
            return folder
        if quantisation := self._readable_quantisation():
            from rl.models.dequantised import plain_copy

            return plain_copy(folder, quantisation)
        scales.require_unquantised(folder)
        return folder

    def require_plain_weights(self) -> None:
        """Refuses a quantised model that `folder` would, as far as can be told without downloading or copying it."""
        folder, quantisation = self.folder(weights=False), self._readable_quantisation()
        if quantisation and hub.has_weights(folder):
            scales.sources_in(folder, quantisation)

    def _readable_quantisation(self) -> Quantisation | None:
        quantisation = quantisation_of(self.folder(weights=False))
        if quantisation and not quantisation.is_readable:
            raise UserError(
                f"model: {self.name} is quantised with {quantisation.name}, which cannot be trained.\n{REMEDY}"
            )
        return quantisation

    def _stored_folder(self, weights: bool) -> Path:
        if is_url(self.name):
            return fetch_model(self.name, weights)
        if Path(self.name).is_dir():
            folder = Path(self.name)
            if weights:
                _require_weights(folder)
            return folder
        if self.name.startswith((".", "/", "~")):
            raise UserError(f"model: the folder {self.name} does not exist.\nCorrect the path.")
        return self._download(weights)

    def _download(self, weights: bool) -> Path:
        try:
            folder = hub.download(self.name, self.revision, weights)
        except Exception as error:
            raise UserError(
                f"model: {self.name} is not a folder, and the hub did not supply it: "
                f"{str(error).strip().splitlines()[0]}\n"
                "Check the name and the network. For a private or gated model, run `hf auth login`."
            ) from error
        if weights and not hub.has_weights(folder):
            raise UserError(
                f"model: no complete safetensors weights were found for {self.name}.\n"
                "Check the network, or save the model to a folder with transformers and name that."
            )
        return folder

    @property
    def has_config(self) -> bool:
        return (self.folder(weights=False) / "config.json").is_file()

    def config(self) -> Any:
        """That of the weights in `folder`."""
        from transformers import AutoConfig, PreTrainedConfig

        if _tokenizer_is_enough.get() and not self.has_config:
            return PreTrainedConfig()
        config = self._load(lambda folder: AutoConfig.from_pretrained(folder, trust_remote_code=False), "configuration")
        if not self.as_stored:
            for part in (config, config.get_text_config()):
                vars(part).pop("quantization_config", None)
        return config

    def tokenizer(self) -> Any:
        return self._load(load_tokenizer, "tokenizer")

    def _load(self, load: Callable[[Path], Any], what: str) -> Any:
        folder = self.folder(weights=False)
        try:
            return load(folder)
        except (OSError, ValueError, KeyError) as error:
            raise UserError(
                f"model: transformers cannot load the {what} of {self.name}: {str(error).splitlines()[0]}\n"
                "Use a text model that transformers supports without remote code."
            ) from error

    def stop_ids(self, tokenizer: Any) -> list[int]:
        """Every id that ends a reply. Nothing else is taken from `generation_config.json`."""
        from rl.models.turns import ends_of_turn  # The learner imports this module where only torch is installed.

        found = [tokenizer.eos_token_id, *ends_of_turn(tokenizer)]
        folder = self.folder(weights=False)
        config, generation = read_settings(folder / "config.json"), read_settings(folder / "generation_config.json")
        for settings in (config, config.get("text_config") or {}, generation):
            ids = settings.get("eos_token_id")
            found += ids if isinstance(ids, list) else [ids]
        return sorted({token for token in found if token is not None})


def _require_model(folder: Path, is_local: bool) -> None:
    has_config = (folder / "config.json").is_file()
    if (folder / "adapter_config.json").is_file() and not has_config:
        raise UserError(
            f"model: {folder} is an adapter, and not a whole model.\n"
            "If a run made it, repeat that run's command with learner.lora.export=merged. That trains nothing."
        )
    if is_local:
        _require_weights(folder)
    if not has_config:
        raise UserError(f"model: {folder} has no config.json.\nName a folder that transformers saved.")


def _require_weights(folder: Path) -> None:
    files = [*folder.glob("*.safetensors"), *folder.glob("*.bin")]
    if not files:
        raise UserError(f"model: {folder} holds no weights.\nName a folder that transformers saved.")
    if all(file.name.startswith("consolidated") for file in files):
        raise UserError(
            f"model: {folder} holds weights only in Mistral's own format, {files[0].name}.\n"
            "Download the model's config.json and model*.safetensors too, which are in transformers' format."
        )


def heads_of(config: Any) -> tuple[int, int, int]:
    """Query heads, key heads, and the size of each. Where layers differ, those of the layer with the largest heads."""
    return head_shapes(config)[-1]


def head_shapes(config: Any) -> list[tuple[int, int, int]]:
    """What `heads_of` gives, for each kind of layer in the text model, by rising size of a head."""
    text = config.get_text_config()
    # Such a configuration raises when it is asked for a field that differs between its layers.
    layers = text.per_layer_config if text.is_heterogeneous else [text]
    return sorted({_head_shape(layer) for layer in layers}, key=lambda shape: shape[::-1])


def _head_shape(config: Any) -> tuple[int, int, int]:
    heads = getattr(config, "num_attention_heads", 1)
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return heads, getattr(config, "num_key_value_heads", None) or heads, size


def classifier_of(config: Any) -> str:
    """The class that loads this architecture with a reward head."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES as classes

    if config.model_type not in classes:
        raise UserError(f"model: transformers has no classifier for {config.model_type}.\nUse another architecture.")
    return classes[config.model_type]


def is_classifier(config: Any) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def pad_id(config: Any, tokenizer: Any) -> int | None:
    """A decoder that classifies is read at its last token that is not this one."""
    known = [getattr(part, "pad_token_id", None) for part in (config.get_text_config(), config)]
    known += [tokenizer.pad_token_id, tokenizer.eos_token_id]
    return next((token for token in known if token is not None), None)
