"""Percentiles of requests and of stages, from all the samples."""

import numpy as np

from stagestorm.judge.ledger import Selection
from stagestorm.judge.measure import Measure, Unmeasured, lands_on_timeout, percentile
from stagestorm.judge.scope import Floats
from stagestorm.outcomes import Kind
from stagestorm.record.labels import Labels
from stagestorm.record.rows import StageStatus

_FINISHED = (StageStatus.OK, StageStatus.SKIP, StageStatus.CANCEL)


def request_percentile(requests: Selection, percent: float) -> Measure | Unmeasured:
    """Covers answers and timeouts. Errors are left out, because they are often fast."""
    ledger = requests.ledger
    answered = requests.mask & ledger.answered
    covered_ms = ledger.latency_ms[answered | (requests.mask & ledger.timed_out)]
    if not len(covered_ms):
        return Unmeasured("no request in it was answered or timed out")
    timeouts_shown = len(covered_ms) - int(np.count_nonzero(answered))
    answered &= ~ledger.trouble
    answers_ms = ledger.latency_ms[answered]
    return _measure(
        percent,
        covered_ms,
        finished_ms=answers_ms,
        without_lag_ms=answers_ms - ledger.own_delay_ms[answered],
        timeouts=requests.count(ledger.timed_out & ~ledger.trouble),
        unknown=requests.count(ledger.trouble),
        timeouts_shown=timeouts_shown,
    )


def stage_percentile(requests: Selection, percent: float, stage: str) -> Measure | Unmeasured:
    """Covers the stage's runs that ended well, and ranks those cut off by time above them."""
    ledger = requests.ledger
    out_of_time = ledger.timed_out | ledger.of_kind([Kind.STAGE_TIMEOUT])
    # An actor that is blocked or dead reports nothing, and this stage may be the reason.
    unreported = ledger.trouble | ledger.of_kind([Kind.ACTOR_BLOCKED, Kind.ACTOR_DIED])
    finished_parts, cut_off_parts = [np.zeros(0)], [np.zeros(0)]
    columns = ["request", "duration_ms", "status"]
    for rows in ledger.recording.parts("stages", columns, {"stage": [stage]}):
        request, status = rows["request"].to_numpy(), Labels.of(rows["status"])
        duration_ms = rows["duration_ms"].to_numpy()
        covered = requests.mask[request] & ~np.isnan(duration_ms)
        finished = covered & status.among(_FINISHED)
        interrupted = status.among([StageStatus.INTERRUPTED])
        cut_off = status.among([StageStatus.UNFINISHED]) | (interrupted & out_of_time[request])
        cut_off &= covered & ~ledger.trouble[request]
        unreported[request[finished | cut_off]] = False
        finished_parts.append(duration_ms[finished])
        cut_off_parts.append(duration_ms[cut_off])
    timeouts = sum(map(len, cut_off_parts))
    covered_ms = np.concatenate([*finished_parts, *cut_off_parts])
    del finished_parts
    if not len(covered_ms):
        return Unmeasured(f"stage '{stage}' never ran to an end in it")
    finished_ms = covered_ms[: len(covered_ms) - timeouts]
    return _measure(
        percent,
        covered_ms,
        finished_ms=finished_ms,
        without_lag_ms=finished_ms,
        timeouts=timeouts,
        unknown=requests.count(unreported),
        timeouts_shown=timeouts,
    )


def _measure(
    percent: float,
    covered_ms: Floats,
    *,
    finished_ms: Floats,
    without_lag_ms: Floats,
    timeouts: int,
    unknown: int,
    timeouts_shown: int,
) -> Measure:
    on_timeout = lands_on_timeout(len(covered_ms) - timeouts_shown, timeouts_shown, percent)
    return Measure(
        observed=float(np.percentile(covered_ms, percent)),
        low=percentile(np.concatenate([without_lag_ms, np.zeros(unknown)]), timeouts, percent),
        high=percentile(finished_ms, timeouts + unknown, percent),
        samples=len(covered_ms),
        at_least=on_timeout,
        note="it lands on a timeout" if on_timeout else "",
    )
