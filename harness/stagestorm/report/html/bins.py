"""Cuts time into bins, and keeps sums, peaks and latency percentiles for each in bounded memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stagestorm.judge.latency import Samples
from stagestorm.record.reader import Labels
from stagestorm.record.tables import Floats, Ints, Mask

MAX_BINS = 1000
OTHERS = "(others)"

_WIDTHS_S = (0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600)
_MIN_BINS = 20
_REQUESTS_IN_A_BIN = 20
_MAX_LABELS = 256

PERCENTS = (50, 95, 99)

_MIN_MS = 0.01
_GROWTH = 1.02
_BUCKETS = 1100


@dataclass(frozen=True)
class Bins:
    """Equal bins from time zero. The last one ends at `end_s`, so that none is very narrow."""

    width_s: float
    end_s: float

    @classmethod
    def fitting(cls, end_s: float, requests: int) -> Self:
        """The narrowest bins that a screen can show and that hold enough requests each."""
        limit = min(MAX_BINS, max(2 * _MIN_BINS, requests / _REQUESTS_IN_A_BIN))
        widths_s = (0.25, *_WIDTHS_S) if end_s < _MIN_BINS * _WIDTHS_S[0] else _WIDTHS_S
        return cls(next((w for w in widths_s if end_s / w <= limit), end_s / MAX_BINS), end_s)

    @property
    def count(self) -> int:
        return max(1, round(self.end_s / self.width_s))

    @property
    def edges_s(self) -> Floats:
        return np.append(np.arange(self.count) * float(self.width_s), self.end_s)

    def of(self, at_s: Floats) -> Ints:
        """The bin of each time, or -1 for one that is outside them all or not known."""
        bins = at_s / self.width_s
        np.minimum(bins, self.count - 1, out=bins)
        bins[~((at_s >= 0) & (at_s <= self.end_s))] = -1
        return bins.astype(int)


def one_label(name: str, rows: int) -> Labels:
    return Labels(np.zeros(rows, dtype=np.int32), [name])


def joined(first: Labels, second: Labels, between: str) -> Labels:
    size = len(second.names)
    pairs, codes = np.unique(first.codes.astype(int) * size + second.codes, return_inverse=True)
    names = ((first.names[pair // size], second.names[pair % size]) for pair in pairs)
    return Labels(codes.astype(np.int32), [between.join(filter(None, both)) for both in names])


def numbered(labels: Labels, known: dict[str, int], limit: int) -> Ints:
    """Each row's number in `known`. That grows to `limit` names, and then one for the rest."""
    numbers = np.zeros(len(labels.names), dtype=int)
    for code in np.flatnonzero(np.bincount(labels.codes)):
        name = labels.names[code] or ""
        name = name if name in known or len(known) < limit else OTHERS
        numbers[code] = known.setdefault(name, len(known))
    return numbers[labels.codes]


def numbers(batch: pa.RecordBatch, column: str) -> Floats:
    """NaN where it is null."""
    return np.asarray(batch[column].to_numpy(zero_copy_only=False), dtype=np.float64)


class Grid:
    """For each label and bin, the sum of what was added, or with `peak` the largest."""

    def __init__(self, bins: int, *, peak: bool = False) -> None:
        self._fold: np.ufunc = np.maximum if peak else np.add
        self._blank = -np.inf if peak else 0.0
        self._rows: dict[str, int] = {}
        self._cells = np.empty((0, bins))

    def add(self, labels: Labels, bins: Ints, values: Floats | None = None) -> None:
        """Without `values`, each row counts one. A row with no bin or no value is left out."""
        kept = bins >= 0 if values is None else (bins >= 0) & ~np.isnan(values)
        if not kept.all():
            labels, bins = labels.where(kept), bins[kept]
            values = None if values is None else values[kept]
        rows = numbered(labels, self._rows, _MAX_LABELS)
        known, width = self._cells.shape
        if new := len(self._rows) - known:
            self._cells = np.vstack([self._cells, np.full((new, width), self._blank)])
        rows *= width
        rows += bins
        self._fold.at(self._cells.reshape(-1), rows, 1.0 if values is None else values)

    def halve(self) -> None:
        """Merges the bins in pairs, which frees the second half."""
        merged = self._fold(self._cells[:, ::2], self._cells[:, 1::2])
        self._cells = np.hstack([merged, np.full_like(merged, self._blank)])

    def series(self) -> dict[str, Floats]:
        """By name. A peak is NaN in a bin that had no row."""
        cells = np.where(np.isinf(self._cells), np.nan, self._cells)
        return {name: cells[row] for name, row in sorted(self._rows.items())}


class ExactLatencies:
    """Keeps every sample in eight bytes. Add them all before asking for a percentile."""

    def __init__(self, bins: int, limit: int) -> None:
        self._bins = bins
        self._keys = np.empty(limit, dtype=np.int64)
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
