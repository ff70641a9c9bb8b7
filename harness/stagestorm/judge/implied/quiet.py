"""The requests for which no fault is an excuse."""

import math
from collections.abc import Sequence

import numpy as np

from stagestorm.judge.doubts import SLIP_S
from stagestorm.judge.examples import fault_spans
from stagestorm.judge.expectations import Expectation
from stagestorm.judge.ledger import Ledger, Selection
from stagestorm.judge.recovery import DEFAULT_PATIENCE_S, after_spells
from stagestorm.judge.scope import Mask, harmful_faults, judged_run


def quiet_requests(ledger: Ledger, stated: Sequence[Expectation]) -> Selection:
    """Those due after the warm-up, while no fault is active or being recovered from.

    Recovery ends when the target is first well again, so a relapse is not excused. If the plan
    bounds it, it ends with the time that that bound is judged on.
    """
    requests, recovered = (
        ledger.select(judged_run(ledger.outline)),
        ledger.once(after_spells, None, "well"),
    )
    bounded = {e.clause.window for e in stated if e.metric.after_fault}
    starts_s, ends_s = [], []
    for fault in harmful_faults(ledger.outline):
        for start_s, end_s in fault.spells:
            recovery = recovered[end_s]
            took_s = min(recovery.first_well_s, recovery.watched_s)
            if fault.name in bounded and recovery.recovered:
                took_s = max(took_s, recovery.at_least_s + 1e-3)
            starts_s.append(start_s)
            ends_s.append(end_s + took_s - 1e-9)
    for _, start_s, end_s in lifted_late(ledger):
        starts_s.append(start_s)
        ends_s.append(end_s + DEFAULT_PATIENCE_S)
    if not starts_s:
        return requests
    begun, over = (np.sort(s).searchsorted(ledger.due_s, "right") for s in (starts_s, ends_s))
    return requests.where(begun <= over)


def lifted_late(ledger: Ledger) -> list[tuple[str, float, float]]:
    """The real times of the spells that outlasted their plan. That is no fault of the target."""
    ends_s = {f.name: (end_s for _, end_s in f.spells) for f in harmful_faults(ledger.outline)}
    return [
        (name, start_s, end_s)
        for name, start_s, end_s in fault_spans(ledger)
        if name in ends_s
        if min(end_s, ledger.outline.duration_s) > next(ends_s[name], math.inf) + SLIP_S
    ]


def caught_in_flight(quiet: Selection) -> Mask:
    """A fault that starts while a request is in flight excuses it.

    Not if it had by then taken far longer than any answer: it was hanging already.
    """
    ledger = quiet.ledger
    starts_s = [start_s for fault in harmful_faults(ledger.outline) for start_s, _ in fault.spells]
    if not starts_s:
        return np.zeros_like(quiet.mask)
    starts_s = [*sorted(starts_s), math.inf]
    next_s = np.take(starts_s, np.searchsorted(starts_s, ledger.due_s, "right"))
    ended: Mask = (ledger.ended_s < next_s) | np.isinf(next_s)
    answers_ms = ledger.latency_ms[quiet.mask & ended & ledger.answered]
    overdue_s = 2 * float(answers_ms.max()) / 1000 + 0.1 if len(answers_ms) else math.inf
    overdue: Mask = ledger.due_s + overdue_s < next_s
    return ~overdue & ~ledger.trouble & ~ended
