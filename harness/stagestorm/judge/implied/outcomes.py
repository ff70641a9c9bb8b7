"""No answer is wrong. Errors and fallbacks are rare, unless a fault excuses them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from stagestorm.judge.expectations import Expectation, Implied, Judged, judge_expectation
from stagestorm.judge.grammar import OF_FALLBACKS, Clause, parse_clause
from stagestorm.judge.implied.own import MAX_SHARE, allowing, covered_by, implied, own_bounds
from stagestorm.judge.implied.quiet import caught_in_flight
from stagestorm.judge.ledger import Ledger, Selection
from stagestorm.judge.measure import Measure, Unmeasured
from stagestorm.judge.metrics import SHARE, Metric, number_of
from stagestorm.judge.notes import Note, Why
from stagestorm.judge.routing import fell_back, misrouted
from stagestorm.judge.scope import OF_WRONG_ANSWERS, Mask, harmful_faults, whole_run
from stagestorm.outcomes import FAILED, Outcome

_MIN_IN_STRETCH = 3
_ELSEWHERE = ", outside the plan's own bounds"


def no_wrong(ledger: Ledger, stated: Sequence[Expectation]) -> Iterator[Judged]:
    """A bound on `route_accuracy` is the plan's own bound on the misroutes that it counts."""
    allowed = covered_by(ledger, own_bounds(stated, *OF_WRONG_ANSWERS))
    if routing := own_bounds(stated, "route_accuracy"):
        allowed |= covered_by(ledger, routing, with_warmup=True) & misrouted(ledger)
    expectation = implied(Implied.NO_WRONG, parse_clause("wrong == 0"), number_of(Outcome.WRONG))
    yield from _judge(expectation, ledger.select(whole_run(ledger.outline)), allowed)


def few_errors(quiet: Selection, stated: Sequence[Expectation]) -> Iterator[Judged]:
    ledger, clause = quiet.ledger, parse_clause("error_rate < 1%")
    allowed = covered_by(ledger, allowing(stated, "error_rate"))
    metric = _share_of(ledger.ended_in(FAILED), caught_in_flight(quiet))

    def judged(rule: Implied, when: str, requests: Selection) -> Iterator[Judged]:
        worded = replace(clause, text=clause.text + when)
        return _judge(implied(rule, worded, metric, MAX_SHARE), requests, allowed)

    if not (faults := harmful_faults(ledger.outline)):
        yield from judged(Implied.FEW_ERRORS, "", quiet)
        return
    early = ledger.due_s < faults[0].start_s
    yield from judged(Implied.FEW_ERRORS, " before the first fault", quiet.where(early))
    if quiet.count(~early):
        yield from judged(Implied.FEW_ERRORS_AFTER_FAULTS, " once recovered", quiet.where(~early))


def few_fallbacks(quiet: Selection, stated: Sequence[Expectation]) -> Iterator[Judged]:
    """Errors count here too, or a target could pass by failing where it had fallen back."""
    ledger = quiet.ledger
    if not (used := ledger.once(fell_back)).any():
        return
    allowed = covered_by(ledger, allowing(stated, *OF_FALLBACKS))
    excused = caught_in_flight(quiet)
    if not quiet.count(used & ~allowed & ~excused):
        return
    failed = ledger.ended_in(FAILED) & ~covered_by(ledger, allowing(stated, "error_rate"))
    clause = parse_clause("fallback_rate < 1%")
    both = quiet.count(failed & ~used & ~allowed & ~excused)
    text = "fallback_rate + error_rate < 1%" if both else clause.text
    text += " with no fault" if harmful_faults(ledger.outline) else ""
    metric = _share_of(used | failed, excused)
    expectation = implied(Implied.FEW_FALLBACKS, replace(clause, text=text), metric, MAX_SHARE)
    yield from _judge(expectation, quiet, allowed)


def _judge(expectation: Expectation, requests: Selection, allowed: Mask) -> Iterator[Judged]:
    if requests.count(allowed):
        requests = requests.where(~allowed)
        clause = replace(expectation.clause, text=expectation.clause.text + _ELSEWHERE)
        expectation = replace(expectation, clause=clause)
    if requests.count() or not allowed.any():
        yield judge_expectation(expectation, requests)


def _share_of(bad: Mask, excused: Mask) -> Metric:
    def measure(requests: Selection, _: Clause) -> Measure | Unmeasured:
        if not requests.count(~excused):
            return Unmeasured(Note(Why.ALL_IN_FLIGHT))
        trouble, counted = requests.ledger.harness_failed, bad & ~excused
        sure, total = requests.count(counted & ~trouble), requests.count()
        whole = Measure(requests.count(counted), sure, sure + requests.count(trouble), total)
        if sure < MAX_SHARE * total and (worst := _worst_stretch(requests, counted & ~trouble)):
            return worst
        return whole.divided_by(total)

    return Metric(SHARE, measure, weighs_spoiled=True)


def _worst_stretch(requests: Selection, bad: Mask) -> Measure | None:
    """A phase, or a break between faults, that is over the bound by three standard errors.

    In the whole, a busy phase would hide a quiet one in which every request failed.
    """
    if not requests.count(bad):
        return None
    ledger, outline = requests.ledger, requests.ledger.outline
    edges_s = np.unique([*(p.start_s for p in outline.phases), *outline.spell_starts_s])
    due_s, bad = ledger.due_s[requests.mask], bad[requests.mask]
    stretch = edges_s.searchsorted(due_s, "right")
    total, seen = np.bincount(stretch), np.bincount(stretch, weights=bad)
    usual = MAX_SHARE * total
    clear = (seen > usual + 3 * np.sqrt(usual)) & (seen >= _MIN_IN_STRETCH)
    if not clear.any():
        return None
    worst = int(np.argmax(clear * seen / np.maximum(total, 1)))
    share, own_s = float(seen[worst] / total[worst]), due_s[stretch == worst]
    note = Note(Why.WORST_STRETCH, from_s=float(own_s.min()), to_s=float(own_s.max()))
    return Measure(share, share, share, int(total[worst]), note=note)
