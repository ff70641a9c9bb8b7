"""The summary's figures for each stage and each tag."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from stagestorm.judge.ledger import Ledger
from stagestorm.judge.scope import Floats, Mask, whole_run
from stagestorm.judge.summary import Percentiles, StageSummary, TagSummary
from stagestorm.outcomes import Outcome
from stagestorm.record.labels import Labels
from stagestorm.record.reader import Recording

_MOST_TAGS = 250
# Exact percentiles need all of a stage's durations at once. Beyond this, stages take turns.
_MOST_DURATIONS_HELD = 80_000_000


def percentiles(values: Floats) -> Percentiles:
    values = values[~np.isnan(values)]
    if not len(values):
        return Percentiles()
    return Percentiles(*map(float, np.percentile(values, [50, 95, 99, 100], overwrite_input=True)))


def outcomes_of(ledger: Ledger, which: Mask | NDArray[np.intp]) -> dict[str, int]:
    codes, found = ledger.outcome.codes[which], dict.fromkeys(map(str, Outcome), 0)
    for code, outcome in enumerate(ledger.outcome.categories):
        found[outcome] = int(np.count_nonzero(codes == code))
    return found


def latency_of(ledger: Ledger, which: Mask | NDArray[np.intp]) -> Percentiles:
    return percentiles(ledger.latency_ms[which][ledger.answered[which] | ledger.timed_out[which]])


def by_tag(ledger: Ledger) -> dict[str, TagSummary]:
    if not (tags := ledger.outline.tags):
        return {}
    # With the requests grouped by case, a tag costs only as much as it has requests.
    ids = np.flatnonzero(ledger.select(whole_run(ledger.outline)).mask)
    narrowest = np.min_scalar_type(ledger.case.max(initial=0))  # Up to 16 bits sort in one pass.
    ids = ids[np.argsort(ledger.case[ids].astype(narrowest), kind="stable")]
    case, found = ledger.case[ids], {}
    for tag in sorted(tags, key=lambda name: -len(tags[name]))[:_MOST_TAGS]:
        cases = np.unique(np.array(tags[tag], case.dtype))
        spans = zip(
            np.searchsorted(case, cases), np.searchsorted(case, cases, "right"), strict=True
        )
        own = np.concatenate([ids[:0], *(ids[start:end] for start, end in spans)])
        found[tag] = TagSummary(len(own), outcomes_of(ledger, own), latency_of(ledger, own))
    return dict(sorted(found.items()))


def by_stage(recording: Recording) -> dict[str, StageSummary]:
    found: dict[str, StageSummary] = {}
    for runs in in_turns(recording.counts("stages", "stage"), _MOST_DURATIONS_HELD):
        found |= _some_stages(recording, runs)
    return found


def in_turns(runs: dict[str, int], most: int) -> Iterator[dict[str, int]]:
    """Groups of stages with no more than `most` runs in all, or of one stage."""
    turn: dict[str, int] = {}
    for stage, count in runs.items():
        if turn and sum(turn.values()) + count > most:
            yield turn
            turn = {}
        turn[stage] = count
    if turn:
        yield turn


def _some_stages(recording: Recording, runs: dict[str, int]) -> dict[str, StageSummary]:
    durations_ms = {stage: np.empty(count) for stage, count in runs.items()}
    statuses = {stage: Counter[str]() for stage in runs}
    filled, left_running = Counter[str](), Counter[str]()
    for part in recording.parts("stages", ["stage", "duration_ms", "status", "left_running"]):
        stages, status = Labels.of(part["stage"]), Labels.of(part["status"])
        duration_ms, left = part["duration_ms"].to_numpy(), part["left_running"].to_numpy()
        for code, stage in enumerate(stages.names):
            if stage in runs:
                own = np.flatnonzero(stages.codes == code)
                durations_ms[stage][filled[stage] :][: len(own)] = duration_ms[own]
                filled[stage] += len(own)
                left_running[stage] += int(np.count_nonzero(left[own]))
                statuses[stage].update(status.counts(own))
    return {
        stage: StageSummary(
            runs=count,
            statuses=dict(statuses[stage].most_common()),
            latency_ms=percentiles(durations_ms.pop(stage)),
            left_running=left_running[stage],
        )
        for stage, count in runs.items()
    }
