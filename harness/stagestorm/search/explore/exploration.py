"""The search itself: finds the loads to use, then tries candidates until the budget runs out.

It does no I/O. Its only clock is the duration that each observation reports.
"""

from collections.abc import Iterator

from stagestorm.search.explore.model import (
    SHORT_TRIAL_PER_S,
    WRONG,
    Candidate,
    ExploreSettings,
    ExploreState,
    Observation,
    Steps,
    load_text,
)
from stagestorm.search.explore.order import CandidateSpace
from stagestorm.search.explore.triage import between, is_like_a_cool_down, triage, watch

# New candidates stop while there is still time to shrink and confirm a last failure.
_RESERVE_TRIALS, _MAX_RESERVE = 10, 0.2
# This share of the time goes to checking trials that were assumed to be cooling down.
_RECHECK_SHARE = 0.15
_RECHECK_S = 60.0

_HIGH_LOAD_FACTOR = 5
_MAX_LOAD = 500.0
# If the highest load is this many times the first, a load between them is used too.
_MIDDLE_LOAD_FACTOR = 9
_STEPS_DOWN = 2
_SLOWER, _SLOWER_SLACK_S = 3.0, 0.05


class Exploration:
    def __init__(self, settings: ExploreSettings, seed: int, budget_s: float) -> None:
        self.state = ExploreState(settings, budget_s)
        self.seed = seed
        self._recheck_s = 0.0

    def space(self) -> CandidateSpace:
        return CandidateSpace(self.state.history, self.state.loads, self.state.settings, self.seed)

    def untried(self) -> Iterator[Candidate]:
        return self.space().untried(self.state.causes) if self.state.loads else iter(())

    def steps(self) -> Steps[None]:
        state = self.state
        for overloaded in (yield from _choose_loads(state)):
            yield from triage(state, overloaded, WRONG)
        while not state.unhealthy and self._has_time():
            candidate = next(self.untried(), None)
            is_due = self._recheck_s < _RECHECK_SHARE * state.spent_s - _RECHECK_S / 4
            if state.unwatched and state.left_s > _RECHECK_S and (is_due or not candidate):
                yield from self._recheck(state.unwatched.pop(0))
            elif candidate:
                yield from self._hunt(candidate)
            else:
                return

    def _has_time(self) -> bool:
        state = self.state
        reserve_s = min(_RESERVE_TRIALS * state.trial_s, _MAX_RESERVE * state.budget_s)
        return state.left_s > state.trial_s + reserve_s

    def _hunt(self, candidate: Candidate) -> Steps[None]:
        state = self.state
        seen = yield from state.run(candidate, "hunt")
        if seen.inconclusive_reason:
            return
        if seen.shows(WRONG):
            yield from triage(state, candidate, WRONG)
            return
        if seen.lingering and not seen.unmet:
            if is_like_a_cool_down(state, candidate):
                state.unwatched.append(candidate)
            elif (yield from watch(state, candidate)):
                return
        for symptom in seen.symptoms:
            if state.unhealthy or (yield from triage(state, candidate, symptom.name)):
                return

    def _recheck(self, candidate: Candidate) -> Steps[None]:
        before_s = self.state.spent_s
        yield from watch(self.state, candidate)
        self._recheck_s += self.state.spent_s - before_s


def _choose_loads(state: ExploreState) -> Steps[list[Candidate]]:
    """Sets `state.loads` to the loads that the target bears with no fault, or `state.unhealthy`.

    Returns the last higher load that gave wrong answers, if any did.
    """
    settings, preferred = state.settings, _first_load(state.settings)
    for first in dict.fromkeys([preferred, settings.usual_load]):
        seen = yield from _healthy_run(state, first)
        if not _why_unusable(seen):
            break
    if seen.inconclusive_reason or seen.symptoms or seen.lingering:
        state.unhealthy = Candidate((), first), seen
        return []
    state.loads.append(first)
    if first < preferred:
        _skip_load(state, preferred, _why_unusable(state.history[Candidate((), preferred)]))
    else:
        yield from _add_higher_loads(state, first, seen)
    return [c for c, tried in state.history.items() if tried.shows(WRONG)][-1:]


def untried_phase_loads(state: ExploreState) -> list[float]:
    """The loads that an expectation about a phase needs, and at which no fault could be tried."""
    return [
        load
        for load in state.settings.bound_loads
        if load < state.loads[0]
        or (SHORT_TRIAL_PER_S < load <= _MAX_LOAD and load not in state.loads)
    ]


def highest_load(settings: ExploreSettings) -> float:
    return min(max(settings.usual_load, _MAX_LOAD), settings.max_load)


def _first_load(settings: ExploreSettings) -> float:
    if settings.closed_loop:
        return settings.usual_load
    return max(settings.usual_load, min(SHORT_TRIAL_PER_S, settings.max_load))


def _add_higher_loads(state: ExploreState, first: float, usual: Observation) -> Steps[None]:
    settings, highest = state.settings, highest_load(state.settings)
    high: float | None = min(max(settings.peak_load, _HIGH_LOAD_FACTOR * first), highest)
    if high and high < settings.peak_load:
        _skip_load(
            state, settings.peak_load, f"trials stay at {load_text(high, settings)} or below"
        )
    for _ in range(1 + _STEPS_DOWN):
        if not high or high <= first or (yield from _try_load(state, high, usual)):
            break
        high = between(first, high)
    top = state.loads[-1]
    if top >= _MIDDLE_LOAD_FACTOR * first and (middle := between(first, top)):
        yield from _try_load(state, middle, usual)
    if not settings.closed_loop and first >= 2 * SHORT_TRIAL_PER_S:
        yield from _try_load(state, SHORT_TRIAL_PER_S, usual)
    for load in settings.bound_loads:
        if load <= highest and Candidate((), load) not in state.history:
            yield from _try_load(state, load, usual)


def _try_load(state: ExploreState, load: float, usual: Observation) -> Steps[bool]:
    seen = yield from state.run(Candidate((), load), "healthy")
    if why := _why_unusable(seen, usual):
        _skip_load(state, load, why)
    else:
        state.loads = sorted([*state.loads, load])
    return not why


def _healthy_run(state: ExploreState, load: float) -> Steps[Observation]:
    """The first run measures a cold start, so that a second run can have a long enough warm-up."""
    seen = yield from state.run(Candidate((), load), "healthy")
    is_final = seen.inconclusive_reason or seen.shows(WRONG)
    if not is_final and (_why_unusable(seen) or seen.cold_s):
        seen = yield from state.run(Candidate((), load), "healthy")
    return seen


def _why_unusable(seen: Observation, usual: Observation | None = None) -> str:
    if seen.inconclusive_reason:
        return f"a run with no fault was inconclusive. {seen.inconclusive_reason.rstrip('.')}"
    if seen.symptoms:
        return f"it breaks with no fault ({seen.symptoms[0].name}: {seen.symptoms[0].evidence})"
    is_slow = usual and seen.p95_s > _SLOWER * usual.p95_s + _SLOWER_SLACK_S
    return "it falls behind with no fault" if seen.lingering or is_slow else ""


def _skip_load(state: ExploreState, load: float, why: str) -> None:
    state.notes.append(f"No fault was tried at {load_text(load, state.settings)}: {why}.")
