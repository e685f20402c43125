"""What a run prints: plain lines, under a live status line when on a terminal."""

import logging
import statistics
import textwrap
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.text import Text

from rl.config.serving import ENDLESS
from rl.core.environment import is_users_process
from rl.core.secrets import scrub, scrub_data
from rl.runs.analysis import balance

log = logging.getLogger(__name__)


def duration(seconds: float) -> str:
    minutes, whole = divmod(round(seconds), 60)
    return f"{minutes // 60}h{minutes % 60:02d}m" if minutes >= 60 else f"{minutes}m{whole:02d}s"


def failure_texts(row: dict[str, Any]) -> list[str]:
    """What went wrong in the episodes that a line of metrics or of an evaluation counts."""
    # Lines from before these counts have only `reply_faults`.
    counts = {
        "broke the environment": row.get("env_errors"),
        "broke a grader": row.get("grader_errors", row.get("reply_faults")),
    }
    texts = [f"{count} {what}" for what, count in counts.items() if count]
    if row.get("tool_errors"):
        texts.append(f"{row['tool_errors']} of {row['tool_calls']} tool calls failed")
    return texts


def _failures_of_step(row: dict[str, Any]) -> list[str]:
    texts, left_out = failure_texts(row), row.get("failed_episodes")
    if not left_out:
        return texts
    return [*texts, f"{left_out} left out in all" if texts else f"{left_out} left out"]  # The counts overlap.


def _is_mostly_cut_off(row: dict[str, Any]) -> bool:
    return row.get("truncated", 0) > 0.5


def _learning_texts(row: dict[str, Any]) -> list[str]:
    texts = [f"reward {row['reward']:.3f}"]
    # The learner's own figure leaves out tied groups, so it jumps about and is missing when they all are.
    if row.get("sampled_entropy") is not None:
        texts.append(f"entropy {row['sampled_entropy']:.2f}")
    if row.get("grad_norm") is not None:
        texts.append(f"grad norm {row['grad_norm']:.3g}")
    if row.get("episodes"):
        cut_off = f" ({row['truncated']:.0%} cut off)" if _is_mostly_cut_off(row) else ""
        texts.append(f"length {row['completion_tokens'] / row['episodes']:,.0f}{cut_off}")
    return texts


def _evaluation_failures(row: dict[str, Any]) -> list[str]:
    unscored = row.get("unscored", row["failed"])
    return failure_texts(row) + ([f"{unscored} got no score"] if unscored else [])


def short(text: object) -> str:
    """Quoted, so that nothing a model wrote can steer the terminal."""
    return repr(textwrap.shorten(str(text), 160, placeholder=" ..."))


def score_text(row: dict[str, Any]) -> str:
    bounded = row["ci_low"] is not None and row["ci_low"] == row["ci_low"]
    spread = f"95% interval {row['ci_low']:.2f} to {row['ci_high']:.2f}, " if bounded else ""
    samples = row["samples"]
    several = f"; avg@{samples}, with pass@{samples} {row[f'pass@{samples}']:.3f}" if samples > 1 else ""
    failed = "".join(f"; {text}" for text in _evaluation_failures(row))
    if "loss" in row:
        return f"log-probability {row['score']:.3f} a token ({spread}{row['n']} rows)"
    if "kl" in row:
        ends = f"95% interval {0 - row['ci_high']:.2f} to {0 - row['ci_low']:.2f}, " if bounded else ""
        return f"KL to the teacher {row['kl']:.3f} a token ({ends}{row['n']} tasks)"
    if rival := row.get("baseline"):
        beside = f"{rival['name']} {rival['score']:.3f} ({rival['ci_low']:.2f} to {rival['ci_high']:.2f})"
        return f"accuracy {row['score']:.3f} ({spread}{row['rows']} rows of {row['n']} prompts), beside {beside}"
    return f"{row['score']:.3f} ({spread}{row['n']} tasks{several}{failed})"


def difference_text(found: dict[str, Any]) -> str:
    verdict = "better" if found["ci_low"] > 0 else "worse" if found["ci_high"] < 0 else "no clear difference"
    return f"{found['mean']:+.3f} ({found['ci_low']:+.3f} to {found['ci_high']:+.3f}, p = {found['p']:.2g}), {verdict}"


class Display:
    """The screen. Times count from now, or for a command from the start of its process."""

    def __init__(self) -> None:
        age_s = 0.0 if is_users_process() else time.time() - psutil.Process().create_time()
        self.began = time.monotonic() - max(0.0, age_s)
        self._console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
        self._live: Live | None = None
        self._spinner = Spinner("dots")
        self._bar: ProgressBar | None = None
        self._recent: deque[dict[str, Any]] = deque(maxlen=balance.WINDOW)
        self._verdict = ""
        self._has_said_cut_off = False
        self.shows_gap = False
        """Whether a step's line gives the gap between the engines' log-probabilities and the learner's."""
        self.shows_bound = False
        """Whether it gives the bound on staleness, which changes."""
        self.shared = False
        """Whether engines and learner use the same processors."""

    def begin_again(self) -> None:
        """For the next stage of a pipeline."""
        self.began, self._bar, self._verdict = time.monotonic(), None, ""
        self._recent.clear()
        self._has_said_cut_off = False

    @contextmanager
    def live(self, enabled: bool = True) -> Iterator[None]:
        """The status line is redrawn all the time, so it must be off where a debugger may prompt."""
        if not (enabled and self._console.is_terminal):
            yield
            return
        with Live(self._spinner, console=self._console, refresh_per_second=2, transient=True) as self._live:
            yield
        self._live = None

    def say(self, text: str = "", style: str | None = None) -> None:
        log.info(text)
        self._console.print(Text(scrub_data(text), style or ""))

    def table(self, rows: list[list[str]]) -> None:
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            self.say("  ".join(map(str.ljust, row, widths)).rstrip(), "bold" if row is rows[0] else None)

    def warn(self, text: str) -> None:
        self.say(f"Warning: {scrub(text)}", "yellow")

    def phase(self, text: str) -> None:
        self.say(f"[{duration(time.monotonic() - self.began)}] {text}", "dim")
        self.status(text)

    def status(self, text: str) -> None:
        """What is happening now. Shown only on a terminal."""
        self._spinner.update(text=Text(text))
        if self._live:
            self._live.update(Group(self._bar, "", self._spinner) if self._bar else self._spinner)

    def step(self, row: dict[str, Any], steps: int, learns: bool = True) -> None:
        self._recent.append(row)
        step_s = statistics.fmean(recent["step_s"] for recent in self._recent)
        parts = [f"step {row['step']}" if steps == ENDLESS else f"step {row['step']:>{len(str(steps))}}/{steps}"]
        if "reward" in row:
            parts += _learning_texts(row)
            if steps != ENDLESS:  # A server's steps wait for feedback.
                speed = statistics.fmean(recent.get("completion_tokens", 0) for recent in self._recent) / step_s
                parts.append(f"{speed:,.0f} tokens/s")
            bound = f" (auto: {row['staleness_bound']})" if self.shows_bound and "staleness_bound" in row else ""
            parts.append(f"staleness {row['staleness_max']}{bound}")
            if self.shows_gap and row.get("logprob_gap") is not None:
                parts.append(f"gap {row['logprob_gap']:.3f}")
            if learns and row.get("updates") == 0 and not row.get("skipped_updates"):
                parts.append("nothing to learn from")
            parts += [f"KL {row['teacher_kl']:.3f}"] if row.get("teacher_kl") is not None else []
            parts += [f"{row[key]} {name}" for key, name in _COUNTS.items() if row.get(key)]
            parts += _failures_of_step(row)
        elif row.get("loss") is not None:
            parts += [f"loss {row['loss']:.4f}", f"grad norm {row['grad_norm']:.3g}"]
            parts.append(f"{row['learner_tokens'] / row['step_s']:,.0f} tokens/s")
            parts += [f"accuracy {row['accuracy']:.2f}"] if "accuracy" in row else []
        if steps != ENDLESS:
            self._bar = ProgressBar(steps, row["step"], width=60)
            parts.append(f"{duration(step_s * (steps - row['step']))} left")
        self.say("  ".join(parts))
        if _is_mostly_cut_off(row) and not self._has_said_cut_off:
            self._has_said_cut_off = True
            self.say(
                "Most replies are cut off at a length limit, and graded as they stand. "
                "If they need more room, raise rollout.max_new_tokens or rollout.max_seq_len.",
                "yellow",
            )
        if row.get("fresh_starts") and not row["replayed_calls"]:
            self.say(
                "No journalled call could be replayed. Either they were too stale, or a context differed, "
                "as when a tool's output has a time or a temporary path.",
                "yellow",
            )
        # The first step's figures include the start-up.
        if (
            "held_s" in row
            and row["version"]
            and row["step"] % balance.WINDOW == 1
            and len(self._recent) == balance.WINDOW
        ):
            before, (self._verdict, sentence) = self._verdict, balance.advice(self._recent, self.shared)
            if self._verdict != before:
                self.say(sentence, "dim")

    def evaluation(self, row: dict[str, Any]) -> None:
        self.say(f"held-out {row['env']} at step {row['step']}: {score_text(row)}", "bold")


_COUNTS = {
    "inflight_episodes": "updated in flight",
    "stale_replies": "too stale",
    "replayed_calls": "calls replayed",
    "fresh_starts": "began afresh",
}
