"""An exploration in words: a line for each trial, and the account at the end."""

import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from stagestorm.plan.allowed_hosts import allow_host_flags
from stagestorm.search.explore.account import Account, Found, Unconfirmed
from stagestorm.search.explore.model import (
    RECOVERY,
    WRONG,
    Candidate,
    Observation,
    Terms,
    load_text,
    woken,
)
from stagestorm.search.explore.notebook import Notebook, Step
from stagestorm.units import count_of, format_s

_TITLES = {WRONG: "Wrong answers", RECOVERY: "No recovery"}
_ENDINGS = {
    "exhausted": "It tried everything",
    "budget": "It stopped for the budget",
    "interrupted": "It was interrupted",
}
_MAX_LISTED = 3


def trial_line(book: Notebook, step: Step, seen: Observation) -> str:
    candidate = step.candidate
    extras = [
        *([f"{candidate.length:g}x as long"] if candidate.length != 1 else []),
        *([f"watched for {format_s(candidate.recovery_s)}"] if candidate.recovery_s else []),
    ]
    what = ", ".join([book.describe(candidate), *extras])
    result = _result(seen, book.history.get(Candidate((), candidate.load)), step)
    return f"{seen.number:3} {max(0, book.left_s):4.0f}s left  {step.purpose:7}  {what}: {result}"


def _result(seen: Observation, healthy: Observation | None, step: Step) -> str:
    if seen.trouble:
        return f"inconclusive. {seen.trouble}"
    said = [_title(symptom.name) for symptom in seen.symptoms]
    said += [f"{fault.place} met no traffic" for fault in seen.unmet]
    if seen.lingering and not seen.symptoms and not step.candidate.recovery_s:
        said.append("not yet recovered" if step.candidate.faults else "falling behind")
    if healthy and step.purpose == "hunt":
        faulted = {fault.place for fault in step.candidate.faults}
        said += [f"woke {p.name}" for p in woken(healthy, seen) if p.name not in faulted]
    if not said:
        return "failed openly" if seen.failed and step.candidate.faults else "held"
    return ", ".join(said)


def _title(symptom: str) -> str:
    return _TITLES.get(symptom, f"Broke {symptom}")


def account_lines(
    account: Account, terms: Terms, out: Path, allowed_hosts: Collection[str] = ()
) -> Iterator[str]:
    def headline(found: Found | Unconfirmed) -> str:
        faults = Candidate(found.faults, found.load)
        return f"{_title(found.symptom)} under {faults} at {load_text(found.load, terms)}"

    flags = allow_host_flags(allowed_hosts)
    for number, found in enumerate(account.discoveries, 1):
        yield f"{number}. {headline(found)}"
        yield f"   {found.evidence}"
        yield f"   It failed in each of {count_of(len(found.confirmed_in), 'run')}."
        if found.also:
            yield f"   The same cause: {_some(found.also)}"
        yield f"   {shlex.join(['stagestorm', 'run', str(out / found.plan), *flags])}"
        yield ""
    for suspect in account.suspects:
        yield f"Suspect: {headline(suspect)}, in trial {suspect.trial}, but {suspect.why}."
        yield f"   {suspect.evidence}"
        yield ""
    if account.coverage.loads:
        yield from _coverage_lines(account, terms)
    for held in account.expectations:
        if not held.applied_as:
            yield f"Left out: {held.text} ({held.note})"
        else:
            yield f"Applied: {held.applied_as}" + (f" ({held.note})" if held.note else "")
    yield from account.notes
    if ending := _ENDINGS.get(account.ended):
        trials = count_of(len(account.trials), "trial")
        yield f"{ending}, after {trials} in {format_s(round(account.spent_s))}."


def _coverage_lines(account: Account, terms: Terms) -> Iterator[str]:
    coverage = account.coverage
    loads = ", ".join(load_text(load, terms) for load in coverage.loads)
    yield f"Covered: {_counts(coverage.covered)}. Loads: {loads}"
    if places := [f"{name} ({times})" for name, times in coverage.places.items() if times]:
        yield f"Places, with their trials: {', '.join(places)}"
    if any(coverage.untried.values()):
        at_least = "at least " * coverage.untried_is_at_least
        yield f"Untried: {at_least}{_counts(coverage.untried)}. Next: {coverage.next_untried[0]}"
    for title, names in (
        ("Never faulted", [name for name, times in coverage.places.items() if not times]),
        ("Never seen to run", coverage.never_ran),
    ):
        if names:
            yield f"{title}: {', '.join(names)}"
    for title, names in (
        ("Met no traffic", coverage.met_no_traffic),
        ("Inconclusive", coverage.inconclusive),
        ("Taken for a cool-down seen before, and not watched", coverage.unwatched),
    ):
        if names:
            yield f"{title}: {_some(names)}"


def _counts(by_size: Mapping[str, int]) -> str:
    return ", ".join(count_of(count, size.removesuffix("s")) for size, count in by_size.items())


def _some(names: Sequence[str]) -> str:
    more = len(names) - _MAX_LISTED
    return "; ".join(names[:_MAX_LISTED]) + (f"; and {more:,} more" if more > 0 else "")
