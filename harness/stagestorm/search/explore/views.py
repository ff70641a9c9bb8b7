"""Shows an exploration in the terminal: a line for each trial, and a summary at the end."""

import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from stagestorm.plan.address import allow_host_flags
from stagestorm.search.explore.conclusion import ExploreReport, ReportedDiscovery
from stagestorm.search.explore.model import (
    RECOVERY,
    WRONG,
    Candidate,
    ExploreSettings,
    ExploreState,
    Observation,
    Suspect,
    TrialRequest,
    load_text,
    woken,
)
from stagestorm.units import count_of, format_s

_TITLES = {WRONG: "Wrong answers", RECOVERY: "No recovery"}
_ENDINGS = {
    "exhausted": "It tried everything",
    "budget": "The budget ran out",
    "interrupted": "It was interrupted",
}
_MAX_LISTED = 3


def trial_line(state: ExploreState, step: TrialRequest, seen: Observation) -> str:
    candidate = step.candidate
    extras = [
        *([f"{candidate.length:g}x as long"] if candidate.length != 1 else []),
        *([f"watched for {format_s(candidate.recovery_s)}"] if candidate.recovery_s else []),
    ]
    what = ", ".join([state.describe(candidate), *extras])
    result = _result(seen, state.history.get(Candidate((), candidate.load)), step)
    return f"{seen.number:3} {max(0, state.left_s):4.0f}s left  {step.purpose:7}  {what}: {result}"


def _result(seen: Observation, healthy: Observation | None, step: TrialRequest) -> str:
    if seen.inconclusive_reason:
        return f"inconclusive. {seen.inconclusive_reason}"
    findings = [_title(symptom.name) for symptom in seen.symptoms]
    findings += [f"{fault.place} met no traffic" for fault in seen.unmet]
    if seen.lingering and not seen.symptoms and not step.candidate.recovery_s:
        findings.append("not yet recovered" if step.candidate.faults else "falling behind")
    if healthy and step.purpose == "hunt":
        faulted = {fault.place for fault in step.candidate.faults}
        findings += [f"woke {p.name}" for p in woken(healthy, seen) if p.name not in faulted]
    if not findings:
        return "failed openly" if seen.failed and step.candidate.faults else "held"
    return ", ".join(findings)


def _title(symptom: str) -> str:
    return _TITLES.get(symptom, f"Broke {symptom}")


def report_lines(
    report: ExploreReport, settings: ExploreSettings, out: Path, allowed_hosts: Collection[str] = ()
) -> Iterator[str]:
    def headline(found: ReportedDiscovery | Suspect) -> str:
        faults = Candidate(found.faults, found.load)
        return f"{_title(found.symptom)} under {faults} at {load_text(found.load, settings)}"

    flags = allow_host_flags(allowed_hosts)
    for number, found in enumerate(report.discoveries, 1):
        yield f"{number}. {headline(found)}"
        yield f"   {found.evidence}"
        yield f"   It failed in each of {count_of(len(found.confirmed_in), 'run')}."
        if found.also:
            yield f"   The same cause: {_first_few(found.also)}"
        yield f"   {shlex.join(['stagestorm', 'run', str(out / found.plan), *flags])}"
        yield ""
    for suspect in report.suspects:
        yield f"Suspect: {headline(suspect)}, in trial {suspect.trial}, but {suspect.why}."
        yield f"   {suspect.evidence}"
        yield ""
    if report.coverage.loads:
        yield from _coverage_lines(report, settings)
    for expectation in report.expectations:
        applied, note = expectation.applied_as, expectation.note and f" ({expectation.note})"
        yield f"Applied: {applied}{note}" if applied else f"Left out: {expectation.text}{note}"
    yield from report.notes
    if ending := _ENDINGS.get(report.ended):
        trials = count_of(len(report.trials), "trial")
        yield f"{ending}, after {trials} in {format_s(round(report.spent_s))}."


def _coverage_lines(report: ExploreReport, settings: ExploreSettings) -> Iterator[str]:
    coverage = report.coverage
    loads = ", ".join(load_text(load, settings) for load in coverage.loads)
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
        ("Assumed to recover, as a similar trial did", coverage.unwatched),
    ):
        if names:
            yield f"{title}: {_first_few(names)}"


def _counts(by_size: Mapping[str, int]) -> str:
    return ", ".join(count_of(count, size.removesuffix("s")) for size, count in by_size.items())


def _first_few(names: Sequence[str]) -> str:
    more = len(names) - _MAX_LISTED
    return "; ".join(names[:_MAX_LISTED]) + (f"; and {more:,} more" if more > 0 else "")
