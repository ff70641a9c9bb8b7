"""The target is itself again after every fault."""

import math
from collections.abc import Iterator, Sequence

from stagestorm.judge.expectations import Expectation, Implied, Judged, unless_overrun
from stagestorm.judge.grammar import Clause
from stagestorm.judge.implied.own import implied
from stagestorm.judge.ledger import Ledger
from stagestorm.judge.measure import Measure
from stagestorm.judge.metrics import RECOVERY
from stagestorm.judge.notes import Note, Why
from stagestorm.judge.recovery import DEFAULT_PATIENCE_S, after_spells
from stagestorm.judge.scope import Scope, harmful_faults
from stagestorm.outcomes import Verdict

_WORST_LAST = [Verdict.PASS, Verdict.INCONCLUSIVE, Verdict.FAIL]


def recovers(ledger: Ledger, stated: Sequence[Expectation]) -> Iterator[Judged]:
    """In any time. If the next fault comes too soon to tell, it must recover after that one."""
    faults = harmful_faults(ledger.outline)
    bounded = {e.clause.window for e in stated if e.metric.after_fault and not e.clause.qualifiers}
    best, worst = (ledger.once(after_spells, None, trouble) for trouble in ("well", "off"))
    all_ends_s = [end_s for fault in faults for _, end_s in fault.spells]
    seen_s = [s for s in all_ends_s if best[s].at_least_s or best[s].ended_well]
    last_s = max(seen_s, default=math.inf)
    # A break that is no longer than a recovery was seen to take is too soon to tell.
    took_s = (worst[s].at_least_s + 1 for s in seen_s if worst[s].ended_well)
    patience_s = max([DEFAULT_PATIENCE_S, *took_s])
    for fault in faults:
        text = f"recovery after {fault.name}"
        clause = Clause(text, "recovery", "<", "", relation="after", window=fault.name)
        expectation = implied(Implied.RECOVERS, clause, RECOVERY, math.inf)
        # A stated bound is of the last spell alone.
        ends_s = [end_s for _, end_s in fault.spells][: -1 if fault.name in bounded else None]
        found = [
            _spell(ledger, expectation, s, s == last_s)
            for s in ends_s
            if s == last_s or worst[s].ended_well or worst[s].at_least_s >= patience_s
        ]
        if found:
            yield max(found, key=lambda j: (_WORST_LAST.index(j.verdict), j.observed))


def _spell(ledger: Ledger, expectation: Expectation, end_s: float, is_last: bool) -> Judged:
    best, worst = (ledger.once(after_spells, None, trouble)[end_s] for trouble in ("well", "off"))
    took_s = worst.at_least_s
    if worst.ended_well:
        return Judged.of(expectation, Verdict.PASS, Measure(took_s, took_s, took_s), None)
    verdict, why = Verdict.INCONCLUSIVE, Why.HARNESS if best.ended_well else Why.RECOVERY_TOO_SOON
    if best.never():
        verdict, why = (Verdict.FAIL, Why.NOT_RECOVERED) if is_last else (verdict, Why.NEXT_CAME)
    measure = Measure(took_s, best.at_least_s, math.inf, at_least=True)
    note = Note(why, watched_s=worst.watched_s)
    if best.excuse and best.watched_s >= DEFAULT_PATIENCE_S:
        note = best.excuse
    watched = ledger.select(Scope(end_s, end_s + worst.watched_s))
    return unless_overrun(Judged.of(expectation, verdict, measure, note), watched)
