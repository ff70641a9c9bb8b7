"""Draws the conclusion from the trials so far. `capacity.json` and every view come from it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from stagestorm.judge.implied import MAX_SHARE
from stagestorm.judge.summary import Percentiles
from stagestorm.outcomes import Verdict
from stagestorm.search.capacity.analysis import TrialAnalysis
from stagestorm.search.capacity.bottleneck import Bottleneck, TrialProfile, find_bottleneck
from stagestorm.search.capacity.holds import burst_factor, held_per_s, pace_per_s
from stagestorm.search.capacity.planning import Criteria, LeftOut
from stagestorm.search.capacity.steps import (
    CONFIRMING_S,
    PASSING,
    REPEATS,
    Measurement,
    SearchLimits,
    TrialResult,
    TrialsAtRate,
    bracket,
    evidence,
    round_rate,
)
from stagestorm.search.trials import EarlyEnding
from stagestorm.units import count_of, format_number, format_s, format_share

CapacityEnding = Literal["finished", "unfinished"] | EarlyEnding
LimitedBy = Literal["target", "harness", "max", "inconclusive", "stopped"]

_STOPPED = {
    "budget": "The budget ran out",
    "interrupted": "The search was interrupted",
    "error": "A trial could not start",
    "unfinished": "The search is still going, or was killed",
}


@dataclass(frozen=True)
class CapacityRange:
    """The range in which the trials place the capacity."""

    history: Sequence[Measurement]
    ended: CapacityEnding
    low: TrialsAtRate | None
    """The highest rate that held, below any that did not."""
    high: TrialsAtRate | None
    """The lowest that did not."""

    @classmethod
    def of(cls, history: Sequence[Measurement], ended: CapacityEnding) -> "CapacityRange":
        below, high = bracket(evidence(history))
        if high is None and ended == "finished" and not below:
            high = bracket(history)[1]  # Even the lowest scouts failed.
        # Holds overrule short trials.
        if most := held_per_s(history) or pace_per_s(history):
            below = [level for level in below if level.rate_per_s <= most]
        low = next((level for level in reversed(below) if level.count(TrialResult.HELD)), None)
        return cls(history, ended, low, high)

    @property
    def longest(self) -> Measurement | None:
        """The longest trial that held at `low`."""
        held = [m for m in self.low.history if m.result is TrialResult.HELD] if self.low else []
        return max(held, key=lambda m: m.spec.duration_s, default=None)

    @property
    def confirmed(self) -> bool:
        held = self.longest
        return bool(held and held.spec.duration_s >= CONFIRMING_S and held_per_s(self.history))

    @property
    def rate_per_s(self) -> float | None:
        """Full answers a second. The few errors and fallbacks that any plan allows count too."""
        if not (held := self.longest):
            return None
        rate = held.spec.rate_per_s
        if held.full_share >= 1 - 2 * MAX_SHARE:
            return rate
        return round_rate(rate * held.full_share) or None

    @property
    def limit(self) -> LimitedBy:
        if (high := self.high) is None:
            return "max" if self.ended == "finished" else "stopped"
        is_decisive = any(m.decisive and m.result is TrialResult.BROKE for m in high.history)
        if is_decisive or 2 * high.count(TrialResult.BROKE) > high.failures:
            return "target"
        return "harness" if high.count(TrialResult.HARNESS) else "inconclusive"

    @property
    def broke_at_per_s(self) -> float | None:
        return self.high.rate_per_s if self.high and self.limit == "target" else None

    def verdict(self, base_per_s: float | None) -> Verdict:
        """Whether the target gives full answers at its base load, or with no base, at any load."""
        rate, broke_at, base = self.rate_per_s, self.broke_at_per_s, base_per_s or 0
        if self.ended not in ("finished", "budget"):
            return Verdict.INCONCLUSIVE
        if rate and rate >= base:
            return Verdict.PASS if self.confirmed else Verdict.INCONCLUSIVE
        if broke_at and (self.ended == "finished" or (broke_at <= base and self._broke_by(base))):
            return Verdict.FAIL
        return Verdict.INCONCLUSIVE

    def _broke_by(self, rate_per_s: float) -> bool:
        """Whether the target clearly broke at that rate or below."""
        broke = [m for m in evidence(self.history) if m.result is TrialResult.BROKE]
        broke = [m for m in broke if m.spec.rate_per_s <= rate_per_s]
        return len(broke) >= REPEATS or any(m.decisive for m in broke)


@dataclass(frozen=True)
class CapacityTrial:
    rate_per_s: float
    duration_s: float
    scout: bool
    hold: bool
    result: TrialResult
    narrow: bool
    reasons: list[str]
    goodput_per_s: float
    full_per_s: float
    latency_ms: Percentiles
    folder: str


@dataclass(frozen=True, kw_only=True)
class CapacityReport:
    format: int = 1
    name: str
    fault: str | None
    verdict: Verdict
    rate_per_s: float | None
    """Full answers a second at the highest rate that held, below any that did not."""
    confirmed: bool
    """That rate held for long enough to meet a quota by the minute."""
    offered_per_s: float | None
    """That rate itself. It exceeds `rate_per_s` if the plan allows failures or fallbacks."""
    broke_at_per_s: float | None
    lower_bound: bool
    """No rate was shown to break the target, so it may take far more."""
    limited_by: LimitedBy
    base_per_s: float | None
    multiple: float | None
    gave_way: Bottleneck | None
    ended: CapacityEnding
    took_s: float
    notes: list[str]
    applied: list[str]
    left_out: list[LeftOut]
    trials: list[CapacityTrial]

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


def trial_entry(analysis: TrialAnalysis) -> CapacityTrial:
    spec = analysis.measurement.spec
    return CapacityTrial(
        spec.rate_per_s,
        spec.duration_s,
        spec.scout,
        spec.hold,
        analysis.measurement.result,
        analysis.measurement.narrow,
        analysis.reasons,
        round(analysis.goodput_per_s, 3),
        round(analysis.full_per_s, 3),
        analysis.latency_ms,
        analysis.folder,
    )


def conclude(
    name: str,
    fault: str | None,
    limits: SearchLimits,
    criteria: Criteria,
    analyses: Sequence[TrialAnalysis],
    ended: CapacityEnding,
    took_s: float,
    remark: str | None = None,
) -> CapacityReport:
    """`remark` explains an early ending."""
    estimate = CapacityRange.of([analysis.measurement for analysis in analyses], ended)
    rate, broke_at, base = estimate.rate_per_s, estimate.broke_at_per_s, limits.base_per_s
    at_high = estimate.high.history if estimate.high else ()
    failed = [a for a in analyses if a.measurement in at_high and a.reasons]
    culprit = next((a for a in reversed(failed) if a.measurement.result is TrialResult.BROKE), None)
    healthy = [a.profile for a in analyses if a.measurement.result in PASSING]
    baseline = min(healthy, key=lambda profile: profile.latency_ms, default=TrialProfile())
    return CapacityReport(
        name=name,
        fault=fault,
        verdict=estimate.verdict(base),
        rate_per_s=rate,
        confirmed=estimate.confirmed,
        offered_per_s=estimate.low.rate_per_s if estimate.low else None,
        broke_at_per_s=broke_at,
        lower_bound=rate is not None and broke_at is None,
        limited_by=estimate.limit,
        base_per_s=base,
        multiple=round(rate / base, 3) if rate and base else None,
        gave_way=find_bottleneck(baseline, culprit.profile) if culprit and broke_at else None,
        ended=ended,
        took_s=round(took_s, 1),
        notes=list(_notes(estimate, failed, remark, limits.max_is_peak)),
        applied=criteria.applied,
        left_out=criteria.left_out,
        trials=list(map(trial_entry, analyses)),
    )


def per_s(rate: float) -> str:
    return f"{format_number(rate)}/s"


def _notes(
    estimate: CapacityRange, failed: Sequence[TrialAnalysis], remark: str | None, max_is_peak: bool
) -> Iterator[str]:
    """The sentences that say what the estimate rests on. `failed` are the trials at `high`."""
    low, high = estimate.low, estimate.high
    if low and estimate.longest:
        yield _held_note(low)
        yield from _hold_notes(estimate, estimate.longest)
    if high:
        yield _broke_note(high, estimate.limit, failed)
    elif estimate.limit == "max" and max_is_peak:
        yield (
            "That is the plan's own peak, where the search stops when a host is allowed, so it is "
            "only a lower bound. To go higher, give --max."
        )
    elif estimate.limit == "max":
        yield "That is the highest rate that --max allows, so it is only a lower bound."
    if estimate.ended == "outbound":
        yield from (*str(remark).splitlines(), _progress_note(estimate))
    elif estimate.ended != "finished":
        why = f": {remark.removesuffix('.')}" if remark else ""
        yield f"{_STOPPED[estimate.ended]}{why}. {_progress_note(estimate)}"
    held = (m for m in estimate.history if m.result is TrialResult.HELD)
    top = max((m.spec.rate_per_s for m in held), default=0)
    if high and top > high.rate_per_s and not any(m.spec.hold for m in high.history):
        yield f"Results near the limit vary: a trial at {per_s(top)} held, and is not counted."


def _score(did: str, level: TrialsAtRate, times: int) -> str:
    of = count_of(len(level.history), "trial")
    return f"{per_s(level.rate_per_s)} {did} in {times} of {of}"


def _held_note(low: TrialsAtRate) -> str:
    held = _score("held", low, low.count(TrialResult.HELD))
    if unbroken := low.count(TrialResult.UNBROKEN):
        return f"{held}, and nothing broke in {unbroken} with too few requests to judge a tail."
    return f"{held}."


def _hold_notes(estimate: CapacityRange, held: Measurement) -> Iterator[str]:
    rate, length_s = held.spec.rate_per_s, held.spec.duration_s
    if estimate.rate_per_s != rate:
        yield (
            f"Only {format_share(round(held.full_share, 3))} of its requests got a full answer. "
            "The plan's bounds allow that, but the rest do not count."
        )
    if estimate.confirmed:
        yield (
            f"It held for {format_s(length_s)}, which meets a quota by the minute. A token bucket "
            f"that starts full could hide a limit as low as {per_s(rate / burst_factor(length_s))}"
            "; a longer --hold narrows that."
        )
    elif length_s >= CONFIRMING_S:
        yield "It met a bound too narrowly to rule out luck. It takes a second hold to confirm it."
    else:
        yield (
            f"It held for only {format_s(length_s)}, so a quota by the minute or a long tail may "
            f"still break it. To confirm it takes a --hold of {format_s(CONFIRMING_S)}, and a "
            "--budget that leaves time for that."
        )


def _broke_note(high: TrialsAtRate, limit: LimitedBy, failed: Sequence[TrialAnalysis]) -> str:
    results = {"target": TrialResult.BROKE, "harness": TrialResult.HARNESS}
    result = results.get(limit, TrialResult.INCONCLUSIVE)
    last = next((a for a in reversed(failed) if a.measurement.result is result), None)
    why = "; ".join(reason.rstrip(".") for reason in last.reasons) if last else ""
    if limit == "target" and last and last.measurement.spec.hold:
        length = format_s(last.measurement.spec.duration_s)
        return f"{per_s(high.rate_per_s)} broke in a hold of {length}: {why}."
    if limit == "target":
        return f"{_score('broke', high, high.count(TrialResult.BROKE))}: {why}."
    what = "The harness saturated first" if limit == "harness" else "Trials were inconclusive"
    return (
        f"{what}, at {per_s(high.rate_per_s)}: {why}. The target's own limit was not found, "
        "so any rate that held is only a lower bound."
    )


def _progress_note(estimate: CapacityRange) -> str:
    history = estimate.history
    if low := estimate.low:
        above = bracket([m for m in history if m.spec.rate_per_s > low.rate_per_s])[1]
        hint = f"; {per_s(above.rate_per_s)} did not hold" if above else ""
        return f"The search did not finish: the rate is the highest shown to hold so far{hint}."
    if pace := pace_per_s(history):
        return f"The capacity may be about {per_s(pace)}, but no rate below that has held yet."
    below, high = bracket(history)
    hints = [f"nothing broke at {per_s(below[-1].rate_per_s)}"] if below else []
    hints += [f"{per_s(high.rate_per_s)} did not hold"] if high else []
    return f"No full trial has held{'; so far ' if hints else ''}{', and '.join(hints)}."
