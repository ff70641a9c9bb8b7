"""Every row goes to the run folder, to the live views and to the guard rails."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from stagestorm.plan.loader import LoadedPlan
from stagestorm.plan.schedule import Arrivals, CaseOrder, Schedule
from stagestorm.processes.wire import Observations
from stagestorm.record.journal import recover
from stagestorm.record.manifest import Manifest
from stagestorm.record.reader import Recording
from stagestorm.record.recent import RecentRows
from stagestorm.record.rows import CallRow, EventRow, RequestRow, ResourceRow, Sink
from stagestorm.record.saver import Saver


class _Scheduled(msgspec.Struct):
    """As the journal keeps it, so a later release must work out the same requests from it."""

    schedule: Schedule
    deck: CaseOrder
    seed: int


def saving(folder: Path, manifest: Manifest, loaded: LoadedPlan, scratch: Path) -> Saver:
    schedule = loaded.traffic.schedule
    scheduled = schedule and _Scheduled(schedule, loaded.cases.deck, loaded.plan.seed)
    return Saver(folder, manifest, msgspec.msgpack.encode(scheduled), scratch)


def open_run(folder: Path) -> Recording:
    """Recovers the run first, if it was killed or its disk filled. Raises SetupError."""
    return recover(folder, _arrivals)


def _arrivals(saved: bytes) -> Iterator[Arrivals]:
    scheduled = msgspec.msgpack.decode(saved, type=_Scheduled)
    return scheduled.schedule.chunks(scheduled.deck, scheduled.seed)


class Recorder:
    def __init__(self, sinks: Sequence[Sink], lately: RecentRows) -> None:
        self._sinks = sinks
        self._lately = lately

    def requests(self, rows: Sequence[RequestRow]) -> None:
        self._add("requests", rows)

    def observations(self, seen: Observations) -> None:
        self._add("stages", seen.stages)
        self.events(seen.events)

    def events(self, rows: Sequence[EventRow]) -> None:
        self._add("events", rows)

    def resources(self, rows: Sequence[ResourceRow]) -> None:
        self._add("resources", rows)

    def calls(self, rows: Sequence[CallRow]) -> None:
        self._add("calls", rows)

    def _add(self, table: str, rows: Sequence[object]) -> None:
        if rows:
            for sink in self._sinks:
                getattr(sink, table)(rows)
            self._lately.add(table, rows)
