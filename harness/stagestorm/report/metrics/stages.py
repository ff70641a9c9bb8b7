"""Counts the runs of stages, and times them."""

from collections import defaultdict
from collections.abc import Sequence

from stagestorm.outcomes import Kind, Outcome
from stagestorm.record.rows import RequestRow, StageRow, StageStatus
from stagestorm.report.metrics.catalogue import Catalogue
from stagestorm.report.metrics.labels import Vocabulary
from stagestorm.report.metrics.unpaired import trim

_FAILED = (StageStatus.FAIL, StageStatus.RETRY)


class Stages:
    """An interrupted run is timed only once its request is known to have run out of time.

    Any other was cut short by a sibling's failure, and would make its stage look fast.
    """

    def __init__(self, metrics: Catalogue, names: Vocabulary) -> None:
        self._metrics = metrics
        self._names = names
        self._out_of_time: dict[int, None] = {}
        self._interrupted: dict[int, list[StageRow]] = {}

    def ran(self, rows: Sequence[StageRow]) -> None:
        groups = defaultdict(list)
        for row in rows:
            groups[row.stage, row.status].append(row)
        for (stage, status), group in sorted(groups.items(), key=lambda g: g[0][1] in _FAILED):
            self._metrics.stage_runs.add((self._names[stage], status.value), len(group))
            if status in _FAILED:
                durations_ms = [run.duration_ms for run in group]
                self._metrics.stage_latency.add_failures((self._names[stage],), durations_ms)
            elif status != StageStatus.INTERRUPTED:
                self._time(stage, group)
            else:
                self._time(stage, [row for row in group if row.request in self._out_of_time])
                for row in group:
                    if row.request not in self._out_of_time:
                        self._interrupted.setdefault(row.request, []).append(row)
        trim(self._interrupted)

    def ended(self, rows: Sequence[RequestRow]) -> None:
        cut_off = defaultdict(list)
        for row in rows:
            interrupted = self._interrupted.pop(row.id, ())
            if row.outcome == Outcome.TIMEOUT or (
                row.detail and row.detail.kind == Kind.STAGE_TIMEOUT
            ):
                self._out_of_time[row.id] = None
                for run in interrupted:
                    cut_off[run.stage].append(run)
        for stage, runs in cut_off.items():
            self._time(stage, runs)
        trim(self._out_of_time)

    def _time(self, stage: str, runs: Sequence[StageRow]) -> None:
        self._metrics.stage_latency.add((self._names[stage],), [run.duration_ms for run in runs])
