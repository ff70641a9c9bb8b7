"""How long after a fault the target took to be itself again.

A request is *off* in one of two ways: its outcome is not `ok` or `blocked` (so a fallback is not
recovery), or it is slow, meaning above 1.5 × the P95 before the fault + 25 ms. For each way, the
target is back from the first moment after which no stretch that starts there is off more often
than before the fault, plus a margin. That moment is where the running sum of (off - allowed
share) peaks, the change point of a CUSUM test. So one hiccup long after does not move it.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from stagestorm.judge.ledger import Ledger
from stagestorm.judge.notes import Note, Why
from stagestorm.judge.scope import Floats, Mask, after
from stagestorm.outcomes import Outcome
from stagestorm.record.manifest import Window

_OUTCOME_MARGIN = 0.02
_SLOW_MARGIN = 0.25
_SLOW_FACTOR, _SLOW_SLACK_MS = 1.5, 25.0
_BASELINE_S = 10.0
_FEWEST_REQUESTS = 10
_HOLD_S = 1.0
DEFAULT_PATIENCE_S = 3.0


@dataclass(frozen=True)
class Recovery:
    at_least_s: float = 0.0
    """When it was last seen to be off, from the fault's end."""
    recovered: bool = False
    """It then stayed well for long enough to tell."""
    watched_s: float = 0.0
    obstacle: Note | None = None
    """Why nothing can be said, if so."""

    def state(self, patience_s: float) -> Literal["recovered", "never", "unknown"]:
        if self.recovered:
            return "recovered"
        return "never" if not self.obstacle and self.at_least_s >= patience_s else "unknown"


def recoveries(
    ledger: Ledger, among: Mask | None = None, trouble_is: Literal["well", "off"] = "off"
) -> dict[str, Recovery]:
    """Each fault's recovery, with the harness's own trouble counted as well or as off."""
    outline = ledger.outline
    among = np.ones(len(ledger.due_s), dtype=bool) if among is None else among
    well = ledger.ended_in([Outcome.OK, Outcome.BLOCKED])
    latency_ms = ledger.latency_ms - (ledger.own_delay_ms if trouble_is == "well" else 0)
    # The baseline comes only from time known to be quiet. A target still on its fallback after
    # one fault must not have that taken for its normal level at the next.
    quiet = ledger.due_s < min((fault.start_s for fault in outline.faults), default=0.0)
    quiet &= ledger.due_s >= outline.warmup_s
    found = {}
    for fault in sorted(outline.faults, key=lambda window: window.end_s):
        span = after(fault, outline)
        watched = among & (ledger.due_s >= span.start_s) & (ledger.due_s < span.end_s)
        baseline = _baseline(ledger, among & quiet & ~ledger.trouble, fault)
        if obstacle := _obstacle(ledger, fault, baseline & well, watched):
            found[fault.name] = Recovery(watched_s=span.duration_s, obstacle=obstacle)
            continue
        slow_ms = _SLOW_FACTOR * np.percentile(latency_ms[baseline & well], 95) + _SLOW_SLACK_MS
        failing = ~well & ~(ledger.trouble & (trouble_is == "well"))
        # In a closed loop, ids are not in the order in which requests were due.
        order = np.flatnonzero(watched)[np.argsort(ledger.due_s[watched], kind="stable")]
        since_s = ledger.due_s[order] - fault.end_s
        back = max(
            _back_from(since_s, failing[order], _allowed(~well[baseline], _OUTCOME_MARGIN)),
            _back_from(since_s, (well & (latency_ms > slow_ms))[order], _SLOW_MARGIN),
        )
        took_s = round(float(since_s[back - 1]), 3) if back else 0.0
        # Users who are stuck send nothing, so in a closed loop silence is no sign of health.
        stuck = among & (ledger.due_s < fault.end_s) & (ledger.ended_s > fault.end_s)
        if outline.closed_loop and back < len(since_s) and (latency_ms[stuck] > slow_ms).any():
            took_s = round(float(since_s[back]), 3)
        held = len(since_s) - back >= _FEWEST_REQUESTS and span.duration_s - took_s >= _HOLD_S
        if back == len(since_s):
            took_s = span.duration_s
        found[fault.name] = Recovery(took_s, held, span.duration_s)
        if held:
            quiet = quiet | (watched & (ledger.due_s > fault.end_s + took_s))
    return found


def _baseline(ledger: Ledger, quiet: Mask, fault: Window) -> Mask:
    """The last quiet requests before the fault, less those that any fault may have caught."""
    candidates = quiet & (ledger.due_s < fault.start_s) & ~ledger.once(_caught)
    due_s = np.sort(ledger.due_s[candidates], kind="stable")
    if len(due_s) < _FEWEST_REQUESTS:
        return candidates
    from_s = float(min(due_s[-1] - _BASELINE_S, due_s[-_FEWEST_REQUESTS]))
    return candidates & (ledger.due_s >= from_s)


def _caught(ledger: Ledger) -> Mask:
    """The requests that were in flight when a fault started."""
    starts_s = np.array([*(fault.start_s for fault in ledger.outline.faults), np.inf])
    return ledger.ended_s >= starts_s.take(np.searchsorted(starts_s, ledger.due_s, "right"))


def _obstacle(ledger: Ledger, fault: Window, well_before: Mask, watched: Mask) -> Note | None:
    for other in ledger.outline.faults:
        spells = other.spells if other.start_s < fault.end_s < other.end_s else ()
        if any(start_s < fault.end_s < end_s for start_s, end_s in spells):
            return Note(Why.OTHER_FAULT_ACTIVE, fault=other.name)
    if not watched.any():
        return Note(Why.NOTHING_AFTER)
    if np.count_nonzero(well_before) < _FEWEST_REQUESTS:
        return Note(Why.NO_BASELINE, needed=_FEWEST_REQUESTS)
    return None


def _allowed(off_before: Mask, margin: float) -> float:
    """The share that was off before, plus the margin, plus three standard errors."""
    share = float(off_before.mean())
    return min(0.99, share + margin + 3 * math.sqrt(share * (1 - share) / len(off_before)))


def _back_from(since_s: Floats, off: Mask, allowed: float) -> int:
    """The index of the first request from which the target is well and stays so."""
    # A whole second that is mostly off is a relapse, however long it had been well.
    second = since_s.astype(np.int64)
    total, failed = np.bincount(second), np.bincount(second, weights=off)
    relapses = np.flatnonzero((failed > total * (1 + allowed) / 2) & (failed >= 3))
    start = int(np.searchsorted(second, relapses[-1])) if len(relapses) else 0
    excess = np.concatenate([[0.0], np.cumsum(off[start:] - allowed)])
    return start + int(np.argmax(excess))
