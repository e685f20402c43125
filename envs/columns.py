"""Finding a row's prompt and answer under their usual names."""

import functools
import json
from typing import Any

import rl

from .prompts import text_of

_CHATS = ("messages", "conversations", "conversation")
_PROMPTS = (*_CHATS, "prompt", "question", "problem", "instruction", "input", "query", "text")
_ANSWERS = (
    *("final_answer", "ground_truth", "expected_answer", "correct_answer", "answers", "target", "label", "gold"),
    *("reference", "expected", "expected_output", "solution", "output", "response", "completion"),
)
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "observation": "tool"}


@functools.lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """`Final Answer` and `final-answer` are both `final_answer`."""
    return "_".join(name.casefold().replace("-", " ").split())


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def present(row: dict[str, Any]) -> str:
    """The columns that have a value, each under one name."""
    names = {plain(name): name for name in reversed(row) if not is_blank(row[name])}
    return ", ".join(name for name in row if names.get(plain(name)) == name) or "none"


def _first_filled(row: dict[str, Any], columns: tuple[str, ...]) -> str | None:
    for column in columns:
        if column in row and not is_blank(row[column]) and row[column] != []:
            return column
    return None


def own_prompt(place: str, row: dict[str, Any]) -> list[rl.Message]:
    if (column := _first_filled(row, _PROMPTS)) is None:
        raise rl.UserError(
            f"{place}: no prompt was found among the columns: {present(row)}.\n"
            "Set envs.*.prompt, such as '{question}', or rename the column."
        )
    value = row[column]
    if column in _CHATS or (isinstance(value, list) and isinstance(value[0], dict)):
        return _chat(place, column, value)
    text = text_of(value)
    if column == "instruction" and not is_blank(row.get("input")):
        text += f"\n\n{text_of(row['input'])}"
    if isinstance(tests := row.get("test_list"), list) and tests:
        # Only the tests say what the function must be called.
        text += f"\nYour code must pass tests such as this one:\n{tests[0]}"
    return [{"role": "user", "content": text}]


def _chat(place: str, column: str, value: Any) -> list[rl.Message]:
    try:
        return [_message(item) for item in (json.loads(value) if isinstance(value, str) else value)]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise rl.UserError(
            f"{place}: {column} is not a list of messages: {str(value)[:80]}\n"
            'Write it as in [{"role": "user", "content": "text"}], or set envs.*.prompt.'
        ) from error


def _message(item: dict[str, Any]) -> rl.Message:
    message = {plain(key): value for key, value in item.items() if value is not None}
    if "role" not in message:  # ShareGPT's form.
        message = {"role": message["from"], "content": message["value"]}
    role = plain(message["role"])
    content = message.get("content", "") if message.get("tool_calls") else message["content"]
    return message | {"role": _ROLES.get(role, role), "content": content if isinstance(content, list) else str(content)}


def own_answer(row: dict[str, Any]) -> Any:
    """The reference answer, or None."""
    answer = row.get("answer")
    if is_blank(answer) and isinstance(verl := row.get("reward_model"), dict):
        answer = verl.get("ground_truth")
    if is_blank(answer) and "answer" not in row:
        answer = row.get(_first_filled(row, _ANSWERS) or "answer")
    # In a CSV cell, ["a", "b"] lists the accepted answers, but [0, 1] is an interval.
    if isinstance(answer, list) and hasattr(answer, "text") and not (answer and isinstance(answer[0], str | dict)):
        return str(answer)
    return None if is_blank(answer) else answer
