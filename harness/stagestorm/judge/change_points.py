"""When a series of requests, each *off* or not, stopped being off too often.

That is the first moment after which no stretch that starts there is off more often than allowed.
It is where the running sum of (off - allowed share) peaks, the change point of a CUSUM test. So one
hiccup long after does not move it. `since_s` has the requests' times, in order.
"""

import math

import numpy as np
from numpy.typing import NDArray

from stagestorm.judge.scope import Floats, Mask

HOLD_S = 1.0
_STEP_REQUESTS, _MIN_STEPS, _STEPS_ALLOWED = 20, 4, 0.4
# A target that was still off looks this well by chance once in a thousand times: e to the -7.
_MISSED, _MIN_SHARE = 7, 0.05


def back_from(
    since_s: Floats, off: Mask, usual: float, allowed: float, relapse_s: float = 1.0
) -> int:
    """The index of the first request from which the target is well and stays so.

    `usual` is the share that is off anyway. A stretch that it explains by chance is no outage.
    """
    # A step of `relapse_s` that is mostly off is a relapse, however long it had been well.
    # What is left over at the end goes with the step before it.
    step = (np.clip(since_s, 0, max(0.0, since_s[-1] - relapse_s / 2)) // relapse_s).astype(
        np.int64
    )
    total, failed = np.bincount(step), np.bincount(step, weights=off)
    relapses = np.flatnonzero((failed > total * (1 + allowed) / 2) & (failed >= 3))
    start = int(np.searchsorted(step, relapses[-1])) if len(relapses) else 0
    length = _peak(off[start:] - allowed)
    return start + length if start or _beyond_chance(off[:length], usual, allowed) else 0


def lingers_until(since_s: Floats, off: Mask, usual: float, allowed: float) -> int:
    """The same for steps of about a second and at least 20 requests, of which most must be well.

    A stall puts many requests off for a moment, and this passes it over. What lingers puts fewer
    off, in most steps.
    """
    steps = max(1, min(len(off) // _STEP_REQUESTS, max(_MIN_STEPS, round(float(since_s[-1])))))
    step = np.arange(len(off)) * steps // len(off)
    total, count = np.bincount(step), np.bincount(step, weights=off)
    back = _peak(((count > allowed * total) & (count >= 2)) - _STEPS_ALLOWED)
    length = int(np.flatnonzero(off & (step < back)).max(initial=-1)) + 1
    return length if _beyond_chance(off[:length], usual, allowed) else 0


def has_settled(off: Mask, back: int) -> bool:
    """Whether the good stretch from `back` on is too long to be luck."""
    since = len(off) - back
    if since >= 3 * back:
        return True
    share = np.count_nonzero(off[:back]) / (back + 1)
    unexplained = since - np.count_nonzero(off[back:]) / share
    return bool(-math.log1p(-share) * unexplained >= _MISSED)


def first_clear_s(since_s: Floats, off: Mask, share_before: float) -> float:
    """When the first second or more with no request off began, that is too long to be luck.

    `share_before` is how many were off just before the series.
    """
    ends = np.concatenate([np.flatnonzero(off), [len(off)]])
    starts = np.concatenate([[0], ends[:-1] + 1])
    share = np.where(starts > 0, np.arange(len(starts)) / np.maximum(starts, 1), share_before or 1)
    at_s = np.concatenate([since_s, since_s[-1:]])
    unlikely = (ends - starts) * np.maximum(share, _MIN_SHARE) >= _MISSED
    clear = unlikely & (at_s[ends] - at_s[starts] >= HOLD_S)
    return float(at_s[starts[clear][0]]) if clear.any() else math.inf


def _beyond_chance(off: Mask, usual: float, allowed: float) -> bool:
    count = len(off)
    return bool(off.sum() > count * allowed + 3 * math.sqrt(count * usual * (1 - usual)))


def _peak(excess: NDArray[np.floating]) -> int:
    return int(np.argmax(np.concatenate([[0.0], np.cumsum(excess)])))
