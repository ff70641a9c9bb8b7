"""Findings about outages that go on after their fault has ended."""

import math
from collections.abc import Iterator

from stagestorm.judge.breakers import OpenInterval, open_intervals
from stagestorm.judge.ledger import Ledger, Selection
from stagestorm.judge.scope import Scope, after
from stagestorm.judge.summary import Finding
from stagestorm.record.events import ACTOR_REPLACED, FAULT_ENDED, SERVICE_RESTARTED
from stagestorm.record.manifest import Window
from stagestorm.units import count_of, format_number, format_s, format_share

_BEFORE_S = 5.0
_MIN_REQUESTS = 10
_HEALTHY, _DOWN = 0.1, 0.5
"""The shares of failed requests below which a target is healthy, and above which it is down."""

_MIN_WATCHED_S = 5.0
_MIN_WATCHED_REQUESTS = 20
_RESTART_EVENTS = {"actor": ACTOR_REPLACED, "service": SERVICE_RESTARTED}


def metastable(ledger: Ledger) -> Iterator[Finding]:
    """An outage that outlives its cause."""
    outline = ledger.outline
    for fault, since in _after_faults(ledger):
        # A breaker that stays open explains the outage without any feedback.
        if _open_throughout(since):
            continue
        earlier = Scope(max(0.0, fault.start_s - _BEFORE_S), fault.start_s)
        before = ledger.select(earlier)
        untouched = before.where(ledger.ended_s < fault.start_s)
        watched = since.scope
        if (next_s := after(fault, outline).end_s) < outline.duration_s:
            since = since.where(ledger.ended_s < next_s)
        last = since.where(ledger.due_s >= watched.end_s - watched.duration_s / 4)
        if min(untouched.count(), last.count()) < _MIN_REQUESTS:
            continue
        if _failed(untouched) > _HEALTHY or min(_failed(since), _failed(last)) < _DOWN:
            continue
        was_per_s = before.count() / earlier.duration_s
        per_s = ledger.select(watched).count() / watched.duration_s
        if per_s <= was_per_s * (1.1 + 3 / math.sqrt(before.count())):
            yield Finding(
                "metastable",
                f"The outage outlived its cause: {format_s(round(watched.duration_s, 1))} after "
                f"{fault.name} ended, {format_share(round(_failed(last), 2))} of requests still "
                f"failed, at {format_number(per_s, 2)}/s. Before it, "
                f"{format_share(round(_failed(untouched), 2))} did, at "
                f"{format_number(was_per_s, 2)}/s. Look for retries or a queue that keep it down.",
                fault.name,
            )


def _failed(requests: Selection) -> float:
    return requests.share(requests.ledger.failed & ~requests.ledger.harness_failed)


def breaker_stuck(ledger: Ledger) -> Iterator[Finding]:
    """A breaker that keeps a healthy dependency shut out."""
    reported: set[OpenInterval] = set()
    for fault, requests in _after_faults(ledger):
        stuck = [interval for interval in _open_throughout(requests) if interval not in reported]
        reported.update(stuck)
        for breaker in sorted({interval.breaker for interval in stuck}):
            actors = sum(interval.breaker == breaker for interval in stuck)
            yield Finding(
                "breaker_stuck",
                f"Breaker {breaker} was still open in {count_of(actors, 'actor')} "
                f"{format_s(round(requests.scope.duration_s, 1))} and "
                f"{count_of(requests.count(), 'request')} after {fault.name} ended. It waits "
                "longer than that to probe, or its probes fail.",
                fault.name,
            )


def _open_throughout(requests: Selection) -> list[OpenInterval]:
    """The breakers that stayed open. One may open late, when calls left hanging time out."""
    scope = requests.scope
    by_s = scope.start_s + min(requests.ledger.outline.timeout_s, scope.duration_s / 4)
    return [
        s
        for s in requests.ledger.once(open_intervals)
        if s.opened_s < by_s and s.ended_s > scope.end_s
    ]


def _after_faults(ledger: Ledger) -> Iterator[tuple[Window, Selection]]:
    """Each fault that was lifted and followed by enough load, with the requests sent after it."""
    outline, ended = ledger.outline, ledger.events_of(FAULT_ENDED)
    for fault in outline.faults:
        lifted_s = ended.loc[ended["subject"] == fault.name, "at_s"]
        if lifted_s.empty or any(f.start_s < fault.end_s < f.end_s for f in outline.faults):
            continue
        start_s, until_s = max(fault.end_s, float(lifted_s.max())), after(fault, outline).end_s
        if fault.kills:
            # Failures are expected until the killed process has started again.
            back_s = ledger.events_of(_RESTART_EVENTS[fault.kills])["at_s"]
            back_s = back_s[back_s.between(fault.end_s, until_s)]
            if back_s.empty:
                continue
            start_s = max(start_s, float(back_s.max()))
        sent = ledger.select(Scope(start_s, until_s)).where(~ledger.harness_failed)
        if sent.count() < _MIN_WATCHED_REQUESTS:
            continue
        # The run may have been cut short, or the load may have stopped.
        watched = Scope(start_s, float(ledger.due_s[sent.mask].max()))
        if round(watched.duration_s) >= _MIN_WATCHED_S:
            yield fault, Selection(ledger, watched, sent.mask)
