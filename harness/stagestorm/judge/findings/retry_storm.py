"""Retries that multiply the load on something that is already in trouble."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from stagestorm.judge.calls import call_span_s, calls_in
from stagestorm.judge.findings.bodies import count_bodies, new_bodies_keep_coming, served_once
from stagestorm.judge.ledger import Ledger, Selection
from stagestorm.judge.scope import Scope, after, during
from stagestorm.judge.summary import Finding
from stagestorm.outcomes import Outcome
from stagestorm.record.manifest import Window
from stagestorm.record.reader import Labels
from stagestorm.units import format_number

# Clear of 2, so that one retry for each request is not a storm in some runs and none in others.
_FACTOR = 2.25
_MIN_EXTRA = 30


def retry_storm(ledger: Ledger) -> Iterator[Finding]:
    outline = ledger.outline
    for window in outline.faults or outline.phases:
        spans = {f"during {window.name}": during(window)}
        if window.kind == "fault":
            # From the fault's start, or a backlog that is merely let go would look like retries.
            spans[f"during and after {window.name}"] = Scope(
                window.start_s, after(window, outline).end_s
            )
        loads = [(when, ledger.select(scope)) for when, scope in spans.items()]
        storms = [
            (factor, f"{what} {when}")
            for when, requests in loads
            if requests.count()
            for factor, what in (*_in_calls(requests, window), *_in_events(requests))
        ]
        if storms:
            yield Finding(
                "retry_storm",
                f"Retries multiplied the load: {max(storms)[1]}. A retry budget would cap that.",
                window.name if window.kind == "fault" else None,
            )


def _aims_by_time(ledger: Ledger) -> dict[Scope, set[str]]:
    aims: dict[Scope, set[str]] = {}
    for fault in ledger.outline.faults:
        aims.setdefault(during(fault), set()).add(fault.aim)
    return aims


def _in_calls(requests: Selection, window: Window) -> Iterator[tuple[float, str]]:
    ledger, outline = requests.ledger, requests.ledger.outline
    calm = Scope(0.0, outline.faults[0].start_s if outline.faults else outline.phases[0].end_s)
    if not (calm_requests := ledger.select(calm).count()):
        return
    aims = ledger.once(_aims_by_time).get(during(window), set())
    for dependency in outline.counted:
        # Of faults that run together, only the one aimed at a dependency tells of its storm.
        if dependency in aims - {window.aim}:
            continue
        usual = len(calls_in(ledger, calm, dependency)) / calm_requests
        calls = calls_in(ledger, requests.scope, dependency)
        # Below one a request there may be a cache, and its misses are not retries.
        expected = max(1.0, usual) * requests.count()
        if usual < 1 and (own := _own_requests(requests, dependency)):
            expected = min(expected, own)
        extra = len(calls) - expected
        # More calls that all succeed are a fallback at work, unless their replies never arrive.
        failed = int(((calls == 0) | (calls >= 400)).sum())
        has_cause = failed >= extra / 2 or window.aim == dependency
        if len(calls) >= _FACTOR * expected and extra >= _MIN_EXTRA and has_cause:
            per_request = len(calls) / requests.count()
            yield (
                len(calls) / expected,
                f"calls to {dependency} rose from {format_number(usual, 2)} to "
                f"{format_number(per_request, 2)} a request",
            )


def _own_requests(requests: Selection, dependency: str) -> int | None:
    """How many of the requests called the dependency, where their bodies can tell."""
    ledger, scope = requests.ledger, requests.scope
    own, everyone = calls_in(ledger, scope, dependency), calls_in(ledger, scope)
    if np.count_nonzero((own == 0) | (own >= 400)) < _MIN_EXTRA / 2:
        return None
    # Misses of a cache also repeat a body, but each of those that fails is a request that did.
    failed_calls = np.count_nonzero((everyone == 0) | (everyone >= 400))
    if failed_calls < _FACTOR * requests.count(~ledger.ended_in([Outcome.OK])):
        return None
    if served_once(ledger, dependency) and new_bodies_keep_coming(ledger, dependency):
        return count_bodies(ledger, dependency, *call_span_s(ledger, scope))
    return None


def _in_events(requests: Selection) -> Iterator[tuple[float, str]]:
    """These also tell of calls that no proxy saw."""
    counts: Counter[str] = Counter()
    for retries in requests.ledger.events_in_parts(["subject", "request"], "retry.scheduled"):
        retries = retries.drop_null()
        counts.update(
            Labels.of(retries["subject"]).counts(requests.mask[retries["request"].to_numpy()])
        )
    for stage, count in counts.items():
        attempts = 1 + count / requests.count()
        if attempts >= _FACTOR and count >= _MIN_EXTRA:
            yield attempts, f"stage {stage} made {format_number(attempts, 2)} attempts a request"
