"""The judge's runs of each stage, in the order in which their requests were due."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagestorm.judge.breakdown import in_turns
from stagestorm.judge.latency import STAGE_COLUMNS, StageRuns
from stagestorm.judge.ledger import Ledger
from stagestorm.record.reader import Labels
from stagestorm.record.rows import StageStatus
from stagestorm.search.compare.readings import Timed

# One that was stopped because another stage failed is not itself to blame.
_FINISHED, _CUT_OFF, _FAILED, _STOPPED = range(4)
_ROW = np.dtype([("request", np.int32), ("duration_ms", np.float64), ("end", np.int8)])
_MAX_ROWS_HELD = 8_000_000


@dataclass(frozen=True)
class StageTimes:
    stage: str
    seen_ms: Timed
    net_ms: Timed
    """With the runs that time cut off ranked above the rest, however short they were."""
    failed: Timed


def stage_runs(ledger: Ledger) -> Iterator[StageTimes | None]:
    """Yields None between parts of the table, so that the caller may stop."""
    for turn in in_turns(ledger.recording.counts("stages", "stage"), _MAX_ROWS_HELD):
        rows = {stage: np.empty(count, _ROW) for stage, count in turn.items()}
        filled = dict.fromkeys(turn, 0)
        for part in ledger.recording.parts("stages", STAGE_COLUMNS):
            stages, status = Labels.of(part["stage"]), Labels.of(part["status"])
            runs = StageRuns.of(ledger, part)
            failed = status.among([StageStatus.FAIL, StageStatus.RETRY, StageStatus.BYPASSED])
            ends = [runs.finished, runs.cut_off, failed]
            end = np.select(ends, [_FINISHED, _CUT_OFF, _FAILED], _STOPPED)
            for code, stage in enumerate(stages.names):
                if stage in rows:
                    own = np.flatnonzero(stages.codes == code)
                    into = rows[stage][filled[stage] :][: len(own)]
                    into["request"], into["end"] = runs.request[own], end[own]
                    into["duration_ms"] = runs.duration_ms[own]
                    filled[stage] += len(own)
            yield None
        for stage in turn:
            yield _in_order(ledger, stage, rows.pop(stage))


def _in_order(ledger: Ledger, stage: str, rows: NDArray[Any]) -> StageTimes:
    due_s = ledger.due_s[rows["request"]]
    order = np.argsort(due_s, kind="stable")
    due_s, duration_ms, end = due_s[order], rows["duration_ms"][order], rows["end"][order]
    covered = ~np.isnan(duration_ms)
    seen = net = Timed(due_s[covered], duration_ms[covered], end[covered] > _CUT_OFF)
    if (cut_off := end[covered] == _CUT_OFF).any():
        top_ms = max(ledger.outline.timeout_s * 1000, float(seen.values.max()))
        net = Timed(seen.due_s, np.where(cut_off, top_ms, seen.values), seen.failed)
    ended = end != _STOPPED
    return StageTimes(stage, seen, net, Timed(due_s[ended], end[ended] != _FINISHED))
