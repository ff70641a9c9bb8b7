"""Finds the loads to explore at: those that the target bears with no fault."""

import math

from stagestorm.search.explore.model import (
    BRISK_PER_S,
    WRONG,
    Candidate,
    Observation,
    Terms,
    load_text,
)
from stagestorm.search.explore.notebook import Notebook, Steps

_MULTIPLE = 5
_MAX_LOAD = 500.0
_ROOM_FOR_ANOTHER = 9
_STEPS_DOWN = 2
_SLOWER, _SLOWER_SLACK_S = 3.0, 0.05


def settle_loads(book: Notebook) -> Steps[list[Candidate]]:
    """Sets `book.loads` or `book.unhealthy`. Returns the higher loads that gave wrong answers."""
    terms = book.terms
    for first in dict.fromkeys([_first_load(terms), terms.usual_load]):
        seen = yield from _healthy_run(book, first)
        if not _complaint(seen):
            break
    if seen.trouble or seen.symptoms or seen.lingering:
        book.unhealthy = Candidate((), first), seen
        return []
    book.loads.append(first)
    if first < _first_load(terms):
        _note(book, _first_load(terms), _complaint(book.history[Candidate((), _first_load(terms))]))
    else:
        yield from _climb(book, first, seen)
    return [c for c, tried in book.history.items() if tried.shows(WRONG)][-1:]


def unreached(book: Notebook) -> list[float]:
    """The loads that an expectation about a phase needs, and at which no fault could be tried."""
    return [
        load
        for load in book.terms.bound_loads
        if load < book.loads[0] or (BRISK_PER_S < load <= _MAX_LOAD and load not in book.loads)
    ]


def highest_load(terms: Terms) -> float:
    return min(max(terms.usual_load, _MAX_LOAD), terms.max_load)


def between(low: float, high: float) -> float | None:
    """A round load half way up, by ratio. None if they are too close for one."""
    middle = float(f"{math.sqrt(low * high):.1g}")
    return middle if 1.25 * low <= middle <= high / 1.25 else None


def _first_load(terms: Terms) -> float:
    if terms.closed_loop:
        return terms.usual_load
    return max(terms.usual_load, min(BRISK_PER_S, terms.max_load))


def _climb(book: Notebook, first: float, usual: Observation) -> Steps[None]:
    terms, most = book.terms, highest_load(book.terms)
    high: float | None = min(max(terms.peak_load, _MULTIPLE * first), most)
    if high and high < terms.peak_load:
        _note(book, terms.peak_load, f"trials stay at {load_text(high, terms)} or below")
    for _ in range(1 + _STEPS_DOWN):
        if not high or high <= first or (yield from _admit(book, high, usual)):
            break
        high = between(first, high)
    if book.loads[-1] >= _ROOM_FOR_ANOTHER * first and (middle := between(first, book.loads[-1])):
        yield from _admit(book, middle, usual)
    if not terms.closed_loop and first >= 2 * BRISK_PER_S:
        yield from _admit(book, BRISK_PER_S, usual)
    for load in terms.bound_loads:
        if load <= most and Candidate((), load) not in book.history:
            yield from _admit(book, load, usual)


def _admit(book: Notebook, load: float, usual: Observation) -> Steps[bool]:
    seen = yield from book.run(Candidate((), load), "healthy")
    if complaint := _complaint(seen, usual):
        _note(book, load, complaint)
    else:
        book.loads = sorted([*book.loads, load])
    return not complaint


def _healthy_run(book: Notebook, load: float) -> Steps[Observation]:
    """The first run sets the pace, so a second has the warm-up that a cold target needs."""
    seen = yield from book.run(Candidate((), load), "healthy")
    if not seen.trouble and not seen.shows(WRONG) and (_complaint(seen) or seen.cold_s):
        seen = yield from book.run(Candidate((), load), "healthy")
    return seen


def _complaint(seen: Observation, usual: Observation | None = None) -> str:
    if seen.trouble:
        return f"a run with no fault was inconclusive. {seen.trouble.rstrip('.')}"
    if seen.symptoms:
        return f"it breaks with no fault ({seen.symptoms[0].name}: {seen.symptoms[0].evidence})"
    is_slow = usual and seen.p95_s > _SLOWER * usual.p95_s + _SLOWER_SLACK_S
    return "it falls behind with no fault" if seen.lingering or is_slow else ""


def _note(book: Notebook, load: float, why: str) -> None:
    book.notes.append(f"No fault was tried at {load_text(load, book.terms)}: {why}.")
