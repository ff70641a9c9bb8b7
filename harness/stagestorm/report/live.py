"""A run's totals so far. They feed the progress line and /metrics, never a verdict."""

import time
from collections import Counter
from collections.abc import Sequence

from stagestorm.outcomes import Outcome
from stagestorm.plan.schedule import Schedule
from stagestorm.record.events import FAULT_ENDED, FAULT_STARTED
from stagestorm.record.manifest import Outline
from stagestorm.record.rows import EventRow, RequestRow, Sink


class Live(Sink):
    def __init__(self, outline: Outline, schedule: Schedule | None) -> None:
        self.outline = outline
        self.origin_at: float | None = None
        self.sent = 0
        self.outcomes: Counter[Outcome] = Counter(dict.fromkeys(Outcome, 0))
        self.active_faults: set[str] = set()
        self._schedule = schedule

    @property
    def elapsed_s(self) -> float:
        return 0.0 if self.origin_at is None else max(0.0, time.monotonic() - self.origin_at)

    @property
    def in_flight(self) -> int:
        return max(0, self.sent - self.outcomes.total() + self.outcomes[Outcome.UNSENT])

    @property
    def phase(self) -> str | None:
        """None before and after the load."""
        current = (w.name for w in self.outline.phases if self.elapsed_s < w.end_s)
        return None if self.origin_at is None else next(current, None)

    @property
    def offered_per_s(self) -> float | None:
        """None in a closed loop, where the target sets the pace."""
        if self._schedule is None:
            return None
        return self._schedule.rate_at(self.elapsed_s) if self.phase else 0.0

    def requests(self, rows: Sequence[RequestRow]) -> None:
        self.outcomes.update(row.outcome for row in rows)

    def events(self, rows: Sequence[EventRow]) -> None:
        for row in rows:
            if row.type == FAULT_STARTED:
                self.active_faults = self.active_faults | {str(row.subject)}
            elif row.type == FAULT_ENDED:
                self.active_faults = self.active_faults - {str(row.subject)}
