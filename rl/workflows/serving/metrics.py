"""The server's metrics. docs/monitoring.md lists them."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

DECISIONS = ("promoted", "held", "discarded", "withdrawn")
_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class ServeMetrics:
    """What `rl serve` adds to the run's Prometheus registry."""

    def __init__(self, registry: CollectorRegistry) -> None:
        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(f"rl_serve_{name}", text, labels, registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"rl_serve_{name}", text, labels, registry=registry)

        self.requests = counter("requests", "Requests that were answered.", "right", "status")
        self.unstored = counter("unstored_replies", "Replies that were sent although they could not be stored.")
        self.decisions = counter("decisions", "Decisions of the gate, and rollbacks.", "decision")
        self.in_hand = gauge("requests_in_hand", "Requests being worked on.", "right")
        self.replies = gauge("replies", "Stored replies.", "state")
        self.step = gauge("step", "The step whose weights users get.")
        self.score = gauge("score", "The served version's held-out score.", "env")
        self.learning = gauge("learning", "0 once learning has stopped on an error.")
        self.duration = Histogram(
            "rl_serve_reply_duration_seconds", "Time to answer a chat request.", buckets=_SECONDS, registry=registry
        )
        self.learning.set(1)
        for decision in DECISIONS:  # A counter must be seen at zero for its first rise to count.
            self.decisions.labels(decision)
