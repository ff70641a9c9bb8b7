"""Which trial comes next, once holds are counted in: a pure function of the trials so far.

A hold is one long trial. Short trials propose a rate, and only a hold confirms it. If a hold
breaks, further holds find the rate, as short trials cannot see what broke it.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from stagestorm.judge.implied import MAX_SHARE
from stagestorm.search.capacity import quota
from stagestorm.search.capacity.steps import (
    GIVE_UP,
    RESOLUTION,
    Limits,
    Reading,
    Result,
    Step,
    believed,
    bracket,
    next_step,
    sized,
    stride,
    tidy,
)

PARTS = 6

# Of a pace that a broken hold showed. Random arrivals at the pace itself would overrun a quota.
_HOLD_AT = 0.95
_WITNESS_AT = 0.96
_SPENT = 0.8
_BEYOND_A_BURST = 1.15
# For a trial's start, its settling and its judging.
_SPARE_S = 10.0


def next_trial(
    readings: Sequence[Reading], limits: Limits, left_s: float = math.inf
) -> Step | None:
    """None once there is no more to learn. Short trials leave time for a hold, if there is any."""
    can_hold = quota.CONFIRMING_S <= limits.hold_s < left_s - quota.MINUTE_S
    spent_at = _spent_at(readings) if can_hold else None
    rate = spent_at or _next_hold(readings, limits)
    hold = _rested(_hold(rate, readings, limits), readings, limits) if rate else None
    if _fallen(readings) or spent_at:
        return hold
    short = next_step([reading for reading in readings if not reading.step.hold], limits)
    if short is None:
        return hold
    short = _rested(short, readings, limits)
    if hold and hold.takes_s < left_s < short.takes_s + hold.takes_s + 2 * _SPARE_S:
        return hold
    return short


def is_narrow(met: Sequence[bool]) -> bool:
    """`met` says whether each of a hold's `PARTS` met every bound on a tail or a share.

    At the very edge about half of them miss. If the last does, worse may have been on its way.
    """
    return met.count(False) > 1 or not met[-1]


def held_per_s(readings: Sequence[Reading]) -> float | None:
    """The highest rate that holds have shown. One that held narrowly needs a second witness."""
    held = _held(readings)
    return next((r.step.rate_per_s for n, r in enumerate(held) if n or not r.narrow), None)


def pace_per_s(readings: Sequence[Reading]) -> float | None:
    """The least that a broken hold kept pace with, unless a higher rate has held."""
    top = max((reading.step.rate_per_s for reading in _held(readings)), default=0.0)
    paces = (reading.ceiling_per_s for reading in _fallen(readings))
    return min((pace for pace in paces if pace and pace >= top), default=None)


def _spent_at(readings: Sequence[Reading]) -> float | None:
    """A rate that was served in full, then largely refused. Short trials cannot find that edge."""
    if not readings or any(reading.step.hold for reading in readings):
        return None
    rate, last = readings[-1].step.rate_per_s, readings[-1]
    served = any(r.step.rate_per_s >= rate and r.full_share > 1 - MAX_SHARE for r in readings)
    return rate if served and last.result is Result.BROKE and last.full_share < _SPENT else None


def _fallen(readings: Sequence[Reading]) -> list[Reading]:
    """The lowest first."""
    fallen = (reading for reading in readings if reading.step.hold and reading.decisive)
    return sorted(fallen, key=lambda reading: reading.step.rate_per_s)


def _held(readings: Sequence[Reading]) -> list[Reading]:
    """The holds below every rate that fell, the highest first."""
    high = bracket(believed(readings))[1]
    held = (r for r in readings if r.step.hold and r.result is Result.HELD)
    below = (r for r in held if high is None or r.step.rate_per_s < high.rate_per_s)
    return sorted(below, key=lambda reading: (-reading.step.rate_per_s, reading.narrow))


def _next_hold(readings: Sequence[Reading], limits: Limits) -> float | None:
    if readings and readings[-1].step.hold:
        last = readings[-1]
        if last.result in (Result.UNBROKEN, Result.TOO_SHORT):
            return last.step.rate_per_s
    below, high = bracket(believed(readings))
    held, fallen = _held(readings), _fallen(readings)
    if held and held[0].narrow:
        rate = held[0].step.rate_per_s
        # Where nothing has broken, it may not be load that sets the tail.
        witness = _not_past_base(rate * _WITNESS_AT, rate, limits) if high else rate
        if (held_per_s(readings) or 0) < witness:
            return witness
    if not fallen:
        is_new = below and not (held and held[0].step.rate_per_s >= below[-1].rate_per_s)
        return below[-1].rate_per_s if is_new else None
    top, pace = fallen[0].step.rate_per_s, pace_per_s(readings)
    if held:
        return _step_up(held[0].step.rate_per_s, top, pace, limits)
    rate = min(top / stride(len(fallen)), _HOLD_AT * (pace or math.inf))
    if rate < min(fallen[-1].step.rate_per_s, fallen[-1].ceiling_per_s or math.inf) / GIVE_UP:
        return None
    return _not_past_base(rate, min(math.nextafter(top, 0), pace or top), limits)


def _step_up(low: float, top: float, pace: float | None, limits: Limits) -> float | None:
    high = min(top, pace or top)
    if high / low > RESOLUTION:
        return tidy(math.sqrt(low * high))
    if limits.base_per_s and low < limits.base_per_s < high:
        return limits.base_per_s
    # The pace may be that of a collapse and not of a quota. A hold just above it would not tell,
    # since a burst allowance could carry it through.
    beyond = tidy(high * quota.burst_factor(max(limits.hold_s, quota.MINUTE_S)) * _BEYOND_A_BURST)
    return beyond if top / beyond > RESOLUTION else None


def _not_past_base(rate: float, up_to: float, limits: Limits) -> float:
    """The verdict turns on the base load, so a step down stops there."""
    base = limits.base_per_s
    return base if base and rate < base <= up_to else tidy(rate)


def _hold(rate: float, readings: Sequence[Reading], limits: Limits) -> Step:
    needed = max(reading.requests_needed for reading in readings)
    full = sized(rate, False, readings, limits)
    lengths_s = [limits.hold_s, needed / full.rate_per_s, full.duration_s]
    return replace(full, duration_s=math.ceil(max(lengths_s) * 10) / 10, hold=True)


def _rested(step: Step, readings: Sequence[Reading], limits: Limits) -> Step:
    """A quota kept outside the run is spent by earlier trials too. Any refusal may be its sign."""
    if all(reading.full_share > 1 - MAX_SHARE for reading in readings):
        return step
    sent = [
        stretch
        for earlier in (reading.step for reading in readings)
        for stretch in ((0.0, earlier.rest_s), (earlier.rate_per_s, earlier.duration_s))
    ]
    wait_s = quota.rest_s(sent, step.rate_per_s, step.duration_s)
    return replace(step, rest_s=min(wait_s, limits.hold_s))
