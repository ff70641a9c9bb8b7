"""Counts the requests in each window before any load, and warns of bounds that cannot pass."""

from collections.abc import Iterable, Iterator, Sequence

from stagestorm.errors import Problem
from stagestorm.judge.expectations import stated
from stagestorm.judge.implied import own_bounds
from stagestorm.judge.reasons import hidden_by_warmup
from stagestorm.judge.scope import Scope, during, scope_of
from stagestorm.plan.schedule import Arrivals, CaseOrder, Schedule
from stagestorm.record.manifest import Outline


def count_due(arrivals: Iterable[Arrivals], scopes: Sequence[Scope]) -> list[int]:
    counts = [0] * len(scopes)
    for chunk in arrivals if scopes else ():
        for index, scope in enumerate(scopes):
            if scope.start_s <= chunk.due_s[-1] and chunk.due_s[0] < scope.end_s:
                counts[index] += int(scope.mask(chunk.due_s, chunk.case).sum())
    return counts


def warnings_of(outline: Outline, schedule: Schedule, order: CaseOrder) -> Iterator[Problem]:
    expectations = stated(outline)
    faults = [window for window in outline.windows if window.kind == "fault"]
    scopes = [
        *(scope_of(expectation.clause, outline) for expectation in expectations),
        *map(during, faults),
        *(Scope(outline.warmup_s, fault.start_s) for fault in outline.faults[:1]),
    ]
    if outline.scheduled < outline.cases:
        message = (
            f"there are {outline.cases:,}, and only {outline.scheduled:,} requests to send them in."
        )
        yield Problem(message, ("cases",))
    counts = iter(count_due(schedule.chunks(order, outline.seed), scopes))
    for index, expectation in enumerate(expectations):
        if (due := next(counts)) < (needed := max(1, expectation.samples_needed)):
            yield Problem(
                f"'{expectation.clause.text}' cannot pass: it needs {needed:,} of the requests, "
                f"and its window has {due:,}. Lengthen the window or raise the rate.",
                ("expect", index),
            )
    for index in range(len(faults)):
        if not next(counts):
            message = "no request is due during this fault, so the run cannot pass."
            yield Problem(message, ("faults", index))
    for fault in hidden_by_warmup(outline):
        message = "it lies mostly within the warm-up, so the run cannot pass. Start it later."
        yield Problem(message, ("faults", faults.index(fault)))
    if faults and not next(counts) and not own_bounds(expectations, "error_rate"):
        yield Problem(
            "no request is judged before the first fault, so the implied bound on error_rate "
            "cannot pass. Start the fault later, or state a bound on error_rate.",
            ("faults", faults.index(outline.faults[0])),
        )
