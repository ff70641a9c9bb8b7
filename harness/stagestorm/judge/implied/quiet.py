"""The requests for which no fault is an excuse."""

import math
from collections.abc import Sequence

import numpy as np

from stagestorm.judge.expectations import Expectation
from stagestorm.judge.ledger import Ledger, Selection
from stagestorm.judge.recovery import after_spells
from stagestorm.judge.scope import Mask, harmful_faults, judged_run
from stagestorm.judge.slips import harmful_spells, overrun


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
    for spell in harmful_spells(ledger):
        starts_s.append(spell.start_s)
        ends_s.append(max(spell.start_s, spell.real_end_s - 1e-9))
    if not starts_s:
        return requests
    begun, over = (np.sort(s).searchsorted(ledger.due_s, "right") for s in (starts_s, ends_s))
    return requests.where((begun <= over) & ~ledger.once(overrun))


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
    return ~overdue & ~ledger.harness_failed & ~ended
