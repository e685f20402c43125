"""`rl check`: does each row's own reference satisfy its grader, and does an empty reply not?"""

import functools
import inspect
import itertools
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rl.config.env import EnvConfig
from rl.config.grader import GraderConfig
from rl.core.debugging import run_plugins
from rl.core.errors import UserError
from rl.core.types import Episode, Task
from rl.data.progress import with_progress
from rl.methods.common.preflight import skipping_hint
from rl.rollout.grading.runner import GraderRunner
from rl.rollout.grading.verdict import Fault, Verdict
from rl.runs.monitoring.display import Display
from rl.trainer.prepared import Prepared

Maker = Callable[[Task], Any]

BUDGET_S = 5.0
# A policy learns whatever form its graders want, so each reply is tried in the usual ones.
FORMS = (
    "{}",
    "\\boxed{{{}}}",
    "<answer>{}</answer>",
    "<think>Easy.</think>{}",
    "<think>Easy.</think><answer>{}</answer>",
)
_LARGEST_BATCH = 256
_BATCH_S = 0.25
_PLACES_LISTED = 5


def reference_of(task: Task, makers: Iterable[Maker | None], columns: Iterable[str | None]) -> str | None:
    """A reply that should be right: what a plugin's `reference` makes of the task, or else a column's value."""
    own = (make(task) for make in makers if make)
    given = (task.data.get(column) for column in columns if column)
    found: Any = next((value for value in itertools.chain(own, given) if value not in (None, "", [])), None)
    found = found[0] if isinstance(found, list) else found
    return json.dumps(found) if isinstance(found, dict) else found if found is None else str(found)


def maker_of(plugin: Any, options: Mapping[str, Any]) -> Maker | None:
    """The plugin's `reference`, with those of its options that this takes."""
    if not hasattr(plugin, "reference"):
        return None
    taken = options.keys() & inspect.signature(plugin.reference).parameters.keys()
    return functools.partial(plugin.reference, **{name: options[name] for name in taken})


def final_answer(reference: str) -> str:
    boxed = re.findall(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}", reference)
    return (boxed[-1] if boxed else reference.rpartition("####")[2]).strip()


@dataclass
class Findings:
    """What one grader made of the rows. Each list holds places."""

    tried: int = 0
    passed: int = 0
    unreadable: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    trivial: list[str] = field(default_factory=list)


def check_references(prepared: Prepared, display: Display, budget_s: float) -> None:
    """The environments share the budget. Held-out tasks come first, since they are few."""
    recipe, faults = prepared.recipe, list[str]()
    graded = [name for name, env in recipe.envs.items() if env.graders]
    for name in graded if budget_s > 0 else ():
        held_out, train = prepared.held_out.get(name, []), prepared.train.get(name, ())
        trial = _Trial(name, recipe.envs[name], recipe.is_local)
        tasks = with_progress(itertools.chain(held_out, train), f"Grading the references of {name}", "tasks")
        for grader, found in run_plugins(trial.run(tasks, budget_s / len(graded)), recipe.is_local).items():
            key = f"envs.{name}.graders.{grader}"
            _show(key, found, trial.is_meant_to_pass(grader, found), len(held_out) + len(train), display)
            if found.unreadable:
                faults.append(
                    f"{key} cannot grade {_listed(found.unreadable)}\n"
                    f"Correct those rows.{skipping_hint(name, recipe.envs[name])}"
                )
    if faults:
        raise UserError("\n".join(faults))


def _show(key: str, found: Findings, is_meant_to_pass: bool, total: int, display: Display) -> None:
    if not is_meant_to_pass:
        return
    if found.passed or found.failed:
        rest = f". Time ran out after {found.tried:,} of {total:,} tasks (--budget)" if found.tried < total else ""
        display.say(f"{key} accepts {found.passed:,} of {found.passed + len(found.failed):,} references{rest}")
    if found.failed:
        display.warn(f"{key} rejects the row's own reference in {_listed(found.failed)}")
    if found.trivial:
        display.warn(f"{key} gives full marks to an empty reply in {_listed(found.trivial)}")


def _listed(places: list[str]) -> str:
    more = [f"and {len(places) - _PLACES_LISTED:,} more"] if len(places) > _PLACES_LISTED else []
    return "\n  ".join([f"{len(places):,} task{'s' * (len(places) != 1)}:", *places[:_PLACES_LISTED], *more])


class _Trial:
    """One environment's synchronous graders. Async ones are left out, since they tend to call a model."""

    def __init__(self, name: str, config: EnvConfig, in_process: bool) -> None:
        self._name, self._graders = name, config.graders
        self._runner = GraderRunner({name: config.graders}, 2, Path("/dev/null"), in_process)

    def is_meant_to_pass(self, name: str, found: Findings) -> bool:
        """A grader of form, such as of length, has no view on references."""
        grader = self._graders[name]
        reads_reference = hasattr(grader.plugin.load(), "reference") or bool(_column(grader))
        return reads_reference or (_is_own(grader) and found.passed > len(found.failed) and not found.trivial)

    async def run(self, tasks: Iterator[Task], budget_s: float) -> dict[str, Findings]:
        findings = {name: Findings() for name in self._runner.synchronous(self._name)}
        size, deadline = 2, None
        try:
            while findings and (batch := list(itertools.islice(tasks, size))):
                began = time.monotonic()
                for name, found in findings.items():
                    await self._try(name, batch, found)
                now = time.monotonic()
                deadline = deadline or now + budget_s  # The first batch also starts the graders' processes.
                if now > deadline:
                    break
                size = min(2 * size, _LARGEST_BATCH) if now - began < _BATCH_S else max(2, size // 2)
        finally:
            self._runner.close()
        return findings

    async def _try(self, name: str, tasks: list[Task], found: Findings) -> None:
        grader = self._graders[name]
        plugin = grader.plugin.load()
        maker = maker_of(plugin, grader.plugin.options)
        column = None if maker else _column(grader) or ("answer" if _is_own(grader) else None)
        found.tried += len(tasks)
        pending = []
        empty = await self._grade(name, [(task, getattr(plugin, "empty_reply", "")) for task in tasks])
        for task, verdict in zip(tasks, empty, strict=True):
            if isinstance(verdict, Fault) and verdict.kind == "input":
                error = verdict.error.splitlines()[0]
                found.unreadable.append(error if task.place in error else f"{task.place}: {error}")
                continue
            found.trivial += [task.place] * (_value(verdict) >= 1)
            if (right := reference_of(task, [maker], [column])) is not None:
                pending.append((task, right))

        passed = len(pending)
        for form, whole in itertools.product(FORMS, (True, False)):
            replies = [(task, form.format(right if whole else final_answer(right))) for task, right in pending]
            verdicts = await self._grade(name, replies)
            pending = [row for row, verdict in zip(pending, verdicts, strict=True) if _value(verdict) <= 0]
            if not pending or maker:  # That is a whole reply already.
                break
        found.passed += passed - len(pending)
        found.failed += [f"{task.place}: {right[-60:]!r}" for task, right in pending]

    async def _grade(self, name: str, replies: list[tuple[Task, str]]) -> list[Verdict]:
        return await self._runner.call_each((self._name, name), [Episode.from_text(*reply) for reply in replies])


def _column(grader: GraderConfig) -> str | None:
    """The one that its option `column` names, also by default."""
    parameter = grader.plugin.parameters().get("column")
    column = grader.plugin.options.get("column", parameter and parameter.default)
    return column if isinstance(column, str) else None


def _is_own(grader: GraderConfig) -> bool:
    """A user's grader may read `answer` without saying so."""
    return ":" in grader.use or grader.use.startswith("<")


def _value(verdict: Verdict) -> float:
    return 0.0 if isinstance(verdict, Fault) else verdict[0].value or 0.0
