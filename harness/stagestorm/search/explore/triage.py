"""Follows up a trial that failed: watches it recover, shrinks it, and confirms it.

The failure ends as a new discovery, as part of a known one, as a suspect, or as nothing.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any

from msgspec.structs import replace

from stagestorm.plan.fault import fault_class
from stagestorm.search.explore.model import (
    RECOVERY,
    WRONG,
    Candidate,
    Discovery,
    ExploreState,
    Observation,
    Steps,
    Suspect,
    Symptom,
    TrialFault,
    load_text,
)

_SHORT_WATCH_S, _LONG_WATCH_S, _BREAKER_WATCH_S = 4.0, 12.0, 35.0
"""Recovery is watched for each in turn. The last two outlast the cool-downs that our breaker and
Stageflow's have by default, 10 s and 30 s."""

# How many times in a row a failure must show.
_TIMES, _TIMES_FOR_RECOVERY = 3, 2
_LONGER_FAULTS = 4.0
_STILL = {
    "failing": "it was still failing",
    "fallback": "it was still on a fallback",
    "slow": "it was still slow",
}

_MILDER_SHARE = 0.5
_MIN_DELAY_MS = 50
_MIN_LENGTH = 0.5
_HALVINGS = 2
_TRIALS_TO_CONFIRM = 5


class _Dismissal(Enum):
    """Why a failure is not a discovery. The values are shown to people."""

    OTHER_CAUSE = "the trial's own timeout or load caused it"
    UNREPEATABLE = "it did not fail every time"
    UNCONFIRMED = "the trial to confirm it was inconclusive"
    NO_CONTROL = "the same run with no fault was inconclusive"


def triage(state: ExploreState, candidate: Candidate, name: str) -> Steps[bool]:
    """Follows up the symptom `name` of `candidate`. Returns whether it is a discovery."""
    seen = state.history[candidate]
    symptom = seen.shows(name)
    assert symptom
    if _merge(state, candidate, name):
        return True
    state.suspects.append(suspect := Suspect.of(candidate, symptom, seen.number))
    dismissal = yield from _shrink_and_confirm(state, candidate, name)
    state.suspects.remove(suspect)
    if dismissal and dismissal is not _Dismissal.OTHER_CAUSE:
        if name == WRONG or symptom.clear:
            state.suspects.append(replace(suspect, why=dismissal.value))
        else:
            cause = state.describe(candidate)
            state.notes.append(f"{name} was narrowly broken by {cause}, but {dismissal.value}.")
    return not dismissal


def _merge(state: ExploreState, candidate: Candidate, name: str) -> bool:
    """Adds the candidate to a known discovery with the same symptom and sites, if there is one."""
    sites = state.sites_of(candidate)
    for known in state.discoveries:
        if name in known.symptoms and known.sites == sites:
            known.causes.append(Candidate(candidate.faults, candidate.load))
            return True
    return False


def _shrink_and_confirm(
    state: ExploreState, first: Candidate, name: str
) -> Steps[_Dismissal | None]:
    """Shrinks and confirms a failure, and records the discovery. Or returns why it is none."""
    candidate, seen = first, state.history[first]
    if seen.cut_short and name not in (WRONG, RECOVERY):
        candidate = replace(candidate, own_timeout=True)
        if not (seen := (yield from state.run(candidate, "confirm"))).shows(name):
            return _Dismissal.UNCONFIRMED if seen.inconclusive_reason else _Dismissal.OTHER_CAUSE
    if not any(symptom.clear for symptom in seen.symptoms if symptom.name == name):
        longer = replace(candidate, length=_LONGER_FAULTS)
        if (yield from state.run_once(longer, "confirm")).shows(name):
            candidate = longer
    # Shrinking watches recovery only briefly. Its result is confirmed with the full watch.
    bound_s, times = candidate.recovery_s, _TIMES_FOR_RECOVERY if name == RECOVERY else _TIMES
    brief = replace(candidate, recovery_s=min(bound_s, _SHORT_WATCH_S))
    fewest = yield from fewest_faults(state, brief, name)
    if fewest != brief and _merge(state, fewest, name):
        return None
    trail = yield from _Shrinker(state, name, (times + 1) * bound_s, [fewest]).shrink()
    for smaller in dict.fromkeys([*trail[:2], fewest, brief]):
        minimal = replace(smaller, recovery_s=bound_s)
        if not (shown := (yield from _repeat(state, minimal, name, times))):
            continue
        if minimal.faults and (dismissal := (yield from _control(state, minimal, name))):
            return dismissal
        cause = fewest if len(minimal.faults) == len(fewest.faults) else brief
        symptom = shown[-1].shows(name)
        assert symptom
        state.discoveries.append(
            Discovery(
                minimal,
                symptom,
                {each.name for observed in (seen, *shown) for each in observed.symptoms},
                [Candidate(cause.faults, minimal.load)],
                state.sites_of(minimal),
                first_trial=state.history[first].number if first != minimal else seen.number,
                confirmed_in=[observed.number for observed in shown],
                confirmed_after_s=round(state.spent_s, 1),
            )
        )
        return None
    return _Dismissal.UNREPEATABLE


def _repeat(
    state: ExploreState, candidate: Candidate, name: str, times: int
) -> Steps[list[Observation]]:
    """The trials in which it failed, if it did so `times` in a row. One already run counts."""
    shown = [(yield from state.run_once(candidate, "confirm"))]
    while shown[-1].shows(name) and len(shown) < times:
        shown.append((yield from state.run(candidate, "confirm")))
    return shown if shown[-1].shows(name) else []


def _control(state: ExploreState, minimal: Candidate, name: str) -> Steps[_Dismissal | None]:
    """Runs the same trial without the faults. Returns why they cannot be blamed, if so."""
    control = replace(minimal, faults=(), recovery_s=min(minimal.recovery_s, _LONG_WATCH_S))
    usual = state.history.get(control)
    seen = yield from state.run(control, "control")
    if usual:
        state.history[control] = usual  # Woken places are still measured against that run.
    if seen.inconclusive_reason:
        return _Dismissal.NO_CONTROL
    if not (seen.shows(name) or (name != WRONG and (seen.symptoms or seen.lingering))):
        return None
    if seen.shows(WRONG) or control.load <= state.loads[0]:
        state.unhealthy = control, seen
    else:
        state.loads = [load for load in state.loads if load < control.load]
        at = load_text(control.load, state.settings)
        state.notes.append(f"No more faults were tried at {at}: it breaks with no fault.")
    return _Dismissal.OTHER_CAUSE


def is_like_a_cool_down(state: ExploreState, candidate: Candidate) -> bool:
    """Whether it ended like an earlier trial that recovered when it was watched for longer."""
    seen = state.history[candidate]
    if seen.open_breakers:
        closed = {name for cooled in state.cooled.values() for name in cooled.open_breakers}
        return closed.issuperset(seen.open_breakers)
    sites = state.sites_of(candidate)
    return any(
        cooled.lingering == seen.lingering and state.sites_of(earlier) <= sites
        for earlier, cooled in state.cooled.items()
    )


def watch(state: ExploreState, candidate: Candidate) -> Steps[bool]:
    """Runs it with ever more time to recover. Returns True if it is a discovery."""
    # It may have been run again while it waited its turn, and have recovered that time.
    runs = (seen for step, seen in reversed(state.trials) if step.candidate == candidate)
    first = seen = next(run for run in runs if run.lingering)
    if _merge(state, candidate, RECOVERY):
        return True
    symptom = Symptom(RECOVERY, f"{_STILL[first.lingering]} when the trial ended")
    state.suspects.append(suspect := Suspect.of(candidate, symptom, first.number))
    for bound_s in _bounds_s(state):
        if bound_s == _BREAKER_WATCH_S and not (seen.open_breakers or state.settings.recovery_s):
            break
        watched = replace(candidate, recovery_s=bound_s)
        seen = yield from state.run(watched, "watch")
        if not _is_stuck(seen):
            break
    state.suspects.remove(suspect)
    # Any other symptom shows in the short trial too, and is triaged from there.
    names = (WRONG, RECOVERY, *(s.name for s in seen.symptoms if s.is_relapse))
    if name := next(filter(seen.shows, names), None):
        known = len(state.discoveries)
        found = yield from triage(state, watched, name)
        for discovery in state.discoveries[known:]:
            discovery.first_trial = first.number
        return found
    if seen.inconclusive_reason or seen.recovery_undecided:
        why = "a longer trial could not tell whether it recovers"
        state.suspects.append(replace(suspect, why=why))
    else:
        state.cooled[candidate] = first
    return False


def _is_stuck(seen: Observation) -> bool:
    """A trial that recovered too near its end to be sure counts as stuck too."""
    return not (seen.inconclusive_reason or seen.shows(WRONG)) and bool(
        seen.shows(RECOVERY) or seen.recovery_undecided
    )


def _bounds_s(state: ExploreState) -> Iterator[float]:
    if (stated_s := state.settings.recovery_s) is None:
        yield from (_SHORT_WATCH_S, _LONG_WATCH_S, _BREAKER_WATCH_S)
    else:
        yield from (s for s in (_SHORT_WATCH_S, _LONG_WATCH_S) if 2 * s <= stated_s)
        yield stated_s


def fewest_faults(state: ExploreState, candidate: Candidate, symptom: str) -> Steps[Candidate]:
    """Drops faults until each one that is left is needed for the symptom."""
    for fault in candidate.faults:
        rest = tuple(other for other in candidate.faults if other != fault)
        plain = Candidate(rest, candidate.load)
        if not rest or _is_known_to_hold(state, plain, candidate, symptom):
            continue
        smaller = replace(candidate, faults=rest)
        if (yield from state.run_once(smaller, "shrink")).shows(symptom):
            return (yield from fewest_faults(state, smaller, symptom))
    return candidate


def _is_known_to_hold(state: ExploreState, plain: Candidate, of: Candidate, symptom: str) -> bool:
    """If a short trial of these faults recovered, a long one is not needed."""
    seen = state.history.get(plain)
    if symptom != RECOVERY or of.length != 1 or not seen or seen.inconclusive_reason:
        return False
    return not seen.lingering or plain in state.cooled


@dataclass
class _Shrinker:
    """Stops early if confirming, which takes `keep_s` more than ordinary trials, needs the time."""

    state: ExploreState
    symptom: str
    keep_s: float
    trail: list[Candidate]
    """The candidates that failed, each milder than the one before."""

    def shrink(self) -> Steps[list[Candidate]]:
        """Tries less load, then milder and shorter faults. Returns the trail, mildest first."""
        trail, holds_at = self.trail, self.state.loads[0]
        if holds_at < trail[-1].load and not (yield from self._still_fails(load=holds_at)):
            for _ in range(_HALVINGS):
                middle = between(holds_at, trail[-1].load)
                if middle and not (yield from self._still_fails(load=middle)):
                    holds_at = middle
        for fault in trail[0].faults:
            others = [other for other in trail[-1].faults if other != fault]
            for milder in _milder(fault):
                if not (yield from self._still_fails(faults=tuple(sorted([*others, milder])))):
                    break
        while trail[-1].faults and trail[-1].length > _MIN_LENGTH:
            if not (yield from self._still_fails(length=trail[-1].length / 2)):
                break
        return trail[::-1]

    def _still_fails(self, **changes: Any) -> Steps[bool]:
        state, smaller = self.state, replace(self.trail[-1], **changes)
        if state.left_s < self.keep_s + smaller.recovery_s + _TRIALS_TO_CONFIRM * state.trial_s:
            return False
        shown = (yield from state.run_once(smaller, "shrink")).shows(self.symptom)
        if shown and shown.clear:
            self.trail.append(smaller)
        return self.trail[-1] is smaller


def between(low: float, high: float) -> float | None:
    """A round load half way up, by ratio. None if they are too close for one."""
    middle = float(f"{math.sqrt(low * high):.1g}")
    return middle if 1.25 * low <= middle <= high / 1.25 else None


def _milder(fault: TrialFault) -> Iterator[TrialFault]:
    if fault.delay_ms:
        delays_ms = (fault.delay_ms // 2, fault.delay_ms // 4)
        yield from (replace(fault, delay_ms=ms) for ms in delays_ms if ms >= _MIN_DELAY_MS)
    # A share of connections, unlike a share of calls, would hit all of a pool's requests or none.
    elif fault_class(fault.type).share_counts_calls and fault.share > _MILDER_SHARE:
        yield replace(fault, share=_MILDER_SHARE)
