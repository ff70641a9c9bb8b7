"""Decides whether one expectation held, was broken, or is inconclusive."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import StrEnum, auto

from stagestorm.errors import SetupError
from stagestorm.judge.fault_timing import overrun
from stagestorm.judge.grammar import Clause, parse_clause
from stagestorm.judge.ledger import Ledger, Selection
from stagestorm.judge.measure import Measure, Note, Unmeasured, Why
from stagestorm.judge.metrics import COUNT, PER_SECOND, SHARE, Metric, Unit, metric_of
from stagestorm.judge.scope import OF_WRONG_ANSWERS
from stagestorm.outcomes import Verdict
from stagestorm.record.manifest import Outline
from stagestorm.units import format_share

# The rule of three: n clean trials show, at 95% confidence, only that a rate is below 3/n.
_TRIALS_PER_TAIL = 3


class Implied(StrEnum):
    """The expectations that every plan has, except where it states a bound of its own."""

    NO_WRONG = auto()
    FEW_ERRORS = auto()
    """Before the first fault, or in the whole run if there is none."""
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
    samples_needed: int = 0
    """It cannot pass on fewer requests than this."""
    rule: Implied | None = None
    """None if the plan states it."""

    @classmethod
    def of(cls, clause: Clause, custom: Collection[str] = ()) -> "Expectation":
        """Reads a clause of a new plan. Raises ValueError, saying what would work."""
        expectation = cls.saved(clause, custom)
        if clause.metric not in custom:
            _refuse_if_ambiguous(clause, expectation.metric.unit, expectation.bound)
        return expectation

    @classmethod
    def saved(cls, clause: Clause, custom: Collection[str] = ()) -> "Expectation":
        """Reads a clause of a saved run, and so accepts one that `of` refuses as ambiguous."""
        metric = metric_of(clause, custom)
        for key in clause.qualifiers:
            if key not in metric.qualifiers:
                takes = " or ".join(f"{name}=" for name in metric.qualifiers) or "no qualifier"
                raise ValueError(f"{clause.metric} does not take {key}=. It takes {takes}.")
        if metric.relation and clause.relation != metric.relation:
            example = f"{clause.metric} < 2s {metric.relation} FAULT"
            raise ValueError(f"{clause.metric} is measured {metric.relation} a fault: '{example}'.")
        bound = metric.unit.parse(clause.value)
        return cls(clause, metric, bound, _samples_needed(clause, metric, bound))

    @property
    def is_throughput(self) -> bool:
        """True of `qps` and `goodput`. `tokens_per_s` is the speed of each answer instead."""
        return self.metric.unit is PER_SECOND and bool(self.metric.outcomes)

    def measure(self, requests: Selection) -> Measure:
        metric, clause = self.metric, self.clause
        assert metric.measure
        if not requests.count():
            raise Unmeasured(Why.NO_REQUESTS)
        # The selection has already applied the tag.
        named: dict[str, object] = {k: v for k, v in clause.qualifiers.items() if k != "tag"}
        if clause.window and (metric.relation or metric.after_fault):
            named["window"] = requests.ledger.outline.window(clause.window)
        return metric.measure(requests, **named)


def _samples_needed(clause: Clause, metric: Metric, bound: float) -> int:
    """A bound of zero on a share is really a count, and needs no minimum."""
    tail = metric.tail
    if metric.unit is SHARE and clause.op != "==":
        tail = bound if clause.op.startswith("<") else round(1 - bound, 12)
    return math.ceil(round(_TRIALS_PER_TAIL / tail, 6)) if tail else 0


def stated(outline: Outline) -> list[Expectation]:
    clauses = map(parse_clause, outline.expectations)
    return [Expectation.saved(clause, outline.custom_metrics) for clause in clauses]


def stated_in(ledger: Ledger) -> list[Expectation]:
    """Raises SetupError if a later release made the run, with a metric that this one lacks."""
    try:
        return stated(ledger.outline)
    except ValueError as error:
        recording = ledger.recording
        raise SetupError(
            f"{recording.folder} has an expectation that this Stagestorm cannot judge: {error}\n"
            f"Upgrade Stagestorm to {recording.manifest.version or 'the release that ran it'}."
        ) from None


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
            implied=expectation.rule is not None,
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
    try:
        measure = expectation.measure(requests)
    except Unmeasured as unmeasured:
        return Judged.of(expectation, Verdict.INCONCLUSIVE, None, unmeasured.note)
    verdict, note = _decide(expectation, measure)
    handled = (
        expectation.metric.handles_harness_down and "stage" not in expectation.clause.qualifiers
    )
    if verdict is Verdict.FAIL and not handled and requests.count(requests.ledger.harness_down):
        verdict, note = Verdict.INCONCLUSIVE, Note(Why.HARNESS_DOWN)
    return Judged.of(expectation, verdict, measure, note)


def unless_overrun(judged: Judged, requests: Selection) -> Judged:
    """Makes a failure inconclusive if a late fault may explain it. Wrong answers still fail."""
    may_be_excused = judged.verdict is Verdict.FAIL and not judged.is_of_wrong_answers
    if may_be_excused and requests.count(requests.ledger.once(overrun)):
        note = Note(Why.OVERRUN)
        return replace(judged, verdict=Verdict.INCONCLUSIVE, note=str(note), why=note.why)
    return judged


def _decide(expectation: Expectation, measure: Measure) -> tuple[Verdict, Note | None]:
    clause, bound = expectation.clause, expectation.bound
    held = {clause.holds(measure.low, bound), clause.holds(measure.high, bound)}
    if len(held) == 2 or (clause.op == "==" and measure.low < bound < measure.high):
        return Verdict.INCONCLUSIVE, measure.if_undecided
    if held == {False}:
        return Verdict.FAIL, measure.note
    if measure.at_least and not clause.holds(measure.observed, bound):
        return Verdict.INCONCLUSIVE, measure.note
    if measure.samples < (needed := expectation.samples_needed):
        return Verdict.INCONCLUSIVE, Note(Why.TOO_FEW, needed=needed, had=measure.samples)
    return Verdict.PASS, measure.note


def _refuse_if_ambiguous(clause: Clause, unit: Unit, bound: float) -> None:
    """Raises ValueError if the bound can be read in two ways, and shows how to write each."""
    metric, value = clause.metric.lower(), clause.value

    def written(name: str, value: str) -> str:
        text = clause.text.replace(clause.metric, name, 1)
        before, op, after = text.partition(")") if clause.qualifiers else text.partition(name)
        return f"'{before}{op}{after.replace(clause.value, value, 1)}'"

    if metric == "goodput" and unit is PER_SECOND and value[-1].isdigit() and 0 < bound <= 100:
        share = format_share(bound if bound <= 1 else bound / 100)
        raise ValueError(
            f"{value} could be a share or a rate. Write {written(metric, share)} for a share of "
            f"the requests, or {written(metric, f'{value}/s')} for good answers a second."
        )
    if unit is COUNT and 0 < bound < 1:
        raise ValueError(
            f"{metric} is a count, and {value} looks like a share. Write "
            f"{written(f'{metric}_rate', format_share(bound))} for a share, or a whole number."
        )
