"""Locating a model's files, and the facts about it that need no weights."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl.core.errors import UserError
from rl.models import hub


@dataclass(frozen=True)
class ModelFiles:
    """A folder or a hub name. `revision` makes every node of a run use the same files."""

    name: str
    revision: str | None = None

    @classmethod
    def find(cls, name: str) -> "ModelFiles":
        folder = cls(name).folder(weights=False)
        if (folder / "adapter_config.json").is_file() and not (folder / "config.json").is_file():
            raise UserError(
                f"model: {folder} is an adapter, and not a whole model.\n"
                "If a run made it, repeat that run's command with learner.lora.export=merged. That trains nothing."
            )
        if not (folder / "config.json").is_file():
            raise UserError(f"model: {folder} has no config.json.\nName a folder that transformers saved.")
        return cls(name, None if Path(name).is_dir() else folder.name)

    def folder(self, weights: bool = True) -> Path:
        """The model on this machine, downloaded if need be."""
        if Path(self.name).is_dir():
            folder = Path(self.name)
            if not any(folder.glob("*.safetensors")) and not any(folder.glob("*.bin")):
                raise UserError(f"model: {folder} holds no weights.\nName a folder that transformers saved.")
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

    def config(self) -> Any:
        from transformers import AutoConfig

        return self._load(AutoConfig, "configuration")

    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return self._load(AutoTokenizer, "tokenizer")

    def _load(self, auto: Any, what: str) -> Any:
        try:
            return auto.from_pretrained(self.folder(weights=False), trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise UserError(
                f"model: transformers cannot load the {what} of {self.name}: {str(error).splitlines()[0]}\n"
                "Use a text model that transformers supports without remote code."
            ) from error

    def stop_ids(self, tokenizer: Any) -> list[int]:
        """Every id that ends a reply. Nothing else is taken from `generation_config.json`."""
        found = [tokenizer.eos_token_id, end_of_turn(tokenizer)]
        for name in ("config.json", "generation_config.json"):
            path = self.folder(weights=False) / name
            ids = json.loads(path.read_text()).get("eos_token_id") if path.is_file() else None
            found += ids if isinstance(ids, list) else [ids]
        return sorted({token for token in found if token is not None})


def end_of_turn(tokenizer: Any) -> int | None:
    """The special token that the chat template puts after a reply. Base models often do not list it as an EOS."""
    from jinja2 import TemplateError

    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "The reply."}]
    try:
        text = tokenizer.apply_chat_template(chat, tokenize=False) if tokenizer.chat_template else ""
    except (TemplateError, TypeError):  # It needs more than this, which is reported when it gets real messages.
        return None
    after = text.partition("The reply.")[2].lstrip()
    special = ((id_, token) for id_, token in tokenizer.added_tokens_decoder.items() if token.special)
    return next((id_ for id_, token in special if after.startswith(token.content)), None)


def heads_of(config: Any) -> tuple[int, int, int]:
    """Query heads, key heads, and the size of each."""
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
    known = getattr(config, "pad_token_id", None), tokenizer.pad_token_id, tokenizer.eos_token_id
    return next((token for token in known if token is not None), None)
