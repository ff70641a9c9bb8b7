"""The metrics that are compared, and how large a change in each must be to matter."""

from dataclasses import dataclass

from stagestorm.judge.metrics import BYTES, FACTOR, MS, PER_SECOND, SECONDS, SHARE, Unit


@dataclass(frozen=True)
class Metric:
    unit: Unit
    floor: float
    """A smaller change never matters, whatever the tolerance."""
    glaring: float
    """A change of this much that also doubles the value is never passed over as chance."""
    by_ratio: bool = False
    """Its noise grows with its size, so logarithms are compared."""
    worse_is: int = 1
    fewest: int = 0
    """The requests that a run needs for it to mean anything."""


METRICS = {
    "wrong_rate": Metric(SHARE, 0.0, 0.0),
    "recovery": Metric(SECONDS, 1.0, 3.0),
    "error_rate": Metric(SHARE, 0.001, 0.01),
    "timeout_rate": Metric(SHARE, 0.001, 0.01),
    "goodput": Metric(PER_SECOND, 0.0, 0.0, worse_is=-1),
    "p50": Metric(MS, 1.0, 10.0, by_ratio=True, fewest=6),
    "p95": Metric(MS, 2.0, 20.0, by_ratio=True, fewest=60),
    "p99": Metric(MS, 5.0, 50.0, by_ratio=True, fewest=300),
    "ttft_p50": Metric(MS, 1.0, 10.0, by_ratio=True, fewest=6),
    "ttft_p95": Metric(MS, 2.0, 20.0, by_ratio=True, fewest=60),
    "amplification": Metric(FACTOR, 0.01, 0.05, fewest=20),
    "degraded_rate": Metric(SHARE, 0.01, 0.05),
    "blocked_rate": Metric(SHARE, 0.01, 0.05),
    "checked_rate": Metric(SHARE, 0.01, 0.05, worse_is=-1),
    "peak_memory": Metric(BYTES, 20e6, 100e6, by_ratio=True),
    "memory_growth": Metric(BYTES, 20e6, 100e6),
}
"""The gravest first."""

PERCENTILES = ("p50", "p95", "p99")
FIRST_TOKEN = ("ttft_p50", "ttft_p95")
