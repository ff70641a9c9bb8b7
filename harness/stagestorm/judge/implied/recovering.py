"""The target is itself again after every fault, and is not down when the run ends."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from stagestorm.judge.expectations import Expectation, Implied, Judged
from stagestorm.judge.grammar import Clause
from stagestorm.judge.implied.outcomes import MAX_SHARE
from stagestorm.judge.implied.own import covered_by, implied, own_bounds
from stagestorm.judge.ledger import Ledger, Selection
from stagestorm.judge.measure import Measure
from stagestorm.judge.metrics import RECOVERY, share_of
from stagestorm.judge.notes import Note, Why
from stagestorm.judge.recovery import DEFAULT_PATIENCE_S, Recovery, after_spells
from stagestorm.judge.scope import Scope, harmful_faults
from stagestorm.outcomes import FAILED, Verdict

_LAST_S, _LAST_REQUESTS = 1.0, 10
_WORST_LAST = [Verdict.PASS, Verdict.INCONCLUSIVE, Verdict.FAIL]


def recovers(ledger: Ledger, stated: Sequence[Expectation]) -> Iterator[Judged]:
    """In any time. If the next fault comes too soon to tell, it must recover after that one."""
    outline = ledger.outline
    bounded = {e.clause.window for e in stated if e.metric.after_fault and not e.clause.qualifiers}
    best, worst = (ledger.once(after_spells, None, trouble) for trouble in ("well", "off"))
    last_s = max((s for s, r in best.items() if r.at_least_s or r.ended_well), default=math.inf)
    for fault in harmful_faults(outline):
        text = f"recovery after {fault.name}"
        clause = Clause(text, "recovery", "<", "", relation="after", window=fault.name)
        expectation = implied(Implied.RECOVERS, clause, RECOVERY, math.inf)
        # A stated bound is of the last spell alone.
        ends_s = [end_s for _, end_s in fault.spells][: -1 if fault.name in bounded else None]
        spells = (_spell(expectation, best[s], worst[s], s == last_s) for s in ends_s)
        if found := list(filter(None, spells)):
            yield max(found, key=lambda j: (_WORST_LAST.index(j.verdict), j.observed))


def _spell(
    expectation: Expectation, best: Recovery, worst: Recovery, is_last: bool
) -> Judged | None:
    took_s = worst.at_least_s
    if worst.ended_well:
        return Judged.of(expectation, Verdict.PASS, Measure(took_s, took_s, took_s), None)
    if not (is_last or worst.at_least_s >= DEFAULT_PATIENCE_S):
        return None
    why = Why.NOT_RECOVERED if best.never() else Why.RECOVERY_TOO_SOON
    note = best.excuse or Note(Why.HARNESS if best.ended_well else why, watched_s=worst.watched_s)
    verdict = Verdict.FAIL if best.never() else Verdict.INCONCLUSIVE
    measure = Measure(took_s, best.at_least_s, math.inf, at_least=True)
    return Judged.of(expectation, verdict, measure, note)


def up_at_end(quiet: Selection, stated: Sequence[Expectation]) -> Iterator[Judged]:
    """No bound allows every one of the last requests to fail.

    Under a fault that lasts to the end there is no recovery to see, so the errors in the second
    half of its last phase must be rare, or bounded by the plan.
    """
    ledger, outline = quiet.ledger, quiet.ledger.outline
    due_s = np.sort(ledger.due_s[~ledger.trouble], kind="stable")
    if not len(due_s) or math.isfinite(ledger.load_stopped_s):
        return
    failed = ledger.ended_in(FAILED) & ~ledger.trouble
    from_s = float(min(due_s[-1] - _LAST_S, due_s[-_LAST_REQUESTS:][0]))
    last = ledger.select(Scope(from_s, math.inf)).where(~ledger.trouble)
    spells = (spell for fault in harmful_faults(outline) for spell in fault.spells)
    on_since_s = max((start_s for start_s, end_s in spells if end_s > due_s[-1]), default=None)
    down, note = last.count(failed) == last.count(), Note(Why.NONE_AT_END, from_s=max(0.0, from_s))
    if on_since_s is not None and on_since_s <= due_s[-1]:
        note = Note(Why.DOWN_AT_END)
        if not down:
            from_s = (max(on_since_s, outline.phases[-1].start_s) + due_s[-1]) / 2
            last = ledger.select(Scope(from_s, math.inf))
            last = last.where(~covered_by(ledger, own_bounds(stated, "error_rate")))
            down = last.count(failed) >= max(1, MAX_SHARE * last.count())
    if down:
        clause = Clause("error_rate at the end of the run", "error_rate", "<", "")
        metric = share_of(*FAILED)
        share = last.count(failed) / last.count()
        verdict = Verdict.FAIL if last.count(~quiet.mask) == 0 else Verdict.INCONCLUSIVE
        expectation = implied(Implied.UP_AT_END, clause, metric)
        yield Judged.of(expectation, verdict, Measure(share, share, share, last.count()), note)
