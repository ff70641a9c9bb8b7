"""A stated bound replaces an implied one, and only for the requests that it covers.

Otherwise `wrong < 10 during outage` would let any number of wrong answers pass elsewhere.
"""

from collections.abc import Sequence

import numpy as np

from stagestorm.judge.expectations import Expectation, Implied
from stagestorm.judge.grammar import Clause
from stagestorm.judge.ledger import Ledger
from stagestorm.judge.metrics import Metric
from stagestorm.judge.scope import Mask, scope_of


def own_bounds(stated: Sequence[Expectation], *metrics: str) -> list[Expectation]:
    return [expectation for expectation in stated if expectation.clause.metric.lower() in metrics]


def covered_by(ledger: Ledger, own: Sequence[Expectation]) -> Mask:
    covered = np.zeros(len(ledger.due_s), dtype=bool)
    for scope in {scope_of(expectation.clause, ledger.outline) for expectation in own}:
        covered |= ledger.select(scope).mask
    return covered


def implied(rule: Implied, clause: Clause, metric: Metric, bound: float = 0.0) -> Expectation:
    return Expectation(clause, metric, bound, implied=True, rule=rule)
