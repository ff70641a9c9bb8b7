"""Saves a run with its schedule, from which a killed run's unsent requests can be worked out."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from stagestorm.plan.loader import LoadedPlan
from stagestorm.plan.schedule import Arrivals, CaseOrder, Schedule
from stagestorm.record.journal import recover
from stagestorm.record.manifest import Manifest
from stagestorm.record.reader import Recording
from stagestorm.record.saver import Saver


class _Scheduled(msgspec.Struct):
    """This is stored in the journal, so every later release must get the same requests from it."""

    schedule: Schedule
    deck: CaseOrder
    seed: int


def saving(folder: Path, manifest: Manifest, loaded: LoadedPlan, scratch: Path) -> Saver:
    schedule = loaded.traffic.schedule
    scheduled = schedule and _Scheduled(schedule, loaded.cases.order, loaded.plan.seed)
    return Saver(folder, manifest, msgspec.msgpack.encode(scheduled), scratch)


def open_run(folder: Path) -> Recording:
    """Recovers the run first, if it was killed or its disk filled. Raises SetupError."""
    return recover(folder, _arrivals)


def _arrivals(saved: bytes) -> Iterator[Arrivals]:
    scheduled = msgspec.msgpack.decode(saved, type=_Scheduled)
    return scheduled.schedule.chunks(scheduled.deck, scheduled.seed)
