"""What a method turns a row's text into tokens with."""

import functools
from typing import Any

from rl.core.sequences import Sequence
from rl.methods.common.demonstrations import demonstration
from rl.models.files import ModelFiles
from rl.models.rendering import Renderer
from rl.rollout.classifier import RewardEncoder


class RowEncoder:
    """The model's tokenizer and chat template, as `RowMethod.read` is given them."""

    def __init__(self, model: ModelFiles, renderer: Renderer) -> None:
        self._model, self.renderer = model, renderer

    def demonstration(self, place: str, row: dict[str, Any], chat_template: bool = True) -> Sequence:
        """From `messages`, or `prompt` and `completion`. The assistant's tokens are the targets."""
        return demonstration(place, row, self.renderer, chat_template)

    @functools.cached_property
    def for_classifier(self) -> RewardEncoder:
        return RewardEncoder(self._model, self.renderer)
