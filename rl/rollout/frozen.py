"""Frozen models, such as judges: declared once in a recipe, and used by name."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

from rl.core.api import Policy
from rl.core.errors import NotLoaded, UserError, nearest
from rl.core.types import Message, Reply

if TYPE_CHECKING:
    from rl.config.recipe import FrozenConfig
    from rl.engine.protocol import EngineSpec
    from rl.models.rendering import Renderer
    from rl.rollout.classifier import Classified, Classifier
    from rl.rollout.policy import Generate


class FrozenModel:
    """Connects at its first call, so that building a plugin loads nothing. Without `link`, it runs in this process."""

    def __init__(self, config: FrozenConfig, link: Callable[[], Generate] | None = None) -> None:
        self._config, self._link, self.max_new_tokens = config, link, config.max_new_tokens
        self._new_policy: Callable[[], Policy] | None = None
        self._classifier: Classifier | None = None
        self._labels: list[str] = []
        self._connecting = asyncio.Lock()

    async def chat(
        self,
        messages: list[Message],
        *,
        tools: list[dict[str, Any]] | None = None,
        max_new_tokens: int | None = None,
        stop: Sequence[str] = (),
        train: bool = False,
    ) -> Reply:
        async with self._connecting:
            self._new_policy = self._new_policy or await asyncio.to_thread(self._connect)
        return await self._new_policy().chat(
            messages, tools=tools, max_new_tokens=max_new_tokens, stop=stop, train=False
        )

    async def classify(self, messages: list[Message]) -> Classified:
        """For a sequence classifier, such as a reward model. The last message is the reply."""
        async with self._connecting:
            self._classifier = self._classifier or await asyncio.to_thread(self._connect_classifier)
        return await self._classifier(messages)

    async def labels(self) -> list[str]:
        """Those of a sequence classifier. No weights are loaded for this."""
        async with self._connecting:
            if not self._labels:
                config = await asyncio.to_thread(lambda: self._classifier_spec.model.config())
                self._labels = list(config.id2label.values())
        return self._labels

    def _connect(self) -> Callable[[], Policy]:
        from rl.engine.protocol import Sampling
        from rl.rollout.endpoint import Endpoint, EndpointPolicy
        from rl.rollout.policy import RecordingPolicy

        config, seeds = self._config, itertools.count()
        sampling = Sampling(config.max_new_tokens, config.temperature)
        if config.url:
            endpoint = Endpoint(config)
            return lambda: EndpointPolicy(endpoint, sampling)
        if (spec := frozen_spec(config, "transformers")).backend == "classifier":
            raise UserError(f"{config.model} is a classifier, and cannot chat. Use it with the grader reward_model")
        renderer, generate = self._engine(spec)
        return lambda: RecordingPolicy(renderer, generate, sampling, spec.max_seq_len, next(seeds))

    def _connect_classifier(self) -> Classifier:
        from rl.rollout.classifier import Classifier

        spec = self._classifier_spec
        return Classifier(spec.model, *self._engine(spec), spec.max_seq_len)

    @cached_property
    def _classifier_spec(self) -> EngineSpec:
        from rl.rollout.classifier import require_classifier

        if self._config._pending:
            raise NotLoaded
        if self._config.url:
            raise UserError(f"{self._config.model} is an endpoint, which cannot classify. Use a local model")
        require_classifier((spec := frozen_spec(self._config, "transformers")).model)
        return spec

    def _engine(self, spec: EngineSpec) -> tuple[Renderer, Generate]:
        from rl.engine.client import EngineClient, LocalEngine
        from rl.models.rendering import Renderer

        generate = self._link() if self._link else EngineClient(LocalEngine(spec)).generate
        return Renderer(spec.model, self._config, "frozen.*"), generate


def frozen_spec(config: FrozenConfig, backend: Any, device: str = "cpu", dtype: str = "float32") -> EngineSpec:
    from rl.engine.protocol import EngineSpec
    from rl.models.files import ModelFiles, is_classifier

    model = ModelFiles.find(config.model, as_stored=backend == "vllm")
    positions = getattr(model.config().get_text_config(), "max_position_embeddings", None)
    length = min(config.max_seq_len, positions or config.max_seq_len)
    backend = "classifier" if is_classifier(model.config()) else backend
    return EngineSpec(model, backend, length, device, dtype, config.tensor_parallel, vllm=config.vllm)


_declared: dict[str, FrozenModel] | None = None


def declare(models: Mapping[str, FrozenConfig], links: Mapping[str, Callable[[], Generate]] | None = None) -> None:
    """Makes a recipe's models known in this process. `links` lead to the engines of the local ones."""
    global _declared
    _declared = {name: FrozenModel(config, (links or {}).get(name)) for name, config in models.items()}


@contextmanager
def declared(models: Mapping[str, FrozenConfig], load: bool = True) -> Iterator[None]:
    """For a command that runs plugins in its own process."""
    global _declared

    def refuse() -> Generate:
        raise NotLoaded

    before = _declared
    declare(models, {} if load else dict.fromkeys(models, refuse))
    try:
        yield
    finally:
        _declared = before


def frozen_model(name: str, **settings: Any) -> FrozenModel:
    """A model that is not trained, for environments and async graders. Its calls are not part of the episode.

    `name` is an entry of the recipe's `frozen`. With `url` and that entry's other keys, it is the model's name there.
    """
    from rl.config.load import validate
    from rl.config.recipe import FrozenConfig

    settings = {key: value for key, value in settings.items() if value is not None}
    if _declared is None or settings.get("url"):
        return FrozenModel(validate(FrozenConfig, {"model": name, **settings}))
    if name not in _declared:
        hint = nearest(name, _declared) if _declared else "Add `frozen: {NAME: {model: ...}}` and use NAME."
        raise UserError(f"the recipe's `frozen` has no model named {name}. {hint} For an endpoint, give its url.")
    if settings:
        raise UserError(f"{next(iter(settings))} belongs under frozen.{name}, where that model is declared. Move it.")
    return _declared[name]
