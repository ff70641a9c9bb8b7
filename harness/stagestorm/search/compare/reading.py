"""Reads the runs within a budget of time, and compares as many as it got through."""

import signal
import time
from collections.abc import Callable, Sequence
from itertools import zip_longest
from pathlib import Path

from stagestorm.engine.interrupt import Interrupt
from stagestorm.record.reader import Recording
from stagestorm.report.html.bins import Bins
from stagestorm.search.compare.comparison import Comparison, compare
from stagestorm.search.compare.digest import Digest, digest
from stagestorm.search.compare.traces import Traces
from stagestorm.units import count_of, format_s

# With several lines on a chart, each must be smoother than a report's.
_MAX_REQUESTS_BINNED, _THINNING = 6_000, 2


class _Stopped(Exception):
    pass


def compare_recordings(
    a: Sequence[Recording],
    b: Sequence[Recording],
    tolerance: float,
    budget_s: float,
    interrupt: Interrupt,
    say: Callable[[str], None],
    charted: bool = False,
) -> tuple[Comparison, dict[Path, Traces]]:
    deadline = time.monotonic() + budget_s

    def pause() -> None:
        if interrupt.number:
            raise _Stopped(f"Interrupted by {signal.Signals(interrupt.number).name}")
        if time.monotonic() > deadline:
            raise _Stopped(f"The --budget of {format_s(budget_s)} ran out")

    outlines = [run.manifest.plan for run in (*a, *b)]
    requests = min(_MAX_REQUESTS_BINNED, *(o.scheduled // _THINNING for o in outlines))
    edges_s = Bins.fitting(max(o.duration_s for o in outlines), requests).edges_s
    # In turns, so that whenever it stops there is something of each side.
    turns = [(side, run) for pair in zip_longest(a, b) for side, run in enumerate(pair) if run]
    read: tuple[list[Digest], list[Digest]] = [], []
    traces, unfinished = {run.folder: Traces(edges_s) for _, run in turns}, None
    for done, (side, run) in enumerate(turns):
        try:
            pause()
            size = count_of(run.manifest.plan.scheduled, "request")
            say(f"Reading {done + 1} of {len(turns)}: {run.folder}, {size}")
            read[side].append(digest(run, traces[run.folder] if charted else None, pause))
        except _Stopped as why:
            unfinished = f"{why} with {done} of {len(turns)} runs read."
            break
    return compare(*read, tolerance, unfinished, interrupt.number if unfinished else None), traces
