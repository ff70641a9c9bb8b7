"""Decides whether one expectation held, was broken, or cannot be told."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import StrEnum, auto

from stagestorm.judge.grammar import Clause, parse_clause
from stagestorm.judge.ledger import Selection
from stagestorm.judge.lookalikes import refuse_two_readings
from stagestorm.judge.measure import Measure, Unmeasured
from stagestorm.judge.metrics import PER_SECOND, SHARE, Metric, metric_of
from stagestorm.judge.notes import Note, Why
from stagestorm.judge.scope import OF_WRONG_ANSWERS
from stagestorm.judge.slips import overrun
from stagestorm.outcomes import Verdict
from stagestorm.record.manifest import Outline

# The rule of three: n clean trials show, at 95% confidence, only that a rate is below 3/n.
_TRIALS_PER_TAIL = 3


class Implied(StrEnum):
    """What every plan expects, wherever it states no bound of its own."""

    NO_WRONG = auto()
    FEW_ERRORS = auto()
    """Before the first fault, or all along if there is none."""
    FEW_ERRORS_AFTER_FAULTS = auto()
    FEW_FALLBACKS = auto()
    RECOVERS = auto()
    UP_AT_END = auto()
    NEVER_STUCK = auto()
    KEEPS_UP = auto()


@dataclass(frozen=True)
class Expectation:
    clause: Clause
    metric: Metric
    bound: float
    implied: bool = False
    rule: Implied | None = None

    @classmethod
    def of(cls, clause: Clause, custom: Collection[str] = ()) -> "Expectation":
        """For a plan that is about to run. Raises ValueError, with what would work."""
        expectation = cls.saved(clause, custom)
        if clause.metric not in custom:
            refuse_two_readings(clause, expectation.metric.unit, expectation.bound)
        return expectation

    @classmethod
    def saved(cls, clause: Clause, custom: Collection[str] = ()) -> "Expectation":
        """As a run has already read it, though it may have had another reading."""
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
    clauses = map(parse_clause, outline.expectations)
    return [Expectation.saved(clause, outline.custom_metrics) for clause in clauses]


@dataclass(frozen=True)
class Judged:
    text: str
    verdict: Verdict
    observed: float | None
    unit: str
    shown: str
    """`observed`, as people read it."""
    note: str
    """`why`, as people read it."""
    implied: bool
    metric: str = ""
    window: str | None = None
    rule: Implied | None = None
    at_least: bool = False
    """The true value is above `observed` by an unknown amount."""
    why: Why | None = None
    samples: int = 0
    samples_needed: int = 0

    @classmethod
    def of(
        cls, expectation: Expectation, verdict: Verdict, measure: Measure | None, note: Note | None
    ) -> "Judged":
        clause, unit, shown = expectation.clause, expectation.metric.unit, "-"
        if measure:
            shown = ("≥" if measure.at_least else "") + unit.format(measure.observed)
        return cls(
            text=clause.text,
            verdict=verdict,
            observed=measure.observed if measure else None,
            unit=unit.name,
            shown=shown,
            note=str(note or ""),
            implied=expectation.implied,
            metric=clause.metric.lower(),
            window=clause.window,
            rule=expectation.rule,
            at_least=bool(measure and measure.at_least),
            why=note.why if note else None,
            samples=measure.samples if measure else 0,
            samples_needed=expectation.samples_needed,
        )

    @property
    def is_of_wrong_answers(self) -> bool:
        return self.metric in OF_WRONG_ANSWERS


def judge_expectation(expectation: Expectation, requests: Selection) -> Judged:
    measure: Measure | Unmeasured = Unmeasured(Note(Why.NO_REQUESTS))
    if requests.count():
        measure = expectation.metric.measure(requests, expectation.clause)
    if isinstance(measure, Unmeasured):
        return Judged.of(expectation, Verdict.INCONCLUSIVE, None, measure.reason)
    verdict, note = _decide(expectation, measure)
    weighed = expectation.metric.weighs_spoiled and "stage" not in expectation.clause.qualifiers
    if verdict is Verdict.FAIL and not weighed and requests.count(requests.ledger.spoiled):
        verdict, note = Verdict.INCONCLUSIVE, Note(Why.HARNESS_DOWN)
    return Judged.of(expectation, verdict, measure, note)


def unless_overrun(judged: Judged, requests: Selection) -> Judged:
    """A failure does not stand if a late fault had a part in it, unless of wrong answers."""
    may_be_excused = judged.verdict is Verdict.FAIL and not judged.is_of_wrong_answers
    if may_be_excused and requests.count(requests.ledger.once(overrun)):
        note = Note(Why.OVERRUN)
        return replace(judged, verdict=Verdict.INCONCLUSIVE, note=str(note), why=note.why)
    return judged


def _decide(expectation: Expectation, measure: Measure) -> tuple[Verdict, Note | None]:
    clause, bound = expectation.clause, expectation.bound
    held = {clause.holds(measure.low, bound), clause.holds(measure.high, bound)}
    if len(held) == 2 or (clause.op == "==" and measure.low < bound < measure.high):
        return Verdict.INCONCLUSIVE, measure.doubt
    if held == {False}:
        return Verdict.FAIL, measure.note
    if measure.at_least and not clause.holds(measure.observed, bound):
        return Verdict.INCONCLUSIVE, measure.note
    if measure.samples < (needed := expectation.samples_needed):
        return Verdict.INCONCLUSIVE, Note(Why.TOO_FEW, needed=needed, had=measure.samples)
    return Verdict.PASS, measure.note
