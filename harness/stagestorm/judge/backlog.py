"""Tells a queue that would grow without end from one that comes and goes.

A short trial above capacity passes any loose bound, because its queue has had no time to grow. The
slope of latency does not tell either: just below capacity, random arrivals build long queues too.
The difference shows when the most requests are in flight. Then a target that can keep up finishes
requests faster than they are offered, and one that cannot finishes them at its ceiling.
"""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stagestorm.record.tables import Floats, Mask

_MIN_REQUESTS = 12
_BUSIEST_SHARE = 0.5
_SLOWER = 1.5
_INSTANT_S = 0.005
# Latency must have risen by this share of the time that passed, and by this many standard errors.
_MIN_RISE = 0.015
_MIN_Z = 2.5


def ceiling_per_s(
    sent_s: Floats,
    ended_s: Floats,
    finished: Mask,
    offered_per_s: float,
    until_s: float = math.inf,
    cycle_s: float = 0.0,
) -> float | None:
    """The rate that the target could have kept up with, or None if it kept up.

    `ended_s` is NaN for a request that never ended, and `finished` also leaves out timeouts.
    Anything after `until_s` is ignored. `cycle_s` is the period of a fault that flaps.
    """
    latency_s = ended_s - sent_s
    for among in _slower_subsets(sent_s, latency_s):
        ended = among & ~np.isnan(ended_s)
        if _slowed(sent_s[ended], latency_s[ended], cycle_s):
            pace_per_s = _pace_when_busiest(sent_s[among], ended_s[among], finished[among], until_s)
            share = float(among[sent_s >= sent_s[among].min()].mean())
            if pace_per_s < share * offered_per_s:
                return pace_per_s / share
    return None


def _slower_subsets(sent_s: Floats, latency_s: Floats) -> Iterator[Mask]:
    """Yields all requests, and then ever smaller sets of the slowest ones.

    A queue on a route that one request in ten takes does not move the median of them all.
    """
    ended = ~np.isnan(latency_s)
    if np.count_nonzero(ended) < _MIN_REQUESTS:
        return
    yield np.ones(len(sent_s), bool)
    eighth = np.digitize(sent_s, np.linspace(sent_s[ended].min(), sent_s[ended].max(), 9)[:-1])
    min_s = _SLOWER * max(_INSTANT_S, float(np.median(latency_s[ended & (eighth > 6)])))
    while True:
        slow = latency_s > min_s
        # A slow route has requests throughout the second half. One passing queue does not.
        if np.count_nonzero(slow) < _MIN_REQUESTS or not np.isin([5, 6, 7, 8], eighth[slow]).all():
            return
        yield slow | ~ended
        min_s *= 2


def _slowed(sent_s: Floats, latency_s: Floats, cycle_s: float) -> bool:
    """Compares the last quarter with the fastest early part, since a cold start may be slow."""
    if cycle_s:  # Only whole cycles have the same share of the fault.
        early = latency_s[sent_s < sent_s.min() + cycle_s]
        late = latency_s[sent_s > sent_s.max() - cycle_s]
    else:
        in_order = latency_s[np.argsort(sent_s, kind="stable")]
        stretches = np.array_split(in_order, 8 if len(in_order) >= 64 else 4)
        early = min(stretches[: len(stretches) // 2], key=lambda part: float(np.median(part)))
        late = in_order[-(len(in_order) // 4) :]
    if np.median(late) - np.median(early) <= _MIN_RISE * np.ptp(sent_s):
        return False
    # Mann and Whitney's U: the share of pairs in which the late request was the slower.
    slower = float(np.searchsorted(np.sort(early), late).mean()) / len(early)
    error = math.sqrt((len(early) + len(late) + 1) / (12 * len(early) * len(late)))
    return slower >= min(1.0, 0.5 + _MIN_Z * error)


def _pace_when_busiest(sent_s: Floats, ended_s: Floats, finished: Mask, until_s: float) -> float:
    ended = ~np.isnan(ended_s)
    times_s = np.concatenate([sent_s, ended_s[ended]])
    changes = np.concatenate([np.ones(len(sent_s)), -np.ones(np.count_nonzero(ended))])
    done = np.concatenate([np.zeros(len(sent_s), bool), finished[ended]])
    order = np.argsort(times_s, kind="stable")
    order = order[times_s[order] <= until_s]
    # For each gap between events: the requests in flight, its length, and the event that ended it.
    in_flight, lasted_s = np.cumsum(changes[order])[:-1], np.diff(times_s[order])
    by_depth = np.argsort(-in_flight, kind="stable")
    reach = np.searchsorted(np.cumsum(lasted_s[by_depth]), _BUSIEST_SHARE * lasted_s.sum())
    busiest = in_flight >= in_flight[by_depth[reach]]
    counted = done[order][1:] & busiest
    plain_per_s = float(counted.sum() / lasted_s[busiest].sum())
    fitted_per_s = _fitted_pace(times_s[order][1:][counted], np.cumsum(~busiest)[counted])
    # A stall at either end of a busy period shows only in the plain count.
    return min(plain_per_s, fitted_per_s)


def _fitted_pace(done_s: Floats, period: NDArray[np.integer]) -> float:
    """The slope of the number of finished requests against time, within the busy periods.

    A plain count is too high, because each period begins with its first request partly served.
    """
    points = pd.DataFrame({"at_s": done_s, "count": np.arange(len(done_s), dtype=float)})
    centred = points - points.groupby(period).transform("mean")
    across_s = float((centred["count"] * centred["at_s"]).sum())
    return float((centred["count"] ** 2).sum()) / across_s if across_s > 0 else math.inf
