"""The HTTP calls that reached each dependency. A call belongs to the window it arrived in."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagestorm.judge.ledger import Ledger, Selection
from stagestorm.judge.measure import Measure, Note, Unmeasured, Why
from stagestorm.judge.scope import Scope
from stagestorm.outcomes import FAILED, Outcome
from stagestorm.record.manifest import Outline, Window
from stagestorm.record.tables import Floats, Mask

Statuses = NDArray[np.int16]
"""The HTTP status of each call, or 0 where the client hung up first."""

NO_REPLY = "none"
# If the harness failed more than this share of the requests, amplification has no upper limit.
_MAX_HARNESS_FAILED = 0.1


@dataclass(frozen=True)
class CallSummary:
    calls: int
    amplification: float | None
    statuses: dict[str, int]
    at_least: bool
    """A TCP fault may have kept more calls from being counted."""


def calls_in(ledger: Ledger, scope: Scope, dependency: str | None = None) -> Statuses:
    span_s = call_span_s(ledger, scope)
    found = [
        status[slice(*np.searchsorted(at_s, span_s))]
        for name, (at_s, status) in ledger.once(by_dependency).items()
        if dependency in (None, name)
    ]
    return np.concatenate([np.zeros(0, np.int16), *found])


def call_span_s(ledger: Ledger, scope: Scope) -> tuple[float, float]:
    """Calls made while the last requests drain belong to the windows that end with the run."""
    # An excerpt of a running test already holds only the calls and requests that ended within it.
    if not ledger.recording.manifest.complete:
        return -math.inf, math.inf
    return scope.start_s, math.inf if scope.end_s >= ledger.outline.duration_s else scope.end_s


def by_dependency(ledger: Ledger) -> dict[str, tuple[Floats, Statuses]]:
    """Each dependency's arrival times and statuses, in order of arrival."""
    found = {}
    for name, count in ledger.recording.counts("calls", "dependency").items():
        at_s, status, first = np.empty(count), np.empty(count, np.int16), 0
        for part in ledger.recording.parts("calls", ["at_s", "status"], {"dependency": [name]}):
            at_s[first : first + len(part)] = part["at_s"].to_numpy()
            status[first : first + len(part)] = part["status"].fill_null(0).to_numpy()
            first += len(part)
        status = status[np.argsort(at_s, kind="stable")]
        at_s.sort()
        found[name] = at_s, status
    return found


def has_status(status: NDArray[Any], pattern: str) -> Mask:
    """`pattern` is like `429` or `5xx`."""
    lowest, highest = (int(pattern.replace("x", digit)) for digit in "09")
    return (lowest <= status) & (status <= highest)


def hiding_fault(outline: Outline, scope: Scope, dependency: str | None) -> Window | None:
    """Calls are counted behind the TCP proxy, so a fault that breaks connections hides some."""
    faults = _connection_faults(outline, scope, dependency)
    return next((fault for fault in faults if fault.connections == "broken"), None)


def _connection_faults(outline: Outline, scope: Scope, dependency: str | None) -> list[Window]:
    return [
        fault
        for fault in outline.faults
        if fault.connections and dependency in (None, fault.aim)
        if fault.start_s < scope.end_s and scope.start_s < fault.end_s
    ]


def amplification(requests: Selection, dependency: str | None = None) -> Measure:
    ledger, counted = requests.ledger, requests.ledger.outline.counted
    if dependency is None and len(counted) > 1:
        raise Unmeasured(Why.WHICH_DEPENDENCY, choices=", ".join(counted))
    _require_calls(ledger, dependency)
    dependency = dependency or counted[0]
    calls, total = len(calls_in(ledger, requests.scope, dependency)), requests.count()
    seen, excluded = calls / total, requests.count(ledger.harness_failed)
    if fault := hiding_fault(ledger.outline, requests.scope, dependency):
        why = Note(Why.CALLS_HIDDEN, fault=fault.name)
        return Measure(seen, seen, math.inf, total, at_least=True, note=why, if_undecided=why)
    if excluded > _MAX_HARNESS_FAILED * total:
        return Measure(seen, seen, math.inf, total)
    if slowing := _connection_faults(ledger.outline, requests.scope, dependency):
        most = _max_calls_if_slowed(requests, dependency) / (total - excluded)
        why = Note(Why.CALLS_HELD, fault=slowing[0].name)
        return Measure(seen, seen, most, total, if_undecided=why)
    return Measure(seen, seen, calls / (total - excluded), total)


def _max_calls_if_slowed(requests: Selection, dependency: str) -> float:
    """A served request had made all its calls by its end. A failed one may have calls held back."""
    ledger, scope = requests.ledger, requests.scope
    # Lifting a slowing fault releases all the calls that it held.
    if all(
        f.end_s + 1 < scope.end_s for f in _connection_faults(ledger.outline, scope, dependency)
    ):
        return len(calls_in(ledger, scope, dependency))
    if requests.count(ledger.ended_in([Outcome.DEGRADED, *FAILED]) & ~ledger.harness_failed):
        return math.inf
    until_s = float(ledger.ended_s[requests.mask & ledger.answered].max(initial=scope.end_s))
    return len(calls_in(ledger, Scope(scope.start_s, until_s), dependency))


def call_statuses(
    requests: Selection, dependency: str | None, pattern: str, as_share: bool
) -> Measure:
    """`pattern` is like `429` or `5xx`. A share is of the calls, as a request may make many."""
    ledger = requests.ledger
    if requests.scope.cases is not None:
        raise Unmeasured(Why.CALLS_BY_TAG)
    _require_calls(ledger, dependency)
    status = calls_in(ledger, requests.scope, dependency)
    if not status.any():
        raise Unmeasured(Why.NO_CALL_STATUS)
    seen, calls = int(np.count_nonzero(has_status(status, pattern))), len(status)
    # A request that the harness failed would have made its calls, with any status.
    excluded = requests.count(ledger.harness_failed)
    unknown = math.ceil(excluded * max(1.0, calls / max(1, requests.count() - excluded)))
    if not as_share:
        return Measure(seen, seen, seen + unknown, calls)
    low, high = seen / (calls + unknown), (seen + unknown) / (calls + unknown)
    if fault := hiding_fault(ledger.outline, requests.scope, dependency):
        why = Note(Why.CALLS_HIDDEN, fault=fault.name)
        return Measure(seen / calls, 0.0, high, calls, if_undecided=why)
    return Measure(seen / calls, low, high, calls)


def summarise_calls(requests: Selection, judged: Selection) -> dict[str, CallSummary]:
    """Counts are of `requests`, and amplification is of `judged`."""
    ledger, total, found = requests.ledger, judged.count(), {}
    for dependency in ledger.outline.counted:
        status = calls_in(ledger, requests.scope, dependency)
        hung_up, *counts = np.bincount(status, minlength=1).tolist()
        statuses = {str(code): count for code, count in enumerate(counts, 1) if count}
        if hung_up:
            statuses[NO_REPLY] = hung_up
        hidden = hiding_fault(ledger.outline, requests.scope, dependency) is not None
        per_request = len(calls_in(ledger, judged.scope, dependency)) / total if total else None
        found[dependency] = CallSummary(len(status), per_request, statuses, hidden)
    return found


def _require_calls(ledger: Ledger, dependency: str | None) -> None:
    counted = ledger.outline.counted
    if not counted or dependency not in (None, *counted):
        raise Unmeasured(Why.CALLS_NOT_COUNTED, dependency=dependency or "the dependencies")
    if not len(calls_in(ledger, Scope(0.0, math.inf), dependency)):
        raise Unmeasured(Why.NO_CALLS, dependency=dependency or "a dependency")
