"""Latency percentiles for each bin of time: exact from a saved run, close while it is going."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from stagestorm.judge.percentiles import Samples
from stagestorm.report.html.bins import Floats, Ints, Mask

PERCENTS = (50, 95, 99)

_MIN_MS = 0.01
_GROWTH = 1.02
_BUCKETS = 1100


class ExactLatencies:
    """Keeps every sample in eight bytes. Add them all before asking for a percentile."""

    def __init__(self, bins: int, most: int) -> None:
        self._bins = bins
        self._keys = np.empty(most, dtype=np.int64)
        self._used = 0

    def add(self, bins: Ints, values_ms: Floats, failed: Mask) -> None:
        # One sort of these keys groups them by bin. The sign marks a failure.
        bits = np.copysign(values_ms, np.where(failed, -1, 1)).astype(np.float32).view(np.uint32)
        self._keys[self._used : self._used + len(bins)] = bins << 32 | bits
        self._used += len(bins)

    def percentiles(self) -> Floats:
        """A row for each of PERCENTS. NaN in a bin with no sample."""
        return np.array([self.pooled([index]) for index in range(self._bins)]).T

    def pooled(self, bins: Sequence[int]) -> Floats:
        """Each of PERCENTS, over all the samples of these bins."""
        values_ms = np.concatenate([self._by_bin[index] for index in bins], dtype=np.float64)
        failed = np.signbit(values_ms)
        shown = Samples(values_ms[~failed], -values_ms[failed]).shown(PERCENTS)
        return np.array(shown or [np.nan] * len(PERCENTS))

    @cached_property
    def _by_bin(self) -> list[NDArray[np.float32]]:
        keys = self._keys[: self._used]
        keys.sort()
        starts = np.searchsorted(keys, np.arange(1, self._bins) << 32)
        return np.split(keys.astype(np.uint32).view(np.float32), starts)


class BucketedLatencies:
    """Counts samples in buckets 2% wide, from 10 µs to eight hours, so its size is fixed."""

    def __init__(self, bins: int) -> None:
        self._counts = np.zeros((bins, 2, _BUCKETS), dtype=np.int64)
        """For each bin, the answers and then the failures."""

    def add(self, bins: Ints, values_ms: Floats, failed: Mask) -> None:
        steps = np.log(np.maximum(values_ms / _MIN_MS, 1)) / np.log(_GROWTH)
        buckets = np.minimum(steps, _BUCKETS - 1).astype(int)
        np.add.at(self._counts.reshape(-1), (2 * bins + failed) * _BUCKETS + buckets, 1)

    def halve(self) -> None:
        merged = self._counts[::2] + self._counts[1::2]
        self._counts = np.vstack([merged, np.zeros_like(merged)])

    def percentiles(self) -> Floats:
        """A row for each of PERCENTS. NaN in a bin with no sample."""
        found = np.full((len(PERCENTS), len(self._counts)), np.nan)
        used = np.flatnonzero(self._counts.any(axis=(1, 2)))
        answers, failures = self._counts[used].cumsum(axis=2).transpose(1, 0, 2)
        only_failed = answers[:, -1] == 0
        answers[only_failed], failures[only_failed] = failures[only_failed], 0
        # As for a bound, the failures that count are those slower than the percentile.
        counted = answers[:, -1:] + failures[:, -1:] - failures
        for row, percent in enumerate(PERCENTS):
            buckets = (answers >= np.ceil(counted * percent / 100)).argmax(axis=1)
            found[row, used] = _MIN_MS * _GROWTH ** (buckets + 0.5)
        return found
