"""Counters, gauges and histograms that take rows by the batch.

The event loop writes them and the server's threads read them, with no lock: a value is only
ever replaced, and a reader works on a copy of the dict.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from prometheus_client.core import Metric

Key = tuple[str, ...]
"""The values of a series' labels."""
V = TypeVar("V")

# No edge is more than 10% above the one before, so no percentile is read more than 10% off.
_DECADE = (
    *(10, 11, 12, 13, 14, 15, 16.5, 18, 19, 20, 22, 24, 26, 28),
    *(30, 33, 36, 39, 42, 46, 50, 55, 60, 65, 70, 76, 83, 91),
)


def bucket_edges_s(lowest_s: float, highest_s: float) -> list[float]:
    """From the lowest to the first edge that is at least the highest."""
    edges = [float(f"{step}e{power}") for power in range(-7, 6) for step in _DECADE]
    first, last = np.searchsorted(edges, [lowest_s, highest_s])
    return edges[first : last + 1]


class Family(Generic[V]):
    kind: str
    zero: V

    def __init__(self, name: str, text: str, *labels: str) -> None:
        self.name = f"stagestorm_{name}"
        self.values: dict[Key, V] = {}
        self._text = text
        self.labels = labels

    def start(self, keys: Iterable[Key] = ((),)) -> None:
        """Show these series, as zero if they are new."""
        for key in keys:
            self.values.setdefault(key, self.zero)

    def metric(self, run: str, values: Mapping[Key, V]) -> Metric:
        metric = Metric(self.name, self._text, self.kind)
        for key, value in values.items():
            self._sample(metric, dict(zip(self.labels, key, strict=True), run=run), value)
        return metric

    def _sample(self, metric: Metric, labels: dict[str, str], value: V) -> None:
        raise NotImplementedError


class Gauge(Family[float]):
    kind, zero = "gauge", 0.0

    def _sample(self, metric: Metric, labels: dict[str, str], value: float) -> None:
        metric.add_sample(self.name, labels, value)


class Counter(Family[float]):
    kind, zero = "counter", 0.0

    def add(self, key: Key, amount: float = 1) -> None:
        self.values[key] = self.values.get(key, 0.0) + amount

    def _sample(self, metric: Metric, labels: dict[str, str], value: float) -> None:
        metric.add_sample(f"{self.name}_total", labels, value)


class _Spread(NamedTuple):
    counts: NDArray[np.int64]
    sum_s: float


class Histogram(Family[_Spread]):
    kind = "histogram"

    def __init__(self, name: str, text: str, *labels: str, edges_s: Sequence[float]) -> None:
        super().__init__(name, text, *labels)
        self.zero = _Spread(np.zeros(len(edges_s) + 1, dtype=np.int64), 0.0)
        self._edges_s = np.array(edges_s)
        self._bounds = [*map(str, edges_s), "+Inf"]

    def add(self, key: Key, values_ms: Sequence[float | None]) -> None:
        """None is no value."""
        values_s = np.array(values_ms, dtype=np.float64) / 1000
        values_s = np.maximum(values_s[~np.isnan(values_s)], 0)
        counts, sum_s = self.values.get(key, self.zero)
        more = np.bincount(np.searchsorted(self._edges_s, values_s), minlength=len(counts))
        self.values[key] = _Spread(counts + more, sum_s + float(values_s.sum()))

    def add_failures(self, key: Key, values_ms: Sequence[float | None]) -> None:
        """Those that are slower than the median so far. Fast ones would flatter every quantile."""
        up_to = self.values.get(key, self.zero).counts.cumsum()
        median = min(int(up_to.searchsorted(up_to[-1] / 2)), len(self._edges_s) - 1)
        self.add(key, [ms for ms in values_ms if ms and ms / 1000 > self._edges_s[median]])

    def _sample(self, metric: Metric, labels: dict[str, str], value: _Spread) -> None:
        bucket, totals = f"{self.name}_bucket", value.counts.cumsum().tolist()
        for bound, total in zip(self._bounds, totals, strict=True):
            metric.add_sample(bucket, {**labels, "le": bound}, total)
        metric.add_sample(f"{self.name}_count", labels, totals[-1])
        metric.add_sample(f"{self.name}_sum", labels, value.sum_s)
