"""One run's value of one metric, with what it takes to tell how far chance could move it.

Neighbouring requests are alike, so they are no independent samples. A window is cut into blocks
of time, and it is the blocks that are taken as independent.
"""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from stagestorm.judge.scope import Floats, Mask, Scope

BLOCKS = 10
PERCENTS = (50, 95, 99)
SHORTEST_MS = 0.01

# In binomial standard errors. The steepest slope to any of these counts, since a percentile that
# is near a gap in the distribution may jump it.
_REACHES = np.array([-3.0, -2.0, 2.0, 3.0])


@dataclass(frozen=True)
class Reading:
    value: float
    count: int = 0
    """The requests behind it."""
    least_variance: float = 0.0
    """Its variance if requests were independent. Of its logarithm, for a metric of ratios."""
    pulls: Floats = field(default_factory=lambda: np.zeros(BLOCKS))
    """Times `slope`, how far each block pulls the value away from where the rest would have it."""
    slope: float = 1.0
    at_least: bool = False
    """It lands on a timeout, or the target had not recovered when the watch ended."""
    ceiling: float = math.inf
    """The highest that a percentile could well have come out, if requests were independent."""


@dataclass(frozen=True)
class Timed:
    """Values in the order in which their requests were due."""

    due_s: Floats
    values: Floats | Mask

    def within(self, scope: Scope) -> tuple[Floats | Mask, NDArray[np.intp]]:
        """The scope's values, and the edges of its blocks among them."""
        edges = self.due_s.searchsorted(np.linspace(scope.start_s, scope.end_s, BLOCKS + 1))
        return self.values[edges[0] : edges[-1]], edges - edges[0]


def share(hits: Timed, scope: Scope) -> Reading | None:
    values, edges = hits.within(scope)
    if not (count := len(values)):
        return None
    found = np.count_nonzero(values) / count
    return Reading(float(found), count, found * (1 - found) / count, _pulls(values, edges))


def percentiles(times_ms: Timed, scope: Scope, deadline_ms: float) -> dict[str, Reading]:
    """By Woodruff's method: a percentile is as uncertain as the share of requests beyond it,
    times the slope of the quantile function there.
    """
    values, edges = times_ms.within(scope)
    if not (count := len(values)):
        return {}
    shares = np.array(PERCENTS) / 100
    variances = shares * (1 - shares) / count
    steps = np.outer(_REACHES, np.sqrt(variances))
    around = np.clip([shares, *(shares + steps)], 0, 1)
    found_ms = np.quantile(values.astype(np.float64, copy=False), around)
    logs = np.log(np.maximum(found_ms, SHORTEST_MS))
    slopes = ((logs[1:] - logs[0]) / steps).max(axis=0)
    return {
        f"p{percent}": Reading(
            float(value_ms),
            count,
            float(variance * slope**2),
            _pulls(values > value_ms, edges),
            float(slope),
            at_least=bool(value_ms >= deadline_ms),
            ceiling=float(ceiling_ms),
        )
        for percent, value_ms, ceiling_ms, variance, slope in zip(
            PERCENTS, found_ms[0], found_ms[-1], variances, slopes, strict=True
        )
    }


def per_second(hits: Timed, scope: Scope, serving_s: float, closed_loop: bool) -> Reading | None:
    """In an open loop, how many requests were due is the schedule's chance, not the target's."""
    if not (found := share(hits, scope)):
        # Users who are all stuck send nothing.
        return Reading(0.0) if closed_loop else None
    offered = found.count / serving_s
    pulls, variance = found.pulls, found.least_variance
    if closed_loop:
        pulls = pulls + found.value * (np.diff(hits.within(scope)[1]) / found.count - 1 / BLOCKS)
    # How far the target fell behind is known only roughly.
    variance += math.pow(found.value * (1 - scope.duration_s / serving_s) / 2, 2)
    return Reading(found.value * offered, found.count, variance * offered**2, pulls, offered)


def _pulls(hits: Floats | Mask, edges: NDArray[np.intp]) -> Floats:
    by_block = np.diff(np.flatnonzero(hits).searchsorted(edges))
    pulls: Floats = (by_block - np.diff(edges) * by_block.sum() / len(hits)) / len(hits)
    return pulls
