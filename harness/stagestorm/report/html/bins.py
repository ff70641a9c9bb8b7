"""Time cut into bins, and figures kept for each bin in bounded memory."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

MAX_BINS = 1000
OTHERS = "(others)"

_WIDTHS_S = (0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600)
_MIN_BINS = 20
_REQUESTS_IN_A_BIN = 20
_MAX_LABELS = 256


@dataclass(frozen=True)
class Bins:
    """Bins of one width from time zero. The last runs to `end_s`, so that none is a sliver."""

    width_s: float
    end_s: float

    @classmethod
    def fitting(cls, end_s: float, requests: int) -> Self:
        """As fine as a screen can show, unless that leaves too few requests in each."""
        most = min(MAX_BINS, max(2 * _MIN_BINS, requests / _REQUESTS_IN_A_BIN))
        widths_s = (0.25, *_WIDTHS_S) if end_s < _MIN_BINS * _WIDTHS_S[0] else _WIDTHS_S
        return cls(next((w for w in widths_s if end_s / w <= most), end_s / MAX_BINS), end_s)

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


class Labels(NamedTuple):
    """A column of text, as an index into `names` for each row. The last name stands for null."""

    codes: Ints
    names: list[str]

    @classmethod
    def of(cls, column: pa.Array) -> "Labels":
        if not pa.types.is_dictionary(column.type):
            column = column.cast(pa.string()).dictionary_encode()
        names = column.dictionary.to_pylist()
        codes = column.indices.fill_null(len(names)) if column.null_count else column.indices
        return cls(codes.to_numpy().astype(int), [*names, ""])

    @classmethod
    def all(cls, name: str, rows: int) -> "Labels":
        return cls(np.zeros(rows, dtype=int), [name])

    def among(self, *wanted: str) -> Mask:
        return np.array([name in wanted for name in self.names])[self.codes]

    def where(self, mask: Mask) -> "Labels":
        return Labels(self.codes[mask], self.names)

    def joined(self, other: "Labels", between: str) -> "Labels":
        size = len(other.names)
        pairs, codes = np.unique(self.codes * size + other.codes, return_inverse=True)
        names = ((self.names[pair // size], other.names[pair % size]) for pair in pairs)
        return Labels(codes, [between.join(filter(None, both)) for both in names])

    def numbered(self, known: dict[str, int], most: int) -> Ints:
        """Each row's number in `known`, which grows to `most` names and then one for the rest."""
        numbers = np.zeros(len(self.names), dtype=int)
        for code in np.flatnonzero(np.bincount(self.codes)):
            name = self.names[code]
            name = name if name in known or len(known) < most else OTHERS
            numbers[code] = known.setdefault(name, len(known))
        return numbers[self.codes]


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
        rows = labels.numbered(self._rows, _MAX_LABELS)
        known, width = self._cells.shape
        if new := len(self._rows) - known:
            self._cells = np.vstack([self._cells, np.full((new, width), self._blank)])
        rows *= width
        rows += bins
        self._fold.at(self._cells.reshape(-1), rows, 1.0 if values is None else values)

    def halve(self) -> None:
        """Merge the bins in pairs, which frees the second half."""
        merged = self._fold(self._cells[:, ::2], self._cells[:, 1::2])
        self._cells = np.hstack([merged, np.full_like(merged, self._blank)])

    def series(self) -> dict[str, Floats]:
        """By name. A peak is NaN in a bin that had no row."""
        cells = np.where(np.isinf(self._cells), np.nan, self._cells)
        return {name: cells[row] for name, row in sorted(self._rows.items())}
