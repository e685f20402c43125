"""Loading a folder's tokenizer with its Jinja chat template, wherever the publisher put the two."""

import json
from pathlib import Path
from typing import Any

from rl.core.errors import UserError

TEKKEN = "tekken.json"
VOCABULARIES = (
    "tokenizer.json",
    "vocab.json",
    "vocab.txt",
    "tokenizer.model",
    "tiktoken.model",
    "spiece.model",
    "spm.model",
    "sentencepiece.bpe.model",
    TEKKEN,
)


def has_tokenizer(folder: Path) -> bool:
    """A tokenizer of bytes has no vocabulary, and only names its class."""
    return any((folder / file).is_file() for file in (*VOCABULARIES, "tokenizer_config.json"))


def load_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    if (folder / TEKKEN).is_file():
        return _mistral_tokenizer(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    tokenizer.chat_template = tokenizer.chat_template or _stored_template(folder)
    return tokenizer


def _stored_template(folder: Path) -> Any:
    """Models that also take images may keep theirs with the processor, where a tokenizer does not look."""
    if (folder / "chat_template.jinja").is_file():
        return (folder / "chat_template.jinja").read_text(encoding="utf-8")
    for name in ("tokenizer_config.json", "chat_template.json", "processor_config.json"):
        path = folder / name
        template = json.loads(path.read_bytes()).get("chat_template") if path.is_file() else None
        if template:
            return template
    return None


def _mistral_tokenizer(folder: Path) -> Any:
    """Left to itself, transformers would wrap mistral-common, which has no template and reads no special token."""
    from transformers import TokenizersBackend
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    if (folder / "tokenizer.json").is_file():
        # Some were published with another rule for splitting text than the model was trained with.
        tokenizer = TokenizersBackend.from_pretrained(folder, fix_mistral_regex=True)
    else:
        try:
            tokenizer = convert_tekken_tokenizer(str(folder / TEKKEN), chat_template="")
        except ImportError as error:
            raise UserError(
                f"model: {folder / TEKKEN} is of an old kind, whose special tokens only mistral-common knows.\n"
                "Run `pip install mistral-common`, or put the model's tokenizer.json beside it."
            ) from error
        tokenizer.add_bos_token = True  # As mistral-common does, for text outside a chat.
    tokenizer.chat_template = tokenizer.chat_template or _stored_template(folder) or _mistral_template(folder)
    return tokenizer


def _mistral_template(folder: Path) -> str:
    """The version in `tekken.json` implies a chat format, which mistral-common can write as a template."""
    try:
        from mistral_common.integrations.chat_templates.chat_templates import convert_tokenizer_to_chat_template
    except ImportError as error:
        raise UserError(
            f"model: {folder} has {TEKKEN} but no chat template, and only a recent mistral-common can write one.\n"
            "Run `pip install --upgrade mistral-common`, or save the model's template there as chat_template.jinja."
        ) from error
    return convert_tokenizer_to_chat_template(folder / TEKKEN)
