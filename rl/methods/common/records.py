"""A row as a method gets it, and as it is compared with others."""

from typing import Any

from rl.core.errors import UserError
from rl.core.typed import Typed
from rl.core.types import Task
from rl.data import chats
from rl.data.columns import COLUMNS
from rl.data.layouts import Layout

_TEXTS = frozenset(name for part in ("prompt", "completion", "chosen", "rejected") for name in COLUMNS[part])


class Record(dict[str, Any]):
    """A row's columns. It notes which of them a method reads itself, so that those are not reported as unused."""

    def __init__(self, layout: Layout) -> None:
        data = layout.data
        for name in _TEXTS.intersection(data).difference(COLUMNS["chat"]):
            if isinstance(data[name], Typed) and not chats.is_chat(data[name]):  # A cell of JSON, to learn as text.
                data[name] = str(data[name])
        super().__init__(data)
        if "messages" not in data and (column := layout.column("chat")) and chats.is_chat(data[column]):
            self["messages"] = layout.decode(column, "the messages", chats.messages_of)
        self._layout, self._given = layout, dict(self)

    def __getitem__(self, column: str) -> Any:
        self._layout.use(column, "the method")
        return super().__getitem__(column)

    def get(self, column: str, default: Any = None) -> Any:
        self._layout.use(column, "the method")
        return super().get(column, default)


def layout_of(place: str, row: dict[str, Any]) -> Layout:
    """A method may have changed its row, or made one of its own."""
    return row._layout if isinstance(row, Record) and row == row._given else Layout(place, dict(row))


def is_labelled_false(layout: Layout) -> bool:
    """As in data for KTO. A label of 0 may be a class, so it does not count."""
    label = str(layout.data.get("label")).strip().lower()
    if label in ("true", "false") and "label" not in layout.choice.ignored:
        layout.use("label", "whether the row is trained")
        return label == "false"
    return False


def as_task(layout: Layout) -> Task:
    """For comparison only. The reply is not called `answer`: any reply to an evaluation's question gives it away."""
    replies: dict[str, Any] = {"reply": [layout.data.get(name) for name in (*COLUMNS["completion"], "tools")]}
    try:
        messages = layout.prompt()
    except UserError:  # A method of the user's own may keep its prompt anywhere.
        return Task(layout.place, [{"role": "user", "content": ""}], replies | {"row": str(layout.data)})
    if not messages:
        return Task(layout.place, [], replies)
    if layout.column("prompt") in COLUMNS["chat"] and messages[-1]["role"] == "assistant":
        return Task(layout.place, messages[:-1], replies | {"last": [str(messages[-1])]})
    is_text = isinstance(layout.data[layout.column("prompt") or ""], str)
    return Task(layout.place, messages, replies | ({"prompt": messages[-1]["content"]} if is_text else {}))
