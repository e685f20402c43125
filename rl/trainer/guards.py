"""Applying the guard and the monitors to a run."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from rl.config.resilience import GuardConfig
from rl.core.errors import RunError
from rl.core.events import Report
from rl.core.types import Draw
from rl.orchestrator.learner_pool import LearnerLost, LearnerPool, Update
from rl.runs.analysis.incidents import HISTORY, Incident, IncidentDetector
from rl.runs.analysis.monitors import KINDS, Alarm, Monitors
from rl.runs.folder import RunFolder
from rl.runs.monitoring.display import short
from rl.runs.monitoring.prometheus import Exporter

Row = dict[str, Any]

_MAX_SKIPS = 5
_DEVICE_TOLERANCE = {"float32": 1e-3, "bfloat16": 0.25}


class Damaged(Exception):
    """The step in hand, whose `draws` these are, must not be kept."""

    def __init__(self, incident: Incident, draws: list[Draw]) -> None:
        super().__init__(incident.text)
        self.incident, self.draws = incident, draws


class Guards:
    """Stops a step that did damage from being kept, and reports the signs of a gamed reward."""

    def __init__(
        self,
        config: GuardConfig,
        new_detector: Callable[[], IncidentDetector],
        new_monitors: Callable[[], Monitors],
        dtype: str,
        deterministic: bool,
        scale_key: int,
        report: Report,
        exporter: Exporter,
    ) -> None:
        """`scale_key` stands for the settings under which gradients' norms can be compared."""
        self._scale_key = scale_key
        self._config, self._dtype, self._deterministic = config, dtype, deterministic
        self._new_detector, self._new_monitors = new_detector, new_monitors
        self._report, self._exporter = report, exporter
        self._resumed_at: int | None = None

    def state(self) -> dict[str, int]:
        return {"scale_key": self._scale_key}

    def restore(self, run: RunFolder, state: dict[str, int] | None = None) -> None:
        """What they know of earlier steps comes from the run's logs."""
        self._detector, self._monitors, self._skips = self._new_detector(), self._new_monitors(), 0
        metrics, evals = run.rows("metrics"), run.rows("evals")
        if self._resumed_at is None:  # A grader may have been corrected since, and the new rewards are no collapse.
            self._resumed_at = 0 if self._deterministic else len(metrics)
            self._has_same_scale = state == self.state()
        for row in metrics[: self._resumed_at][-HISTORY:] if self._has_same_scale else ():
            self._detector.recall(row)
        for row in metrics[self._resumed_at :][-HISTORY:]:
            self._detector.inspect(row)
        for row in sorted([*metrics, *evals], key=lambda row: row["step"]) if self._config.monitors != "off" else ():
            (self._monitors.evaluation if "score" in row else self._monitors.step)(row, [])

    def skipped(self, step: int, updates: int, skipped: int) -> None:
        """Takes the counts of each step's updates."""
        if updates:
            self._skips = self._skips + 1 if skipped == updates else 0
        if skipped:
            self._report("skip", f"A gradient of step {step} was not finite, so every rank discarded it.")
        if self._skips >= _MAX_SKIPS and self._config.non_finite == "act":
            raise RunError(
                f"The gradient was not finite in {self._skips} steps in a row.\n"
                "Check the loss, and lower learner.lr. The same command resumes."
            )

    def require_sound(self, row: Row, ledger: list[Row]) -> None:
        if incident := self._detector.inspect(row):
            if getattr(self._config, incident.kind) == "act" and not incident.is_trade:
                # A corrected plugin may have raised the gradient for good. That must not cost the whole run.
                self._has_same_scale = False
                since = max(incident.since, (self._resumed_at or 0) + 1)
                raise Damaged(incident._replace(since=since), trained_draws(ledger))
            self._report(incident.kind, f"{incident.text}.")

    async def compare_devices(self, step: int, learner: LearnerPool, sequences: Update) -> None:
        if self._config.device == "off" or step % self._config.device_every:
            return
        results = np.stack(await learner.repeat(sequences))
        gaps = np.abs(results - np.nanmedian(results, axis=0)).max(axis=1) * (2 if len(results) == 2 else 1)
        if odd := [rank for rank, gap in enumerate(gaps) if not gap <= _DEVICE_TOLERANCE[self._dtype]]:
            names = sorted({learner.ranks[rank % len(learner.ranks)].name for rank in odd})
            self._report(
                "device",
                f"The same micro-batch gave log-probabilities {gaps.max():.2g} apart, on {' and '.join(names)}.",
                actors=names,
            )
            if self._config.device == "act":
                raise LearnerLost(f"The device of {' or '.join(names)} computes wrongly.\nTake it out of the cluster.")

    def step(self, row: Row, episodes: list[Row]) -> None:
        if self._config.monitors != "off":
            self._raise(self._monitors.step(row, episodes))

    def evaluation(self, row: Row, episodes: list[Row]) -> None:
        if self._config.monitors != "off":
            self._raise(self._monitors.evaluation(row, episodes))

    def _raise(self, alarms: list[Alarm]) -> None:
        for kind, env, text, examples in alarms:
            example = f" For example: {short(examples[0]['completion'])}" if examples else ""
            self._report(kind, f"{text}.{example}", env=env, examples=examples)
        self._exporter.alarms({kind: kind in self._monitors.active for kind in KINDS})


def trained_draws(ledger: Iterable[Row]) -> list[Draw]:
    return [Draw(line["env"], line["task"], line["epoch"]) for line in ledger if line["outcome"] == "trained"]
