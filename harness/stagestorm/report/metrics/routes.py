"""Pairs the route that a request's case expects with the route that it got.

Its row comes from a Locust worker and its events from an actor, in either order.
"""

import json
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence

from stagestorm.judge.routing import ROUTE_CHECK
from stagestorm.masking import Secrets
from stagestorm.outcomes import Outcome
from stagestorm.processes.wire import REPORT_EVERY_S
from stagestorm.record.rows import EventRow, RequestRow
from stagestorm.report.metrics.families import Counter
from stagestorm.report.metrics.labels import UNKNOWN, Vocabulary
from stagestorm.report.metrics.unpaired import trim

ANY = "(any)"
_WAIT_S = 2 * REPORT_EVERY_S


class Routes:
    """Counts a request once, by the rules of `route_accuracy`."""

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
        """By request, each router's latest choice."""
        self._silent: dict[int, str] = {}
        """What was expected of requests whose actor may yet tell their route."""
        counter.start((name, name, "right") for name in self._names.values())

    def decided(self, events: Sequence[EventRow]) -> None:
        for event in events:
            if event.request is not None:
                self._chosen.setdefault(event.request, {})[event.subject] = event.value
        for request in self._silent.keys() & {event.request for event in events}:
            self._count(self._silent.pop(request), [*self._chosen.pop(request).values()])

    def ended(self, rows: Sequence[RequestRow]) -> None:
        self._ended.append((self._clock() + _WAIT_S, rows))

    def settle(self, *, final: bool = False) -> None:
        """Count the requests whose events have had time to arrive."""
        while self._ended and (final or self._ended[0][0] <= self._clock()):
            rows = self._ended.popleft()[1]
            for row in rows if self._expected or self._chosen else ():
                self._pair(row)
        trim(self._chosen)
        trim(self._silent)

    def _pair(self, row: RequestRow) -> None:
        expected, chosen = self._expected.get(row.case), self._chosen.pop(row.id, None)
        routes = [*chosen.values()] if chosen else []
        if expected is None:
            if routes:
                self._counter.add((ANY, self._names[routes[-1]], "unchecked"))
        elif row.detail and ROUTE_CHECK.fullmatch(row.detail.kind or ""):
            self._count(expected, [r for r in (_shown(row.detail.got), *routes) if r != expected])
        elif routes:
            self._count(expected, routes)
        elif row.outcome == Outcome.OK:
            self._count(expected, [expected])
        elif row.outcome != Outcome.UNSENT:
            self._silent[row.id] = expected

    def _count(self, expected: str, routes: Sequence[str | None]) -> None:
        name = self._names[expected]
        if expected in routes:
            self._counter.add((name, name, "right"))
        else:
            self._counter.add((name, self._names[routes[-1]] if routes else UNKNOWN, "wrong"))


def _shown(got: str | None) -> str | None:
    """The route that a failed check found, which it shows as JSON."""
    try:
        return str(json.loads(got or ""))
    except ValueError:
        return None
