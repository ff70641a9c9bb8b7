"""Whether two calls with one body came from one request, which the proxy cannot see."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagestorm.judge.calls import call_span_s
from stagestorm.judge.ledger import Ledger
from stagestorm.judge.scope import Mask, whole_run

Columns = dict[str, NDArray[Any]]
Wanted = Callable[[Columns], Mask]

_FEWEST = 10


def call_parts(
    ledger: Ledger, dependency: str, columns: Sequence[str], wanted: Wanted
) -> Iterator[Columns]:
    """There may be more calls than fit in memory, so only those that are wanted are kept."""
    from_s, _ = call_span_s(ledger, whole_run(ledger.outline))
    for part in ledger.recording.parts("calls", ["at_s", *columns], {"dependency": [dependency]}):
        calls = {name: part[name].to_numpy() for name in part.column_names}
        kept = wanted(calls) & (calls["at_s"] >= from_s)
        yield {name: column[kept] for name, column in calls.items()}


def bodies_of(ledger: Ledger, dependency: str, wanted: Wanted) -> tuple[NDArray[np.int64], int]:
    """The different bodies of those calls, sorted, and the number of calls."""
    parts = call_parts(ledger, dependency, ["fingerprint", "status"], wanted)
    bodies = np.concatenate([part["fingerprint"] for part in parts])
    bodies.sort()
    is_first = np.ones(len(bodies), dtype=bool)
    is_first[1:] = bodies[1:] != bodies[:-1]
    return bodies[is_first], len(bodies)


def count_bodies(ledger: Ledger, dependency: str, from_s: float, to_s: float) -> int:
    def wanted(calls: Columns) -> Mask:
        return np.asarray((from_s <= calls["at_s"]) & (calls["at_s"] < to_s))

    return len(bodies_of(ledger, dependency, wanted)[0])


def served_once(ledger: Ledger, dependency: str) -> bool:
    """So it is where each request has a body of its own, but also behind a cache."""
    bodies, served = bodies_of(ledger, dependency, lambda calls: calls["status"] < 400)
    return served >= _FEWEST and (served - len(bodies)) / served <= 0.02


def most_requests_bring_a_body(ledger: Ledger, dependency: str) -> bool:
    requests = ledger.select(whole_run(ledger.outline)).count()
    return count_bodies(ledger, dependency, -np.inf, np.inf) >= requests / 2


def new_bodies_keep_coming(ledger: Ledger, dependency: str) -> bool:
    """They do to a dependency that gets a share of the requests. They dry up as a cache fills."""
    first_s, last_s = np.inf, -np.inf
    for part in call_parts(ledger, dependency, [], lambda calls: np.isfinite(calls["at_s"])):
        first_s, last_s = part["at_s"].min(initial=first_s), part["at_s"].max(initial=last_s)
    due_s = ledger.due_s[(first_s <= ledger.due_s) & (ledger.due_s <= last_s)]
    if not len(due_s):
        return False
    # Thirds of the requests, not of the time, so that a change of load makes no difference.
    ends_s = (*np.quantile(due_s, [1 / 3, 2 / 3]), np.inf)
    one, two, three = (count_bodies(ledger, dependency, -np.inf, end_s) for end_s in ends_s)
    return three - two >= max(_FEWEST, 0.6 * one)
