"""Building a model's text decoder with transformers, with its weights or without."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from rl.core.errors import UserError
from rl.models.files import ModelFiles
from rl.models.towers import Nesting, decoder_config, loads_decoder_alone, stored_tensors, text_config


def empty_decoder(config: Any) -> Any:
    """The causal language model without storage: its names and shapes."""
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(text_config(config))


def stored_nesting(files: ModelFiles) -> Nesting:
    """Where the files of a model with a tower keep its decoder."""
    return Nesting.find(empty_decoder(decoder_config(files)), stored_tensors(files.folder()))


def loaded_nesting(files: ModelFiles) -> Nesting:
    """Where transformers puts the decoder when it loads the whole model. Adapters go by these names."""
    import transformers

    config = files.config()
    with torch.device("meta"):
        whole = transformers.AutoModelForMultimodalLM.from_config(config)
    return Nesting.find(empty_decoder(config), whole.state_dict())


class DecoderLoader:
    """Loads a model without any tower. It is made outside ZeRO-3's loading, which would divide its empty model."""

    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        self._nesting = stored_nesting(files) if loads_decoder_alone(files.config()) else None

    def load(self, dtype: str, with_head: bool = True) -> Any:
        from transformers import AutoModel, AutoModelForCausalLM

        auto: Any = AutoModelForCausalLM if with_head else AutoModel
        folder = self._files.folder()
        if self._nesting is None:
            return auto.from_pretrained(folder, dtype=getattr(torch, dtype))
        renamings = {f"^{re.escape(outer)}": inner for inner, outer in self._nesting.prefixes.items() if inner != outer}
        with _without_load_report():
            model, report = auto.from_pretrained(
                folder,
                config=decoder_config(self._files),
                dtype=getattr(torch, dtype),
                key_mapping=renamings,
                output_loading_info=True,
            )
        if missing := sorted(report["missing_keys"]):  # transformers has filled them with random numbers.
            raise UserError(
                f"model: {self._files.name} lacks {len(missing)} tensors of its text decoder, such as {missing[0]}.\n"
                "Download it again, or save it again with transformers."
            )
        return model


@contextmanager
def _without_load_report() -> Iterator[None]:
    """transformers would warn of every tensor of the tower as unexpected."""
    logger = logging.getLogger("transformers.modeling_utils")

    def is_wanted(record: logging.LogRecord) -> bool:
        text = record.getMessage()
        return "LOAD REPORT" not in text or "MISMATCH" in text or "CONVERSION" in text

    logger.addFilter(is_wanted)
    try:
        yield
    finally:
        logger.removeFilter(is_wanted)
