"""Fetching a model's files by name, as transformers does. Some mirrors of the hub serve files, but list none."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rl.models.tokenizer import VOCABULARIES

_WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
# An adapter has only the second, and a bare tokenizer the third. The caller explains where they will not do.
_FIRST = ("config.json", "adapter_config.json", "tokenizer_config.json")
_OTHERS = ("merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json")
_LAST = ("generation_config.json", "tokenizer_config.json")
_PROCESSORS = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_AT_ONCE = 8


def download(name: str, revision: str | None, weights: bool) -> Path:
    """The folder in the hub's cache, whose name is the commit. Files that the model lacks are passed over."""
    from huggingface_hub import hf_hub_download

    first = next(filter(None, (_fetch(name, revision, file) for file in _FIRST)), None)
    folder = Path(first or hf_hub_download(name, "config.json", revision=revision)).parent
    commit = folder.name

    def fetch_all(files: list[str] | tuple[str, ...]) -> None:
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            list(pool.map(lambda file: _fetch(name, commit, file), files))

    if not _has_small_files(folder):
        fetch_all(VOCABULARIES + _OTHERS)
        fetch_all(_LAST + _PROCESSORS if _takes_images(folder) else _LAST)
    if weights and not has_weights(folder):
        _fetch(name, commit, INDEX)
        fetch_all(weight_files(folder))
    return folder


def _has_small_files(folder: Path) -> bool:
    """Judged by what is fetched after them, so that a complete cache needs no network."""
    # A cache that a tokenizer filled lacks the processor's files, and the chat template may be among them.
    if _takes_images(folder) and not any((folder / file).is_file() for file in _PROCESSORS):
        return False
    has_vocabulary = any((folder / file).is_file() for file in VOCABULARIES)
    return has_vocabulary and (has_weights(folder) or all((folder / file).is_file() for file in _LAST))


def _takes_images(folder: Path) -> bool:
    """vLLM loads such a model's processor even for text, so the export must have one too."""
    config = folder / "config.json"
    return config.is_file() and "vision_config" in json.loads(config.read_bytes())


def _fetch(name: str, revision: str | None, file: str) -> str | None:
    """None if there is no such file, or if it is not in the cache of a machine that is set to be offline."""
    from huggingface_hub import hf_hub_download, is_offline_mode
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    try:
        return hf_hub_download(name, file, revision=revision)
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        # A mirror may answer with a bare 404, which the library reports as if it could not connect.
        answer = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if is_offline_mode() or (answer is not None and answer.status_code == 404):
            return None
        raise


def weight_files(folder: Path) -> list[str]:
    index = folder / INDEX
    return sorted(set(json.loads(index.read_text())["weight_map"].values())) if index.is_file() else [_WEIGHTS]


def has_weights(folder: Path) -> bool:
    return all((folder / file).is_file() for file in weight_files(folder))
