"""A stated bound replaces an implied one, and only for the requests that it covers.

Otherwise `wrong < 10 during outage` would let any number of wrong answers pass elsewhere.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stagestorm.judge.expectations import Expectation, Implied
from stagestorm.judge.grammar import Clause
from stagestorm.judge.ledger import Ledger
from stagestorm.judge.metrics import SHARE, Metric
from stagestorm.judge.scope import Mask, scope_of

MAX_SHARE = 0.01
"""Of errors, or of fallbacks, where no fault excuses them."""


def own_bounds(stated: Sequence[Expectation], *metrics: str) -> list[Expectation]:
    return [expectation for expectation in stated if expectation.clause.metric.lower() in metrics]


def allowing(stated: Sequence[Expectation], *metrics: str) -> list[Expectation]:
    """Those that say how much is allowed. `degraded > 0` asks for some, and allows no more."""
    return [
        e
        for e in own_bounds(stated, *metrics)
        if not e.clause.op.startswith(">") or (e.metric.unit is SHARE and e.bound >= MAX_SHARE)
    ]


def covered_by(ledger: Ledger, own: Sequence[Expectation], with_warmup: bool = False) -> Mask:
    """`with_warmup`: a bound with no window covers that too."""
    covered = np.zeros(len(ledger.due_s), dtype=bool)
    for clause in (expectation.clause for expectation in own):
        scope = scope_of(clause, ledger.outline)
        if with_warmup and clause.window is None:
            scope = replace(scope, start_s=0.0)
        covered |= ledger.select(scope).mask
    return covered


def implied(rule: Implied, clause: Clause, metric: Metric, bound: float = 0.0) -> Expectation:
    return Expectation(clause, metric, bound, implied=True, rule=rule)
