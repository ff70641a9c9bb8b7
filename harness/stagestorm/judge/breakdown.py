"""The summary's figures for each stage and each tag. As for a bound, latency omits the warm-up."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from stagestorm.judge.latency import STAGE_COLUMNS, StageRuns, request_samples
from stagestorm.judge.ledger import Ledger
from stagestorm.judge.percentiles import Samples
from stagestorm.judge.scope import Mask, whole_run
from stagestorm.judge.summary import Percentiles, StageSummary, TagSummary
from stagestorm.outcomes import Outcome
from stagestorm.record.reader import Labels

_MAX_TAGS = 250
# Exact percentiles need all of a stage's durations at once. Beyond this, stages take turns.
_MAX_DURATIONS_HELD = 60_000_000


def percentiles(samples: Samples) -> Percentiles:
    return Percentiles(*samples.shown([50, 95, 99, 100]) or ())


def outcomes_of(ledger: Ledger, which: Mask | NDArray[np.intp]) -> dict[str, int]:
    codes, found = ledger.outcome.codes[which], dict.fromkeys(map(str, Outcome), 0)
    for code, outcome in enumerate(ledger.outcome.categories):
        found[outcome] = int(np.count_nonzero(codes == code))
    return found


def latency_of(ledger: Ledger, which: Mask | NDArray[np.intp]) -> Percentiles:
    return percentiles(request_samples(ledger, which))


def by_tag(ledger: Ledger) -> dict[str, TagSummary]:
    if not (tags := ledger.outline.tags):
        return {}
    # With the requests grouped by case, a tag costs only as much as it has requests.
    ids = np.flatnonzero(ledger.select(whole_run(ledger.outline)).mask)
    narrowest = np.min_scalar_type(ledger.case.max(initial=0))  # Up to 16 bits sort in one pass.
    ids = ids[np.argsort(ledger.case[ids].astype(narrowest), kind="stable")]
    case, found = ledger.case[ids], {}
    for tag in sorted(tags, key=lambda name: -len(tags[name]))[:_MAX_TAGS]:
        cases = np.unique(np.array(tags[tag], case.dtype))
        spans = zip(
            np.searchsorted(case, cases), np.searchsorted(case, cases, "right"), strict=True
        )
        own = np.concatenate([ids[:0], *(ids[start:end] for start, end in spans)])
        judged = own[ledger.due_s[own] >= ledger.outline.warmup_s]
        found[tag] = TagSummary(len(own), outcomes_of(ledger, own), latency_of(ledger, judged))
    return dict(sorted(found.items()))


def by_stage(ledger: Ledger) -> dict[str, StageSummary]:
    found: dict[str, StageSummary] = {}
    for counts in in_turns(ledger.recording.counts("stages", "stage"), _MAX_DURATIONS_HELD):
        found |= _some_stages(ledger, counts)
    return found


def in_turns(runs: dict[str, int], max_runs: int) -> Iterator[dict[str, int]]:
    """Groups of stages with no more than `max_runs` runs in all, or of one stage."""
    turn: dict[str, int] = {}
    for stage, count in runs.items():
        if turn and sum(turn.values()) + count > max_runs:
            yield turn
            turn = {}
        turn[stage] = count
    if turn:
        yield turn


def _some_stages(ledger: Ledger, counts: dict[str, int]) -> dict[str, StageSummary]:
    samples: defaultdict[str, list[Samples]] = defaultdict(list)
    statuses, left_running = {stage: Counter[str]() for stage in counts}, Counter[str]()
    warmup_s = ledger.outline.warmup_s
    for part in ledger.recording.parts("stages", [*STAGE_COLUMNS, "left_running"]):
        stages, status = Labels.of(part["stage"]), Labels.of(part["status"])
        runs, left = StageRuns.of(ledger, part), part["left_running"].to_numpy()
        for code, stage in enumerate(stages.names):
            if stage in counts:
                own = np.flatnonzero(stages.codes == code)
                judged = own[ledger.due_s[runs.request[own]] >= warmup_s] if warmup_s else own
                samples[stage].append(runs.samples(judged))
                left_running[stage] += int(np.count_nonzero(left[own]))
                statuses[stage].update(status.counts(own))
    return {
        stage: StageSummary(
            runs=count,
            statuses=dict(statuses[stage].most_common()),
            latency_ms=percentiles(Samples.joined(samples.pop(stage))),
            left_running=left_running[stage],
        )
        for stage, count in counts.items()
    }
