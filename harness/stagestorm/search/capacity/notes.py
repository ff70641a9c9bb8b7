"""The sentences that say what a claim rests on."""

from collections.abc import Iterator, Sequence

from stagestorm.search.capacity.claim import Claim, Limit
from stagestorm.search.capacity.holds import pace_per_s
from stagestorm.search.capacity.quota import CONFIRMING_S, burst_factor
from stagestorm.search.capacity.reading import Observed
from stagestorm.search.capacity.steps import Level, Reading, Result, bracket
from stagestorm.units import count_of, format_number, format_s, format_share

_STOPPED = {
    "budget": "The budget ran out",
    "interrupted": "The search was interrupted",
    "error": "A trial could not start",
    "unfinished": "The search is still going, or was killed",
}


def per_s(rate: float) -> str:
    return f"{format_number(rate)}/s"


def notes(
    claim: Claim, fallen: Sequence[Observed], remark: str | None, most_is_peak: bool
) -> Iterator[str]:
    """`fallen` are the trials that did not hold at the upper end."""
    low, high = claim.low, claim.high
    if low and claim.longest:
        yield _stand(low)
        yield from _about_the_hold(claim, claim.longest)
    if high:
        yield _fall(high, claim.limit, fallen)
    elif claim.limit == "max" and most_is_peak:
        yield (
            "That is the plan's own peak, where the search stops when a host is allowed, so it is "
            "only a lower bound. To go higher, give --max."
        )
    elif claim.limit == "max":
        yield "That is the highest rate that --max allows, so it is only a lower bound."
    if claim.ended == "outbound":
        yield from (*str(remark).splitlines(), _so_far(claim))
    elif claim.ended != "finished":
        why = f": {remark.removesuffix('.')}" if remark else ""
        yield f"{_STOPPED[claim.ended]}{why}. {_so_far(claim)}"
    top = max((r.step.rate_per_s for r in claim.readings if r.result is Result.HELD), default=0)
    if high and top > high.rate_per_s and not any(r.step.hold for r in high.readings):
        yield f"The edge is noisy: a trial at {per_s(top)} held, and is not counted."


def _record(did: str, level: Level, times: int) -> str:
    of = count_of(len(level.readings), "trial")
    return f"{per_s(level.rate_per_s)} {did} in {times} of {of}"


def _stand(low: Level) -> str:
    held = _record("held", low, low.count(Result.HELD))
    if unbroken := low.count(Result.UNBROKEN):
        return f"{held}, and nothing broke in {unbroken} with too few requests to judge a tail."
    return f"{held}."


def _about_the_hold(claim: Claim, held: Reading) -> Iterator[str]:
    rate, length_s = held.step.rate_per_s, held.step.duration_s
    if claim.rate_per_s != rate:
        yield (
            f"Only {format_share(round(held.full_share, 3))} of its requests got a full answer. "
            "The plan's bounds allow that, but the rest do not count."
        )
    if claim.confirmed:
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


def _fall(high: Level, limit: Limit, fallen: Sequence[Observed]) -> str:
    result = {"target": Result.BROKE, "harness": Result.HARNESS}.get(limit, Result.INCONCLUSIVE)
    last = next((o for o in reversed(fallen) if o.reading.result is result), None)
    why = "; ".join(reason.rstrip(".") for reason in last.reasons) if last else ""
    if limit == "target" and last and last.reading.step.hold:
        length = format_s(last.reading.step.duration_s)
        return f"{per_s(high.rate_per_s)} broke in a hold of {length}: {why}."
    if limit == "target":
        return f"{_record('broke', high, high.count(Result.BROKE))}: {why}."
    what = "The harness saturated first" if limit == "harness" else "Trials were inconclusive"
    return (
        f"{what}, at {per_s(high.rate_per_s)}: {why}. The target's own limit was not found, "
        "so any rate that held is only a lower bound."
    )


def _so_far(claim: Claim) -> str:
    readings = claim.readings
    if low := claim.low:
        above = bracket([r for r in readings if r.step.rate_per_s > low.rate_per_s])[1]
        hint = f"; {per_s(above.rate_per_s)} did not hold" if above else ""
        return f"The search did not finish: the rate is the highest shown to hold so far{hint}."
    if pace := pace_per_s(readings):
        return f"The capacity may be about {per_s(pace)}, but no rate below that has held yet."
    below, high = bracket(readings)
    hints = [f"nothing broke at {per_s(below[-1].rate_per_s)}"] if below else []
    hints += [f"{per_s(high.rate_per_s)} did not hold"] if high else []
    return f"No full trial has held{'; so far ' if hints else ''}{', and '.join(hints)}."
