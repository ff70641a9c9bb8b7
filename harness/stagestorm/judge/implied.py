"""The two expectations that every plan has, wherever it states no bound of its own."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from stagestorm.judge.expectations import Expectation, Implied, Judged, judge_expectation
from stagestorm.judge.grammar import Clause, parse_clause
from stagestorm.judge.ledger import Ledger, Selection
from stagestorm.judge.measure import Measure, Unmeasured
from stagestorm.judge.metrics import SHARE, Metric, count
from stagestorm.judge.notes import Note, Why
from stagestorm.judge.scope import Scope, judged_run, scope_of
from stagestorm.outcomes import FAILED


def judge_implied(ledger: Ledger, stated: Sequence[Expectation]) -> Iterator[Judged]:
    """A stated bound lifts an implied one only for the requests that it covers.

    Otherwise `wrong < 10 during outage` would let any number of wrong answers pass elsewhere.
    """
    everything = ledger.select(judged_run(ledger.outline))
    no_wrong = replace(Expectation.of(parse_clause("wrong == 0")), rule=Implied.NO_WRONG)
    yield from _judge(no_wrong, everything, own_bounds(stated, "wrong", "wrong_rate"))

    few_errors, unfaulted = Expectation.of(parse_clause("error_rate < 1%")), everything
    if faults := [fault for fault in ledger.outline.faults if not fault.inert]:
        clause = replace(few_errors.clause, text="error_rate < 1% before the first fault")
        few_errors = Expectation(
            clause, Metric(SHARE, _errors_before_fault, weighs_spoiled=True), few_errors.bound
        )
        unfaulted = ledger.select(Scope(ledger.outline.warmup_s, faults[0].start_s))
    yield from _judge(
        replace(few_errors, rule=Implied.FEW_ERRORS), unfaulted, own_bounds(stated, "error_rate")
    )


def own_bounds(stated: Sequence[Expectation], *metrics: str) -> list[Expectation]:
    return [expectation for expectation in stated if expectation.clause.metric.lower() in metrics]


def _judge(implied: Expectation, requests: Selection, own: list[Expectation]) -> Iterator[Judged]:
    ledger, before = requests.ledger, requests.count()
    for expectation in own:
        requests = requests.where(~ledger.select(scope_of(expectation.clause, ledger.outline)).mask)
    if own and not requests.count():
        return
    elsewhere = ", outside the plan's own bounds" if requests.count() < before else ""
    clause = replace(implied.clause, text=implied.clause.text + elsewhere)
    yield judge_expectation(replace(implied, clause=clause, implied=True), requests)


def _errors_before_fault(requests: Selection, _: Clause) -> Measure | Unmeasured:
    """The share of requests that failed in a way that the first fault cannot be blamed for.

    One in flight when the fault starts is excused, unless it had by then taken far longer than
    any answer: a request that hangs must not be excused by a fault that came later.
    """
    ledger, start_s = requests.ledger, requests.scope.end_s
    ended = requests.mask & (ledger.ended_s < start_s)
    if not ended.any():
        return Unmeasured(Note(Why.ALL_IN_FLIGHT))
    answers_ms = ledger.latency_ms[ended & ledger.answered]
    overdue_s = 2 * float(answers_ms.max()) / 1000 + 0.1 if len(answers_ms) else math.inf
    unexcused = requests.where(ended | (ledger.due_s + overdue_s < start_s) | ledger.trouble)
    return count(unexcused, FAILED).divided_by(requests.count())
