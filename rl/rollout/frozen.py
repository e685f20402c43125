"""Frozen models, such as judges: declared once in a recipe, and used by name."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rl.core.api import Policy
from rl.core.errors import NotLoaded, UserError, nearest
from rl.core.types import Message, Reply

if TYPE_CHECKING:
    from rl.config.schema import FrozenConfig
    from rl.engine.protocol import EngineSpec
    from rl.rollout.policy import Generate


class FrozenModel:
    """Connects at its first call, so that building a plugin loads nothing. Without `link`, it runs in this process."""

    def __init__(self, config: FrozenConfig, link: Callable[[], Generate] | None = None) -> None:
        self._config, self._link, self.max_new_tokens = config, link, config.max_new_tokens
        self._new_policy: Callable[[], Policy] | None = None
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

    def _connect(self) -> Callable[[], Policy]:
        from rl.engine.client import EngineClient, LocalEngine
        from rl.engine.protocol import Sampling
        from rl.rollout.endpoint import Endpoint, EndpointPolicy
        from rl.rollout.policy import RecordingPolicy
        from rl.rollout.rendering import Renderer

        config, seeds = self._config, itertools.count()
        sampling = Sampling(config.max_new_tokens, config.temperature)
        if config.url:
            endpoint = Endpoint(config)
            return lambda: EndpointPolicy(endpoint, sampling)
        spec = frozen_spec(config, "transformers")
        generate = self._link() if self._link else EngineClient(LocalEngine(spec)).generate
        renderer = Renderer(spec.model, config.chat_template_kwargs)
        return lambda: RecordingPolicy(renderer, generate, sampling, spec.max_seq_len, next(seeds))


def frozen_spec(config: FrozenConfig, backend: Any, device: str = "cpu", dtype: str = "float32") -> EngineSpec:
    from rl.core.model import ModelFiles
    from rl.engine.protocol import EngineSpec

    model = ModelFiles.find(config.model)
    length = min(config.max_seq_len, getattr(model.config(), "max_position_embeddings", config.max_seq_len))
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


def frozen_model(name: str, **settings: Any) -> Policy:
    """A model that is not trained, for environments and async graders. Its calls are not part of the episode.

    `name` is an entry of the recipe's `frozen`. With `url` and that entry's other keys, it is the model's name there.
    """
    from rl.config.load import validate
    from rl.config.schema import FrozenConfig

    settings = {key: value for key, value in settings.items() if value is not None}
    if _declared is None or settings.get("url"):
        return FrozenModel(validate(FrozenConfig, {"model": name, **settings}))
    if name not in _declared:
        hint = nearest(name, _declared) if _declared else "Add `frozen: {NAME: {model: ...}}` and use NAME."
        raise UserError(f"the recipe's `frozen` has no model named {name}. {hint} For an endpoint, give its url.")
    if settings:
        raise UserError(f"{next(iter(settings))} belongs under frozen.{name}, where that model is declared. Move it.")
    return _declared[name]
