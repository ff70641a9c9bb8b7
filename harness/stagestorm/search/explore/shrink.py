"""Makes a failing candidate smaller, one step at a time, for as long as it still fails."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from stagestorm.search.explore.loads import between
from stagestorm.search.explore.model import RECOVERY, Candidate, Fault
from stagestorm.search.explore.notebook import Notebook, Steps

# A TCP fault's share counts connections, so with a pool it would hit all requests or none.
_WITH_SHARES = ("stage_", "http_")
_MILDER_SHARE = 0.5
_MIN_DELAY_MS = 50
_SHORTEST = 0.5
_HALVINGS = 2
_TRIALS_TO_CONFIRM = 5


def fewest_faults(book: Notebook, candidate: Candidate, symptom: str) -> Steps[Candidate]:
    """No one fault can then be left out."""
    for fault in candidate.faults:
        rest = tuple(other for other in candidate.faults if other != fault)
        if not rest or _is_known_to_hold(book, Candidate(rest, candidate.load), candidate, symptom):
            continue
        smaller = replace(candidate, faults=rest)
        if (yield from book.look_up(smaller, "shrink")).shows(symptom):
            return (yield from fewest_faults(book, smaller, symptom))
    return candidate


def _is_known_to_hold(book: Notebook, plain: Candidate, of: Candidate, symptom: str) -> bool:
    """A short trial that had recovered by its end needs no long one."""
    seen = book.history.get(plain)
    if symptom != RECOVERY or of.length != 1 or not seen or seen.trouble:
        return False
    return not seen.lingering or plain in book.cooled


def gentlest(
    book: Notebook, candidate: Candidate, symptom: str, keep_s: float
) -> Steps[list[Candidate]]:
    """Less load, milder, shorter. Returns each step that still failed clearly, smallest first.

    It stops early if confirming, which takes `keep_s` more than ordinary trials, needs the time.
    """
    shrinker = _Shrinker(book, symptom, keep_s, [candidate])
    yield from shrinker.less_load()
    for fault in candidate.faults:
        yield from shrinker.milder(fault)
    yield from shrinker.shorter()
    return shrinker.trail[::-1]


@dataclass
class _Shrinker:
    book: Notebook
    symptom: str
    keep_s: float
    trail: list[Candidate]

    def less_load(self) -> Steps[None]:
        holds_at = self.book.loads[0]
        if holds_at >= self.trail[-1].load or (yield from self._take(load=holds_at)):
            return
        for _ in range(_HALVINGS):
            if (middle := between(holds_at, self.trail[-1].load)) is None:
                return
            if not (yield from self._take(load=middle)):
                holds_at = middle

    def milder(self, fault: Fault) -> Steps[None]:
        others = [other for other in self.trail[-1].faults if other != fault]
        for milder in _milder(fault):
            if not (yield from self._take(faults=tuple(sorted([*others, milder])))):
                return

    def shorter(self) -> Steps[None]:
        while self.trail[-1].faults and self.trail[-1].length > _SHORTEST:
            if not (yield from self._take(length=self.trail[-1].length / 2)):
                return

    def _take(self, **changes: Any) -> Steps[bool]:
        book, smaller = self.book, replace(self.trail[-1], **changes)
        if book.left_s < self.keep_s + smaller.recovery_s + _TRIALS_TO_CONFIRM * book.trial_s:
            return False
        shown = (yield from book.look_up(smaller, "shrink")).shows(self.symptom)
        if shown and shown.clear:
            self.trail.append(smaller)
        return self.trail[-1] is smaller


def _milder(fault: Fault) -> Iterator[Fault]:
    if fault.delay_ms:
        delays_ms = (fault.delay_ms // 2, fault.delay_ms // 4)
        yield from (replace(fault, delay_ms=ms) for ms in delays_ms if ms >= _MIN_DELAY_MS)
    elif fault.type.startswith(_WITH_SHARES) and fault.share > _MILDER_SHARE:
        yield replace(fault, share=_MILDER_SHARE)
