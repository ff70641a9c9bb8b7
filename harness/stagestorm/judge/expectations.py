"""Decides whether one expectation held, was broken, or cannot be told."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass

from stagestorm.judge.grammar import Clause, parse_clause
from stagestorm.judge.ledger import Selection
from stagestorm.judge.measure import Measure, Unmeasured
from stagestorm.judge.metrics import PER_SECOND, SHARE, Metric, metric_of
from stagestorm.outcomes import Verdict
from stagestorm.record.manifest import Outline

# The rule of three: n clean trials show, at 95% confidence, only that a rate is below 3/n.
_TRIALS_PER_TAIL = 3
_OF_WRONG = re.compile(r"wrong(_rate)?(?![\w.])", re.IGNORECASE)


@dataclass(frozen=True)
class Expectation:
    clause: Clause
    metric: Metric
    bound: float
    implied: bool = False

    @classmethod
    def of(cls, clause: Clause, custom: Collection[str] = ()) -> "Expectation":
        """Raises ValueError, with what would work."""
        metric = metric_of(clause, custom)
        for key in clause.qualifiers:
            if key not in metric.qualifiers:
                takes = " or ".join(f"{name}=" for name in metric.qualifiers) or "no qualifier"
                raise ValueError(f"{clause.metric} does not take {key}=. It takes {takes}.")
        if metric.relation and clause.relation != metric.relation:
            example = f"{clause.metric} < 2s {metric.relation} FAULT"
            raise ValueError(f"{clause.metric} is measured {metric.relation} a fault: '{example}'.")
        return cls(clause, metric, metric.unit.parse(clause.value))

    @property
    def is_throughput(self) -> bool:
        """`tokens_per_s` is not: it is the speed of each answer, however many there are."""
        return self.metric.unit is PER_SECOND and self.clause.metric.lower() in ("qps", "goodput")

    @property
    def samples_needed(self) -> int:
        """How many requests it takes to pass. A bound of zero is a count, and needs none."""
        tail = self.metric.tail
        if self.metric.unit is SHARE and self.clause.op != "==":
            tail = self.bound if self.clause.op.startswith("<") else round(1 - self.bound, 12)
        return math.ceil(round(_TRIALS_PER_TAIL / tail, 6)) if tail and not self.implied else 0


def stated(outline: Outline) -> list[Expectation]:
    return [Expectation.of(parse_clause(t), outline.custom_metrics) for t in outline.expectations]


@dataclass(frozen=True)
class Judged:
    text: str
    verdict: Verdict
    observed: float | None
    unit: str
    shown: str
    """`observed`, as people read it."""
    note: str
    implied: bool

    @property
    def is_of_wrong_answers(self) -> bool:
        return bool(_OF_WRONG.match(self.text))


def judge_expectation(expectation: Expectation, requests: Selection) -> Judged:
    clause, unit = expectation.clause, expectation.metric.unit
    measure: Measure | Unmeasured = Unmeasured("no request is due in its window")
    if requests.count():
        measure = expectation.metric.measure(requests, clause)
    if isinstance(measure, Unmeasured):
        verdict, observed, shown, note = Verdict.INCONCLUSIVE, None, "-", measure.reason
    else:
        verdict, note = _decide(expectation, measure)
        weighed = expectation.metric.weighs_spoiled and "stage" not in clause.qualifiers
        if verdict is Verdict.FAIL and not weighed and requests.count(requests.ledger.spoiled):
            verdict, note = Verdict.INCONCLUSIVE, "a part of the harness was down in its window"
        observed = measure.observed
        shown = ("≥" if measure.at_least else "") + unit.format(observed)
    return Judged(clause.text, verdict, observed, unit.name, shown, note, expectation.implied)


def _decide(expectation: Expectation, measure: Measure) -> tuple[Verdict, str]:
    clause, bound = expectation.clause, expectation.bound
    held = {clause.holds(measure.low, bound), clause.holds(measure.high, bound)}
    if len(held) == 2 or (clause.op == "==" and measure.low < bound < measure.high):
        return Verdict.INCONCLUSIVE, measure.doubt
    if held == {False}:
        return Verdict.FAIL, measure.note
    if measure.at_least and not clause.holds(measure.observed, bound):
        return Verdict.INCONCLUSIVE, measure.note
    if measure.samples < (needed := expectation.samples_needed):
        return Verdict.INCONCLUSIVE, f"it needs {needed:,} requests and had {measure.samples:,}"
    return Verdict.PASS, measure.note
