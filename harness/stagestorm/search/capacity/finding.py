"""What the trials so far come to. `capacity.json` is this, and every view is drawn from it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from stagestorm.judge.summary import Percentiles
from stagestorm.outcomes import Verdict
from stagestorm.search.capacity.reading import Observed
from stagestorm.search.capacity.steps import Level, Result, believed, bracket
from stagestorm.search.capacity.strain import Bottleneck, Strain, gave_way
from stagestorm.search.capacity.terms import LeftOut, Terms
from stagestorm.units import count_of, format_number

Ending = Literal["finished", "budget", "interrupted", "error", "unfinished"]
Limit = Literal["target", "harness", "max", "inconclusive", "stopped"]

_ENOUGH_FOR_A_TAIL = 400
_STOPPED = {
    "budget": "The budget ran out",
    "interrupted": "The search was interrupted",
    "error": "A trial could not start",
    "unfinished": "The search is still going, or was killed",
}


@dataclass(frozen=True)
class Tried:
    rate_per_s: float
    duration_s: float
    scout: bool
    result: Result
    reasons: list[str]
    goodput_per_s: float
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
    """The highest rate that was shown to hold, below any that did not."""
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
        if self.rate_per_s is None:
            return (
                f"No rate {'held' if self.verdict is Verdict.FAIL else 'was shown to hold'}{under}"
            )
        times = f", {format_number(self.multiple)}x the base load" if self.multiple else ""
        least = "at least " if self.lower_bound else "" if self.ended == "finished" else "about "
        return f"Capacity{under} is {least}{per_s(self.rate_per_s)}{times}"


def per_s(rate: float) -> str:
    return f"{format_number(rate)}/s"


def tried(observed: Observed, folder: str) -> Tried:
    step = observed.reading.step
    return Tried(
        step.rate_per_s,
        step.duration_s,
        step.scout,
        observed.reading.result,
        observed.reasons,
        round(observed.goodput_per_s, 3),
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
    readings = [observed.reading for observed in seen]
    below, high = bracket(believed(readings))
    low = next((level for level in reversed(below) if level.count(Result.HELD)), None)
    rate = low.rate_per_s if low else None
    if high is None and ended == "finished" and not below:
        high = bracket(readings)[1]  # Even the lowest scouts fell.
    fallen = [o for o in seen if high and o.reading in high.readings and o.reasons]
    limit = _limit(high, ended)
    broke_at = high.rate_per_s if high and limit == "target" else None
    culprit = next((o for o in reversed(fallen) if o.reading.result is Result.BROKE), None)
    calm = [o for o in seen if o.reading.result in (Result.HELD, Result.UNBROKEN)]
    calmest = min(calm, key=lambda o: o.strain.latency_ms).strain if calm else Strain()
    base = terms.limits.base_per_s

    notes = [_stand(low)] if low else []
    if high:
        notes.append(_fall(high, limit, fallen))
    elif limit == "max":
        notes.append("That is the highest rate that --max allows, so it is only a lower bound.")
    if low and high and broke_at and not any(r.ceiling_per_s for r in high.readings):
        notes += _if_thin(low)
    if ended != "finished":
        notes.append(f"{_STOPPED[ended]}{f': {remark}' if remark else ''}. {_so_far(seen, rate)}")
    top = max((r.step.rate_per_s for r in readings if r.result is Result.HELD), default=0)
    if high and top > high.rate_per_s:
        notes.append(f"The edge is noisy: a trial at {per_s(top)} held, and is not counted.")
    return Capacity(
        name=name,
        fault=fault,
        verdict=_verdict(rate, broke_at, base, ended),
        rate_per_s=rate,
        broke_at_per_s=broke_at,
        lower_bound=rate is not None and broke_at is None,
        limited_by=limit,
        base_per_s=base,
        multiple=round(rate / base, 3) if rate and base else None,
        gave_way=gave_way(calmest, culprit.strain) if culprit and broke_at else None,
        ended=ended,
        took_s=round(took_s, 1),
        notes=notes,
        applied=terms.applied,
        left_out=terms.left_out,
        trials=[tried(*trial) for trial in trials],
    )


def _limit(high: Level | None, ended: Ending) -> Limit:
    if high is None:
        return "max" if ended == "finished" else "stopped"
    if any(r.wrong for r in high.readings) or 2 * high.count(Result.BROKE) > high.against:
        return "target"
    return "harness" if high.count(Result.HARNESS) else "inconclusive"


def _verdict(
    rate: float | None, broke_at: float | None, base: float | None, ended: Ending
) -> Verdict:
    """Whether the target takes its base load, or with no base, any load."""
    if ended in ("finished", "budget") and rate and rate >= (base or 0):
        return Verdict.PASS
    if ended == "finished" and broke_at and broke_at <= (base or broke_at):
        return Verdict.FAIL
    return Verdict.INCONCLUSIVE


def _record(did: str, level: Level, times: int) -> str:
    of = count_of(len(level.readings), "trial")
    return f"{per_s(level.rate_per_s)} {did} in {times} of {of}"


def _stand(low: Level) -> str:
    held = _record("held", low, low.count(Result.HELD))
    if unbroken := low.count(Result.UNBROKEN):
        return f"{held}, and nothing broke in {unbroken} with too few requests to judge a tail."
    return f"{held}."


def _if_thin(low: Level) -> list[str]:
    """A short trial seldom meets the long queues that set a tail, so its edge tends to be high."""
    requests = round(low.rate_per_s * max(r.step.duration_s for r in low.readings))
    if requests >= _ENOUGH_FOR_A_TAIL:
        return []
    hold_s = math.ceil(2 * _ENOUGH_FOR_A_TAIL / low.rate_per_s)
    return [
        f"Trials there had only {count_of(requests, 'request')}, so a longer run may break at a "
        f"lower rate. To be surer, give --hold {hold_s}s and a longer --budget."
    ]


def _fall(high: Level, limit: Limit, fallen: Sequence[Observed]) -> str:
    result = {"target": Result.BROKE, "harness": Result.HARNESS}.get(limit, Result.INCONCLUSIVE)
    reasons = next((o.reasons for o in reversed(fallen) if o.reading.result is result), [])
    why = "; ".join(reason.rstrip(".") for reason in reasons)
    if limit == "target":
        return f"{_record('broke', high, high.count(Result.BROKE))}: {why}."
    what = "The harness saturated first" if limit == "harness" else "Trials were inconclusive"
    return (
        f"{what}, at {per_s(high.rate_per_s)}: {why}. The target's own limit was not found, "
        "so any rate that held is only a lower bound."
    )


def _so_far(seen: Sequence[Observed], rate: float | None) -> str:
    readings = [observed.reading for observed in seen]
    if rate:
        above = bracket([r for r in readings if r.step.rate_per_s > rate])[1]
        hint = f"; {per_s(above.rate_per_s)} did not hold" if above else ""
        return f"The edge is not confirmed: the rate is the highest shown to hold so far{hint}."
    below, high = bracket(readings)
    hints = [f"nothing broke at {per_s(below[-1].rate_per_s)}"] if below else []
    hints += [f"{per_s(high.rate_per_s)} did not hold"] if high else []
    return f"No full trial has held{'; so far ' if hints else ''}{', and '.join(hints)}."
