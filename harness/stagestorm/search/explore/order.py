"""Chooses the next candidate, as a pure, seeded function of the trials so far.

The faults for each place come from the hints that each type of fault declares.
"""

import random
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import combinations, zip_longest
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from stagestorm.errors import SetupError, suggest
from stagestorm.plan.fault import Suggestion, fault_class, fault_types
from stagestorm.search.explore.model import (
    Candidate,
    ExploreSettings,
    FaultPlace,
    Observation,
    TrialFault,
    TrialHistory,
    woken,
)
from stagestorm.units import parse_duration_s, parse_share

MAX_FAULTS = 3
LONG = 4.0
"""The `length` of a hang that is to outlast a timeout inside the target."""

Faults = tuple[TrialFault, ...]
T = TypeVar("T")

_MIN_DELAY_S = 0.25
_DELAY_IN_LATENCIES = 3
_MIN_MILD_DELAY_MS = 10
_ROUND_DELAYS_MS = [int(step * 10**power) for power in range(1, 7) for step in (1, 2.5, 5)]


class Menu(NamedTuple):
    main: Faults
    """A pass needs a trial of each of these."""
    minor: Faults


class CandidateSpace:
    """The candidates at `loads`, each of which needs a healthy run in `history`."""

    def __init__(
        self, history: TrialHistory, loads: Sequence[float], settings: ExploreSettings, seed: int
    ) -> None:
        loads = sorted(loads, reverse=True)
        self._history, self._loads, self._settings = history, loads, settings
        fitting = ([load for load in loads if load <= most] for most in settings.bound_loads)
        # For each expectation about a phase, the highest load at which it applies.
        self._for_bounds = sorted({max(under) for under in fitting if under}, reverse=True)
        self._healthy = history[Candidate((), loads[-1])]
        at_top = history[Candidate((), loads[0])]
        places = {(p.aim, p.name): p for p in (*self._healthy.places, *at_top.places)}
        in_use = [place for _, place in sorted(places.items()) if place.use != 0]
        random.Random(seed).shuffle(in_use)
        # An exception from a whole stage only ends the request, so those come last.
        menus = [(place, self._menu(place)) for place in in_use]
        first = [[f for f in m.main if p.inner or f.hints.empties] for p, m in menus]
        self._main = _round_robin(first)
        self._on_whole_stages = [
            f for f in _round_robin(m.main for _, m in menus) if f not in self._main
        ]
        self._minor = _round_robin(m.minor for p, m in menus if p.inner)
        self._minor += _round_robin(m.minor for p, m in menus if not p.inner)

    def untried(self, causes: Collection[Candidate]) -> Iterator[Candidate]:
        """Likeliest first. Leaves out those that contain one of `causes`, and so would fail."""
        seen = set(self._history)
        known = [(frozenset(cause.faults), cause.load) for cause in causes]
        for each in self._in_order():
            if each in seen:
                continue
            seen.add(each)
            if not any(load <= each.load and f.issubset(each.faults) for f, load in known):
                yield each

    def first_round_left(self) -> list[Faults]:
        """The fault sets of the first round that lack a valid trial. A pass needs there to be none.

        Each needs a trial at some load, and at each load that an expectation about a phase needs.
        """
        trials = self._history.items()
        valid = {(c.faults, c.load) for c, seen in trials if not seen.inconclusive_reason}
        return [
            faults
            for faults in self._first_round()
            if not any((faults, load) in valid for load in self._loads)
            or not all((faults, load) in valid for load in self._for_bounds)
        ]

    def _first_round(self) -> list[Faults]:
        """Each main fault on each place: alone, or on a woken place, with what woke it."""
        sets = (*self._on_woken_places()[0], *_sets([*self._main, *self._on_whole_stages], 1))
        return list(dict.fromkeys(tuple(sorted(faults)) for faults in sets))

    def _in_order(self) -> Iterator[Candidate]:
        """The highest load comes first: what breaks under a low load mostly breaks under more."""
        top, lower = self._loads[:1], self._loads[1:]
        main, every = self._main, [*self._main, *self._on_whole_stages, *self._minor]
        fresh, further, remaining = self._on_woken_places()
        absorbed = [fault for fault in main if self._is_absorbed(fault)]
        yield from _at(top, fresh)
        yield from _at(top, _sets([f for f in main if not f.hints.hangs], 1))
        yield from _at(top, self._on_unrecorded_fallbacks(absorbed))
        yield from _at(top, _sets(main, 1))
        yield from _at(top, _round_robin([_sets(absorbed, 2), _sets(self._on_whole_stages, 1)]))
        for load in self._for_bounds:
            yield from _at([load], self._first_round())
        yield from _at(lower[-1:], filter(self._was_inconclusive, self._first_round()))
        yield from _at(top, further)
        yield from _at(top, _sets(self._minor, 1))
        yield from (Candidate((f,), top[0], LONG) for f in main if f.hints.hangs)
        yield from _at(top, _sets(absorbed, 3))
        yield from _at(lower, [*fresh, *_sets(main, 1)])
        yield from _at(top, [*remaining, *_sets(main, 2)])
        yield from _at(lower, [*_sets(every, 1), *further, *remaining])
        for size in range(2, MAX_FAULTS + 1):
            yield from _at(self._loads, _sets(every, size))
        # Last, since few of them lead anywhere: a woken place, its waker, and any other fault.
        for faults in (*fresh, *further, *remaining):
            more = ((*faults, fault) for fault in every if len(faults) < MAX_FAULTS)
            yield from _at(self._loads, filter(_have_distinct_places, more))

    def _on_woken_places(self) -> tuple[list[Faults], list[Faults], list[Faults]]:
        """Each trial that woke a place, with a fault on that place.

        There are three ranks: its main faults with the first trial that woke it; its minor faults
        with that trial, and its main faults with later ones; and the rest.
        """
        ranks: tuple[list[Faults], list[Faults], list[Faults]] = ([], [], [])
        awake: set[tuple[str, str]] = set()
        for candidate, seen in self._history.items():
            healthy = self._history.get(Candidate((), candidate.load))
            is_plain = candidate == Candidate(candidate.faults, candidate.load)
            if not (healthy and is_plain and 0 < len(candidate.faults) < MAX_FAULTS):
                continue
            for place in woken(healthy, seen) if seen.conclusive else ():
                again = (place.aim, place.name) in awake
                awake.add((place.aim, place.name))
                for rank, faults in enumerate(self._menu(place), again):
                    combined = ((*candidate.faults, fault) for fault in faults)
                    ranks[rank].extend(filter(_have_distinct_places, combined))
        return ranks

    def _on_unrecorded_fallbacks(self, absorbed: list[TrialFault]) -> Iterator[Faults]:
        """Where calls are not recorded, a fault that met none may be on a fallback."""
        for fault in self._main:
            alone = self._history.get(Candidate((fault,), self._loads[0]))
            if alone and alone.unmet:
                yield from filter(_have_distinct_places, ((other, fault) for other in absorbed))

    def _is_absorbed(self, fault: TrialFault) -> bool:
        """Whether a fallback hid the fault, in which case a second fault may break it."""
        seen = self._history.get(Candidate((fault,), self._loads[0]))
        if not seen or not seen.conclusive or fault.hints.hangs:
            return False
        return not seen.symptoms and seen.failed < 1 / 2

    def _was_inconclusive(self, faults: Faults) -> bool:
        seen = self._history.get(Candidate(faults, self._loads[0]))
        return bool(seen and seen.inconclusive_reason)

    def _menu(self, place: FaultPlace) -> Menu:
        return menu_of(place, self._healthy, self._settings)


def _round_robin(lists: Iterable[Iterable[T]]) -> list[T]:
    """The first of each, then the second of each, so that every place is soon tried."""
    return [each for rank in zip_longest(*lists) for each in rank if each]


def _sets(faults: Sequence[TrialFault], size: int) -> Iterator[Faults]:
    return filter(_have_distinct_places, combinations(faults, size))


def _have_distinct_places(faults: Faults) -> bool:
    return len({(fault.aim, fault.place) for fault in faults}) == len(faults)


def _at(loads: Sequence[float], sets: Iterable[Faults]) -> Iterator[Candidate]:
    return (Candidate.of(faults, load) for faults in sets for load in loads)


def explored_types(skip: Collection[str] = ()) -> list[str]:
    """The types of fault that have suggestions. Raises SetupError for a broken entry point."""
    return [name for name in fault_types() if name not in skip and _suggestions(name)]


def _suggestions(fault_type: str) -> Sequence[Suggestion]:
    try:
        return fault_class(fault_type).explore.suggestions
    except ValueError as error:
        hint = f"To explore without it, give --skip {fault_type}."
        raise SetupError(f"{str(error).rstrip('.')}. {hint}") from None


def check_skips(skip: Sequence[str], places: Collection[FaultPlace]) -> None:
    """Refuses a name that would skip nothing, so that no fault hits what the user meant to skip."""
    paths = [place.name.split(".") for place in places]
    names = {".".join(path[:length]) for path in paths for length in range(1, len(path) + 1)}
    types = set(fault_types())
    for fault_type in fault_types():
        with suppress(SetupError):  # A broken entry point can be skipped.
            if not _suggestions(fault_type):
                types.remove(fault_type)
    known = {*types, *names, *(f"{kind}:{place.name}" for kind in types for place in places)}
    for name in skip:
        if name not in known:
            hint = suggest(name, sorted({*types, *names}))
            raise SetupError(
                f"--skip: '{name}' is not a place, or a type of fault that explore tries. {hint}"
            )


def menu_of(place: FaultPlace, healthy: Observation, settings: ExploreSettings) -> Menu:
    return _menu(place, tuple(fault_types()), tuple(_delays_ms(healthy)), settings.skip)


@lru_cache(maxsize=1024)
def _menu(
    place: FaultPlace, types: tuple[str, ...], delays_ms: tuple[int, ...], skip: tuple[str, ...]
) -> Menu:
    """Cached, because the candidates are ordered again after every trial."""
    suggested = [
        (suggestion, name)
        for name in types
        if not _is_skipped(name, place, skip)
        for suggestion in _suggestions(name)
        if _fits(suggestion, place)
    ]
    main: list[TrialFault] = []
    minor: list[TrialFault] = []
    for suggestion, name in sorted(suggested, key=lambda entry: entry[0].rank):
        fault = _trial_fault(name, suggestion, place)
        forms = (
            [replace(fault, delay_ms=ms) for ms in delays_ms] if suggestion.needs_delay else [fault]
        )
        (main if suggestion.main else minor).extend(forms)
    return Menu(tuple(main), tuple(minor))


def _fits(suggestion: Suggestion, place: FaultPlace) -> bool:
    sort = "stage" if place.aim != "dependency" else "http" if place.http else "tcp"
    allowed = {"": True, "lookup": place.lookup, "inner": place.inner}
    return suggestion.on == sort and allowed[suggestion.only]


def _is_skipped(fault_type: str, place: FaultPlace, skip: Collection[str]) -> bool:
    names = (fault_type, place.name, f"{fault_type}:{place.name}")
    return any(name in names or place.name.startswith(f"{name}.") for name in skip)


def _trial_fault(name: str, suggestion: Suggestion, place: FaultPlace) -> TrialFault:
    """The keys that the search itself reads or changes become fields. The rest stay as written."""
    keys = dict(suggestion.keys)
    fields: dict[str, Any] = {}
    if "error" in fault_class(name).model_fields:
        fields["error"] = keys.pop("error", place.error)
    if isinstance(keys.get("status"), int):
        fields["status"] = keys.pop("status")
    if "share" in keys:
        fields["share"] = parse_share(keys.pop("share"))
    if "delay" in keys:
        fields["delay_ms"] = round(1000 * parse_duration_s(keys.pop("delay")))
    return TrialFault(name, place.aim, place.name, **fields, keys=tuple(sorted(keys.items())))


def _delays_ms(healthy: Observation) -> Iterator[int]:
    """A noticeable delay and, if that alone would break a latency bound, one that would not."""
    noticeable_ms = _rounded(1000 * max(_MIN_DELAY_S, _DELAY_IN_LATENCIES * healthy.p95_s))
    yield noticeable_ms
    if healthy.headroom_s is not None:
        mild_ms = _rounded(1000 * healthy.headroom_s / 3)
        if _MIN_MILD_DELAY_MS <= mild_ms < noticeable_ms:
            yield mild_ms


def _rounded(value_ms: float) -> int:
    """Rounds down coarsely, so that two explorations of one target try the same delays."""
    return max((step for step in _ROUND_DELAYS_MS if step <= value_ms), default=0)
