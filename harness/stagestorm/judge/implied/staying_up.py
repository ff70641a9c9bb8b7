"""Outages that are too small a share of a run's requests to show in its `error_rate`."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from stagestorm.judge.expectations import Expectation, Implied, Judged
from stagestorm.judge.grammar import Clause
from stagestorm.judge.implied.own import MAX_SHARE, allowing, covered_by, implied
from stagestorm.judge.implied.quiet import caught_in_flight
from stagestorm.judge.ledger import Selection
from stagestorm.judge.measure import Measure
from stagestorm.judge.metrics import share_of
from stagestorm.judge.notes import Note, Why
from stagestorm.judge.scope import Mask, Scope, harmful_faults
from stagestorm.outcomes import FAILED, Outcome, Verdict

_LAST_S, _LAST_REQUESTS, _DOWN = 1.0, 10, 2 / 3
_AT_THE_END = "error_rate at the end of the run"


def up_at_end(quiet: Selection, stated: Sequence[Expectation]) -> Iterator[Judged]:
    """Most of the last requests do not fail, and no bound allows all of them to.

    Under a fault that lasts to the end there is no recovery to see, so the errors in the second
    half of its last phase must be rare, or bounded by the plan.
    """
    ledger, outline = quiet.ledger, quiet.ledger.outline
    counted = ~ledger.harness_failed & ~ledger.ended_in([Outcome.BLOCKED])
    due_s = np.sort(ledger.due_s[counted], kind="stable")
    if not len(due_s) or math.isfinite(ledger.load_stopped_s):
        return
    failed, own = ledger.ended_in(FAILED), allowing(stated, "error_rate")
    from_s = max(0.0, float(min(due_s[-1] - _LAST_S, due_s[-_LAST_REQUESTS:][0])))
    last = ledger.select(Scope(from_s, math.inf)).where(counted)
    unmet = last.where(~covered_by(ledger, [e for e in own if _holds_in(last, e, failed)]))
    down = last.count(failed) == last.count() or unmet.count(failed) >= _DOWN * last.count()
    note = Note(Why.FAILING_AT_END, from_s=from_s)
    spells = (spell for fault in harmful_faults(outline) for spell in fault.spells)
    if on_since_s := [start_s for start_s, end_s in spells if start_s <= due_s[-1] < end_s]:
        note = Note(Why.DOWN_AT_END)
        if not down:
            from_s = (max([outline.phases[-1].start_s, *on_since_s]) + due_s[-1]) / 2
            last = ledger.select(Scope(from_s, math.inf)).where(counted & ~covered_by(ledger, own))
            down = last.count(failed) >= max(1, MAX_SHARE * last.count())
    if down:
        verdict = Verdict.INCONCLUSIVE if last.count(~quiet.mask) else Verdict.FAIL
        yield _judged(Implied.UP_AT_END, _AT_THE_END, verdict, last, note)


def never_stuck(quiet: Selection, stated: Sequence[Expectation]) -> Iterator[Judged]:
    """In a closed loop, users that hang send nothing, so a long outage is only a few timeouts."""
    ledger = quiet.ledger
    if not ledger.outline.closed_loop or not quiet.count(ledger.timed_out):
        return
    to_the_end = ledger.ended_s >= ledger.outline.duration_s
    allowed = covered_by(ledger, allowing(stated, "error_rate")) & ~to_the_end
    hung = (
        quiet.mask & ledger.timed_out & ~ledger.harness_failed & ~allowed & ~caught_in_flight(quiet)
    )
    answered_s = np.sort(ledger.due_s[ledger.answered])
    from_s = ledger.due_s[hung]
    to_s = np.minimum(ledger.ended_s[hung], ledger.outline.duration_s)
    alone = answered_s.searchsorted(from_s, "right") == answered_s.searchsorted(to_s)
    if len(stuck := np.flatnonzero(alone & (to_s - from_s >= _LAST_S))):
        scope = Scope(float(from_s[stuck[0]]), float(to_s[stuck[0]]))
        note = Note(Why.USERS_STUCK, from_s=scope.start_s, to_s=scope.end_s)
        text = "error_rate while the users waited"
        yield _judged(Implied.NEVER_STUCK, text, Verdict.FAIL, ledger.select(scope), note)


def _holds_in(last: Selection, bound: Expectation, failed: Mask) -> bool:
    covered = last.where(covered_by(last.ledger, [bound]))
    return bound.clause.holds(covered.count(failed) / max(1, covered.count()), bound.bound)


def _judged(rule: Implied, text: str, verdict: Verdict, requests: Selection, note: Note) -> Judged:
    share = requests.count(requests.ledger.ended_in(FAILED)) / requests.count()
    expectation = implied(rule, Clause(text, "error_rate", "<", ""), share_of(*FAILED))
    return Judged.of(expectation, verdict, Measure(share, share, share, requests.count()), note)
