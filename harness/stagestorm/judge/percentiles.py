"""The one definition of a percentile, for requests, stages and tokens alike.

It is numpy's, over the samples that ended well, with those that never ended ranked above all
others. Failures count wherever they raise it: a slow failure is a slow request, and a fast one
flatters nothing. So a request that fails in place of answering never lowers a percentile.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from stagestorm.judge.scope import Floats


def _empty() -> Floats:
    return np.zeros(0)


@dataclass(frozen=True)
class Samples:
    finished: Floats
    failed: Floats = field(default_factory=_empty)
    cut_off: Floats = field(default_factory=_empty)
    """Each shows as this value, though it would have taken longer."""

    @classmethod
    def joined(cls, parts: Sequence["Samples"]) -> "Samples":
        parts = [cls(_empty()), *parts]
        return cls(
            np.concatenate([part.finished for part in parts]),
            np.concatenate([part.failed for part in parts]),
            np.concatenate([part.cut_off for part in parts]),
        )

    @property
    def count(self) -> int:
        """Failures are no evidence that a tail is short."""
        return len(self.finished) + len(self.cut_off)

    def shown(self, percents: Sequence[float]) -> list[float] | None:
        """The figures for people. Where everything failed, they are those of the failures."""
        counted = np.concatenate([self.finished, self.cut_off])
        if not (self.count and len(self.failed)):
            values = counted if self.count else self.failed.copy()
            found = np.percentile(values, percents, overwrite_input=True) if len(values) else None
            return None if found is None else found.tolist()
        counted.sort()
        failed = np.sort(self.failed)
        return [_raised(counted, failed, percent) for percent in percents]

    def ranked(self, percent: float, best: int = 0, worst: int = 0, floor: float = 0.0) -> float:
        """The figure for a bound: infinite if it touches a sample that was cut off.

        It adds `best` samples of the value `floor`, and `worst` more that were cut off.
        """
        finished, last = len(self.finished) + best, len(self.cut_off) + worst
        rank = round((finished + last - 1) * percent / 100, 9)
        if last and math.ceil(rank) >= finished:
            return math.inf
        top = max(self.finished.max(initial=floor), self.failed.max(initial=floor))
        filled = np.concatenate([self.finished, np.full(best, floor)])
        shown = Samples(filled, self.failed, np.full(last, top)).shown([percent])
        return shown[0] if shown else floor


def _raised(counted: Floats, failed: Floats, percent: float) -> float:
    """The highest percentile of `counted` with the k slowest of `failed`, for any k.

    Both are sorted. From the top, the two merged are that set as far as its last failure, and
    only `counted` is left below.
    """
    counted, failed = counted[::-1], failed[::-1]
    places = np.arange(len(failed)) + np.searchsorted(-counted, -failed)
    merged = np.insert(counted, places - np.arange(len(failed)), failed)
    taken = np.arange(len(failed) + 1)
    last_place = np.concatenate([[-1], places])
    rank = (len(counted) + taken - 1) * (1 - percent / 100)
    above, below = (
        np.where(place <= last_place, merged[place], counted[np.maximum(place - taken, 0)])
        for place in (np.floor(rank).astype(int), np.ceil(rank).astype(int))
    )
    best = int(np.argmax(above + (below - above) * (rank % 1)))
    return float(np.percentile(np.concatenate([counted, failed[:best]]), percent))
