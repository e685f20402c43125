"""Making sure that a bug in an environment, a grader or a tool is seen, and is not just a low reward."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from rl.core.errors import Crash, RunError
from rl.core.events import Report
from rl.core.groups import Played

_KINDS_SHOWN = 20
_TOOL_CALLS_TO_JUDGE = 32


def has_failed(rollout: Played) -> bool:
    """Whether it has no reward, or got the minimum for breaking its environment or a grader."""
    return bool(rollout.error or rollout.failure or _broke_a_grader(rollout))


def _broke_a_grader(rollout: Played) -> bool:
    return any(score.crash and score.value is not None for score in rollout.scores.values())


def _has_worked(rollout: Played) -> bool:
    """Whether it was played to its end, and at least one of its graders could score it."""
    scored = [score.value is not None and not score.crash for score in rollout.scores.values()]
    return not rollout.error and (any(scored) or not scored)


def failure_counts(rollouts: Iterable[Played]) -> dict[str, int]:
    """For a line of metrics or of an evaluation. Tool calls are those that an `AgentEnv` counts."""
    counts = dict.fromkeys(("env_errors", "grader_errors", "tool_calls", "tool_errors"), 0)
    for rollout in rollouts:
        counts["env_errors"] += bool(rollout.error) and not rollout.lost
        counts["grader_errors"] += any(score.crash or score.value is None for score in rollout.scores.values())
        counts["tool_calls"] += rollout.tool_counts[0]
        counts["tool_errors"] += rollout.tool_counts[1]
    return counts


def _crashes(env: str, rollout: Played) -> Iterator[tuple[str, Crash, str]]:
    """For each: whose code it is, the error, and what follows from it."""
    left_out, minimum = "The episode is left out", "The episode gets the lowest score"
    if rollout.crash:
        yield f"The environment {env}", rollout.crash, left_out if rollout.infrastructure_failed else minimum
    for name, crash in rollout.tool_crashes.items():
        yield f"The tool {name} of {env}", crash, "The policy sees the error as the tool's result"
    for name, score in rollout.scores.items():
        if score.crash or score.value is None:
            crash = score.crash or Crash(str(score.error), "no score")
            yield f"The grader {name} of {env}", crash, left_out if score.value is None else minimum


class FailureLog:
    """Sees every graded episode, and reports the first failure of each kind with its traceback."""

    def __init__(self, report: Report, strict: bool = False) -> None:
        self._report, self._strict = report, strict
        self._kinds: set[tuple[str, str]] = set()
        self._counts: dict[str, Counter[str]] = {}
        self._first_error: dict[str, str] = {}

    def record(self, env: str, rollouts: Sequence[Played]) -> None:
        for rollout in rollouts:
            for who, crash, consequence in _crashes(env, rollout):
                self._report_if_new(env, f"{who} failed on {rollout.place}", who, crash, consequence)

        counts = self._counts.setdefault(env, Counter())
        calls_before = counts["tool_calls"]
        counts.update(failure_counts(rollouts), episodes=len(rollouts), worked=sum(map(_has_worked, rollouts)))
        if calls_before < _TOOL_CALLS_TO_JUDGE <= counts["tool_calls"] == counts["tool_errors"]:
            text = f"All {counts['tool_calls']} tool calls of {env} so far have failed. The episodes show the errors."
            self._report("failure", text, env=env)

    def _report_if_new(self, env: str, what: str, who: str, crash: Crash, consequence: str) -> None:
        self._first_error.setdefault(env, f"{what}: {crash.error}")
        if self._strict:
            lines = [f"{what}: {crash.error}", crash.traceback, "Stopping at the first failure, because strict is set."]
            raise RunError("\n".join(filter(None, lines)))
        if (who, crash.kind) in self._kinds or len(self._kinds) >= _KINDS_SHOWN:
            return
        self._kinds.add((who, crash.kind))
        text = f"{what}: {crash.error.rstrip('.')}. {consequence}. Further such failures are only counted."
        self._report("failure", text, env=env, traceback=crash.traceback)

    def require_some_worked(self, env: str, after: int = 1) -> None:
        """Raises if the environment has played this many episodes, and none has worked."""
        counts = self._counts.get(env, Counter())
        if counts["episodes"] >= after and not counts["worked"] and env in self._first_error:
            raise RunError(
                f"All {counts['episodes']} episodes of envs.{env} failed. {self._first_error[env]}\n"
                "Correct that, and repeat the command. docs/debugging.md shows how to stop at a breakpoint."
            )
