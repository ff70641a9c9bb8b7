"""What a quota by the minute does to trials: the pace that it allows, and the wait between them."""

import math
from collections.abc import Sequence

import numpy as np

from stagestorm.judge.scope import Floats, Mask

MINUTE_S = 60.0
CONFIRMING_S = 2 * MINUTE_S
"""A trial this long holds a whole minute of any clock, wherever that minute starts."""

# Answers that come evenly have no gap of this many times their mean gap. Among few, none could.
_PAUSE = 15
_MIN_ANSWERS = 4 * _PAUSE


def burst_factor(hold_s: float) -> float:
    """How far above its refill rate a full bucket of one minute's quota lasts out a hold."""
    return 1 + MINUTE_S / hold_s


def sustained_per_s(
    due_s: Floats, ended_s: Floats, full: Mask, end_s: float, ceiling_per_s: float | None
) -> float:
    """Full answers a second once a trial that broke had spent any allowance.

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

    `sent` is the rate and the length of each stretch so far, the latest last.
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
