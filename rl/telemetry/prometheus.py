"""The run's Prometheus endpoint. Metric names are public; docs/runs.md lists them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, start_http_server

from rl.core.errors import UserError

# From keys of a line of metrics.jsonl to names and help.
_GAUGES = {
    "step": ("rl_step", "Completed steps."),
    "loss": ("rl_loss", "Loss of the last step that trained."),
    "entropy": ("rl_entropy_nats", "Mean entropy at trained tokens."),
    "kl": ("rl_kl_nats", "Mean divergence from the reference model."),
    "value_loss": ("rl_value_loss", "The critic's loss."),
    "grad_norm": ("rl_gradient_norm", "Gradient norm before clipping."),
    "lr": ("rl_learning_rate", "Learning rate."),
    "clipped": ("rl_clipped_ratio", "Share of trained tokens whose gradient the loss clipped away."),
    "logprob_gap": (
        "rl_logprob_gap_nats",
        "Mean absolute difference of engine and learner log-probabilities.",
    ),
    "staleness_max": ("rl_staleness_max_steps", "Staleness of the last step's oldest group."),
    "groups_running": ("rl_running_groups", "Groups being sampled or graded."),
    "groups_ready": ("rl_ready_groups", "Graded groups that wait for the learner."),
    "step_s": ("rl_step_duration_seconds", "Wall time of the last step."),
}
_COUNTERS = {
    "episodes": ("rl_episodes", "Episodes with a reward."),
    "failed_episodes": ("rl_failed_episodes", "Episodes left out because the infrastructure failed."),
    "inflight_episodes": ("rl_inflight_episodes", "Episodes with tokens of several versions."),
    "skipped_updates": ("rl_skipped_updates", "Updates discarded for a gradient that was not finite."),
    "completion_tokens": ("rl_completion_tokens", "Sampled tokens in batches."),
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


class Exporter:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._gauges = {key: Gauge(*named, registry=registry) for key, named in _GAUGES.items()}
        self._counters = {key: Counter(*named, registry=registry) for key, named in _COUNTERS.items()}
        self._reward = Gauge("rl_reward", "Mean reward of the last step.", ["env"], registry=registry)
        self._score = Gauge("rl_grader_score", "Mean score of the last step.", ["env", "grader"], registry=registry)
        self._eval = Gauge("rl_eval_score", "Latest held-out score.", ["env"], registry=registry)
        self._restarts = Counter("rl_restarts", "Actors that were replaced.", ["role"], registry=registry)
        self._events = {kind: Counter(*named, registry=registry) for kind, named in _EVENTS.items()}
        self._alarms = Gauge("rl_alarm", "1 while a monitor sees its sign.", ["kind"], registry=registry)
        for role in ("learner", "engine", "env", "grader", "frozen"):
            self._restarts.labels(role)

    @contextmanager
    def serving(self, host: str, port: int) -> Iterator[str]:
        """Gives the endpoint's URL. Port 0 takes a free one."""
        try:
            server, _ = start_http_server(port, host, self._registry)
        except OSError as error:
            raise UserError(
                f"metrics.port: {host}:{port} cannot be used: {error.strerror}.\nChoose another, or 0 for any."
            ) from error
        try:
            yield f"http://{host}:{server.server_port}/metrics"
        finally:
            server.shutdown()
            server.server_close()

    def step(self, row: dict[str, Any]) -> None:
        for key, value in row.items():
            if key in self._gauges and value is not None:
                self._gauges[key].set(value)
            elif key in self._counters:
                self._counters[key].inc(value)
        for env, means in row.get("envs", {}).items():
            self._reward.labels(env).set(means["reward"])
            for grader, score in means["graders"].items():
                self._score.labels(env, grader).set(score)

    def evaluation(self, row: dict[str, Any]) -> None:
        self._eval.labels(row["env"]).set(row["score"])

    def event(self, event: dict[str, Any]) -> None:
        if event["kind"] == "restart":
            self._restarts.labels(event["actor"].partition("-")[0]).inc()
        elif event["kind"] in self._events:
            self._events[event["kind"]].inc()

    def alarms(self, active: dict[str, bool]) -> None:
        for kind, is_active in active.items():
            self._alarms.labels(kind).set(is_active)
