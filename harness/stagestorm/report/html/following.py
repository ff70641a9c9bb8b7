"""A run that is going, added up for the live page. However long it goes, its size is bounded."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stagestorm.judge.examples import CONFIRMING_S
from stagestorm.judge.summary import Example
from stagestorm.outcomes import GOOD, Outcome
from stagestorm.plan.traffic import MAX_SHAPE_S
from stagestorm.record.manifest import Outline
from stagestorm.record.rows import (
    CallRow,
    Detail,
    EventRow,
    RequestRow,
    ResourceRow,
    Sink,
    StageRow,
)
from stagestorm.record.tables import TABLES
from stagestorm.report.html.bins import Bins, Labels
from stagestorm.report.html.charts import Timeline, timeline
from stagestorm.report.html.latencies import BucketedLatencies
from stagestorm.report.html.tally import COLUMNS, Tally
from stagestorm.report.live import Live

_BINS = 400
_FIRST_WIDTH_S = 0.5
_MAX_GROUPS = 200
_MAX_EXAMPLES = 10


@dataclass(frozen=True)
class Status:
    name: str
    elapsed_s: float
    duration_s: float | None
    """None if a locustfile's shape decides."""
    phase: str | None
    faults: list[str]
    scheduled: int
    outcomes: dict[str, int]
    checked: int
    in_flight: int
    offered_per_s: float | None


class Following(Sink):
    def __init__(self, outline: Outline, live: Live) -> None:
        self._outline, self._live = outline, live
        self._tally = Tally(Bins(_FIRST_WIDTH_S, _BINS * _FIRST_WIDTH_S), BucketedLatencies(_BINS))
        self._checked = 0
        self._groups: dict[tuple[Outcome, str | None, str | None], list[Any]] = {}
        """For each way of going wrong, its first request and how many there have been."""

    def requests(self, rows: Sequence[RequestRow]) -> None:
        statuses = [row.exchange and row.exchange.status for row in rows]
        self._add("requests", rows, status=statuses)
        for row in rows:
            self._checked += row.checked
            if row.outcome not in GOOD:
                detail = row.detail or Detail()
                if group := self._groups.get(key := (row.outcome, detail.kind, detail.stage)):
                    group[1] += 1
                elif len(self._groups) < _MAX_GROUPS:
                    self._groups[key] = [row, 1]

    def stages(self, rows: Sequence[StageRow]) -> None:
        self._add("stages", rows)

    def events(self, rows: Sequence[EventRow]) -> None:
        self._add("events", rows)

    def calls(self, rows: Sequence[CallRow]) -> None:
        self._add("calls", rows)

    def resources(self, rows: Sequence[ResourceRow]) -> None:
        """These come four times a second, whatever the target does."""
        self._add("resources", rows)
        if (per_s := self._live.offered_per_s) is not None:
            now = self._tally.bins.of(np.array([self._live.elapsed_s]))
            self._tally.planned_per_s.add(Labels.all("planned", 1), now, np.array([per_s]))

    def status(self) -> Status:
        live, outline = self._live, self._outline
        open_ended = outline.closed_loop and outline.duration_s == MAX_SHAPE_S
        return Status(
            name=outline.name,
            elapsed_s=live.elapsed_s,
            duration_s=None if open_ended else outline.duration_s,
            phase=live.phase,
            faults=sorted(live.active_faults),
            scheduled=0 if outline.closed_loop else outline.scheduled,
            outcomes={str(outcome): live.outcomes[outcome] for outcome in Outcome},
            checked=self._checked,
            in_flight=live.in_flight,
            offered_per_s=live.offered_per_s,
        )

    def timeline(self) -> Timeline:
        return timeline(self._caught_up(), self._outline, self._live.elapsed_s)

    def examples(self, *, wrong: bool) -> list[Example]:
        """The commonest groups of wrong answers, or else of requests with no answer."""
        groups = [g for key, g in self._groups.items() if (key[0] == Outcome.WRONG) == wrong]
        groups.sort(key=lambda group: -group[1])
        return [self._example(row, count) for row, count in groups[:_MAX_EXAMPLES]]

    def _example(self, row: RequestRow, count: int) -> Example:
        ended_s = row.due_s + (row.latency_ms or 0) / 1000 + CONFIRMING_S
        faults = [
            name
            for name, history in self._tally.faults.items()
            if any(to_s >= row.due_s for _, to_s, _ in history.spans(ended_s))
        ]
        detail = (row.detail or Detail())._asdict()
        del detail["got_empty"]
        return Example(
            count=count,
            outcome=str(row.outcome),
            request=row.id,
            due_s=row.due_s,
            faults=faults,
            **detail,
        )

    def _add(self, table: str, rows: Sequence[Any], **given: list[Any]) -> None:
        if not rows:
            return
        columns = {}
        for name in COLUMNS[table]:
            values = given.get(name) or list(map(attrgetter(name), rows))
            columns[name] = pa.array(values, TABLES[table].field(name).type)
        if "at_s" in columns:
            columns["at_s"] = pc.subtract(columns["at_s"], self._live.origin_at or 0.0)
        getattr(self._caught_up(), table)(pa.RecordBatch.from_pydict(columns))

    def _caught_up(self) -> Tally:
        while self._live.elapsed_s + self._tally.bins.width_s >= self._tally.bins.end_s:
            self._tally.widen()
        return self._tally
