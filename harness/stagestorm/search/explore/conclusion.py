"""Draws the conclusion from an exploration. `explore.json` and the terminal come from it."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Literal

from msgspec import Struct

from stagestorm.outcomes import ExitCode
from stagestorm.search.explore.exploration import Exploration, untried_phase_loads
from stagestorm.search.explore.model import (
    Candidate,
    ExploreState,
    Observation,
    Purpose,
    Suspect,
    TrialFault,
    load_text,
)
from stagestorm.search.explore.planning import ExpectationRule
from stagestorm.search.trials import EarlyEnding
from stagestorm.units import count_of

ExploreEnding = Literal["running", "exhausted", "unhealthy"] | EarlyEnding

SIZES = ("singles", "pairs", "threes")
_MAX_COUNTED = 20_000
_MAX_NAMED = 10


class ReportedDiscovery(Struct):
    symptom: str
    evidence: str
    faults: tuple[TrialFault, ...]
    load: float
    plan: str
    also: list[str]
    first_trial: int
    confirmed_in: list[int]
    confirmed_after_s: float


class Coverage(Struct):
    loads: list[float]
    covered: dict[str, int]
    untried: dict[str, int]
    untried_is_at_least: bool
    next_untried: list[str]
    places: dict[str, int]
    """For each place that was seen in use, the covered trials that had a fault on it."""
    never_ran: list[str]
    met_no_traffic: list[str]
    inconclusive: list[str]
    unwatched: list[str]


class ReportedExpectation(Struct):
    text: str
    applied_as: str | None
    note: str


class ReportedTrial(Struct):
    number: int
    purpose: Purpose
    folder: str
    candidate: Candidate
    observation: Observation


class ExploreReport(Struct, kw_only=True):
    format: int = 1
    name: str
    seed: int
    ended: ExploreEnding
    exit_code: int
    conclusion: str
    spent_s: float
    load_unit: Literal["per_s", "users"]
    discoveries: list[ReportedDiscovery]
    suspects: list[Suspect]
    coverage: Coverage
    expectations: list[ReportedExpectation]
    notes: list[str]
    trials: list[ReportedTrial]


def report_of(
    exploration: Exploration,
    name: str,
    ended: ExploreEnding,
    rules: Sequence[ExpectationRule],
    plans: Sequence[str],
    folders: Mapping[int, str],
) -> ExploreReport:
    """`plans` are the discoveries' files, and `folders` the trials'."""
    state = exploration.state
    coverage = _coverage(exploration)
    code, conclusion = _conclusion(exploration, coverage, ended)
    return ExploreReport(
        name=name,
        seed=exploration.seed,
        ended=ended,
        exit_code=int(code),
        conclusion=conclusion,
        spent_s=round(state.spent_s, 1),
        load_unit="users" if state.settings.closed_loop else "per_s",
        discoveries=[
            ReportedDiscovery(
                symptom=found.symptom.name,
                evidence=found.symptom.evidence,
                faults=found.minimal.faults,
                load=found.minimal.load,
                plan=plan,
                also=list(dict.fromkeys(map(str, found.causes[1:]))),
                first_trial=found.first_trial,
                confirmed_in=found.confirmed_in,
                confirmed_after_s=found.confirmed_after_s,
            )
            for found, plan in zip(state.discoveries, plans, strict=True)
        ],
        suspects=list(state.suspects),
        coverage=coverage,
        expectations=[
            ReportedExpectation(rule.stated, rule.applied or None, rule.note) for rule in rules
        ],
        notes=[*state.notes, *_remarks(state, rules)],
        trials=[
            ReportedTrial(
                seen.number, step.purpose, folders.get(seen.number, ""), step.candidate, seen
            )
            for step, seen in state.trials
        ],
    )


def _hunted(state: ExploreState) -> dict[Candidate, Observation]:
    return {step.candidate: seen for step, seen in state.trials if step.purpose == "hunt"}


def _coverage(exploration: Exploration) -> Coverage:
    state = exploration.state
    hunted = _hunted(state)
    covered = [candidate for candidate, seen in hunted.items() if seen.conclusive]
    left = list(islice(exploration.untried(), _MAX_COUNTED))
    places = [place for _, seen in state.trials for place in seen.places]
    used = sorted({place.name for place in places if place.use != 0})
    hits = Counter(fault.place for candidate in covered for fault in candidate.faults)
    return Coverage(
        loads=state.loads,
        covered=_by_size(covered),
        untried=_by_size(left),
        untried_is_at_least=len(left) == _MAX_COUNTED,
        next_untried=[*map(state.describe, left[:_MAX_NAMED])],
        places={name: hits[name] for name in used},
        never_ran=sorted({place.name for place in places}.difference(used)),
        met_no_traffic=[
            state.describe(c) for c, s in hunted.items() if s.unmet and not s.inconclusive_reason
        ],
        inconclusive=[
            f"{state.describe(c)}: {s.inconclusive_reason}"
            for c, s in hunted.items()
            if s.inconclusive_reason
        ],
        unwatched=[*map(state.describe, state.unwatched)],
    )


def _by_size(candidates: Sequence[Candidate]) -> dict[str, int]:
    sizes = Counter(len(candidate.faults) for candidate in candidates)
    return {name: sizes[size] for size, name in enumerate(SIZES, 1)}


def _conclusion(
    exploration: Exploration, coverage: Coverage, ended: ExploreEnding
) -> tuple[ExitCode, str]:
    state = exploration.state
    if state.outbound_stop:
        return ExitCode.INCONCLUSIVE, state.outbound_stop
    if state.unhealthy:
        candidate, seen = state.unhealthy
        load = load_text(candidate.load, state.settings)
        run = f"With no fault, at {load} (trial {seen.number}),"
        if seen.symptoms and not seen.inconclusive_reason:
            broken = "; ".join(f"{s.name}: {s.evidence}" for s in seen.symptoms)
            return ExitCode.FAIL, f"{run} it already fails, so no fault is to blame. {broken}."
        why = seen.inconclusive_reason or "It was falling behind: lower the plan's load."
        code = ExitCode.FAIL if state.discoveries else ExitCode.INCONCLUSIVE
        return code, f"{run} it was not steady enough to explore. {why}"
    if state.discoveries:
        return ExitCode.FAIL, f"Found {count_of(len(state.discoveries), 'way')} to break it."
    if state.suspects:
        suspects = count_of(len(state.suspects), "suspect")
        return ExitCode.INCONCLUSIVE, f"Left {suspects} unconfirmed."
    if ended in ("running", "interrupted", "error"):
        return ExitCode.INCONCLUSIVE, "Nothing was found so far, but the search did not finish."
    if any(coverage.covered.values()):
        return _nothing_found(exploration, coverage)
    if ended == "exhausted" and not _hunted(state):
        return ExitCode.INCONCLUSIVE, (
            "There was nothing to aim a fault at, so nothing was tested. Name what the target "
            "calls under `dependencies`, or a function of its own in a fault with `call`."
        )
    if ended == "exhausted":
        return ExitCode.INCONCLUSIVE, "No trial with a fault was conclusive, so nothing was tested."
    return ExitCode.INCONCLUSIVE, "The budget ran out before any fault was tested. Raise --budget."


def _nothing_found(exploration: Exploration, coverage: Coverage) -> tuple[ExitCode, str]:
    state, covered = exploration.state, sum(coverage.covered.values())
    if len(coverage.inconclusive) > covered:
        return ExitCode.INCONCLUSIVE, "Nothing was found, but most trials were inconclusive."
    nothing = f"Nothing was found in {count_of(covered, 'combination')} of faults"
    if loads := untried_phase_loads(state):
        return ExitCode.INCONCLUSIVE, (
            f"{nothing}, but none could be tried at {load_text(loads[0], state.settings)}, "
            "which is the load of a phase that an expectation is about."
        )
    if not (left := exploration.space().first_round_left()):
        return ExitCode.PASS, f"{nothing}."
    inconclusive = {c.faults for c, seen in _hunted(state).items() if seen.inconclusive_reason}
    advice = "" if inconclusive.issuperset(left) else " Raise --budget."
    return ExitCode.INCONCLUSIVE, (
        f"{nothing}, but that is too few for a pass: it takes a conclusive trial of "
        f"{len(left)} more, such as {Candidate(left[0], 0)}.{advice}"
    )


def _remarks(state: ExploreState, rules: Sequence[ExpectationRule]) -> Iterator[str]:
    hunted = _hunted(state).values()
    if state.trials and all(seen.unchecked for _, seen in state.trials):
        yield "No answer was checked, so few wrong ones could be found. Give the cases `expect`."
    for name, times in Counter(name for seen in hunted for name in seen.set_aside).items():
        yield (
            f"`{name}` was set aside in {count_of(times, 'trial')}, where the fault itself "
            "emptied, corrupted or delayed the answer."
        )
    for text in dict.fromkeys(rule.applied for rule in rules):
        if times := sum(text in seen.undecided for seen in hunted):
            yield f"`{text}` was neither broken nor proved in {count_of(times, 'short trial')}."
