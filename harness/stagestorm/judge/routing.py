"""Which way requests went: to the route that their case expects, and to a fallback."""

import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from stagestorm.judge.ledger import Ledger, Selection
from stagestorm.judge.measure import Measure, Note, Unmeasured, Why
from stagestorm.masking import MASK
from stagestorm.outcomes import Outcome
from stagestorm.record.events import FALLBACK_USED, ROUTE_DECIDED
from stagestorm.record.reader import Labels
from stagestorm.record.tables import Floats, Mask

ROUTE_CHECK = re.compile(r"check:(.*\.)?route")


class _RouteResults(NamedTuple):
    right: Mask
    wrong: Mask
    unknown: Mask


def fallback_rate(requests: Selection) -> Measure:
    """Unlike `degraded_rate`, it counts a fallback that gave a wrong answer, or came too late."""
    ledger, total = requests.ledger, requests.count()
    used = ledger.once(fell_back)
    seen, unknown = requests.count(used), requests.count(ledger.unreported & ~used)
    return Measure(seen, seen, seen + unknown, total).divided_by(total)


def route_accuracy(requests: Selection) -> Measure:
    """The share routed as their case expects, of the requests that got as far as a route."""
    if not requests.ledger.outline.routes:
        raise Unmeasured(Why.NO_ROUTES)
    right, wrong, unknown = map(requests.count, requests.ledger.once(_routes))
    if not (routed := right + wrong):
        raise Unmeasured(Why.NONE_ROUTED)
    return Measure(
        right / routed,
        right / (routed + unknown),
        (right + unknown) / (routed + unknown),
        routed,
        if_undecided=Note(Why.ROUTES_UNKNOWN, count=unknown),
    )


def fell_back(ledger: Ledger) -> Mask:
    return ledger.ended_in([Outcome.DEGRADED]) | ledger.emitted(FALLBACK_USED)


def misrouted(ledger: Ledger) -> Mask:
    """The requests that `route_accuracy` counts against the target."""
    return ledger.once(_routes).wrong if ledger.outline.routes else np.zeros_like(ledger.answered)


def _routes(ledger: Ledger) -> _RouteResults:
    routes = ledger.outline.routes
    last_case = max(int(ledger.case.max(initial=0)), *(max(c, default=0) for c in routes.values()))
    route_of_case = np.full(last_case + 1, -1, dtype=np.int32)
    for index, cases in enumerate(routes.values()):
        route_of_case[cases] = index
    expected = route_of_case[ledger.case]
    decided, as_expected = _decisions(ledger, expected)
    checks = filter(ROUTE_CHECK.fullmatch, ledger.kind.categories)
    wrong = (decided & ~as_expected) | ledger.of_kind(checks)
    # Only `ok` shows that the route's check passed: checking stops at the first failure, and a
    # fallback's answer may have different checks.
    right = (as_expected | ledger.ended_in([Outcome.OK])) & ~wrong
    unknown = ledger.ended_in([Outcome.DEGRADED, Outcome.WRONG]) | ledger.unreported
    unknown |= ledger.ungraded
    expects = expected >= 0
    return _RouteResults(right & expects, wrong & expects, unknown & ~right & ~wrong & expects)


def _decisions(ledger: Ledger, expected: NDArray[np.int32]) -> tuple[Mask, Mask]:
    """The requests that were routed, and those that some router sent as their case expects.

    A conversation is routed at each turn, and the route expected is that of the last.
    """
    index_of = {route: index for index, route in enumerate(ledger.outline.routes)}
    decided, as_expected = np.zeros((2, len(expected)), dtype=bool)
    last_at_s: defaultdict[object, Floats] = defaultdict(lambda: np.full(len(expected), -np.inf))
    agreed: defaultdict[object, Mask] = defaultdict(lambda: np.zeros_like(decided))
    for events in ledger.events_in_parts(["at_s", "subject", "value", "request"], ROUTE_DECIDED):
        # A route that was masked as a secret cannot be compared. Its case's check still can.
        is_masked = pc.match_substring(events["value"].cast("string"), MASK).fill_null(False)
        events = events.filter(pc.and_not(events["request"].is_valid(), is_masked)).sort_by("at_s")
        request, at_s = events["request"].to_numpy(), events["at_s"].to_numpy()
        routers, routes = Labels.of(events["subject"]), Labels.of(events["value"])
        route = np.array([index_of.get(name, -2) for name in routes.names]).take(routes.codes)
        decided[request] = True
        for code in np.flatnonzero(np.bincount(routers.codes)):
            router = routers.names[code]
            own = np.flatnonzero(routers.codes == code)
            own = own[at_s[own] >= last_at_s[router][request[own]]]
            # Of several values for one index, numpy keeps the last.
            last_at_s[router][request[own]] = at_s[own]
            agreed[router][request[own]] = route[own] == expected[request[own]]
    for by_router in agreed.values():
        as_expected |= by_router
    return decided, as_expected
