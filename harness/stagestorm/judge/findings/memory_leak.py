"""Memory that keeps growing under a level load."""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from stagestorm.judge.ledger import Ledger
from stagestorm.judge.memory import actor_memory
from stagestorm.judge.scope import Scope, during, judged_run
from stagestorm.judge.summary import Finding
from stagestorm.units import format_bytes, format_s

_MIN_S = 10.0
_PARTS = 5
_MIN_BYTES = 16e6


def memory_leak(ledger: Ledger) -> Iterator[Finding]:
    leaks = [] if ledger.outline.remote else [x for s in _spans(ledger) for x in _leaks(ledger, s)]
    if leaks:
        yield Finding("memory_leak", max(leaks)[1])


def _spans(ledger: Ledger) -> Iterator[Scope]:
    """The run and each phase, less the warm-up and the time in which we took memory ourselves."""
    outline = ledger.outline
    pressures = [fault for fault in outline.faults if fault.type == "memory_pressure"]
    for whole in {judged_run(outline), *map(during, outline.phases)}:
        start_s = max(whole.start_s, outline.warmup_s)
        for fault in pressures:
            yield Scope(start_s, min(whole.end_s, fault.start_s))
            start_s = max(start_s, fault.end_s)
        yield Scope(start_s, whole.end_s)


def _leaks(ledger: Ledger, span: Scope) -> Iterator[tuple[float, str]]:
    """The floor must rise from each part to the next: warming up slows down, and garbage goes."""
    if span.duration_s < _MIN_S:
        return
    edges_s = np.linspace(span.start_s, span.end_s, _PARTS + 1)[1:]
    parts = [Scope(*edges) for edges in pairwise(edges_s)]
    if not _is_level(ledger, parts[0], parts[-1]):
        return
    for name, at_s, rss_bytes in actor_memory(ledger, span):
        samples = [rss_bytes[(at_s >= part.start_s) & (at_s < part.end_s)] for part in parts]
        if not all(map(len, samples)):
            continue
        steps = np.diff([part.min() for part in samples])
        grown, over_s = float(steps.sum()), parts[-1].start_s - parts[0].start_s
        if grown >= _MIN_BYTES and steps.min() >= 0.6 * steps.mean():
            yield (
                grown,
                f"The memory of {name} grew steadily under a level load, by {format_bytes(grown)} "
                f"in {format_s(round(over_s, 1))}. That is {format_bytes(grown / over_s * 60)} a "
                "minute: a leak, or a cache that is not yet full.",
            )


def _is_level(ledger: Ledger, first: Scope, last: Scope) -> bool:
    """More requests, or more of them waiting, need more memory."""
    early, late = ledger.select(first), ledger.select(last)
    if not early.count() or late.count() > 1.1 * early.count() + 3 * math.sqrt(early.count()):
        return False
    in_flight = [
        float(np.nansum(ledger.latency_ms[part.mask])) / 1000 / part.scope.duration_s
        for part in (early, late)
    ]
    return in_flight[1] <= 1.5 * in_flight[0] + 10
