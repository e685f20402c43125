"""From a row of supervised data to a sequence whose targets are the assistant's tokens."""

import json
import os
import re
from typing import Any

from rl.core.errors import UserError, describe
from rl.core.sequences import Sequence
from rl.core.types import END_THINK, THINK, Call, Message
from rl.models.rendering import Rendered, Renderer
from rl.models.tool_messages import native

_PAIRS = (("prompt", "completion"), ("prompt", "response"), ("question", "answer"), ("instruction", "output"))


class PartlyRendered(UserError):
    """The chat template would leave out part of a reply."""


def demonstration(place: str, row: dict[str, Any], renderer: Renderer, chat_template: bool = True) -> Sequence:
    try:
        prompt, completion = _prompt_and_completion(row)
        if isinstance(prompt, str) and isinstance(completion, str) and not (chat_template and renderer.has_template):
            calls = [_call(renderer.encode_plain(prompt), completion, renderer)]
        else:
            context = as_messages(prompt, "user")
            calls = _assistant_calls(context + as_messages(completion, "assistant"), len(context), row, renderer)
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
    return list(map(native, value))


def _assistant_calls(messages: list[Message], first: int, row: dict[str, Any], renderer: Renderer) -> list[Call]:
    """Each reply from `first` on, after the context that the model would see if it wrote that reply itself."""
    tools = _decoded(row.get("tools")) or None
    calls: list[Call] = []
    exchanges: list[Rendered] = []
    for index in range(max(1, first), len(messages)):
        if messages[index]["role"] != "assistant":
            continue
        opening = renderer.text(messages[:index], tools)
        whole = renderer.text(messages[: index + 1], tools, open_reply=False)
        # A template may open a reasoning block that a reply without reasoning lacks.
        shared = os.path.commonprefix([opening, whole])  # noqa: RUF071
        context = renderer.encode(shared if shared == opening else shared.removesuffix("<"), exchanges[-1:])
        reply = whole[len(context.text) :]
        _require_rendered(messages[index], reply)
        calls.append(_call(context, reply, renderer))
        text = context.text + renderer.decode(calls[-1].sampled_ids)
        exchanges.append(Rendered(text, context.ids + calls[-1].sampled_ids))
    return calls


def _require_rendered(message: Message, reply: str) -> None:
    """Templates drop what they do not know, and some drop reasoning, without a word."""
    content = message["content"] if isinstance(message["content"], str) else ""
    parts = [*re.split(f"{THINK}|{END_THINK}", content), message.get("reasoning_content") or ""]
    if lost := next((part.strip() for part in parts if part.strip() not in reply), None):
        raise PartlyRendered(
            f"the model's chat template leaves out part of this reply, which would not be learned: {lost[:40]!r}.\n"
            "Give `prompt` and `completion` as formatted text, with chat_template: false."
        )


def _call(context: Rendered, reply: str, renderer: Renderer) -> Call:
    """The reply ends with its EOS. What a template writes after that is not the model's to learn."""
    ids = renderer.continuation(context.ids[-1], reply) if context.ids else []
    ends = [index for index, token in enumerate(ids) if token in renderer.stop_ids]
    ids = ids[: ends[-1] + 1] if ends else [*ids, renderer.tokenizer.eos_token_id]
    return Call(reply, messages=[], context_ids=context.ids, sampled_ids=ids)
