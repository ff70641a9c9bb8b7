"""Every metric's name, meaning and labels. All have the label `run` besides."""

from collections.abc import Iterator
from typing import Any

from stagestorm.report.metrics.families import Counter, Family, Gauge, Histogram, bucket_edges_s


class Catalogue:
    def __init__(self, timeout_s: float) -> None:
        # Stages and calls may go on past the deadline, and a stage may take only microseconds.
        longest_s = max(10.0, 2 * timeout_s)
        usual, fine = bucket_edges_s(1e-4, longest_s), bucket_edges_s(1e-5, longest_s)

        self.info = Gauge("run_info", "Always 1.", "plan")
        self.complete = Gauge("run_complete", "1 once the totals are final.")
        self.phase = Gauge("phase_active", "1 while the load is in the phase.", "phase")
        self.offered = Gauge("offered_requests_per_second", "The rate that the schedule asks for.")
        self.multiplier = Gauge("load_multiplier", "The offered rate over the plan's base rate.")
        self.sent = Counter("requests_sent", "Requests that have been sent.")
        self.in_flight = Gauge("requests_in_flight", "Requests sent and not yet ended.")
        self.requests = Counter("requests", "Requests that have ended.", "outcome")
        self.failures = Counter("failures", "Requests that did not end well.", "outcome", "kind")
        self.latency = Histogram(
            "request_duration_seconds",
            "From when a request was due until its answer, timeout or slow failure.",
            edges_s=usual,
        )
        self.send_lag = Histogram(
            "send_lag_seconds", "From when a request was due until it was sent.", edges_s=usual
        )

        self.stage_runs = Counter("stage_runs", "Runs of a stage.", "stage", "status")
        self.stage_latency = Histogram(
            "stage_duration_seconds",
            "How long a stage ran, unless it failed fast or a sibling failed.",
            "stage",
            edges_s=fine,
        )
        self.routes = Counter(
            "routes", "Requests that were routed.", "expected", "chosen", "result"
        )
        self.fallbacks = Counter("fallbacks", "Times that a fallback answered.", "stage", "tier")
        self.retries = Counter("retries", "Failed attempts that were to be repeated.", "stage")
        self.retries_exhausted = Counter("retries_exhausted", "Retries that gave up.", "stage")
        self.breaker_state = Gauge(
            "breaker_state", "0 is closed, 1 half open and 2 open.", "breaker", "actor"
        )
        self.breaker_changes = Counter(
            "breaker_changes", "Changes into a state.", "breaker", "actor", "state"
        )

        self.calls = Counter(
            "dependency_calls",
            "HTTP calls to a dependency that have ended.",
            "dependency",
            "status",
        )
        self.call_latency = Histogram(
            "dependency_call_duration_seconds",
            "How long a call took, as the HTTP proxy saw it.",
            "dependency",
            edges_s=usual,
        )

        self.fault_info = Gauge("fault_info", "Always 1.", "fault", "type", "aim")
        self.fault_active = Gauge("fault_active", "1 while the fault is injected.", "fault")
        self.fault_injections = Counter("fault_injections", "Times that it was injected.", "fault")

        self.memory = Gauge("memory_bytes", "Resident memory.", "process", "role")
        self.memory_peak = Gauge(
            "memory_peak_bytes", "The most resident memory so far.", "process", "role"
        )
        self.memory_limit = Gauge("memory_limit_bytes", "What an actor may hold.")
        self.cpu = Counter("cpu_seconds", "CPU time used.", "process", "role")
        self.loop_lag = Gauge(
            "event_loop_lag_seconds",
            "How late the event loop ran a timer, at worst in about the last second.",
            "actor",
        )
        self.actor_exits = Counter("actor_exits", "Times that an actor ended.", "actor", "cause")

    def __iter__(self) -> Iterator[Family[Any]]:
        return iter(vars(self).values())
