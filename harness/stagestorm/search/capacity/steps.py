"""Which short trial comes next: a pure function of the trials so far.

Scouts look for the edge. Full trials then close in on it, and only they are believed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from stagestorm.search.capacity.quota import CONFIRMING_S

RESOLUTION = 1.1
"""The search ends when the rate that broke is within this factor of the one that held."""
REPEATS = 2
GIVE_UP = 9.0
"""What fails at a ninth of the load, and of all that it can serve, does not fail of load."""

_STRIDE = 3.0
_SCOUTED = 1.3
_NUDGE = 1.085
# Shares of full answers that differ by this much depend on the load.
_LOAD_MATTERS = 0.2
# Shares of a ceiling that an overloaded trial showed.
_SCOUT_AT, _TRY_AT = 0.85, 0.965

_SCOUT_S, _SCOUT_REQUESTS, _SCOUT_MAX_S = 2.5, 20, 10.0
_FULL_S, _FULL_REQUESTS, _FULL_MAX_S = 8.0, 120, 30.0
_MIN_REQUESTS = 4
_LATENCIES_IN_A_FULL_TRIAL = 8


class Result(StrEnum):
    HELD = "held"
    UNBROKEN = "unbroken"
    """Nothing broke, but it was a scout, or had too few requests for a bound on a tail."""
    TOO_SHORT = "too_short"
    """Its requests took so much of its length that no backlog could have shown."""
    BROKE = "broke"
    HARNESS = "harness"
    INCONCLUSIVE = "inconclusive"


_FOR = (Result.HELD, Result.UNBROKEN)


@dataclass(frozen=True)
class Step:
    rate_per_s: float
    duration_s: float
    scout: bool
    hold: bool = False
    rest_s: float = 0.0
    """The wait before it, for a quota that earlier trials have drawn on."""

    @property
    def takes_s(self) -> float:
        return self.rest_s + self.duration_s


@dataclass(frozen=True)
class Reading:
    """What one trial showed."""

    step: Step
    result: Result
    ceiling_per_s: float | None = None
    """The rate that the target could have kept up with, if a backlog grew or a hold broke."""
    wrong: bool = False
    """Wrong answers broke it. No number of better trials makes up for that."""
    latency_s: float = 0.0
    requests_needed: int = 0
    full_share: float = 1.0
    """Of the requests in its last minute, those that got a full answer."""
    narrow: bool = False
    """A hold met a bound as a whole but not in every part, so perhaps by luck."""

    @property
    def decisive(self) -> bool:
        """No other trial outvotes it."""
        fell = self.result not in (*_FOR, Result.TOO_SHORT)
        return self.wrong or (self.step.hold and fell)


@dataclass(frozen=True)
class Limits:
    start_per_s: float
    most_per_s: float
    base_per_s: float | None = None
    shortest_s: float = 0.0
    hold_s: float = CONFIRMING_S
    most_is_peak: bool = False
    """`most_per_s` is the plan's own peak, since a host is allowed."""


@dataclass(frozen=True)
class Level:
    """The trials at one rate."""

    rate_per_s: float
    readings: Sequence[Reading]

    def count(self, *results: Result) -> int:
        return sum(reading.result in results for reading in self.readings)

    @property
    def against(self) -> int:
        return len(self.readings) - self.count(*_FOR)

    @property
    def stands(self) -> bool:
        return self.count(*_FOR) > self.against and not any(r.decisive for r in self.readings)

    @property
    def fell_clearly(self) -> bool:
        """More than once, and with no tie over whether the limit was the target's."""
        return self.against >= REPEATS and 2 * self.count(Result.BROKE) != self.against

    @property
    def ceiling_per_s(self) -> float | None:
        return max((r.ceiling_per_s for r in self.readings if r.ceiling_per_s), default=None)


def levels(readings: Sequence[Reading]) -> list[Level]:
    told = [reading for reading in readings if reading.result is not Result.TOO_SHORT]
    rates = sorted({reading.step.rate_per_s for reading in told})
    return [Level(rate, [r for r in told if r.step.rate_per_s == rate]) for rate in rates]


def believed(readings: Sequence[Reading]) -> list[Reading]:
    """Of the scouts, only those that met a wrong answer, which cannot be a fluke of timing."""
    return [reading for reading in readings if not reading.step.scout or reading.wrong]


def bracket(readings: Sequence[Reading]) -> tuple[list[Level], Level | None]:
    """The levels that stand below the first that does not, and that one. None above it counts."""
    found = levels(readings)
    first = next((index for index, level in enumerate(found) if not level.stands), len(found))
    return found[:first], found[first] if first < len(found) else None


def next_step(readings: Sequence[Reading], limits: Limits) -> Step | None:
    """None once there is no more to learn."""
    if readings and readings[-1].result is Result.TOO_SHORT:
        last = readings[-1].step
        return sized(last.rate_per_s, last.scout, readings, limits)
    if all(reading.step.scout for reading in readings):
        if rate := _scout(readings, limits):
            return sized(rate, True, readings, limits)
        rate = _first_guess(readings)
    else:
        rate = _close_in(readings, limits)
    return sized(rate, False, readings, limits) if rate else None


def _scout(readings: Sequence[Reading], limits: Limits) -> float | None:
    below, high = bracket(readings)
    low = below[-1].rate_per_s if below else None
    if high is None:
        if low is None:
            return limits.start_per_s
        return tidy(low * _STRIDE, limits) if low < limits.most_per_s else None
    ceiling = high.ceiling_per_s
    if low is None:
        floor = _floor(readings, limits)
        if high.rate_per_s <= floor:
            return None if high.fell_clearly else high.rate_per_s
        return max(floor, tidy(ceiling * _SCOUT_AT if ceiling else high.rate_per_s / _STRIDE))
    # A ceiling below a rate that stood is a collapse under overload, and no guide to the edge.
    if ceiling and ceiling > low:
        if ceiling / low > _SCOUTED:
            return tidy(ceiling * _SCOUT_AT)
        # Many a target is slower when swamped, so its ceiling is read again from nearer.
        return tidy(ceiling * _SCOUTED) if high.rate_per_s / ceiling > _SCOUTED**2 else None
    return tidy(math.sqrt(low * high.rate_per_s)) if high.rate_per_s / low > _SCOUTED else None


def _first_guess(readings: Sequence[Reading]) -> float | None:
    below, high = bracket(readings)
    if not below:
        return None
    low, ceiling = below[-1].rate_per_s, high.ceiling_per_s if high else None
    return tidy(ceiling * _TRY_AT) if ceiling and ceiling > low * _TRY_AT else low


def _close_in(readings: Sequence[Reading], limits: Limits) -> float | None:
    below, high = bracket(believed(readings))
    if high and high.count(*_FOR) == high.against and not any(r.wrong for r in high.readings):
        return high.rate_per_s
    if not below:
        return _step_down(high, readings, limits) if high else None
    low = below[-1]
    up = tidy(low.rate_per_s * stride(len(below)), limits)
    if high is None and low.rate_per_s < limits.most_per_s:
        return up
    if high and high.rate_per_s / low.rate_per_s > RESOLUTION:
        return tidy(math.sqrt(low.rate_per_s * high.rate_per_s))
    if high and limits.base_per_s and low.rate_per_s < limits.base_per_s < high.rate_per_s:
        return limits.base_per_s
    if high and not _is_firm(high, readings):
        return high.rate_per_s
    return None if low.count(Result.HELD) and low.count(*_FOR) >= REPEATS else low.rate_per_s


def _step_down(high: Level, readings: Sequence[Reading], limits: Limits) -> float | None:
    floor = _floor(readings, limits)
    if high.rate_per_s <= floor:
        return None if _is_firm(high, readings) else high.rate_per_s
    fallen = sum(not level.stands for level in levels(believed(readings)))
    return max(floor, tidy(high.rate_per_s / stride(fallen)))


def stride(steps: int) -> float:
    """Each step in one direction is twice the last, in case the first guess was far out."""
    return min(_STRIDE, float(_NUDGE ** (2 ** min(steps - 1, 4))))


def _is_firm(high: Level, readings: Sequence[Reading]) -> bool:
    """It fell twice, or it fell behind and another trial also found the ceiling to be lower."""
    lower = sum(r.ceiling_per_s is not None and r.ceiling_per_s < high.rate_per_s for r in readings)
    twice_behind = high.against == 1 and high.ceiling_per_s is not None and lower >= REPEATS
    return high.fell_clearly or twice_behind or any(r.wrong for r in high.readings)


def _floor(readings: Sequence[Reading], limits: Limits) -> float:
    first_ceiling = next((r.ceiling_per_s for r in readings if r.ceiling_per_s), math.inf)
    shares = [reading.full_share for reading in readings if reading.result is Result.BROKE]
    load_matters = shares and max(shares) - min(shares) > _LOAD_MATTERS
    return tidy(min(limits.start_per_s, first_ceiling) / GIVE_UP ** (2 if load_matters else 1))


def tidy(rate_per_s: float, limits: Limits | None = None) -> float:
    return min(float(f"{rate_per_s:.3g}"), limits.most_per_s if limits else math.inf)


def sized(rate: float, scout: bool, readings: Sequence[Reading], limits: Limits) -> Step:
    """Every trial is made here, so none can be above the limit."""
    rate = min(rate, limits.most_per_s)
    lengths_s = [limits.shortest_s, _MIN_REQUESTS / rate]
    lengths_s += [4 * r.latency_s for r in readings if r.result is Result.TOO_SHORT]
    if scout:
        lengths_s += [_SCOUT_S, min(_SCOUT_REQUESTS / rate, _SCOUT_MAX_S)]
    else:
        lengths_s += [_FULL_S, min(_FULL_REQUESTS / rate, _FULL_MAX_S)]
        lengths_s.append(_LATENCIES_IN_A_FULL_TRIAL * (unloaded_latency_s(readings) or 0))
        # It takes many requests to show that a tail holds, and few to show that it does not.
        ceilings = [r.ceiling_per_s for r in readings if r.ceiling_per_s]
        stood = [r for r in readings if r.result in _FOR]
        again = any(r.step.rate_per_s >= rate and not r.step.scout for r in stood)
        shown = any(r.step.rate_per_s == rate and r.result is Result.HELD for r in stood)
        if stood and not shown and (again or rate < max(ceilings, default=math.inf)):
            lengths_s.append(max(r.requests_needed for r in stood) / rate)
    return Step(rate, math.ceil(max(lengths_s) * 10) / 10, scout)


def unloaded_latency_s(readings: Sequence[Reading]) -> float | None:
    return min((r.latency_s for r in readings if r.result in _FOR), default=None)
