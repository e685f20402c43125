"""Where a run's events go: to `events.jsonl`, the screen and Prometheus."""

import logging
import time
from typing import Any

from rl.core.secrets import scrub
from rl.core.types import Draw
from rl.runs.folder import RunFolder
from rl.runs.monitoring.display import Display
from rl.runs.monitoring.prometheus import Exporter

log = logging.getLogger(__name__)


class EventLog:
    """Call it with an event's kind, its text and any details."""

    def __init__(self, run: RunFolder, display: Display, exporter: Exporter) -> None:
        self.step = 0
        self.passed_over: dict[Draw, str] = {}
        """The draws that rollbacks blamed, each with the reason."""
        self._run, self._display, self._exporter = run, display, exporter
        for event in run.mend("events"):
            self._remember(event)

    def __call__(self, kind: str, text: str, **details: Any) -> None:
        event = {"time": round(time.time(), 3), "step": self.step, "kind": kind, "text": scrub(text), **details}
        self._run.append("events", [event], durable=kind == "rollback")
        self._remember(event)
        self._exporter.event(event)
        if kind == "start":
            log.info(text)
        elif kind in ("scale", "promoted", "held", "stop", "replay"):
            self._display.say(text)
        else:
            self._display.warn(text)
        if details.get("traceback"):
            self._display.say(details["traceback"])

    def _remember(self, event: dict[str, Any]) -> None:
        for draw in event.get("passed_over", ()):
            self.passed_over[Draw(*draw)] = f"passed over after a {event['cause']} in step {event['step']}"
