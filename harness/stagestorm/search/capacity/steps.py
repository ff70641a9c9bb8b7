"""Chooses the next short trial, as a pure function of the trials so far.

Scouts are very short trials that find the capacity roughly. Full trials then narrow the range, and
only they count as evidence.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

MINUTE_S = 60.0
CONFIRMING_S = 2 * MINUTE_S
"""A trial this long contains a whole minute of any clock, wherever that minute starts."""
RESOLUTION = 1.1
"""The search ends when the rate that broke is within this factor of the one that held."""
REPEATS = 2
GIVE_UP_FACTOR = 9.0
"""If a target fails at a ninth of both its base load and its throughput, load is not the cause."""

_MAX_STRIDE = 3.0
# Scouting ends once the range is within this factor.
_SCOUT_RESOLUTION = 1.3
_FIRST_STRIDE = 1.085
# If trials' shares of full answers differ by this much, the failures depend on the load.
_LOAD_MATTERS = 0.2
# The next scout and the first full trial run at these shares of a measured throughput ceiling.
_SCOUT_AT, _TRY_AT = 0.85, 0.965

_SCOUT_S, _SCOUT_REQUESTS, _SCOUT_MAX_S = 2.5, 20, 10.0
_FULL_S, _FULL_REQUESTS, _FULL_MAX_S = 8.0, 120, 30.0
_MIN_REQUESTS = 4
_LATENCIES_IN_A_FULL_TRIAL = 8


class TrialResult(StrEnum):
    HELD = "held"
    UNBROKEN = "unbroken"
    """Nothing broke, but it was a scout, or had too few requests for a bound on a tail."""
    TOO_SHORT = "too_short"
    """Its requests were so slow, relative to its length, that no backlog could have shown."""
    BROKE = "broke"
    HARNESS = "harness"
    INCONCLUSIVE = "inconclusive"


PASSING = (TrialResult.HELD, TrialResult.UNBROKEN)


@dataclass(frozen=True)
class TrialSpec:
    rate_per_s: float
    duration_s: float
    scout: bool
    hold: bool = False
    rest_s: float = 0.0
    """How long to wait first, so that a quota used by earlier trials can refill."""

    @property
    def takes_s(self) -> float:
        return self.rest_s + self.duration_s


@dataclass(frozen=True)
class Measurement:
    """The figures from one trial that steer the search."""

    spec: TrialSpec
    result: TrialResult
    ceiling_per_s: float | None = None
    """The rate that the target could have kept up with, if a backlog grew or a hold broke."""
    wrong: bool = False
    """Wrong answers broke it. Other trials at this rate cannot outvote that."""
    latency_s: float = 0.0
    requests_needed: int = 0
    full_share: float = 1.0
    """The share of the requests in its last minute that got a full answer."""
    narrow: bool = False
    """A hold met a bound as a whole but not in every part, so it may have been lucky."""

    @property
    def decisive(self) -> bool:
        """Whether this trial alone rules its rate out."""
        failed = self.result not in (*PASSING, TrialResult.TOO_SHORT)
        return self.wrong or (self.spec.hold and failed)


@dataclass(frozen=True)
class SearchLimits:
    start_per_s: float
    max_per_s: float
    base_per_s: float | None = None
    shortest_s: float = 0.0
    hold_s: float = CONFIRMING_S
    max_is_peak: bool = False
    """`max_per_s` is the plan's own peak, since a host is allowed."""


@dataclass(frozen=True)
class TrialsAtRate:
    rate_per_s: float
    history: Sequence[Measurement]

    def count(self, *results: TrialResult) -> int:
        return sum(trial.result in results for trial in self.history)

    @property
    def failures(self) -> int:
        return len(self.history) - self.count(*PASSING)

    @property
    def passed(self) -> bool:
        return self.count(*PASSING) > self.failures and not any(m.decisive for m in self.history)

    @property
    def failed_clearly(self) -> bool:
        """It failed more than once, with no tie on whether the target or the harness did."""
        return self.failures >= REPEATS and 2 * self.count(TrialResult.BROKE) != self.failures

    @property
    def had_wrong_answers(self) -> bool:
        return any(trial.wrong for trial in self.history)

    @property
    def ceiling_per_s(self) -> float | None:
        return max((m.ceiling_per_s for m in self.history if m.ceiling_per_s), default=None)


def _levels(history: Sequence[Measurement]) -> list[TrialsAtRate]:
    usable = [trial for trial in history if trial.result is not TrialResult.TOO_SHORT]
    rates = sorted({trial.spec.rate_per_s for trial in usable})
    return [TrialsAtRate(rate, [m for m in usable if m.spec.rate_per_s == rate]) for rate in rates]


def evidence(history: Sequence[Measurement]) -> list[Measurement]:
    """All but scouts. A scout with a wrong answer counts, since timing cannot cause that."""
    return [trial for trial in history if not trial.spec.scout or trial.wrong]


def bracket(history: Sequence[Measurement]) -> tuple[list[TrialsAtRate], TrialsAtRate | None]:
    """The rates that passed below the lowest that failed, and that one. Higher ones are ignored."""
    found = _levels(history)
    first = next((index for index, level in enumerate(found) if not level.passed), len(found))
    return found[:first], found[first] if first < len(found) else None


def next_short_trial(history: Sequence[Measurement], limits: SearchLimits) -> TrialSpec | None:
    """None once there is no more to learn."""
    if history and history[-1].result is TrialResult.TOO_SHORT:
        last = history[-1].spec
        return size_trial(last.rate_per_s, last.scout, history, limits)
    if all(trial.spec.scout for trial in history):
        if rate := _next_scout_rate(history, limits):
            return size_trial(rate, True, history, limits)
        rate = _first_guess(history)
    else:
        rate = _narrow_down(history, limits)
    return size_trial(rate, False, history, limits) if rate else None


def _next_scout_rate(history: Sequence[Measurement], limits: SearchLimits) -> float | None:
    below, high = bracket(history)
    low = below[-1].rate_per_s if below else None
    if high is None:
        if low is None:
            return limits.start_per_s
        return round_rate(low * _MAX_STRIDE) if low < limits.max_per_s else None
    ceiling = high.ceiling_per_s
    if low is None:
        floor = _min_rate(history, limits)
        if high.rate_per_s <= floor:
            return None if high.failed_clearly else high.rate_per_s
        lower = ceiling * _SCOUT_AT if ceiling else high.rate_per_s / _MAX_STRIDE
        return max(floor, round_rate(lower))
    # A ceiling below a rate that passed shows a collapse under overload, not the capacity.
    if ceiling and ceiling > low:
        if ceiling / low > _SCOUT_RESOLUTION:
            return round_rate(ceiling * _SCOUT_AT)
        # Many targets slow down under heavy overload, so measure the ceiling again from closer.
        is_far = high.rate_per_s / ceiling > _SCOUT_RESOLUTION**2
        return round_rate(ceiling * _SCOUT_RESOLUTION) if is_far else None
    is_wide = high.rate_per_s / low > _SCOUT_RESOLUTION
    return round_rate(math.sqrt(low * high.rate_per_s)) if is_wide else None


def _first_guess(history: Sequence[Measurement]) -> float | None:
    below, high = bracket(history)
    if not below:
        return None
    low, ceiling = below[-1].rate_per_s, high.ceiling_per_s if high else None
    return round_rate(ceiling * _TRY_AT) if ceiling and ceiling > low * _TRY_AT else low


def _narrow_down(history: Sequence[Measurement], limits: SearchLimits) -> float | None:
    below, high = bracket(evidence(history))
    if high and high.count(*PASSING) == high.failures and not high.had_wrong_answers:
        return high.rate_per_s
    if not below:
        return _step_down(high, history, limits) if high else None
    low = below[-1]
    if high is None:
        if low.rate_per_s < limits.max_per_s:
            return round_rate(low.rate_per_s * stride(len(below)))
    elif middle := rate_between(low.rate_per_s, high.rate_per_s, limits):
        return middle
    elif not _failure_is_confirmed(high, history):
        return high.rate_per_s
    is_settled = low.count(TrialResult.HELD) and low.count(*PASSING) >= REPEATS
    return None if is_settled else low.rate_per_s


def rate_between(low: float, high: float, limits: SearchLimits) -> float | None:
    """The next rate to try in this range. In a narrow range, only the base load is tried."""
    if high / low > RESOLUTION:
        return round_rate(math.sqrt(low * high))
    return limits.base_per_s if limits.base_per_s and low < limits.base_per_s < high else None


def _step_down(
    high: TrialsAtRate, history: Sequence[Measurement], limits: SearchLimits
) -> float | None:
    floor = _min_rate(history, limits)
    if high.rate_per_s <= floor:
        return None if _failure_is_confirmed(high, history) else high.rate_per_s
    failed = sum(not level.passed for level in _levels(evidence(history)))
    return max(floor, round_rate(high.rate_per_s / stride(failed)))


def stride(steps: int) -> float:
    """Each step in one direction is twice the last, in case the first guess was far out."""
    return min(_MAX_STRIDE, float(_FIRST_STRIDE ** (2 ** min(steps - 1, 4))))


def _failure_is_confirmed(high: TrialsAtRate, history: Sequence[Measurement]) -> bool:
    """It failed twice, or it built a backlog and a second trial measured a lower ceiling."""
    lower = sum(m.ceiling_per_s is not None and m.ceiling_per_s < high.rate_per_s for m in history)
    twice_behind = high.failures == 1 and high.ceiling_per_s is not None and lower >= REPEATS
    return high.failed_clearly or twice_behind or high.had_wrong_answers


def _min_rate(history: Sequence[Measurement], limits: SearchLimits) -> float:
    first_ceiling = next((m.ceiling_per_s for m in history if m.ceiling_per_s), math.inf)
    shares = [trial.full_share for trial in history if trial.result is TrialResult.BROKE]
    load_matters = shares and max(shares) - min(shares) > _LOAD_MATTERS
    factor = GIVE_UP_FACTOR ** (2 if load_matters else 1)
    return round_rate(min(limits.start_per_s, first_ceiling) / factor)


def round_rate(rate_per_s: float) -> float:
    return float(f"{rate_per_s:.3g}")


def size_trial(
    rate: float, scout: bool, history: Sequence[Measurement], limits: SearchLimits
) -> TrialSpec:
    """Chooses a trial's length. Every trial is made here, so none can exceed the maximum rate."""
    rate = min(rate, limits.max_per_s)
    lengths_s = [limits.shortest_s, _MIN_REQUESTS / rate]
    lengths_s += [4 * m.latency_s for m in history if m.result is TrialResult.TOO_SHORT]
    if scout:
        lengths_s += [_SCOUT_S, min(_SCOUT_REQUESTS / rate, _SCOUT_MAX_S)]
    else:
        lengths_s += [_FULL_S, min(_FULL_REQUESTS / rate, _FULL_MAX_S)]
        lengths_s.append(_LATENCIES_IN_A_FULL_TRIAL * (unloaded_latency_s(history) or 0))
        # It takes many requests to show that a tail holds, and few to show that it does not.
        ceilings = [m.ceiling_per_s for m in history if m.ceiling_per_s]
        passing = [m for m in history if m.result in PASSING]
        again = any(m.spec.rate_per_s >= rate and not m.spec.scout for m in passing)
        shown = any(m.spec.rate_per_s == rate and m.result is TrialResult.HELD for m in passing)
        if passing and not shown and (again or rate < max(ceilings, default=math.inf)):
            lengths_s.append(max(m.requests_needed for m in passing) / rate)
    return TrialSpec(rate, math.ceil(max(lengths_s) * 10) / 10, scout)


def unloaded_latency_s(history: Sequence[Measurement]) -> float | None:
    return min((m.latency_s for m in history if m.result in PASSING), default=None)
