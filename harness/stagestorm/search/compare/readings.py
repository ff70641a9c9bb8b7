"""One run's value of one metric, with what it takes to tell how far chance could move it.

Neighbouring requests are alike, so they are no independent samples. A window is cut into blocks
of time, and it is the blocks that are taken as independent.
"""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from stagestorm.judge.percentiles import Samples
from stagestorm.judge.scope import Floats, Mask, Scope

BLOCKS = 10
PERCENTS = (50, 95, 99)
MIN_MS = 0.01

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
    failed: Mask | None = None
    """Of times: those of failures, which count in a percentile only where they raise it."""

    def samples(self, start: int, end: int) -> Samples:
        values = self.values[start:end].astype(np.float64, copy=False)
        if self.failed is None or not (failed := self.failed[start:end]).any():
            return Samples(values)
        return Samples(values[~failed], values[failed])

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
    first = int(times_ms.due_s.searchsorted(scope.start_s))
    samples = times_ms.samples(first, first + len(values))
    if not (found_ms := samples.shown(PERCENTS)):
        return {}
    readings, in_order = {}, np.sort(samples.finished)
    for percent, value_ms in zip(PERCENTS, found_ms, strict=True):
        slow = np.sort(samples.failed[samples.failed >= value_ms * bool(samples.count)])
        counted = np.insert(in_order, in_order.searchsorted(slow), slow) if len(slow) else in_order
        variance = percent / 100 * (1 - percent / 100) / len(counted)
        steps = _REACHES * math.sqrt(variance)
        around_ms = _quantiles(counted, percent / 100 + steps)
        logs = np.log(np.maximum(around_ms, MIN_MS) / max(value_ms, MIN_MS))
        slope = float((logs / steps).max())
        readings[f"p{percent}"] = Reading(
            value_ms,
            samples.count,
            variance * slope**2,
            _pulls(values > value_ms, edges) * len(values) / len(counted),
            slope,
            at_least=value_ms >= deadline_ms,
            ceiling=float(around_ms[-1]),
        )
    return readings


def _quantiles(in_order: Floats, shares: Floats) -> Floats:
    ranks = np.clip(shares, 0, 1) * (len(in_order) - 1)
    below, above = in_order[np.floor(ranks).astype(int)], in_order[np.ceil(ranks).astype(int)]
    found: Floats = below + (above - below) * (ranks % 1)
    return found


def per_request(calls: NDArray[np.intp], requests: NDArray[np.intp], at_least: bool) -> Reading:
    """From how many of each there were in each block."""
    count = int(requests.sum())
    value = int(calls.sum()) / count
    # A request makes a whole number of calls, and no such count varies less than this.
    variance = value % 1 * (1 - value % 1) / count
    return Reading(value, count, variance, (calls - value * requests) / count, at_least=at_least)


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
