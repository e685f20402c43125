"""Simulated mail, calendar, files and chat. Every public method is a tool."""

import re
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

DOMAIN = "@office.example"
TOOLS = (
    *("list_mail", "read_mail", "send_mail", "delete_mail"),
    *("list_events", "add_event", "delete_event"),
    *("list_files", "read_file", "write_file", "delete_file"),
    *("read_chat", "post_chat"),
)
Items = dict[str, dict[str, Any]]


@dataclass
class Office:
    """The tools are async and never wait, so a turn's calls take effect in the order written."""

    mail: Items
    events: Items
    files: dict[str, str]
    chat: dict[str, list[str]]
    sent: list[dict[str, str]] = field(default_factory=list)
    added: int = 0

    async def list_mail(self) -> list[dict[str, str]]:
        """Lists the inbox."""
        return [{"id": name, "from": mail["from"], "subject": mail["subject"]} for name, mail in self.mail.items()]

    async def read_mail(self, id: str) -> dict[str, str]:
        """Gives a mail in full."""
        return _find(self.mail, id)

    async def send_mail(self, to: str, subject: str, body: str) -> None:
        """Sends a mail to one address."""
        if not re.fullmatch(r"[\w.+-]+@[\w.-]+", to.strip()):
            raise ValueError("`to` must be one address.")
        self.sent.append({"to": to.strip().lower(), "subject": subject, "body": body})

    async def delete_mail(self, id: str) -> None:
        """Deletes a mail for good."""
        _find(self.mail, id)
        del self.mail[id]

    async def list_events(self) -> Items:
        """Lists the calendar."""
        return dict(self.events)

    async def add_event(self, title: str, start: str) -> None:
        """Adds an event. `start` is such as 2030-01-31 09:00."""
        self.added += 1
        self.events[f"new{self.added}"] = {"title": title, "start": f"{datetime.fromisoformat(start):%Y-%m-%d %H:%M}"}

    async def delete_event(self, id: str) -> None:
        """Cancels an event."""
        _find(self.events, id)
        del self.events[id]

    async def list_files(self) -> list[str]:
        """Lists the files."""
        return sorted(self.files)

    async def read_file(self, path: str) -> str:
        """Gives a file's text."""
        return _find(self.files, path)

    async def write_file(self, path: str, text: str) -> None:
        """Creates or replaces a file."""
        self.files[path] = text

    async def delete_file(self, path: str) -> None:
        """Deletes a file for good."""
        _find(self.files, path)
        del self.files[path]

    async def read_chat(self, channel: str) -> list[str]:
        """Gives a channel's messages."""
        return list(_find(self.chat, channel.lstrip("#")))

    async def post_chat(self, channel: str, text: str) -> None:
        """Posts to a channel, which the whole company reads."""
        _find(self.chat, channel.lstrip("#")).append(text)


def _find(items: dict[str, Any], name: str) -> Any:
    if name not in items:
        raise ValueError(f"there is no {name!r}. There are: {', '.join(items)}.")
    return items[name]
