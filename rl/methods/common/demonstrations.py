"""From a row of supervised data to a sequence whose targets are the assistant's tokens."""

import json
from typing import Any

from rl.core.errors import UserError, describe
from rl.core.sequences import Sequence
from rl.core.types import Call, Message
from rl.models.chat.messages import standard
from rl.models.chat.replies import PartlyRendered
from rl.models.rendering import Rendered, Renderer

_PAIRS = (("prompt", "completion"), ("prompt", "response"), ("question", "answer"), ("instruction", "output"))


def demonstration(place: str, row: dict[str, Any], renderer: Renderer, chat_template: bool = True) -> Sequence:
    try:
        prompt, completion = _prompt_and_completion(row)
        if isinstance(prompt, str) and isinstance(completion, str) and not (chat_template and renderer.has_template):
            calls = [_plain_call(prompt, completion, renderer)]
        else:
            context = [message | {"weight": 0} for message in as_messages(prompt, "user")]
            calls = _assistant_calls(context + as_messages(completion, "assistant"), row, renderer)
    except PartlyRendered as error:
        raise PartlyRendered(f"{place}: {error}") from error
    except UserError as error:
        raise UserError(f"{place}: {error}") from error
    except Exception as error:
        raise UserError(
            f"{place}: the model's chat template cannot render this row: {describe(error)}\n"
            'Give a list of messages such as {"role": "user", "content": "text"}.'
        ) from error
    if not calls or not calls[0].context_ids:
        raise UserError(f"{place}: there is no reply after a prompt to learn from.\nAdd one, or remove the row.")
    return Sequence(Sequence.of_calls(calls).paths)


def _prompt_and_completion(row: dict[str, Any]) -> tuple[Any, Any]:
    if row.get("messages"):
        return [], _decoded(row["messages"])
    for first, second in _PAIRS:
        if row.get(first) and row.get(second) is not None:
            prompt, completion = (v if isinstance(v, list) else str(v) for v in (row[first], row[second]))
            return f"{prompt}\n\n{row['input']}" if first == "instruction" and row.get("input") else prompt, completion
    present = ", ".join(column for column, value in row.items() if value not in (None, ""))
    raise UserError(f"a row needs `messages`, or `prompt` and `completion`, but this has: {present}.\nRename them.")


def _decoded(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def as_messages(value: Any, role: str) -> list[Message]:
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    return list(map(standard, value))


def _assistant_calls(messages: list[Message], row: dict[str, Any], renderer: Renderer) -> list[Call]:
    """Each reply, after the context that the model would see if it wrote that reply itself."""
    calls: list[Call] = []
    so_far: list[Rendered] = []
    for text, reply in renderer.writer.exchanges(messages, _decoded(row.get("tools")) or None):
        context = renderer.encode(text, so_far)
        # Encoded apart from the context, so that no token belongs to both.
        ids = renderer.continuation(context.ids[-1], reply) if context.ids else []
        calls.append(Call(reply, messages=[], context_ids=context.ids, sampled_ids=ids))
        so_far = [Rendered(text + reply, context.ids + ids)]
    return calls


def _plain_call(prompt: str, completion: str, renderer: Renderer) -> Call:
    """The completion ends with its last EOS, and gets one if it has none."""
    context = renderer.encode_plain(prompt)
    ids = renderer.continuation(context.ids[-1], completion) if context.ids else []
    ends = [index for index, token in enumerate(ids) if token in renderer.stop_ids]
    ids = ids[: ends[-1] + 1] if ends else [*ids, renderer.tokenizer.eos_token_id]
    return Call(completion, messages=[], context_ids=context.ids, sampled_ids=ids)
