"""Makes the ledger's rows for a locustfile, whose requests have no ids or cases of their own."""

import math
import time
from collections import Counter

from stagestorm.load.locust_worker.stalls import Stalls
from stagestorm.masking import Secrets
from stagestorm.outcomes import Outcome
from stagestorm.processes.wire import Progress
from stagestorm.record.rows import Detail, Exchange, RequestRow

# Names become tags. A file that names requests by their full URLs would make one for each.
_MAX_NAMES = 200
_OTHER = "(other)"


class Entries:
    def __init__(self, secrets: Secrets, origin_at: float) -> None:
        self.left_out: Counter[str] = Counter()
        """How many events of each name were custom metrics."""
        self._secrets = secrets
        self._origin_at = origin_at
        self._stalls = Stalls()
        self._end_s = math.inf
        self._count = 0
        self._rows: list[RequestRow] = []
        self._cases: dict[str, int] = {}
        self._names_reported = 0

    def progress(self) -> Progress:
        rows, self._rows = self._rows, []
        names = list(self._cases)[self._names_reported :]
        self._names_reported += len(names)
        return Progress(rows, self._count, names)

    def end_the_load(self, at_s: float) -> float:
        """A request that starts later is no part of the run. Returns that time, rounded."""
        self._end_s = max(0.001, math.ceil(at_s * 1000) / 1000)
        return self._end_s

    def counts(self, started_at: float) -> bool:
        return started_at - self._origin_at < self._end_s

    def draft(
        self,
        started_at: float,
        outcome: Outcome,
        latency_ms: float | None,
        detail: Detail | None,
        status: int | None = None,
    ) -> RequestRow:
        """A row with no id or case yet."""
        return RequestRow(
            id=-1,
            case=-1,
            due_s=max(0.0, started_at - self._origin_at),
            outcome=outcome,
            latency_ms=latency_ms,
            send_lag_ms=latency_ms and self._own_delay_ms(started_at, latency_ms),
            detail=detail,
            exchange=Exchange(status) if status else None,
        )

    def add(self, name: str, row: RequestRow, checked: bool = False) -> None:
        """One that began after the end is left out, unless it is a wrong answer."""
        is_wrong = row.outcome is Outcome.WRONG
        if row.due_s >= self._end_s:
            if not is_wrong:
                return
            row = row._replace(due_s=self._end_s - 1e-6)
        masked = row.detail and row.detail.masked(self._secrets)
        case, checked = self._case_of(name), checked or is_wrong
        self._rows.append(row._replace(id=self._count, case=case, checked=checked, detail=masked))
        self._count += 1

    def leave_out(self, name: str) -> None:
        self.left_out[self._among(self.left_out, name)] += 1

    def _case_of(self, name: str) -> int:
        return self._cases.setdefault(self._among(self._cases, name), len(self._cases))

    def _among(self, names: dict[str, int], name: str) -> str:
        name = self._secrets.excerpt(name, 100)
        return name if name in names or len(names) < _MAX_NAMES else _OTHER

    def _own_delay_ms(self, started_at: float, latency_ms: float) -> float:
        """Stalls excuse a timeout only as far as it was not overdue without them."""
        overdue_ms = max(0.0, (time.monotonic() - started_at) * 1000 - latency_ms)
        return min(latency_ms, max(0.0, self._stalls.since(started_at) * 1000 - overdue_ms))
