"""How a reward model reads a conversation. Training and grading share this, so they cannot differ."""

from collections.abc import Sequence
from dataclasses import dataclass

from rl.core.errors import UserError
from rl.core.types import Message
from rl.engine.protocol import Reading, Sampling
from rl.models.chat.messages import reasoning_and_text, standard, with_parts
from rl.models.files import ModelFiles, is_classifier, pad_id
from rl.models.rendering import Renderer
from rl.rollout.policy import Generate

STEP_SEPARATOR = "\n\n"


@dataclass
class Classified:
    """A classifier's output for one conversation."""

    logits: list[dict[str, float]]
    """By label: once for an outcome model, and for each step for a process model."""
    steps: list[tuple[int, int]]
    """For a process model, where in the reply each step starts and ends."""
    cut: bool = False


class RewardEncoder:
    """From a conversation to the ids that a reward model reads, and the positions at which it is read."""

    def __init__(self, model: ModelFiles, renderer: Renderer) -> None:
        self._renderer, self._pad = renderer, pad_id(model.config(), renderer.tokenizer)

    def outcome(self, messages: list[Message]) -> list[int]:
        """The model is read at the last of these, which is where transformers reads it."""
        text = self._renderer.text(list(map(self._without_reasoning, messages)), open_reply=False)
        ids = self._renderer.encode(text).ids
        while len(ids) > 1 and ids[-1] == self._pad:
            ids.pop()
        return ids

    def _without_reasoning(self, message: Message) -> Message:
        if message["role"] != "assistant":
            return message
        # The reply may come from a policy that reasons, though the reward model's own template does not.
        markers, plain = self._renderer.template.dialect.inline_markers, standard(message)
        return with_parts(plain, "", reasoning_and_text(plain, markers)[1])

    def process(self, prompt: list[Message], steps: Sequence[str]) -> tuple[list[int], list[int]]:
        """The ids, and the position at which each step ends."""
        ids, ends = self._renderer.encode(self._renderer.text(prompt)).ids, []
        for step in steps:
            ids += self._renderer.continuation(ids[-1], step.strip() + STEP_SEPARATOR)
            ends.append(len(ids) - 1)
        return ids, ends


def require_classifier(model: ModelFiles) -> None:
    if not is_classifier(model.config()):
        raise UserError(f"{model.name} is not a sequence classifier. Name one, or the result of a `reward_model` stage")


class Classifier:
    """A reward model on an engine."""

    def __init__(self, model: ModelFiles, renderer: Renderer, generate: Generate, max_seq_len: int) -> None:
        self._config, self._renderer, self._generate = model.config(), renderer, generate
        self._encoder, self._kind = RewardEncoder(model, renderer), getattr(self._config, "reward_kind", None)
        self._limit = min(max_seq_len, renderer.tokenizer.model_max_length)

    async def __call__(self, messages: list[Message]) -> Classified:
        types, steps, reply = (), list[tuple[int, int]](), messages[-1]["content"]
        if self._kind == "process":
            steps = _steps(reply)
            ids, positions = self._encoder.process(messages[:-1] or messages, [reply[a:b] for a, b in steps])
        elif self._kind or self._renderer.has_template:
            positions = [len(ids := self._encoder.outcome(messages)) - 1]
        else:  # An encoder takes the prompt and the reply as a pair of texts.
            texts = filter(None, ["\n".join(message["content"] for message in messages[:-1]), reply or " "])
            encoded = self._renderer.tokenizer(*texts, truncation=True, max_length=self._limit)
            ids, types = encoded["input_ids"], tuple(encoded.get("token_type_ids", ()))
            positions = [len(ids) - 1]
        excess, labels = max(0, len(ids) - self._limit), list(self._config.id2label.values())
        reading = Reading(tuple(max(0, at - excess) for at in positions), types)
        output = await self._generate(ids[excess:], Sampling(len(positions) * len(labels), reading=reading), 0)
        logits = iter(output.logprobs)
        return Classified(
            [{label: next(logits) for label in labels} for _ in positions], steps, len(ids) >= self._limit
        )


def _steps(reply: str) -> list[tuple[int, int]]:
    found, start = [], 0
    for part in reply.split(STEP_SEPARATOR):
        found += [(start, start + len(part))] * bool(part.strip())
        start += len(part) + len(STEP_SEPARATOR)
    return found or [(0, 0)]
