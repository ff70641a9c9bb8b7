"""What the trials so far come to. `capacity.json` is this, and every view is drawn from it."""

from collections.abc import Sequence
from dataclasses import dataclass

from stagestorm.judge.summary import Percentiles
from stagestorm.outcomes import Verdict
from stagestorm.search.capacity.claim import Claim, Ending, Limit
from stagestorm.search.capacity.notes import notes, per_s
from stagestorm.search.capacity.reading import Observed
from stagestorm.search.capacity.steps import Result
from stagestorm.search.capacity.strain import Bottleneck, Strain, gave_way
from stagestorm.search.capacity.terms import LeftOut, Terms
from stagestorm.units import format_number


@dataclass(frozen=True)
class Tried:
    rate_per_s: float
    duration_s: float
    scout: bool
    hold: bool
    result: Result
    narrow: bool
    reasons: list[str]
    goodput_per_s: float
    full_per_s: float
    latency_ms: Percentiles
    folder: str
    """From the search's own."""


@dataclass(frozen=True, kw_only=True)
class Capacity:
    format: int = 1
    name: str
    fault: str | None
    verdict: Verdict
    rate_per_s: float | None
    """Full answers a second at the highest rate that held, below any that did not."""
    confirmed: bool
    """That rate held for long enough to meet a quota by the minute."""
    offered_per_s: float | None
    """That rate itself. It is the higher if the plan's own bounds let requests go unanswered."""
    broke_at_per_s: float | None
    lower_bound: bool
    """No rate was shown to break the target, so it may take far more."""
    limited_by: Limit
    base_per_s: float | None
    multiple: float | None
    gave_way: Bottleneck | None
    ended: Ending
    took_s: float
    notes: list[str]
    applied: list[str]
    left_out: list[LeftOut]
    trials: list[Tried]

    @property
    def headline(self) -> str:
        under = f" with {self.fault} active" if self.fault else ""
        if self.rate_per_s is None and self.offered_per_s:
            return f"No request got a full answer{under}"
        if self.rate_per_s is None:
            all_broke = self.verdict is Verdict.FAIL and self.ended == "finished"
            return f"No rate {'held' if all_broke else 'was shown to hold'}{under}"
        times = f", {format_number(self.multiple)}x the base load" if self.multiple else ""
        if not self.confirmed:
            return f"Capacity{under} is unconfirmed, and may be less than {per_s(self.rate_per_s)}"
        least = "at least " if self.lower_bound else "" if self.ended == "finished" else "about "
        return f"Capacity{under} is {least}{per_s(self.rate_per_s)}{times}"


def tried(observed: Observed, folder: str) -> Tried:
    step = observed.reading.step
    return Tried(
        step.rate_per_s,
        step.duration_s,
        step.scout,
        step.hold,
        observed.reading.result,
        observed.reading.narrow,
        observed.reasons,
        round(observed.goodput_per_s, 3),
        round(observed.full_per_s, 3),
        observed.latency_ms,
        folder,
    )


def conclude(
    name: str,
    fault: str | None,
    terms: Terms,
    trials: Sequence[tuple[Observed, str]],
    ended: Ending,
    took_s: float,
    remark: str | None = None,
) -> Capacity:
    """`trials` has each one's folder. `remark` says more of why the search stopped."""
    seen = [observed for observed, _ in trials]
    claim = Claim.of([observed.reading for observed in seen], ended)
    rate, broke_at, base = claim.rate_per_s, claim.broke_at_per_s, terms.limits.base_per_s
    fallen = [o for o in seen if claim.high and o.reading in claim.high.readings and o.reasons]
    culprit = next((o for o in reversed(fallen) if o.reading.result is Result.BROKE), None)
    calm = [o for o in seen if o.reading.result in (Result.HELD, Result.UNBROKEN)]
    calmest = min(calm, key=lambda o: o.strain.latency_ms).strain if calm else Strain()
    return Capacity(
        name=name,
        fault=fault,
        verdict=claim.verdict(base),
        rate_per_s=rate,
        confirmed=claim.confirmed,
        offered_per_s=claim.low.rate_per_s if claim.low else None,
        broke_at_per_s=broke_at,
        lower_bound=rate is not None and broke_at is None,
        limited_by=claim.limit,
        base_per_s=base,
        multiple=round(rate / base, 3) if rate and base else None,
        gave_way=gave_way(calmest, culprit.strain) if culprit and broke_at else None,
        ended=ended,
        took_s=round(took_s, 1),
        notes=list(notes(claim, fallen, remark, terms.limits.most_is_peak)),
        applied=terms.applied,
        left_out=terms.left_out,
        trials=[tried(*trial) for trial in trials],
    )
