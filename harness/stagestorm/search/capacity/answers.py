"""The full answers of a trial: their share, their pace, and whether they lasted all through it."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from stagestorm.judge.expectations import Expectation, judge_expectation, stated
from stagestorm.judge.grammar import parse_clause
from stagestorm.judge.implied import MAX_SHARE
from stagestorm.judge.ledger import Ledger, Selection
from stagestorm.judge.routing import fell_back
from stagestorm.judge.scope import Mask, Scope, scope_of
from stagestorm.outcomes import GOOD, Verdict
from stagestorm.search.capacity.holds import PARTS
from stagestorm.search.capacity.quota import MINUTE_S, sustained_per_s
from stagestorm.search.capacity.terms import SETTLE

_GOODPUT = Expectation.of(parse_clause("goodput > 0/s"))


def _full(ledger: Ledger) -> Mask:
    return ledger.ended_in(GOOD) & ~ledger.once(fell_back)


def full_share(requests: Selection) -> float:
    fair = requests.where(~requests.ledger.trouble)
    return fair.count(fair.ledger.once(_full)) / fair.count() if fair.count() else 1.0


def lacks_answers(requests: Selection) -> bool:
    return full_share(requests) <= 1 - MAX_SHARE


def answers_per_s(trial: Selection) -> tuple[float, float]:
    """Its goodput, and the part of that which is full answers."""
    ledger, goodput_per_s = trial.ledger, judge_expectation(_GOODPUT, trial).observed or 0.0
    share = trial.count(ledger.once(_full)) / max(1, trial.count(ledger.ended_in(GOOD)))
    return goodput_per_s, goodput_per_s * share


def last_minute(trial: Selection) -> Selection:
    return trial.where(trial.ledger.due_s >= _load_ended_s(trial.ledger) - MINUTE_S)


def sustained_in(ledger: Ledger, ceiling_per_s: float | None) -> float:
    sent = (ledger.due_s >= ledger.outline.window(SETTLE).start_s) & ~ledger.trouble
    due_s, ended_s, full = ledger.due_s[sent], ledger.ended_s[sent], ledger.once(_full)[sent]
    return sustained_per_s(due_s, ended_s, full, _load_ended_s(ledger), ceiling_per_s)


def parts_met(trial: Selection) -> Iterator[bool]:
    """For each part of a trial that held, whether it met every bound on a tail or a share."""
    ledger, outline = trial.ledger, trial.ledger.outline
    tails = [expectation for expectation in stated(outline) if expectation.samples_needed]
    may_lack = lacks_answers(trial)
    for start_s, end_s in pairwise(np.linspace(trial.scope.start_s, trial.scope.end_s, PARTS + 1)):
        scopes = (replace(scope_of(e.clause, outline), start_s=start_s, end_s=end_s) for e in tails)
        judged = map(judge_expectation, tails, map(ledger.select, scopes))
        answered = may_lack or not lacks_answers(ledger.select(Scope(start_s, end_s)))
        yield answered and all(one.verdict is not Verdict.FAIL for one in judged)


def _load_ended_s(ledger: Ledger) -> float:
    return min(ledger.outline.duration_s, ledger.load_stopped_s)
