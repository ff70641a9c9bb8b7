"""Each stage's runs, covering what a verdict's percentile of that stage covers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagestorm.judge.breakdown import in_turns
from stagestorm.judge.ledger import Ledger
from stagestorm.outcomes import Kind
from stagestorm.record.labels import Labels
from stagestorm.record.rows import StageStatus
from stagestorm.search.compare.readings import Timed

_FINISHED, _CUT_OFF, _FAILED, _OTHER = range(4)
_ROW = np.dtype([("request", np.int32), ("duration_ms", np.float64), ("end", np.int8)])
_MOST_ROWS_HELD = 8_000_000


@dataclass(frozen=True)
class StageRuns:
    stage: str
    seen_ms: Timed
    net_ms: Timed
    """With the runs that time cut off ranked above the rest, however short they were."""
    failed: Timed


def stage_runs(ledger: Ledger) -> Iterator[StageRuns | None]:
    """Yields None between parts of the table, so that the caller may stop."""
    out_of_time = ledger.timed_out | ledger.of_kind([Kind.STAGE_TIMEOUT])
    for turn in in_turns(ledger.recording.counts("stages", "stage"), _MOST_ROWS_HELD):
        rows = {stage: np.empty(count, _ROW) for stage, count in turn.items()}
        filled = dict.fromkeys(turn, 0)
        for part in ledger.recording.parts("stages", ["request", "stage", "duration_ms", "status"]):
            stages, status = Labels.of(part["stage"]), Labels.of(part["status"])
            request, duration_ms = part["request"].to_numpy(), part["duration_ms"].to_numpy()
            interrupted = status.among([StageStatus.INTERRUPTED]) & out_of_time[request]
            cut_off = status.among([StageStatus.UNFINISHED]) | interrupted
            ends = [
                status.among([StageStatus.OK, StageStatus.SKIP, StageStatus.CANCEL]),
                cut_off & ~ledger.trouble[request],
                status.among([StageStatus.FAIL, StageStatus.RETRY, StageStatus.BYPASSED]),
            ]
            end = np.select(ends, [_FINISHED, _CUT_OFF, _FAILED], _OTHER)
            for code, stage in enumerate(stages.names):
                if stage in rows:
                    own = np.flatnonzero(stages.codes == code)
                    into = rows[stage][filled[stage] :][: len(own)]
                    into["request"], into["end"] = request[own], end[own]
                    into["duration_ms"] = duration_ms[own]
                    filled[stage] += len(own)
            yield None
        for stage in turn:
            yield _in_order(ledger, stage, rows.pop(stage))


def _in_order(ledger: Ledger, stage: str, rows: NDArray[Any]) -> StageRuns:
    due_s = ledger.due_s[rows["request"]]
    order = np.argsort(due_s, kind="stable")
    due_s, duration_ms, end = due_s[order], rows["duration_ms"][order], rows["end"][order]
    covered = (end <= _CUT_OFF) & ~np.isnan(duration_ms)
    seen = net = Timed(due_s[covered], duration_ms[covered])
    if (cut_off := end[covered] == _CUT_OFF).any():
        top_ms = max(ledger.outline.timeout_s * 1000, float(seen.values.max()))
        net = Timed(seen.due_s, np.where(cut_off, top_ms, seen.values))
    ended = end != _OTHER
    return StageRuns(stage, seen, net, Timed(due_s[ended], end[ended] != _FINISHED))
