"""The whole search, with no I/O. Its only clock is how long each trial is said to have taken."""

from collections.abc import Iterator

from stagestorm.search.explore.chase import chase
from stagestorm.search.explore.loads import settle_loads
from stagestorm.search.explore.model import WRONG, Candidate, Terms
from stagestorm.search.explore.notebook import Notebook, Steps
from stagestorm.search.explore.order import untried
from stagestorm.search.explore.watch import is_like_a_cool_down, watch

# Hunting stops with time left to shrink and confirm what its last trial may find.
_RESERVE_TRIALS, _MAX_RESERVE = 10, 0.2
# What looked like a known cool-down is watched all the same, in this share of the time.
_FOR_SECOND_LOOKS = 0.15
_SECOND_LOOK_S = 60.0


class Exploration:
    def __init__(self, terms: Terms, seed: int, budget_s: float) -> None:
        self.book = Notebook(terms, budget_s)
        self.seed = seed
        self._looking_s = 0.0

    def untried(self) -> Iterator[Candidate]:
        book = self.book
        if not book.loads:
            return iter(())
        return untried(book.history, book.loads, book.terms, self.seed, book.causes)

    def steps(self) -> Steps[None]:
        book = self.book
        for overloaded in (yield from settle_loads(book)):
            yield from chase(book, overloaded, WRONG)
        while not book.unhealthy and self._has_time():
            candidate = next(self.untried(), None)
            is_due = self._looking_s < _FOR_SECOND_LOOKS * book.spent_s - _SECOND_LOOK_S / 4
            if book.unwatched and book.left_s > _SECOND_LOOK_S and (is_due or not candidate):
                yield from self._look_again(book.unwatched.pop(0))
            elif candidate:
                yield from self._hunt(candidate)
            else:
                return

    def _has_time(self) -> bool:
        book = self.book
        reserve_s = min(_RESERVE_TRIALS * book.trial_s, _MAX_RESERVE * book.budget_s)
        return book.left_s > book.trial_s + reserve_s

    def _hunt(self, candidate: Candidate) -> Steps[None]:
        book = self.book
        seen = yield from book.run(candidate, "hunt")
        if seen.trouble:
            return
        if seen.shows(WRONG):
            yield from chase(book, candidate, WRONG)
            return
        if seen.lingering and not seen.unmet:
            if is_like_a_cool_down(book, candidate):
                book.unwatched.append(candidate)
            elif (yield from watch(book, candidate)):
                return
        for symptom in seen.symptoms:
            if book.unhealthy or (yield from chase(book, candidate, symptom.name)):
                return

    def _look_again(self, candidate: Candidate) -> Steps[None]:
        before_s = self.book.spent_s
        yield from watch(self.book, candidate)
        self._looking_s += self.book.spent_s - before_s
