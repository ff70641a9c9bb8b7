"""Findings about the actors' memory, their event loops, and work that outlives its request."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pandas as pd

from stagestorm.judge.ledger import Ledger
from stagestorm.judge.memory import actor_memory
from stagestorm.judge.scope import Scope, during, judged_run
from stagestorm.judge.summary import Finding
from stagestorm.record.events import ACTOR_OUT_OF_MEMORY, LOOP_BLOCKED, WORK_LEFT
from stagestorm.units import count_of, format_bytes, format_ms, format_s

_MIN_LEAK_S = 10.0
_LEAK_PARTS = 5
_MIN_LEAK_BYTES = 16e6

# A short stall or two may be a lazy import, or a cache being filled.
_MIN_STALLS, _LONG_STALL_MS = 3, 1000.0
_MAX_CULPRITS = 3

# Cancelling work takes a moment, so a shorter overrun is not reported.
_GRACE_MS = 100.0


def out_of_memory(ledger: Ledger) -> Iterator[Finding]:
    if len(at_s := ledger.events_of(ACTOR_OUT_OF_MEMORY)["at_s"]):
        first_s = float(at_s.min())
        active = [f.name for f in ledger.outline.faults if f.start_s <= first_s <= f.end_s]
        when = f", during {' and '.join(active)}" if active else ""
        yield Finding(
            "out_of_memory",
            f"An actor passed its memory limit and was ended {count_of(len(at_s), 'time')}, "
            f"first at {format_s(round(first_s, 1))}{when}.",
        )


def memory_leak(ledger: Ledger) -> Iterator[Finding]:
    """Memory that keeps growing under a level load."""
    leaks = [] if ledger.outline.remote else [x for s in _spans(ledger) for x in _leaks(ledger, s)]
    if leaks:
        yield Finding("memory_leak", max(leaks)[1])


def _spans(ledger: Ledger) -> Iterator[Scope]:
    """The run and each phase, without the warm-up and the times when a fault took memory."""
    outline = ledger.outline
    pressures = [fault for fault in outline.faults if fault.takes_memory]
    for whole in {judged_run(outline), *map(during, outline.phases)}:
        start_s = max(whole.start_s, outline.warmup_s)
        for fault in pressures:
            yield Scope(start_s, min(whole.end_s, fault.start_s))
            start_s = max(start_s, fault.end_s)
        yield Scope(start_s, whole.end_s)


def _leaks(ledger: Ledger, span: Scope) -> Iterator[tuple[float, str]]:
    """The minimum must rise steadily. Growth from warming up slows down, and garbage is freed."""
    if span.duration_s < _MIN_LEAK_S:
        return
    edges_s = np.linspace(span.start_s, span.end_s, _LEAK_PARTS + 1)[1:]
    parts = [Scope(*edges) for edges in pairwise(edges_s)]
    if not _is_level(ledger, parts[0], parts[-1]):
        return
    for name, at_s, rss_bytes in actor_memory(ledger, span):
        samples = [rss_bytes[(at_s >= part.start_s) & (at_s < part.end_s)] for part in parts]
        if not all(map(len, samples)):
            continue
        steps = np.diff([part.min() for part in samples])
        grown, over_s = float(steps.sum()), parts[-1].start_s - parts[0].start_s
        if grown >= _MIN_LEAK_BYTES and steps.min() >= 0.6 * steps.mean():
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


def event_loop_blocked(ledger: Ledger) -> Iterator[Finding]:
    """Code that blocks an actor's event loop, and so every other request in that actor."""
    stalls = ledger.recording.read("events", where={"type": [LOOP_BLOCKED]})
    stalls = stalls[stalls["at_s"] >= ledger.outline.warmup_s]
    if stalls.empty:
        return
    stalls = stalls.assign(ms=pd.to_numeric(stalls["value"].astype(object), errors="coerce"))
    culprits = stalls.groupby("subject", observed=True)["ms"].agg(["count", "max", "sum"])
    culprits = culprits[(culprits["count"] >= _MIN_STALLS) | (culprits["max"] >= _LONG_STALL_MS)]
    for culprit, held in culprits.nlargest(_MAX_CULPRITS, "sum").iterrows():
        place = _place(stalls.loc[stalls["subject"] == culprit, "data"])
        yield Finding(
            "event_loop_blocked",
            f"The event loop was blocked by {culprit} {count_of(int(held['count']), 'time')}, for "
            f"up to {format_ms(round(held['max']))} and {format_ms(round(held['sum']))} in all"
            f"{place}. Every other request in the actor waited. Move that work to a thread.",
        )


def _place(data: "pd.Series[str]") -> str:
    seen = (json.loads(text) for text in data.dropna())
    places = Counter(f"{where['file']}:{where['line']}" for where in seen if "file" in where)
    return f", mostly at {places.most_common(1)[0][0]}" if places else ""


def work_after_deadline(ledger: Ledger) -> Iterator[Finding]:
    """Work that goes on when nobody can use its result any more."""
    if len(rows := ledger.recording.read("stages", where={"left_running": [True]})):
        deadline_s = ledger.due_s[rows["request"].to_numpy()] + ledger.outline.timeout_s
        # A stage that a sibling's failure left behind may still have ended in time.
        rows = rows.assign(over_ms=(rows["at_s"] - deadline_s) * 1000 + rows["duration_ms"])
        for stage, over_ms in rows.groupby("stage", observed=True)["over_ms"]:
            yield from _overran(f"Stage {stage}", over_ms)
    for function, values in ledger.events_of(WORK_LEFT).groupby("subject", observed=True)["value"]:
        over_ms = pd.to_numeric(values.astype(object), errors="coerce")
        yield from _overran(f"Function {function}", over_ms)


def _overran(what: str, over_ms: "pd.Series[float]") -> Iterator[Finding]:
    if len(late_ms := over_ms[over_ms > _GRACE_MS]):
        yield Finding(
            "work_after_deadline",
            f"{what} went on after its request's deadline {count_of(len(late_ms), 'time')}, for "
            f"up to {format_ms(round(late_ms.max()))} more. Give it a time limit of its own.",
        )
