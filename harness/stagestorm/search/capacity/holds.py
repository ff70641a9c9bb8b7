"""Chooses the next trial, holds included, as a pure function of the trials so far.

A hold is one long trial. Short trials propose a rate, and only a hold confirms it. If a hold
breaks, further holds find the rate, because short trials cannot see what broke it: often a quota
by the minute.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stagestorm.judge.implied import MAX_SHARE
from stagestorm.record.tables import Floats, Mask
from stagestorm.search.capacity.steps import (
    CONFIRMING_S,
    GIVE_UP_FACTOR,
    MINUTE_S,
    RESOLUTION,
    Measurement,
    SearchLimits,
    TrialResult,
    TrialSpec,
    bracket,
    evidence,
    next_short_trial,
    rate_between,
    round_rate,
    size_trial,
    stride,
)

PARTS = 6
"""A hold is also judged in this many equal parts."""

# A share of the throughput in a broken hold. Random arrivals at 100% would overrun a quota.
_HOLD_AT = 0.95
# A narrow hold is repeated at this share of its rate.
_REPEAT_AT = 0.96
# With a smaller share of full answers than this, a trial may have used up a quota.
_QUOTA_SPENT_SHARE = 0.8
_ABOVE_BURST = 1.15
# The time for a trial to start, settle and be judged.
_OVERHEAD_S = 10.0

# A gap of this many times the mean shows that answers come in bursts. Few answers cannot.
_PAUSE = 15
_MIN_ANSWERS = 4 * _PAUSE


def next_trial(
    history: Sequence[Measurement], limits: SearchLimits, left_s: float = math.inf
) -> TrialSpec | None:
    """None once there is no more to learn. Short trials leave time for a hold, if there is any."""
    can_hold = CONFIRMING_S <= limits.hold_s < left_s - MINUTE_S
    spent_at = _quota_spent_at(history) if can_hold else None
    rate = spent_at or _next_hold(history, limits)
    hold = _with_rest(_hold_at(rate, history, limits), history, limits) if rate else None
    if _failed_holds(history) or spent_at:
        return hold
    short = next_short_trial([trial for trial in history if not trial.spec.hold], limits)
    if short is None:
        return hold
    short = _with_rest(short, history, limits)
    if hold and hold.takes_s < left_s < short.takes_s + hold.takes_s + 2 * _OVERHEAD_S:
        return hold
    return short


def is_narrow(met: Sequence[bool]) -> bool:
    """`met` says whether each of a hold's `PARTS` met every bound on a tail or a share.

    At exactly the capacity about half of them miss. If the last does, it may be getting worse.
    """
    return met.count(False) > 1 or not met[-1]


def held_per_s(history: Sequence[Measurement]) -> float | None:
    """The highest rate that holds have shown. A narrow hold needs a second one to agree."""
    held = _passed_holds(history)
    return next((m.spec.rate_per_s for n, m in enumerate(held) if n or not m.narrow), None)


def pace_per_s(history: Sequence[Measurement]) -> float | None:
    """The lowest throughput measured in a broken hold, unless a higher rate has held."""
    top = max((trial.spec.rate_per_s for trial in _passed_holds(history)), default=0.0)
    paces = (trial.ceiling_per_s for trial in _failed_holds(history))
    return min((pace for pace in paces if pace and pace >= top), default=None)


def _quota_spent_at(history: Sequence[Measurement]) -> float | None:
    """A rate that was served in full, then largely refused. Only holds can measure a quota."""
    if not history or any(trial.spec.hold for trial in history):
        return None
    rate, last = history[-1].spec.rate_per_s, history[-1]
    served = any(m.spec.rate_per_s >= rate and m.full_share > 1 - MAX_SHARE for m in history)
    refused = last.result is TrialResult.BROKE and last.full_share < _QUOTA_SPENT_SHARE
    return rate if served and refused else None


def _failed_holds(history: Sequence[Measurement]) -> list[Measurement]:
    """The holds that failed, lowest rate first."""
    failed = (trial for trial in history if trial.spec.hold and trial.decisive)
    return sorted(failed, key=lambda trial: trial.spec.rate_per_s)


def _passed_holds(history: Sequence[Measurement]) -> list[Measurement]:
    """The holds below every rate that failed, highest first."""
    high = bracket(evidence(history))[1]
    held = (m for m in history if m.spec.hold and m.result is TrialResult.HELD)
    below = (m for m in held if high is None or m.spec.rate_per_s < high.rate_per_s)
    return sorted(below, key=lambda trial: (-trial.spec.rate_per_s, trial.narrow))


def _next_hold(history: Sequence[Measurement], limits: SearchLimits) -> float | None:
    last = history[-1] if history else None
    if last and last.spec.hold and last.result in (TrialResult.UNBROKEN, TrialResult.TOO_SHORT):
        return last.spec.rate_per_s
    below, high = bracket(evidence(history))
    held, failed = _passed_holds(history), _failed_holds(history)
    if held and held[0].narrow:
        rate = held[0].spec.rate_per_s
        # If no rate has broken, the tail may not depend on load, so repeat the same rate.
        repeat_at = _not_past_base(rate * _REPEAT_AT, rate, limits) if high else rate
        if (held_per_s(history) or 0) < repeat_at:
            return repeat_at
    if not failed:
        is_new = below and not (held and held[0].spec.rate_per_s >= below[-1].rate_per_s)
        return below[-1].rate_per_s if is_new else None
    top, pace = failed[0].spec.rate_per_s, pace_per_s(history)
    if held:
        return _step_up(held[0].spec.rate_per_s, top, pace, limits)
    rate = min(top / stride(len(failed)), _HOLD_AT * (pace or math.inf))
    highest = failed[-1]
    if rate < min(highest.spec.rate_per_s, highest.ceiling_per_s or math.inf) / GIVE_UP_FACTOR:
        return None
    return _not_past_base(rate, min(math.nextafter(top, 0), pace or top), limits)


def _step_up(low: float, top: float, pace: float | None, limits: SearchLimits) -> float | None:
    high = min(top, pace or top)
    if middle := rate_between(low, high, limits):
        return middle
    # The pace may be that of a collapse and not of a quota. A hold just above it would not tell,
    # since a burst allowance could carry it through.
    beyond = round_rate(high * burst_factor(max(limits.hold_s, MINUTE_S)) * _ABOVE_BURST)
    return beyond if top / beyond > RESOLUTION else None


def _not_past_base(rate: float, up_to: float, limits: SearchLimits) -> float:
    """The verdict depends on the base load, so a step down stops there."""
    base = limits.base_per_s
    return base if base and rate < base <= up_to else round_rate(rate)


def _hold_at(rate: float, history: Sequence[Measurement], limits: SearchLimits) -> TrialSpec:
    needed = max(trial.requests_needed for trial in history)
    full = size_trial(rate, False, history, limits)
    lengths_s = [limits.hold_s, needed / full.rate_per_s, full.duration_s]
    return replace(full, duration_s=math.ceil(max(lengths_s) * 10) / 10, hold=True)


def _with_rest(spec: TrialSpec, history: Sequence[Measurement], limits: SearchLimits) -> TrialSpec:
    """Adds a wait if any trial had refusals, as earlier trials also spend an outside quota."""
    if all(trial.full_share > 1 - MAX_SHARE for trial in history):
        return spec
    sent = [
        interval
        for earlier in (trial.spec for trial in history)
        for interval in ((0.0, earlier.rest_s), (earlier.rate_per_s, earlier.duration_s))
    ]
    wait_s = rest_s(sent, spec.rate_per_s, spec.duration_s)
    return replace(spec, rest_s=min(wait_s, limits.hold_s))


def burst_factor(hold_s: float) -> float:
    """The multiple of its refill rate that a full one-minute bucket can serve for a whole hold."""
    return 1 + MINUTE_S / hold_s


def sustained_per_s(
    due_s: Floats, ended_s: Floats, full: Mask, end_s: float, ceiling_per_s: float | None
) -> float:
    """Full answers a second in a broken trial, after it had used up any burst allowance.

    A window serves in bursts, so only a whole minute shows its pace. A bucket serves evenly once
    it is empty, which may be less than a minute before the end. `due_s` is in order, `end_s` is
    when the load stopped, and `ceiling_per_s` is that of a backlog, if one grew.
    """
    answers_s = np.sort(ended_s[full & (ended_s <= end_s)])
    last_minute_per_s = int(np.count_nonzero(answers_s > end_s - MINUTE_S)) / MINUTE_S
    # The change point of a CUSUM, so that a stray failure early on is not taken for the start.
    spent_s = float(due_s[np.argmax(np.cumsum(full - (1 + full.mean()) / 2))])
    since_s = max(end_s - MINUTE_S, float(due_s[0]) if full.all() else spent_s)
    gaps_s = np.diff([since_s, *answers_s[answers_s > since_s], end_s])
    if len(gaps_s) <= _MIN_ANSWERS or gaps_s.max() > _PAUSE * gaps_s.mean():
        return last_minute_per_s
    return min(ceiling_per_s or math.inf, 1 / float(gaps_s.mean()))


def rest_s(sent: Sequence[tuple[float, float]], rate_per_s: float, duration_s: float) -> int:
    """The wait after which no minute of a trial holds more requests than its own rate would send.

    `sent` is the rate and the length of each trial and wait so far, the latest last.
    """
    rates, lengths_s = np.array([*sent, (0.0, 0.0)])[::-1].T
    ago_s, since = np.cumsum(lengths_s), np.cumsum(rates * lengths_s)
    # Of each minute that ends within the trial, this much lies before it.
    before_s = np.arange(MINUTE_S, max(0.0, MINUTE_S - duration_s) - 0.5, -1.0)
    return next(
        wait_s
        for wait_s in range(int(MINUTE_S) + 1)
        if (np.interp(before_s - wait_s, ago_s, since) <= rate_per_s * before_s + 1e-6).all()
    )
