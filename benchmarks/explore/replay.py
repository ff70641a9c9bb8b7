"""Trials to first discovery, guided and at random, from recorded results. All of it is pure."""

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, product

from benchmarks.explore.planted import SETTINGS, Flaw
from benchmarks.explore.store import Recorded
from stagestorm.search.explore.exploration import Exploration
from stagestorm.search.explore.model import RECOVERY, Candidate, Observation, TrialFault, woken
from stagestorm.search.explore.order import MAX_FAULTS, menu_of

SEEDS = range(200)
BUDGET_S = 300.0


class NotRecorded(Exception):
    """The search asked for a trial that was never run."""

    def __init__(self, candidate: Candidate) -> None:
        super().__init__(f"{candidate} at {candidate.load:g}/s has not been recorded.")
        self.candidate = candidate


def shows(flaw: Flaw, seen: Observation) -> bool:
    """A short trial cannot prove a failure to recover. It shows one by ending unrecovered."""
    lingers = flaw.symptom == RECOVERY and seen.lingering and not seen.inconclusive_reason
    return bool(seen.shows(flaw.symptom) or lingers)


class Replay:
    def __init__(self, flaw: Flaw, trials: Iterable[Recorded]) -> None:
        self.flaw = flaw
        self.results = {trial.candidate: trial.seen for trial in trials}

    def reveals(self, candidate: Candidate) -> bool:
        """One that was never run is taken to reveal the flaw if it holds the planted cause."""
        seen = self.results.get(candidate)
        return self.flaw.is_within(candidate) and (seen is None or shows(self.flaw, seen))

    def guided(self, seed: int) -> float:
        """The trials with faults that the real search takes. Infinite if its budget runs out.

        Raises NotRecorded: nothing is inferred for it.
        """
        steps, count = Exploration(SETTINGS, seed, BUDGET_S).steps(), 0
        try:
            candidate = next(steps).candidate
            while candidate in self.results:
                count += bool(candidate.faults)
                if self.reveals(candidate):
                    return count
                candidate = steps.send(self.results[candidate]).candidate
        except StopIteration:
            return math.inf
        raise NotRecorded(candidate)

    def space(self) -> list[Candidate]:
        """Up to three faults on different places, from the search's own menus, at its loads.

        As in the search, a place that is idle in health is faulted only with those that wake it.
        """
        healthy = {c.load: seen for c, seen in self.results.items() if not c.faults}
        usual = healthy[min(healthy)]
        places = {place.name: place for place in usual.places if place.use != 0}
        wakers: dict[str, set[str]] = {name: set() for name in places}
        for candidate in sorted(self.results, key=lambda each: len(each.faults)):
            for place in woken(usual, self.results[candidate]):
                places.setdefault(place.name, place)
                wakers.setdefault(place.name, {fault.place for fault in candidate.faults})

        def menu(name: str) -> list[TrialFault]:
            return [fault for rank in menu_of(places[name], usual, SETTINGS) for fault in rank]

        return [
            Candidate.of(faults, load)
            for size in range(1, MAX_FAULTS + 1)
            for names in combinations(sorted(places), size)
            if all(wakers[name].issubset(names) for name in names)
            for faults in product(*map(menu, names))
            for load in sorted(healthy)
        ]

    def at_random(self, space: Sequence[Candidate]) -> list[float]:
        """For each seed, the trials that it takes to draw one that reveals the flaw."""
        revealing = sum(map(self.reveals, space))
        return [draws(len(space), revealing, random.Random(seed)) for seed in SEEDS]

    def best_slice(self, space: Sequence[Candidate]) -> list[Candidate]:
        """The one load and number of faults that, with hindsight, suit random search best."""

        def mean_draws(some: list[Candidate]) -> float:
            revealing = sum(map(self.reveals, some))
            return (len(some) + 1) / (revealing + 1) if revealing else math.inf

        return min(_slices(space), key=mean_draws)


def draws(total: int, revealing: int, draw: random.Random) -> float:
    """Without replacement, up to and with the first that reveals."""
    hits = (drawn for drawn in range(total) if draw.randrange(total - drawn) < revealing)
    return next(hits, math.inf) + 1


def _slices(space: Sequence[Candidate]) -> Iterator[list[Candidate]]:
    for key in sorted({(len(each.faults), each.load) for each in space}):
        yield [each for each in space if (len(each.faults), each.load) == key]
