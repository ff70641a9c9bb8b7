"""An outage that outlives its cause."""

import math
from collections.abc import Iterator

from stagestorm.judge.findings.aftermath import aftermaths
from stagestorm.judge.findings.breaker_stuck import open_throughout
from stagestorm.judge.ledger import Ledger, Selection
from stagestorm.judge.scope import Scope, after
from stagestorm.judge.summary import Finding
from stagestorm.outcomes import FAILED
from stagestorm.units import format_number, format_s, format_share

_BEFORE_S = 5.0
_MIN_REQUESTS = 10
_WELL, _DOWN = 0.1, 0.5
"""Shares of requests that fail."""


def metastable(ledger: Ledger) -> Iterator[Finding]:
    outline = ledger.outline
    for fault, since in aftermaths(ledger):
        # A breaker that stays open explains the outage without any feedback.
        if open_throughout(since):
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
        if _failed(untouched) > _WELL or min(_failed(since), _failed(last)) < _DOWN:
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
    ledger = requests.ledger
    return requests.count(ledger.ended_in(FAILED) & ~ledger.harness_failed) / requests.count()
