"""Takes a trial that failed to a discovery, to a known cause, or to nothing."""

from dataclasses import replace as changed
from enum import Enum

from msgspec.structs import replace

from stagestorm.search.explore.model import RECOVERY, WRONG, Candidate, Observation, load_text
from stagestorm.search.explore.notebook import Discovery, Notebook, Steps, Suspect
from stagestorm.search.explore.shrink import fewest_faults, gentlest

GLANCE_S, PATIENCE_S, BREAKER_PATIENCE_S = 4.0, 12.0, 35.0
"""Recovery is watched for each in turn. The last two outlast the cool-downs that our breaker and
Stageflow's have by default, 10 s and 30 s."""

_TIMES, _TIMES_FOR_RECOVERY = 3, 2
_LONGER = 4.0


class _Miss(Enum):
    """Why a failure is no discovery. The values are for people."""

    EXCUSED = "the trial's own timeout or load caused it"
    UNREPEATABLE = "it did not fail every time"
    CONFIRMATION_SPOILED = "the trial to confirm it was inconclusive"
    CONTROL_SPOILED = "the same run with no fault was inconclusive"


def chase(book: Notebook, candidate: Candidate, name: str) -> Steps[bool]:
    """`candidate` has shown the symptom `name`. Returns False if that came to nothing."""
    seen = book.history[candidate]
    symptom = seen.shows(name)
    assert symptom
    if merge(book, candidate, name):
        return True
    book.suspects.append(suspect := Suspect(candidate, symptom, seen.number))
    miss = yield from _pin_down(book, candidate, name)
    book.suspects.remove(suspect)
    if miss and miss is not _Miss.EXCUSED:
        if name == WRONG or symptom.clear:
            book.suspects.append(changed(suspect, why=miss.value))
        else:
            cause = book.describe(candidate)
            book.notes.append(f"{name} was narrowly broken by {cause}, but {miss.value}.")
    return not miss


def merge(book: Notebook, candidate: Candidate, name: str) -> bool:
    """One cause is one symptom from faults at the same sites, of whatever type or strength."""
    sites = book.sites_of(candidate)
    for known in book.discoveries:
        if name in known.symptoms and known.sites == sites:
            known.causes.append(Candidate(candidate.faults, candidate.load))
            return True
    return False


def _pin_down(book: Notebook, first: Candidate, name: str) -> Steps[_Miss | None]:
    """Returns why it is no discovery, if it is none."""
    candidate, seen = first, book.history[first]
    if seen.cut_short and name not in (WRONG, RECOVERY):
        candidate = replace(candidate, own_timeout=True)
        if not (seen := (yield from book.run(candidate, "confirm"))).shows(name):
            return _Miss.CONFIRMATION_SPOILED if seen.trouble else _Miss.EXCUSED
    if not any(symptom.clear for symptom in seen.symptoms if symptom.name == name):
        longer = replace(candidate, length=_LONGER)
        if (yield from book.look_up(longer, "confirm")).shows(name):
            candidate = longer
    # Shrinking goes by a shorter watch. What it ends with is confirmed by the whole one.
    bound_s, times = candidate.recovery_s, _TIMES_FOR_RECOVERY if name == RECOVERY else _TIMES
    brief = replace(candidate, recovery_s=min(bound_s, GLANCE_S))
    fewest = yield from fewest_faults(book, brief, name)
    if fewest != brief and merge(book, fewest, name):
        return None
    trail = yield from gentlest(book, fewest, name, keep_s=(times + 1) * bound_s)
    for smaller in dict.fromkeys([*trail[:2], fewest, brief]):
        minimal = replace(smaller, recovery_s=bound_s)
        if not (shown := (yield from _repeat(book, minimal, name, times))):
            continue
        if minimal.faults and (miss := (yield from _control(book, minimal, name))):
            return miss
        cause = fewest if len(minimal.faults) == len(fewest.faults) else brief
        symptom = shown[-1].shows(name)
        assert symptom
        book.discoveries.append(
            Discovery(
                minimal,
                symptom,
                {each.name for observed in (seen, *shown) for each in observed.symptoms},
                [Candidate(cause.faults, minimal.load)],
                book.sites_of(minimal),
                first_trial=book.history[first].number if first != minimal else seen.number,
                confirmed_in=[observed.number for observed in shown],
                confirmed_after_s=round(book.spent_s, 1),
            )
        )
        return None
    return _Miss.UNREPEATABLE


def _repeat(
    book: Notebook, candidate: Candidate, name: str, times: int
) -> Steps[list[Observation]]:
    """The trials in which it failed, if it did so `times` in a row. One already run counts."""
    shown = [(yield from book.look_up(candidate, "confirm"))]
    while shown[-1].shows(name) and len(shown) < times:
        shown.append((yield from book.run(candidate, "confirm")))
    return shown if shown[-1].shows(name) else []


def _control(book: Notebook, minimal: Candidate, name: str) -> Steps[_Miss | None]:
    """The same run without the faults must be well. Returns why they cannot be blamed, if so."""
    control = replace(minimal, faults=(), recovery_s=min(minimal.recovery_s, PATIENCE_S))
    usual = book.history.get(control)
    seen = yield from book.run(control, "control")
    if usual:
        book.history[control] = usual  # What woke is still measured against that.
    if seen.trouble:
        return _Miss.CONTROL_SPOILED
    if not (seen.shows(name) or (name != WRONG and (seen.symptoms or seen.lingering))):
        return None
    if seen.shows(WRONG) or control.load <= book.loads[0]:
        book.unhealthy = control, seen
    else:
        book.loads = [load for load in book.loads if load < control.load]
        at = load_text(control.load, book.terms)
        book.notes.append(f"Exploring at {at} was given up: it breaks there with no fault.")
    return _Miss.EXCUSED
