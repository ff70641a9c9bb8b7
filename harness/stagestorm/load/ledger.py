"""Accounts for requests that the harness gave up on, so that every request gets one outcome.

Such a request is `lost` if it may have been sent, and `unsent` if it certainly was not.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from stagestorm.outcomes import Kind, Outcome
from stagestorm.plan.schedule import CaseOrder, Schedule
from stagestorm.record.rows import Detail, RequestRow

_DETAILS = {
    cause: Detail(cause.value, message=message)
    for cause, message in {
        Kind.TOO_LATE: "the generator was more than a timeout behind",
        Kind.ACTOR_DIED: "its actor died",
        Kind.GENERATOR_DIED: "its Locust worker died or hung",
        Kind.CUT_SHORT: "the run was cut short",
    }.items()
}


def abandoned(request: int, case: int, due_s: float, cause: Kind, *, sent: bool) -> RequestRow:
    """The row of a request that the harness gave up on. If in doubt, `sent` is true."""
    outcome = Outcome.LOST if sent else Outcome.UNSENT
    return RequestRow(request, case, due_s, outcome, detail=_DETAILS[cause])


class RequestLedger:
    """Tracks which requests the workers have reported, and makes rows for the rest."""

    def __init__(
        self, schedule: Schedule | None, case_order: CaseOrder, seed: int, scheduled: int
    ) -> None:
        """A closed loop has no `schedule`, so its requests are counted as they are reported."""
        self._schedule = schedule
        self._case_order = case_order
        self._seed = seed
        self._reported = bytearray(scheduled)
        self._worker_of_turn: dict[int, int] = {}
        self._sent: dict[int, int] = {}
        self._failed_at_s: dict[int, float] = {}

    @property
    def scheduled(self) -> int:
        return len(self._reported)

    @property
    def sent(self) -> int:
        return sum(self._sent.values())

    def assign(self, worker: int, turns: Sequence[int]) -> None:
        """`turns` are those of the worker's `LoadShare`."""
        self._worker_of_turn.update(dict.fromkeys(turns, worker))

    def report(self, worker: int, rows: Sequence[RequestRow], sent: int) -> None:
        """`sent` is the worker's total so far."""
        self._sent[worker] = sent
        if self._schedule is None and rows:
            last = max(sent - 1, *(row.id for row in rows))
            self._reported += bytes(max(0, last + 1 - len(self._reported)))
        for row in rows:
            self._reported[row.id] = True

    def fail(self, worker: int, at_s: float) -> None:
        """The worker died, or was given up as hung."""
        self._failed_at_s[worker] = at_s

    def unreported(self, duration_s: float) -> Iterator[list[RequestRow]]:
        """Batches of rows for the requests that no worker reported. Call it after the load."""
        missing = ~np.frombuffer(self._reported, dtype=bool)
        if not missing.any():
            return
        if self._schedule is None:
            # Only the failed worker knew their cases and due times, so they go at the load's end.
            ids, due_s = np.flatnonzero(missing).tolist(), duration_s - 1e-6
            yield [abandoned(request, 0, due_s, Kind.GENERATOR_DIED, sent=True) for request in ids]
            return
        for chunk in self._schedule.chunks(self._case_order, self._seed):
            wanted = missing[chunk.id]
            columns = (column[wanted].tolist() for column in (chunk.id, chunk.case, chunk.due_s))
            yield list(map(self._unreported_row, *columns))

    def _unreported_row(self, request: int, case: int, due_s: float) -> RequestRow:
        worker = self._worker_of_turn[request % len(self._worker_of_turn)]
        if (failed_at_s := self._failed_at_s.get(worker)) is None:
            # A worker that ends in good order reports all that it sent.
            return abandoned(request, case, due_s, Kind.CUT_SHORT, sent=False)
        return abandoned(request, case, due_s, Kind.GENERATOR_DIED, sent=due_s <= failed_at_s)
