"""Breaks the requests down by tag, by stage and by kind of failure, for the summary.

Latency leaves out the warm-up, as a bound on it does.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from stagestorm.judge.fault_timing import real_spans
from stagestorm.judge.latency import STAGE_COLUMNS, Samples, StageRuns, request_samples
from stagestorm.judge.ledger import Ledger
from stagestorm.judge.summary import Percentiles, RequestExample, StageSummary, TagSummary
from stagestorm.outcomes import Outcome
from stagestorm.record.reader import Labels
from stagestorm.record.tables import Mask

_MAX_TAGS = 250
# Exact percentiles need all of a stage's durations in memory. Above this many, the stages are read
# in batches.
_MAX_DURATIONS_HELD = 60_000_000

_MAX_EXAMPLES = 10
_DETAILS = ("kind", "stage", "message", "input", "expected", "got")
# The first request that a fault hits may end just before the injection is confirmed.
CONFIRMING_S = 0.05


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
    # Once the requests are sorted by case, the work for a tag is proportional to its requests.
    ids = np.flatnonzero(ledger.everything.mask)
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
    for counts in stage_batches(ledger.recording.counts("stages", "stage"), _MAX_DURATIONS_HELD):
        found |= _some_stages(ledger, counts)
    return found


def stage_batches(runs: dict[str, int], max_runs: int) -> Iterator[dict[str, int]]:
    """Yields groups of stages with at most `max_runs` runs in all. A larger stage is alone."""
    batch: dict[str, int] = {}
    for stage, count in runs.items():
        if batch and sum(batch.values()) + count > max_runs:
            yield batch
            batch = {}
        batch[stage] = count
    if batch:
        yield batch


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


def examples(ledger: Ledger, outcomes: Sequence[Outcome]) -> list[RequestExample]:
    """Groups the requests by outcome, kind and stage, and gives the first of each large group."""
    ids, sizes = _commonest(ledger, outcomes)
    full, found = ledger.recording.full_requests(ids), []
    for request, size in zip(ids, sizes, strict=True):
        text = {key: value for key, value in full.loc[request].items() if isinstance(value, str)}
        details = {key: text.get(key) for key in _DETAILS}
        due_s, faults = float(ledger.due_s[request]), _faults_met(ledger, request)
        found.append(
            RequestExample(
                size, text["outcome"], request=request, due_s=due_s, faults=faults, **details
            )
        )
    return found


def _faults_met(ledger: Ledger, request: int) -> list[str]:
    due_s = ledger.due_s[request]
    ended_s = due_s if math.isnan(ledger.ended_s[request]) else ledger.ended_s[request]
    return [
        name
        for name, spans in ledger.once(real_spans).items()
        if any(start - CONFIRMING_S <= ended_s and due_s <= end for start, end in spans)
    ]


def _commonest(ledger: Ledger, outcomes: Sequence[Outcome]) -> tuple[list[int], list[int]]:
    """The first request of each group, and the group's size."""
    if not (among := ledger.ended_in(outcomes)).any():
        return [], []
    group = np.zeros(np.count_nonzero(among), dtype=np.int64)
    for labels in (ledger.outcome, ledger.kind, ledger.recording.labels("stage")):
        group *= len(labels.categories) + 1
        group += labels.codes[among]
    _, firsts, sizes = np.unique(group, return_index=True, return_counts=True)
    order = np.lexsort((firsts, -sizes))[:_MAX_EXAMPLES]
    return np.flatnonzero(among)[firsts[order]].tolist(), sizes[order].tolist()
