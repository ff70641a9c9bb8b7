"""The metrics that need both a request's row and what its actor reported: routes and stage times.

The row comes from a Locust worker. The two arrive in either order, and one may never arrive.
"""

import json
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any

from stagestorm.judge.routing import ROUTE_CHECK
from stagestorm.masking import Secrets
from stagestorm.outcomes import Kind, Outcome
from stagestorm.processes.wire import REPORT_EVERY_S
from stagestorm.record.rows import EventRow, RequestRow, StageRow, StageStatus
from stagestorm.report.metrics.catalogue import UNKNOWN, Catalogue, Counter, Vocabulary

ANY = "(any)"
_WAIT_S = 2 * REPORT_EVERY_S

_FAILED = (StageStatus.FAIL, StageStatus.RETRY)

_MAX_UNPAIRED = 100_000


class RouteCounter:
    """Counts each request's expected and chosen route once, by the rules of `route_accuracy`."""

    def __init__(
        self,
        counter: Counter,
        cases_by_route: Mapping[str, Sequence[int]],
        secrets: Secrets,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._counter = counter
        self._clock = clock
        self._expected = {case: route for route, cases in cases_by_route.items() for case in cases}
        self._names = Vocabulary(secrets, cases_by_route)
        self._ended: deque[tuple[float, Sequence[RequestRow]]] = deque()
        self._chosen: dict[int, dict[str | None, str | None]] = {}
        """Each router's latest choice, by request."""
        self._awaiting_route: dict[int, str] = {}
        """The expected routes of ended requests whose route event may still arrive."""
        counter.start((name, name, "right") for name in self._names.values())

    def decided(self, events: Sequence[EventRow]) -> None:
        for event in events:
            if event.request is not None:
                self._chosen.setdefault(event.request, {})[event.subject] = event.value
        for request in self._awaiting_route.keys() & {event.request for event in events}:
            self._count(self._awaiting_route.pop(request), [*self._chosen.pop(request).values()])

    def ended(self, rows: Sequence[RequestRow]) -> None:
        self._ended.append((self._clock() + _WAIT_S, rows))

    def settle(self, *, final: bool = False) -> None:
        """Counts the requests whose events have had time to arrive."""
        while self._ended and (final or self._ended[0][0] <= self._clock()):
            rows = self._ended.popleft()[1]
            for row in rows if self._expected or self._chosen else ():
                self._pair(row)
        _drop_oldest(self._chosen)
        _drop_oldest(self._awaiting_route)

    def _pair(self, row: RequestRow) -> None:
        expected, chosen = self._expected.get(row.case), self._chosen.pop(row.id, None)
        routes = [*chosen.values()] if chosen else []
        if expected is None:
            if routes:
                self._counter.add((ANY, self._names[routes[-1]], "unchecked"))
        elif row.detail and ROUTE_CHECK.fullmatch(row.detail.kind or ""):
            self._count(
                expected, [r for r in (_route_in(row.detail.got), *routes) if r != expected]
            )
        elif routes:
            self._count(expected, routes)
        elif row.outcome == Outcome.OK:
            self._count(expected, [expected])
        elif row.outcome != Outcome.UNSENT:
            self._awaiting_route[row.id] = expected

    def _count(self, expected: str, routes: Sequence[str | None]) -> None:
        name = self._names[expected]
        if expected in routes:
            self._counter.add((name, name, "right"))
        else:
            self._counter.add((name, self._names[routes[-1]] if routes else UNKNOWN, "wrong"))


def _route_in(got: str | None) -> str | None:
    """The route in a failed check's `got`, which is JSON."""
    try:
        return str(json.loads(got or ""))
    except ValueError:
        return None


class StageTimer:
    """Counts and times the runs of stages.

    An interrupted run is timed only if its request timed out. Otherwise a sibling's failure cut it
    short, and its time would make the stage look fast.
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
        _drop_oldest(self._interrupted)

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
        _drop_oldest(self._out_of_time)

    def _time(self, stage: str, runs: Sequence[StageRow]) -> None:
        self._metrics.stage_latency.add((self._names[stage],), [run.duration_ms for run in runs])


def _drop_oldest(by_request: dict[int, Any]) -> None:
    """Bounds the size by dropping the oldest entries, whose other half will not arrive."""
    if len(by_request) > _MAX_UNPAIRED:
        for request in [*islice(by_request, len(by_request) - _MAX_UNPAIRED // 2)]:
            del by_request[request]
