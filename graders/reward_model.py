"""A trained reward model, or any sequence classifier, as a grader."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

import rl


@rl.grader(timeout_s=3600)  # It includes the wait for the model's engine.
@dataclass
class RewardModel:
    """The score of the classifier `model`, an entry of `frozen`. A process model also credits each step."""

    model: str
    label: str | None = None
    reads: Literal["conversation", "completion"] = "conversation"
    steps: Literal["min", "mean", "last"] = "min"

    def __post_init__(self) -> None:
        self._model = rl.frozen_model(self.model)

    async def __call__(self, episode: rl.Episode) -> rl.Score:
        if len(labels := await self._model.labels()) > 1 and self.label not in labels:
            raise rl.UserError(f"{self.model} has the labels {', '.join(labels)}. Set `label` to the one to reward")
        earlier = episode.messages[:-1] if episode.calls else episode.task.messages
        reply = {"role": "assistant", "content": episode.completion}
        found = await self._model.classify([*earlier * (self.reads == "conversation"), reply])
        parts = {"cut": float(found.cut)}
        if not found.steps:
            return rl.Score(self._value(found.logits[0]), parts=parts)
        chances = [(1 + math.tanh(self._value(logits) / 2)) / 2 for logits in found.logits]
        value = {"min": min(chances), "mean": fmean(chances), "last": chances[-1]}[self.steps]
        return rl.Score(value, parts=parts, spans=_spans(episode, found.steps, chances))

    def _value(self, logits: dict[str, float]) -> float:
        """A lone logit as it is, and otherwise the probability of `label`."""
        if len(logits) == 1:
            return next(iter(logits.values()))
        assert self.label is not None
        weights = {label: math.exp(logit - max(logits.values())) for label, logit in logits.items()}
        return weights[self.label] / sum(weights.values())


def _spans(episode: rl.Episode, steps: list[tuple[int, int]], chances: list[float]) -> list[rl.Span]:
    """There are none if the environment put a completion of its own in place of the reply."""
    trained = [index for index, call in enumerate(episode.calls) if call.train]
    if not trained or not (text := episode.calls[trained[-1]].text).endswith(episode.completion):
        return []
    offset, pairs = len(text) - len(episode.completion), zip(steps, chances, strict=True)
    return [rl.Span(chance, offset + start, offset + end, trained[-1]) for (start, end), chance in pairs]
