"""When each request is due, and which case it carries: pure functions of the plan and its seed.
A closed loop has no schedule, only its users. Load workers import this module, so it stays light.

A phase has exactly rate × duration requests, so that counts are known before the run. Poisson
arrivals are a Poisson process given that count, which is to say sorted uniform draws. Those are
made lazily as S(k) / S(n+1), where S is a running sum of exponential gaps.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple

import msgspec
import numpy as np

if TYPE_CHECKING:
    from stagestorm.record.tables import Floats, Ints

DEFAULT_DURATION_S = 60.0
MAX_SHAPE_S = 3600.0

_CHUNK = 2048
_GAPS, _CASES, _PAUSES = 0, 1, 2
# Bursty arrivals: one gap in ten is a pause, and the others are this much shorter than a pause.
_PAUSE_SHARE, _WITHIN_BURST = 0.1, 0.005


class Segment(msgspec.Struct, frozen=True):
    """A period in which the rate is constant or changes linearly."""

    start_s: float
    duration_s: float
    from_per_s: float
    to_per_s: float

    @property
    def expected(self) -> float:
        return (self.from_per_s + self.to_per_s) / 2 * self.duration_s

    def rate_at(self, at_s: float) -> float:
        progress = (at_s - self.start_s) / self.duration_s
        return self.from_per_s + (self.to_per_s - self.from_per_s) * progress

    def times(self, shares: Floats) -> Floats:
        """The times by which these shares of the segment's requests have arrived."""
        # Solves a·x + (b-a)·x²/2 = u·(a+b)/2 for x, in the form that is stable as b nears a.
        a, b = self.from_per_s, self.to_per_s
        divisor = a + np.sqrt(a * a + (b * b - a * a) * shares)
        progress = np.divide(shares * (a + b), divisor, np.zeros_like(shares), where=divisor > 0)
        # Rounded to the nanosecond, like window edges, so that 0.1 + 0.2 falls on 0.3.
        last_s = round(self.start_s + self.duration_s - 1e-9, 9)
        return np.minimum(np.round(self.start_s + progress * self.duration_s, 9), last_s)


class CaseOrder(msgspec.Struct, frozen=True):
    """The order in which requests take cases: shuffled by weight, or in turn if there are none."""

    size: int = 1
    weights: tuple[float, ...] = ()

    def picker(self, seed: int) -> Callable[[int], Ints]:
        """Returns a function that gives the cases of the next `count` requests."""
        blocks, left = self._blocks(seed), np.zeros(0, dtype=np.int64)

        def pick(count: int) -> Ints:
            nonlocal left
            while len(left) < count:
                left = np.concatenate([left, next(blocks)])
            picked, left = left[:count], left[count:]
            return picked

        return pick

    def _blocks(self, seed: int) -> Iterator[Ints]:
        """Shuffled rounds of `size` cases. Each round has every case in proportion to its weight.

        With independent draws, a third of the cases would be unsent, and so untested, after as
        many requests as there are cases.
        """
        rounds, draws = math.ceil(_CHUNK / self.size), _stream(seed, _CASES, 0)
        while not self.weights:
            yield np.tile(np.arange(self.size), rounds)
        edges = np.cumsum(self.weights)
        while True:
            order = (
                _uniform(draws, rounds * self.size)
                .reshape(rounds, self.size)
                .argsort(kind="stable")
            )
            points = (order + _uniform(draws, rounds)[:, None]) * (edges[-1] / self.size)
            yield np.searchsorted(edges[:-1], points.ravel(), "right")


class Replay(msgspec.Struct, frozen=True):
    """A trace's columns, as bytes so that they can be sent to a worker."""

    times: bytes
    tokens: dict[str, bytes]

    @classmethod
    def of(cls, due_s: Floats, tokens: Mapping[str, Floats]) -> Replay:
        return cls(due_s.tobytes(), {name: column.tobytes() for name, column in tokens.items()})

    @property
    def due_s(self) -> Floats:
        return np.frombuffer(self.times)

    def metadata(self, ids: Ints) -> list[dict[str, int]]:
        """The token counts of these rows. A blank one is left out."""
        columns = {name: np.frombuffer(data)[ids].tolist() for name, data in self.tokens.items()}
        return [
            {
                name: int(column[row])
                for name, column in columns.items()
                if not math.isnan(column[row])
            }
            for row in range(len(ids))
        ]


class Arrivals(NamedTuple):
    id: Ints
    due_s: Floats
    case: Ints


class Schedule(msgspec.Struct, frozen=True, tag=True):
    segments: tuple[Segment, ...]
    arrivals: Literal["poisson", "uniform", "bursty"] = "poisson"
    replay: Replay | None = None
    """If given, these are the times, and the one segment has their mean rate."""

    @property
    def counts(self) -> list[int]:
        """Rounded as a running total, so that many short segments lose no requests."""
        totals = np.floor(np.cumsum([0.0, *(s.expected for s in self.segments)]) + 0.5)
        return [int(count) for count in np.diff(totals)]

    @property
    def total(self) -> int:
        return sum(self.counts)

    @property
    def peak_per_s(self) -> float:
        """For a replay, the most requests in one second of the clock."""
        if self.replay:
            return float(np.unique(np.floor(self.replay.due_s), return_counts=True)[1].max())
        return max(max(segment.from_per_s, segment.to_per_s) for segment in self.segments)

    def rate_at(self, at_s: float) -> float:
        if self.replay:
            return float(np.diff(np.searchsorted(self.replay.due_s, [at_s - 0.5, at_s + 0.5]))[0])
        current = (s for s in self.segments if at_s < s.start_s + s.duration_s)
        return next((segment.rate_at(at_s) for segment in current), 0.0)

    def chunks(self, order: CaseOrder, seed: int) -> Iterator[Arrivals]:
        """Every arrival in order, a few thousand at a time. Ids count from zero."""
        pick, first = order.picker(seed), 0
        for due_s in self._times(seed):
            ids = np.arange(first, first + len(due_s))
            yield Arrivals(ids, due_s, pick(len(ids)))
            first += len(ids)

    def _times(self, seed: int) -> Iterator[Floats]:
        if self.replay:
            for first in range(0, self.total, _CHUNK):
                yield self.replay.due_s[first : first + _CHUNK]
            return
        for index, (segment, count) in enumerate(zip(self.segments, self.counts, strict=True)):
            yield from map(segment.times, self._shares(seed, index, count))

    def _shares(self, seed: int, index: int, count: int) -> Iterator[Floats]:
        if self.arrivals == "uniform":
            for first in range(0, count, _CHUNK):
                yield np.arange(first, min(first + _CHUNK, count)) / count
            return
        whole = sum(float(gaps.sum()) for gaps in self._gaps(seed, index, count + 1))
        elapsed = 0.0
        for gaps in self._gaps(seed, index, count):
            sums = elapsed + np.cumsum(gaps)
            elapsed = float(sums[-1])
            yield np.minimum(sums / whole, 1.0)

    def _gaps(self, seed: int, index: int, count: int) -> Iterator[Floats]:
        lengths, pauses = _stream(seed, _GAPS, index), _stream(seed, _PAUSES, index)
        for first in range(0, count, _CHUNK):
            gaps = -np.log1p(-_uniform(lengths, min(_CHUNK, count - first)))
            if self.arrivals == "bursty":
                gaps *= np.where(_uniform(pauses, len(gaps)) < _PAUSE_SHARE, 1.0, _WITHIN_BURST)
            yield gaps


class Users(msgspec.Struct, frozen=True, tag=True):
    """Each sends a request, waits for it to end, thinks, and sends the next."""

    count: int
    think_s: float
    duration_s: float


class Locustfile(msgspec.Struct, frozen=True, tag=True):
    path: str
    users: int | None
    spawn_rate: float | None
    duration_s: float | None
    """None leaves it to the file's shape class, if it has one."""
    options: dict[str, str | list[str]] = {}


def _stream(seed: int, purpose: int, index: int) -> np.random.PCG64:
    return np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(purpose, index)))


def _uniform(stream: np.random.PCG64, count: int) -> Floats:
    """Uses raw bits, because numpy keeps those stable between versions, but not its draws."""
    return np.asarray((stream.random_raw(count) >> np.uint64(11)) * 2.0**-53, dtype=np.float64)
