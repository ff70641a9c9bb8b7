"""Tells a target that will not recover from one that is cooling down or catching up."""

from collections.abc import Iterator

from msgspec.structs import replace

from stagestorm.search.explore.chase import BREAKER_PATIENCE_S, GLANCE_S, PATIENCE_S, chase, merge
from stagestorm.search.explore.model import RECOVERY, WRONG, Candidate, Observation, Symptom
from stagestorm.search.explore.notebook import Notebook, Steps, Suspect

_STILL = {
    "failing": "it was still failing",
    "fallback": "it was still on a fallback",
    "slow": "it was still slow",
}


def is_like_a_cool_down(book: Notebook, candidate: Candidate) -> bool:
    """Whether it ended in a way that a longer watch has already seen pass."""
    seen = book.history[candidate]
    if seen.open_breakers:
        closed = {name for cooled in book.cooled.values() for name in cooled.open_breakers}
        return closed.issuperset(seen.open_breakers)
    sites = book.sites_of(candidate)
    return any(
        cooled.lingering == seen.lingering and book.sites_of(earlier) <= sites
        for earlier, cooled in book.cooled.items()
    )


def watch(book: Notebook, candidate: Candidate) -> Steps[bool]:
    """Runs it with ever longer tails until it recovers. Returns True if it is a discovery."""
    # It may have been run again while it waited its turn, and have recovered that time.
    runs = (seen for step, seen in reversed(book.trials) if step.candidate == candidate)
    first = seen = next(run for run in runs if run.lingering)
    if merge(book, candidate, RECOVERY):
        return True
    symptom = Symptom(RECOVERY, f"{_STILL[first.lingering]} when the trial ended")
    book.suspects.append(suspect := Suspect(candidate, symptom, first.number))
    for bound_s in _bounds_s(book):
        if bound_s == BREAKER_PATIENCE_S and not (seen.open_breakers or book.terms.recovery_s):
            break
        watched = replace(candidate, recovery_s=bound_s)
        seen = yield from book.run(watched, "watch")
        if not _is_stuck(seen):
            break
    book.suspects.remove(suspect)
    # Any other symptom shows in the short trial too, and is chased from there.
    names = (WRONG, RECOVERY, *(s.name for s in seen.symptoms if s.is_relapse))
    if name := next(filter(seen.shows, names), None):
        known = len(book.discoveries)
        found = yield from chase(book, watched, name)
        for discovery in book.discoveries[known:]:
            discovery.first_trial = first.number
        return found
    if seen.trouble or seen.recovery_undecided:
        why = "a longer trial could not tell whether it recovers"
        book.suspects.append(Suspect(candidate, symptom, first.number, why))
    else:
        book.cooled[candidate] = first
    return False


def _is_stuck(seen: Observation) -> bool:
    """One that settled too near the end to be sure is watched for longer as well."""
    return not (seen.trouble or seen.shows(WRONG)) and bool(
        seen.shows(RECOVERY) or seen.recovery_undecided
    )


def _bounds_s(book: Notebook) -> Iterator[float]:
    if (stated_s := book.terms.recovery_s) is None:
        yield from (GLANCE_S, PATIENCE_S, BREAKER_PATIENCE_S)
    else:
        yield from (bound_s for bound_s in (GLANCE_S, PATIENCE_S) if 2 * bound_s <= stated_s)
        yield stated_s
