"""From a row of supervised data to a sequence whose targets are the assistant's tokens."""

from typing import Any

from rl.core.errors import UserError, describe
from rl.core.sequences import Sequence
from rl.core.tool_calls import Schema
from rl.core.typed import text_of
from rl.core.types import Call, Message
from rl.data import chats
from rl.data.choices import LETTERS
from rl.data.columns import COLUMNS, REPLY_TO, is_blank
from rl.data.layouts import Layout
from rl.methods.common.records import layout_of
from rl.models.chat.replies import PartlyRendered
from rl.models.rendering import Rendered, Renderer

Turns = str | list[Message]

# In Nemotron's data sets, the column `reasoning` says whether the reply has any.
_REASONING_SWITCHES = ("on", "off", "true", "false", "yes", "no", "low", "medium", "high", "none")


def demonstration(place: str, row: dict[str, Any], renderer: Renderer, chat_template: bool = True) -> Sequence:
    layout, as_text = layout_of(place, row), not (chat_template and renderer.has_template)
    prompt, completion = _prompt_and_completion(layout, as_text)
    return encode_demonstration(place, prompt, completion, layout.tools(), renderer, as_text)


def encode_demonstration(
    place: str, prompt: Turns, completion: Turns, tools: list[Schema] | None, renderer: Renderer, as_text: bool
) -> Sequence:
    try:
        if isinstance(prompt, str) and isinstance(completion, str) and as_text:
            calls = [_plain_call(prompt, completion, renderer)]
        else:
            context = [message | {"weight": 0} for message in as_messages(prompt, "user")]
            calls = _assistant_calls(context + as_messages(completion, "assistant"), tools, renderer)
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


def prompt_of(layout: Layout, as_text: bool) -> Turns:
    """With `as_text`, a prompt that is text stays so, and gets no system message or history."""
    column = layout.column("prompt")
    if as_text and column and column not in COLUMNS["chat"] and not chats.is_chat(layout.data[column]):
        return layout.question(column)
    return layout.prompt()


def _prompt_and_completion(layout: Layout, as_text: bool) -> tuple[Turns, Turns]:
    replied = _reply_column(layout)
    asked = layout.column("prompt")
    is_whole = asked in COLUMNS["chat"] or (not replied and asked and _holds_turns(layout.data[asked]))
    if not replied and not is_whole:
        needs = "a row needs `messages`, or `prompt` and `completion`"
        raise layout.lacks(needs, "Name their columns, as in `columns: {prompt: NAME, completion: NAME}`.")
    prompt = prompt_of(layout, as_text)
    if is_whole and isinstance(prompt, list) and not (replied and prompt and prompt[-1]["role"] == "user"):
        return [], _with_reasoning(prompt, layout)
    assert replied
    completion = _reply(layout, replied)
    if layout.column("reasoning") and not as_text:
        return prompt, _with_reasoning(as_messages(completion, "assistant"), layout)
    return prompt, completion


def _holds_turns(value: Any) -> bool:
    return chats.is_chat(value) or (isinstance(value, str) and bool(chats.transcript_of(value)))


def has_blank_reply(layout: Layout) -> bool:
    """Such a row would teach the model to say nothing."""
    column = _reply_column(layout)
    return bool(column) and not layout.column("chat") and is_blank(_first_accepted(layout, column or ""))


def _reply_column(layout: Layout) -> str | None:
    """It also settles the prompt's column, where the row has a pair of columns that go together."""
    first = layout.column("completion")
    if layout.column("prompt") in COLUMNS["chat"] or first in layout.choice.mapped:
        return first
    for asked in (name for name in layout.filled("prompt") if name in REPLY_TO):
        replies = [name for name in REPLY_TO[asked] if layout.data.get(name) is not None]
        if replies := [name for name in replies if name not in layout.choice.ignored]:
            layout.prefer("prompt", asked)
            return next((name for name in replies if not is_blank(layout.data[name])), replies[0])
    return first


def _first_accepted(layout: Layout, column: str) -> Any:
    """SQuAD and TriviaQA keep several answers in an object."""
    value = layout.data[column]
    if column == "answer" and isinstance(value, dict) and "aliases" in value:
        return value.get("value")
    while column == "answers" and (isinstance(value, list) or (isinstance(value, dict) and "text" in value)):
        value = value["text"] if isinstance(value, dict) else next(iter(value), None)
    return value


def _reply(layout: Layout, column: str) -> Turns:
    value = layout.use(column, "the reply")
    if chats.is_chat(value):
        return layout.decode(column, "the reply", chats.messages_of)
    if column == "answers" and layout.column("tools") and '"arguments"' in text_of(value):  # As in xLAM.
        return layout.decode(
            column, "the reply", lambda calls: chats.messages_of([{"role": "gpt", "tool_calls": calls}])
        )
    if isinstance(value, list) and value and all(isinstance(part, dict) and "type" in part for part in value):
        return [{"role": "assistant", "content": value}]
    is_reference = column in ("answer", "answerkey")
    return (is_reference and _letter_of(value, layout)) or text_of(_first_accepted(layout, column))


def _letter_of(answer: Any, layout: Layout) -> str | None:
    """Where the answer is one of the row's labels, or an index. Text that is itself an option stays as it is."""
    options = layout.data.get("choices")
    if isinstance(options, dict) and str(answer) in options.get("label", ()):
        return LETTERS[options["label"].index(str(answer))]
    if not isinstance(options, list) or (isinstance(answer, str) and answer in options):
        return None
    return LETTERS[int(answer)] if str(answer) in map(str, range(min(len(options), len(LETTERS)))) else None


def _with_reasoning(messages: list[Message], layout: Layout) -> list[Message]:
    """A column of reasoning belongs to the last reply, unless that has it already."""
    column, last = layout.column("reasoning"), messages[-1] if messages else {}
    if not column or not isinstance(layout.data[column], str) or last.get("role") != "assistant":
        return messages
    reasoning = layout.data[column].strip()
    if reasoning.casefold() in _REASONING_SWITCHES:
        return messages
    layout.use(column, "the reasoning")
    return messages if reasoning in str(last["content"]) else [*messages[:-1], {"reasoning_content": reasoning} | last]


def as_messages(value: Turns, role: str) -> list[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _assistant_calls(messages: list[Message], tools: list[Schema] | None, renderer: Renderer) -> list[Call]:
    """Each reply, after the context that the model would see if it wrote that reply itself."""
    if odd := [message["weight"] for message in messages if message.get("weight", 1) not in (0, 1)]:
        raise UserError(f"a message has the weight {odd[0]}, but a reply is either trained or not.\nGive 0 or 1.")
    calls: list[Call] = []
    so_far: list[Rendered] = []
    for text, reply in renderer.writer.exchanges(messages, tools):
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
