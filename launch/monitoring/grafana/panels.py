"""What the dashboard shows. After a change, run `python -m launch.monitoring.grafana.generate`.

A panel's `queries` map a legend to PromQL. The generator puts the run's name before each legend, and limits each
`rl_` metric to the selected runs.
"""

from dataclasses import dataclass

from grafana_foundation_sdk.models import units


@dataclass
class Panel:
    title: str
    description: str
    queries: dict[str, str]
    unit: str = units.Number


@dataclass
class Figure(Panel):
    """One number for each run."""

    red_from: float | None = None
    states: dict[int, tuple[str, str]] | None = None
    """The word and the colour that stand for each value."""
    outlasts_run: bool = False
    """Whether the last value is still shown once the run has ended."""


@dataclass
class Chart(Panel):
    """Lines over time."""

    dotted: str | None = None
    """A regular expression for the legends of lines that are only bounds."""


def per_second(counter: str) -> str:
    """Counters rise only when a step ends, so the time that counts is that of the steps which ended."""
    return f"rate({counter}[10m]) / rate(rl_step_seconds_total[10m])"


def recent(counter: str) -> str:
    return f"increase({counter}[10m])"


FIGURES = [
    Figure(
        "Driver",
        "A run that has finished or was stopped shows no data.",
        {"": 'up{job="inflight", run=~"$run"}'},
        states={0: ("down", "red"), 1: ("up", "green")},
    ),
    Figure(
        "Progress",
        "Completed steps over planned ones.",
        {"": "rl_step / rl_planned_steps"},
        units.PercentUnit,
        outlasts_run=True,
    ),
    Figure("Held-out score", "The latest evaluation.", {"{{env}}": "rl_eval_score"}, outlasts_run=True),
    Figure(
        "Since the last step",
        "Or the last evaluation.",
        {"": "time() - rl_last_progress_timestamp_seconds"},
        units.Seconds,
        red_from=900,
    ),
    Figure("Alarms", "Signs of a gamed reward. `rl report` has examples.", {"": "sum by (run) (rl_alarm)"}, red_from=1),
    Figure("Weight mismatches", "Since the command began.", {"": "rl_weight_mismatches_total"}, red_from=1),
]

_LEARNING = [
    Chart(
        "Held-out score",
        "With the ends of its 95% interval.",
        {"{{env}}": "rl_eval_score", "{{env}} low": "rl_eval_score_low", "{{env}} high": "rl_eval_score_high"},
        dotted=".* (low|high)$",
    ),
    Chart(
        "Training reward",
        "If this rises and the held-out score does not, read the episodes.",
        {"{{env}}": "rl_reward"},
    ),
    Chart("Each grader's score", "Before weights and gates.", {"{{env}} {{grader}}": "rl_grader_score"}),
]

_EPISODES = [
    Chart("Tokens in an episode", "Sampled tokens.", {"{{env}}": "rl_episode_length_tokens"}, units.Short),
    Chart(
        "Episodes cut off",
        "If high, raise `rollout.max_new_tokens` or penalise length.",
        {"{{env}}": "rl_truncated_ratio"},
        units.PercentUnit,
    ),
    Chart(
        "Why episodes end",
        "By the model's own stop, by a tool, with an error, or at a limit on length, context, turns or time.",
        # Most of the seven reasons never occur in a run, and would only fill the legend.
        {"{{env}} {{reason}}": "rl_episode_ending_ratio and max_over_time(rl_episode_ending_ratio[1h]) > 0"},
        units.PercentUnit,
    ),
    Chart(
        "Turns and tool calls",
        "Means for an episode. A call fails if it is malformed, or if its tool raises an exception or times out.",
        {
            "{{env}} turns": "rl_episode_turns",
            "{{env}} tool calls": "rl_episode_tool_calls",
            "{{env}} failed tool calls": "rl_episode_tool_errors",
        },
    ),
    Chart(
        "Episodes in 10 minutes",
        "An episode is left out if the infrastructure failed. One that is updated in flight has several versions.",
        {
            "with a reward": recent("rl_episodes_total"),
            "updated in flight": recent("rl_inflight_episodes_total"),
            "left out": recent("rl_failed_episodes_total"),
        },
        units.Short,
    ),
    Chart(
        "Tied and dropped groups in 10 minutes",
        "Equal rewards teach nothing. If most groups tie, raise `algorithm.group_size` or change the tasks.",
        {"tied": recent("rl_tied_groups_total"), "dropped": recent("rl_dropped_groups_total")},
        units.Short,
    ),
]

_LEARNER = [
    Chart(
        "Entropy and KL",
        "In nats. KL is measured only if `algorithm.kl` is set.",
        {"entropy": "rl_entropy_nats", "KL": "rl_kl_nats"},
    ),
    Chart(
        "Loss and gradient norm",
        "A policy's loss hovers about zero.",
        {"loss": "rl_loss", "value loss": "rl_value_loss", "gradient norm": "rl_gradient_norm"},
    ),
    Chart("Learning rate", "As `learner.lr` schedules it.", {"": "rl_learning_rate"}, units.ScientificNotation),
    Chart(
        "Tokens clipped",
        "If high, lower `learner.lr` or `rollout.max_staleness`.",
        {"": "rl_clipped_ratio"},
        units.PercentUnit,
    ),
    Chart(
        "Log-probability gap",
        "Engine against learner, in nats. Samples also differ by being stale; a probe does not.",
        {"samples": "rl_logprob_gap_nats", "worst probe": "max by (run) (rl_engine_probe_gap_nats)"},
    ),
    Chart(
        "Staleness",
        "In steps. The bound moves only if `rollout.max_staleness` is auto.",
        {"oldest": "rl_staleness_max_steps", "mean": "rl_staleness_mean_steps", "bound": "rl_staleness_bound_steps"},
        dotted=".* bound$",
    ),
    Chart(
        "Drift",
        "KL from the policy that sampled to the one that trained, in nats. Compare it with `rollout.max_drift`.",
        {"": "rl_drift_nats"},
    ),
    Chart(
        "Routing mismatch",
        "Routes to experts that the learner would have changed. Measured only with `learner.replay_routing`.",
        {"": "rl_routing_mismatch_ratio"},
        units.PercentUnit,
    ),
    Chart("The loss's own metrics", "Only for a loss that returns some.", {"{{name}}": "rl_loss_metric"}),
]

_FAULTS = [
    Chart(
        "Grader errors in 10 minutes",
        "A reply that breaks a grader gets its minimum. Other failures leave the episode out.",
        {"{{env}} {{grader}} {{cause}}": recent("rl_grader_errors_total")},
        units.Short,
    ),
    Chart(
        "Grader calls in 10 minutes",
        "Episodes put to each grader, including those that it failed on.",
        {"{{env}} {{grader}}": recent("rl_grader_calls_total")},
        units.Short,
    ),
    Chart(
        "Restarts and rollbacks",
        "Since the command began. events.jsonl has the causes.",
        {
            "{{role}}": "rl_restarts_total",
            "rollbacks": "rl_rollbacks_total",
            "skipped updates": "rl_skipped_updates_total",
        },
        units.Short,
    ),
    Chart(
        "Signs of faulty hardware",
        "Since the command began. Ranks are compared only if `guard.device` is on.",
        {
            "failed probes": "rl_weight_mismatches_total",
            "damaged transfers": "rl_damaged_transfers_total",
            "ranks disagreed": "rl_device_mismatches_total",
        },
        units.Short,
    ),
    Chart(
        "Replay after an interruption",
        "Since the command began. An episode starts afresh if its journalled calls do not fit.",
        {"replayed calls": "rl_replayed_calls_total", "fresh starts": "rl_fresh_starts_total"},
        units.Short,
    ),
    Chart(
        "Tokens saved by replay",
        "Read from the journal instead of sampled again, since the command began.",
        {"": "rl_replayed_tokens_total"},
        units.Short,
    ),
]

_TIME = [
    Chart(
        "Waiting",
        "Give GPUs to the side that the other waits for. A held batch asks for a higher `rollout.max_staleness`.",
        {
            "learner": per_second("rl_learner_wait_seconds_total"),
            "engines": per_second("rl_engine_idle_seconds_total"),
            "batch held by a slow group": per_second("rl_learner_held_seconds_total"),
        },
        units.PercentUnit,
    ),
    Chart("Step time", "Without evaluations and saves.", {"": "rl_step_duration_seconds"}, units.Seconds),
    Chart(
        "Tokens a second",
        "Tied groups are sampled, but mostly not trained.",
        {"sampled": per_second("rl_completion_tokens_total"), "trained": per_second("rl_trained_tokens_total")},
        units.Short,
    ),
    Chart(
        "Queues",
        "In groups. Running ones include those with graders.",
        {"running": "rl_running_groups", "with graders": "rl_grading_groups", "ready": "rl_ready_groups"},
        units.Short,
    ),
    Chart(
        "Learner busy",
        "The share of a step in which the learner trains. Near 100%, more `learner.ranks` may help.",
        {"": per_second("rl_learner_train_seconds_total")},
        units.PercentUnit,
    ),
    Chart("Engines in service", "It falls while an engine is being replaced.", {"": "rl_engines"}),
    Chart(
        "KV cache in use",
        "Near 100%, requests queue or are computed again.",
        {"{{engine}}": "rl_engine_kv_cache_usage_ratio"},
        units.PercentUnit,
    ),
    Chart("Requests on each engine", "Running or queued.", {"{{engine}}": "rl_engine_requests"}, units.Short),
    Chart(
        "Versions behind the learner",
        "An engine that stays behind has a slow link.",
        {"{{engine}}": "clamp_min(rl_learner_version - ignoring (engine) group_right rl_engine_version, 0)"},
    ),
    Chart("Weights received", "By all engines.", {"": per_second("rl_weight_bytes_total")}, units.BytesPerSecondSI),
    Chart(
        "Engines paused for weights",
        "Share of an average engine's time.",
        {"": per_second("rl_weight_pause_seconds_total") + " / rl_engines"},
        units.PercentUnit,
    ),
]

_SERVING = [
    Chart(
        "Requests",
        "By the right that they need, and their status. 429 means that a limit was reached.",
        {"{{right}} {{status}}": "rate(rl_serve_requests_total[2m])"},
        units.RequestsPerSecond,
    ),
    Chart(
        "Time to reply",
        "For chat requests.",
        {
            "median": "histogram_quantile(0.5, rate(rl_serve_reply_duration_seconds_bucket[5m]))",
            "95th percentile": "histogram_quantile(0.95, rate(rl_serve_reply_duration_seconds_bucket[5m]))",
        },
        units.Seconds,
    ),
    Chart(
        "Requests in progress",
        "Beyond `serve.max_concurrent` they are refused.",
        {"{{right}}": "rl_serve_requests_in_hand"},
        units.Short,
    ),
    Chart(
        "Held-out score",
        "A candidate that stays below the served version is not promoted.",
        {"{{env}} served": "rl_serve_score", "{{env}} candidate": "rl_eval_score and on (run) rl_serve_step"},
    ),
    Chart("Served step", "It rises with a promotion, and falls with a rollback.", {"": "rl_serve_step"}),
    Chart(
        "Decisions of the gate",
        "In the last hour.",
        {"{{decision}}": "increase(rl_serve_decisions_total[1h])"},
        units.Short,
    ),
    Chart(
        "Stored replies",
        "If those that wait keep rising, the learner cannot keep up with the feedback.",
        {"{{state}}": "rl_serve_replies"},
        units.Short,
    ),
    Chart(
        "Replies that were not stored",
        "Since the command began. They were sent, but cannot get feedback. Look for a full disk.",
        {"": "rl_serve_unstored_replies_total"},
        units.Short,
    ),
    Chart("Still learning", "0 once training has stopped on an error.", {"": "rl_serve_learning"}),
]

ROWS = {
    "Is it learning?": _LEARNING,
    "What do episodes look like?": _EPISODES,
    "Is the learner healthy?": _LEARNER,
    "What has failed?": _FAULTS,
    "Where does the time go?": _TIME,
    "Serving": _SERVING,
}
