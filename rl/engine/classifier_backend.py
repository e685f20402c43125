"""A sequence classifier behind the engine, so that reward models get its batching, routing and failover."""

from collections.abc import Iterable

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification

from rl.engine.protocol import EngineSpec, Request, Token
from rl.models.families import family_of

_BATCH_TOKENS = {"cpu": 2048, "cuda": 32768}
_NO_TOKEN = -1


class ClassifierBackend:
    """The part of `Backend` that a frozen model needs."""

    def __init__(self, spec: EngineSpec) -> None:
        self._device = spec.device
        model = AutoModelForSequenceClassification.from_pretrained(
            spec.model.folder(), dtype=getattr(torch, spec.dtype)
        )
        if family_of(model.config).attention_cap:
            model.set_attn_implementation("eager")  # The default kernel leaves the cap out.
        self._model = model.to(spec.device).eval()
        self._waiting: dict[str, Request] = {}

    def add(self, request: Request, salt: str) -> None:
        self._waiting[request.id] = request

    def remove(self, requests: Iterable[str]) -> None:
        for name in requests:
            del self._waiting[name]

    def cache_use(self) -> float:
        return 0.0

    @torch.no_grad()
    def step(self) -> list[Token]:
        batch, longest = list[Request](), 0
        for request in self._waiting.values():
            longest = max(longest, len(request.context))
            if batch and longest * (len(batch) + 1) > _BATCH_TOKENS[self._device]:
                break
            batch.append(request)
        readings = list(filter(None, (request.sampling.reading for request in batch)))

        def padded(rows: Iterable[Iterable[int]], value: int = 0) -> torch.Tensor:
            return pad_sequence([torch.tensor(list(row)) for row in rows], True, value).to(self._device)

        pad = self._model.config.get_text_config().pad_token_id or 0
        inputs = {
            "input_ids": padded((request.context for request in batch), pad),
            "attention_mask": padded([1] * len(request.context) for request in batch),
        }
        if readings[0].token_types:
            inputs["token_type_ids"] = padded(reading.token_types for reading in readings)
        if hasattr(self._model, "score"):
            hidden = self._model.base_model(**inputs, use_cache=False).last_hidden_state
            logits = [self._model.score(row[list(r.positions)]) for row, r in zip(hidden, readings, strict=True)]
        else:
            logits = self._model(**inputs).logits
        rows = zip(batch, logits, strict=True)
        return [Token(request.id, _NO_TOKEN, logit) for request, row in rows for logit in row.flatten().tolist()]
