"""Where a reply ends. Base models often do not list that token as an EOS, and some templates never write it."""

import logging
from typing import Any, NamedTuple

from rl.core.types import Message
from rl.models.chat import samples
from rl.models.chat.samples import ANSWER, CALLS, NEXT_QUESTION, REASONING, RESULT, USER, reply
from rl.models.chat.template import ChatTemplate

log = logging.getLogger(__name__)


class TurnEnds(NamedTuple):
    """Special tokens, as text. Each is None if the template has none."""

    answer: str | None = None
    calls: str | None = None
    """After tool calls."""
    earlier_answer: str | None = None
    """After an answer that is not the conversation's last."""


def ends_of_turn(tokenizer: Any) -> list[int]:
    """The ids with which the chat template ends a reply."""
    tokens = dict.fromkeys(filter(None, find_turn_ends(ChatTemplate(tokenizer))))
    return [tokenizer.convert_tokens_to_ids(token) for token in tokens]


def find_turn_ends(template: ChatTemplate) -> TurnEnds:
    last = _between(template, [reply(ANSWER)], ANSWER)
    followed = _between(template, [reply(ANSWER), samples.said("user", NEXT_QUESTION)], ANSWER, NEXT_QUESTION)
    closers, eos = template.special.findall(last), template.tokenizer.eos_token
    earlier = _first_token(template, followed)

    if not closers:  # As in GLM, where the model ends its turn by opening the next one.
        answer = earlier
    elif eos in closers and eos in followed:
        answer = eos
    elif followed.startswith(last.rstrip()):
        answer = closers[-1]
    else:  # The rest ends the whole conversation, or opens another turn.
        answer = closers[0]

    # gpt-oss ends earlier answers with the token that also ends its reasoning.
    within_reply = _between(template, [reply(ANSWER, REASONING)], REASONING, ANSWER)
    if earlier and (earlier in closers or earlier in within_reply):
        earlier = None
    return TurnEnds(answer, _end_of_calls(template, [answer, earlier], bool(closers)) or answer, earlier)


def _end_of_calls(template: ChatTemplate, known: list[str | None], closes_answers: bool) -> str | None:
    """None if it is one of those that are `known`."""
    if not template.dialect.native_calls:
        return None
    calls = CALLS if template.dialect.parallel_calls else CALLS[:1]
    first_value, last_value = (list(call.arguments.values())[-1] for call in (calls[0], calls[-1]))
    last = _between(template, [reply(calls=calls)], last_value)
    followed = _between(template, [reply(calls=calls), *samples.results(calls)], last_value, RESULT)
    if any(token and token in followed for token in known):
        return None
    if not closes_answers:
        return _first_token(template, followed.removeprefix(last))
    between_calls = _between(template, [reply(calls=calls)], first_value, last_value) if len(calls) > 1 else ""
    closers = [token for token in template.special.findall(last) if token not in between_calls]
    return closers[-1] if closers else None


def _between(template: ChatTemplate, messages: list[Message], start: str, end: str | None = None) -> str:
    """The text between two words of a conversation."""
    if not template.exists:
        return ""
    try:
        text = template.text([USER, *messages], open_reply=False)
    except Exception:  # It needs more than this, which is reported when it gets real messages.
        log.debug("The chat template refused a probe", exc_info=True)
        return ""
    after = text.partition(start)[2]
    return after.partition(end)[0] if end else after


def _first_token(template: ChatTemplate, text: str) -> str | None:
    token = template.special.match(text.lstrip())
    return token[0] if token else None
