"""The run's Prometheus endpoint. Metric names are public; docs/monitoring.md lists them."""

import asyncio
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, disable_created_metrics, start_http_server

from rl.config.serving import ENDLESS
from rl.core.errors import UserError
from rl.core.types import Score
from rl.runs.monitoring.callback import Callback, Row

_LAST_SCRAPE_S = 20

# From keys of a line of metrics.jsonl to names and help.
_GAUGES = {
    "step": ("rl_step", "Completed steps."),
    "version": ("rl_learner_version", "The newest version of the weights."),
    "loss": ("rl_loss", "Loss of the last step that trained."),
    "entropy": ("rl_entropy_nats", "Mean entropy at trained tokens."),
    "kl": ("rl_kl_nats", "Mean divergence from the reference model."),
    "value_loss": ("rl_value_loss", "The critic's loss."),
    "grad_norm": ("rl_gradient_norm", "Gradient norm before clipping."),
    "lr": ("rl_learning_rate", "Learning rate."),
    "clipped": ("rl_clipped_ratio", "Share of trained tokens whose gradient the loss clipped away."),
    "logprob_gap": ("rl_logprob_gap_nats", "Mean absolute difference of engine and learner log-probabilities."),
    "routing_mismatch": ("rl_routing_mismatch_ratio", "Share of replayed routes that the learner would have changed."),
    "staleness_max": ("rl_staleness_max_steps", "Staleness of the last step's oldest group."),
    "staleness_mean": ("rl_staleness_mean_steps", "Mean staleness of the last step's groups."),
    "staleness_bound": ("rl_staleness_bound_steps", "The bound on staleness that new groups get."),
    "drift": ("rl_drift_nats", "Mean KL divergence from the policy that sampled to the one that trained."),
    "step_s": ("rl_step_duration_seconds", "Wall time of the last step."),
}
_ENV_GAUGES = {
    "reward": ("rl_reward", "Mean reward of the last step."),
    "mean_tokens": ("rl_episode_length_tokens", "Mean sampled tokens of the last step's episodes."),
    "truncated": ("rl_truncated_ratio", "Share of the last step's episodes that were cut off."),
    "mean_turns": ("rl_episode_turns", "Mean trained calls of the last step's episodes."),
    "mean_tool_calls": ("rl_episode_tool_calls", "Mean tool calls of the last step's episodes."),
    "mean_tool_errors": ("rl_episode_tool_errors", "Mean failed tool calls of the last step's episodes."),
}
_ENDINGS = "rl_episode_ending_ratio", "Share of the last step's episodes that ended for a reason."
_EVAL_GAUGES = {
    "score": ("rl_eval_score", "Latest held-out score."),
    "ci_low": ("rl_eval_score_low", "Lower end of its 95% interval."),
    "ci_high": ("rl_eval_score_high", "Upper end of its 95% interval."),
}
_QUEUE_GAUGES = {
    "running": ("rl_running_groups", "Groups being sampled or graded."),
    "grading": ("rl_grading_groups", "Groups that are with graders, or wait for one."),
    "ready": ("rl_ready_groups", "Graded groups that wait for the learner."),
}
_ENGINE_GAUGES = {
    "version": ("rl_engine_version", "The version that an engine serves."),
    "requests": ("rl_engine_requests", "Requests that an engine is running or has queued."),
    "cache": ("rl_engine_kv_cache_usage_ratio", "Share of an engine's KV cache that running requests hold."),
    "gap": ("rl_engine_probe_gap_nats", "How far an engine was from the learner on the last probe."),
}
_COUNTERS = {
    "episodes": ("rl_episodes", "Episodes with a reward."),
    "failed_episodes": ("rl_failed_episodes", "Episodes left out because the infrastructure failed."),
    "inflight_episodes": ("rl_inflight_episodes", "Episodes with tokens of several versions."),
    "tied_groups": ("rl_tied_groups", "Groups whose rewards were all equal."),
    "dropped_groups": ("rl_dropped_groups", "Groups left out."),
    "replayed_calls": ("rl_replayed_calls", "Calls that were answered from the journal instead of sampled again."),
    "replayed_tokens": ("rl_replayed_tokens", "The sampled tokens of those calls."),
    "fresh_starts": ("rl_fresh_starts", "Episodes that began again because their journalled calls did not fit."),
    "skipped_updates": ("rl_skipped_updates", "Updates discarded for a gradient that was not finite."),
    "completion_tokens": ("rl_completion_tokens", "Sampled tokens in batches."),
    "trained_tokens": ("rl_trained_tokens", "Tokens that the loss covered."),
    "step_s": ("rl_step_seconds", "Wall time of steps. Divide by its rate, since counters rise only when one ends."),
    "train_s": ("rl_learner_train_seconds", "Time that the learner trained."),
    "wait_s": ("rl_learner_wait_seconds", "Time that the learner waited for a batch."),
    "engine_idle_s": ("rl_engine_idle_seconds", "Time that the average engine had no group to play."),
    "held_s": ("rl_learner_held_seconds", "Time that a ready batch waited for a slow group."),
    "weight_bytes": ("rl_weight_bytes", "Bytes of weights that engines received."),
    "weight_pause_s": ("rl_weight_pause_seconds", "Time that engines paused to swap weights."),
}
_EVENTS = {
    "rollback": ("rl_rollbacks", "Returns to a checkpoint after a spike or a collapse."),
    "weight_mismatch": ("rl_weight_mismatches", "Probes on which an engine disagreed with the learner."),
    "bad_chunk": ("rl_damaged_transfers", "Updates in which a chunk of weights failed its digest."),
    "device": ("rl_device_mismatches", "Micro-batches on which learner ranks disagreed."),
}


class _Registry(CollectorRegistry):
    scrapes = 0

    def collect(self) -> Iterable[Any]:
        self.scrapes += 1
        return super().collect()


class Exporter(Callback):
    """Every label's values come from the recipe, so their number is bounded."""

    def __init__(self, steps: int, graders: Mapping[str, Iterable[str]]) -> None:
        disable_created_metrics()
        self.registry = registry = _Registry()
        self._gauges: dict[str, Gauge] = {}
        self._engines: set[str] = set()
        self._counters = {key: Counter(*named, registry=registry) for key, named in _COUNTERS.items()}
        self._events = {kind: Counter(*named, registry=registry) for kind, named in _EVENTS.items()}
        self._restarts = Counter("rl_restarts", "Actors that were replaced.", ["role"], registry=registry)
        self._graded = Counter("rl_grader_calls", "Episodes put to a grader.", ["env", "grader"], registry=registry)
        self._errors = Counter(
            "rl_grader_errors", "Episodes that a grader failed on.", ["env", "grader", "cause"], registry=registry
        )
        # A counter must be seen at zero for its first rise to count.
        for role in ("learner", "engine", "env", "grader", "frozen", "server"):
            self._restarts.labels(role)
        for env, grader in ((env, grader) for env, names in graders.items() for grader in names):
            self._graded.labels(env, grader)
            for cause in ("reply", "infrastructure"):
                self._errors.labels(env, grader, cause)
        self._set(("rl_planned_steps", "The step at which the run ends."), None if steps == ENDLESS else steps)
        self.progress()

    @contextmanager
    def serving(self, host: str, port: int) -> Iterator[str]:
        """Gives the endpoint's host and port. Port 0 takes a free one."""
        try:
            server, _ = start_http_server(port, host, self.registry)
        except OSError as error:
            raise UserError(
                f"metrics.port: {host}:{port} cannot be used: {error.strerror}.\nChoose another, or 0 for any."
            ) from error
        try:
            yield f"{host}:{server.server_port}"
        finally:
            server.shutdown()
            server.server_close()

    async def last_scrape(self) -> None:
        """If anyone is watching, waits a little for them to see the final figures."""
        seen, deadline = self.registry.scrapes, time.monotonic() + _LAST_SCRAPE_S
        while 1 < seen == self.registry.scrapes and time.monotonic() < deadline:
            await asyncio.sleep(0.2)

    def _set(self, named: tuple[str, str], value: float | None, **labels: str) -> None:
        """A gauge appears with its first value, since a zero before that would be read as a figure."""
        if value is None:
            return
        if named[0] not in self._gauges:
            self._gauges[named[0]] = Gauge(*named, list(labels), registry=self.registry)
        gauge = self._gauges[named[0]]
        (gauge.labels(**labels) if labels else gauge).set(value)

    def _set_all(self, table: dict[str, tuple[str, str]], values: Mapping[str, Any], **labels: str) -> None:
        for key, named in table.items():
            self._set(named, values.get(key), **labels)

    def progress(self) -> None:
        named = "rl_last_progress_timestamp_seconds", "When the run last began, or ended a step or an evaluation."
        self._set(named, time.time())

    def restore(self, step: int, evaluations: list[Row]) -> None:
        self._set(_GAUGES["step"], step)
        self.progress()
        for row in evaluations:
            self.evaluation(row)

    def step(self, row: Row) -> None:
        self.progress()
        self._set_all(_GAUGES, row)
        for key, counter in self._counters.items():
            counter.inc(row.get(key, 0))
        for env, means in row.get("envs", {}).items():
            self._set_all(_ENV_GAUGES, means, env=env)
            for grader, score in means["graders"].items():
                self._set(("rl_grader_score", "Mean score of the last step."), score, env=env, grader=grader)
            for reason, share in means.get("endings", {}).items():
                self._set(_ENDINGS, share, env=env, reason=reason)
        for name, value in row.get("loss_metrics", {}).items():
            self._set(("rl_loss_metric", "A metric that the loss returned."), value, name=name)

    def evaluation(self, row: Row) -> None:
        self.progress()
        self._set_all(_EVAL_GAUGES, row, env=row["env"])

    def graded(self, env: str, reached: list[dict[str, Score]]) -> None:
        """Each try is counted at once, because while graders fail no step may finish."""
        for grader in reached[0] if reached else ():
            self._graded.labels(env, grader).inc(len(reached))
            for score in (scores[grader] for scores in reached):
                if score.value is None or score.error:
                    self._errors.labels(env, grader, "infrastructure" if score.value is None else "reply").inc()

    def queues(self, groups: Mapping[str, int]) -> None:
        self._set_all(_QUEUE_GAUGES, groups)

    def engines(self, states: Mapping[str, Mapping[str, float]]) -> None:
        self._set(("rl_engines", "Engines in service."), len(states))
        for name, state in states.items():
            self._set_all(_ENGINE_GAUGES, state, engine=name)
        for gone in self._engines - states.keys():
            for gauge in filter(None, (self._gauges.get(name) for name, _ in _ENGINE_GAUGES.values())):
                gauge.remove(gone)
        self._engines = set(states)

    def event(self, event: Row) -> None:
        if event["kind"] == "restart":
            self._restarts.labels(event["actor"].partition("-")[0]).inc()
        elif event["kind"] in self._events:
            self._events[event["kind"]].inc()

    def alarms(self, active: dict[str, bool]) -> None:
        for kind, is_active in active.items():
            self._set(("rl_alarm", "1 while a monitor sees its sign."), is_active, kind=kind)
