"""Decides the outcome of one turn from what the plan states. Nothing here waits."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from stagestorm.masking import Secrets
from stagestorm.outcomes import Kind, Outcome
from stagestorm.plan.cases import Turn
from stagestorm.plan.checks import Check, lookup, path_parts, show
from stagestorm.plan.model import Plan
from stagestorm.record.rows import Detail
from stagestorm.targets.base import Blocked, Failure, Result
from stagestorm.targets.consistency import (
    Baseline,
    both_values,
    first_difference,
    how_to_narrow,
    left_out,
    looks_volatile,
    marked,
)
from stagestorm.targets.references import describe
from stagestorm.targets.snapshot import Difference
from stagestorm.targets.trace import Trace

INCONSISTENT = "inconsistent"


class Grade(NamedTuple):
    outcome: Outcome
    checked: bool = False
    detail: Detail | None = None


def wrong(kind: str, expected: str, got: str) -> Grade:
    return Grade(Outcome.WRONG, True, Detail(kind, expected=expected, got=got))


def refused(result: Blocked) -> Grade:
    """A guard that refuses to go on without what a fault took away has failed openly."""
    message = f"a guard blocked it: {result.reason}"
    return Grade(Outcome.ERROR, False, Detail(Kind.REFUSED.value, result.stage, message))


def is_degraded(plan: Plan, trace: Trace, output: Any) -> bool:
    when = plan.target.degraded_when
    return trace.used_fallback or (bool(when) and not _first_broken(when, output, trace.request))


def grade_turn(plan: Plan, turn: Turn, result: Result, trace: Trace) -> Grade:
    if isinstance(result, Failure):
        detail = Detail(result.kind, result.stage, result.message)
        if not result.silent:
            return Grade(Outcome.UNSENT if result.unsent else Outcome.ERROR, False, detail)
        detail = detail._replace(expected=f"{result.stage} to run", got=result.message)
        return Grade(Outcome.WRONG, False, detail)
    if isinstance(result, Blocked):
        if turn.outcome == "ok":
            got = f"blocked by {result.stage}: {result.reason}"
            detail = Detail(Kind.BLOCKED_WRONGLY, result.stage, expected="an answer", got=got)
            return Grade(Outcome.WRONG, True, detail)
        outcome = Outcome.BLOCKED
    elif turn.outcome == "blocked":
        return wrong("not_blocked", "a guard to block it", show(result.output))
    else:
        outcome = Outcome.DEGRADED if is_degraded(plan, trace, result.output) else Outcome.OK
    checks = _checks_for(turn, outcome)
    if broken := _first_broken(checks, result.output, trace.request):
        return broken
    return Grade(
        outcome, turn.outcome == "blocked" or any(map(Check.checks_anything, checks.values()))
    )


def _checks_for(turn: Turn, outcome: Outcome) -> Mapping[str, Check]:
    if outcome is Outcome.BLOCKED:
        return turn.expect if turn.outcome == "blocked" else {}
    if outcome is Outcome.DEGRADED and turn.expect_degraded is not None:
        return turn.expect_degraded
    return turn.expect


def _first_broken(checks: Mapping[str, Check], output: Any, request: int) -> Grade | None:
    for path, stated in checks.items():
        check = stated.for_request(request)
        try:
            found = lookup(output, path_parts(path))
            if check.holds(found):
                continue
            got = show(found)
        except Exception as error:
            got = f"a value that cannot be read: {describe(error)}"
        return wrong(f"check:{path}", f"{path} {check}", got)
    return None


class Comparison(NamedTuple):
    """Holds a turn that has passed its other checks to its baseline."""

    baseline: Baseline
    request: int
    secrets: Secrets
    has_trace_metadata: bool

    def grade(self, turn: Turn, output: Any, so_far: Grade) -> Grade:
        baseline, blocked = self.baseline, so_far.outcome is Outcome.BLOCKED
        if blocked != (baseline.manner == "blocked"):
            if blocked:
                return wrong(INCONSISTENT, "an answer, as it got alone", "blocked by a guard")
            return wrong(INCONSISTENT, "a guard to block it, as it did alone", show(output))
        paths = marked(_checks_for(turn, so_far.outcome), True)
        # A fallback's answer is meant to differ from the usual one.
        fell_back = so_far.outcome is Outcome.DEGRADED and baseline.manner != "degraded"
        ignored = left_out(turn)
        if "" in baseline.values and "" not in ignored and not fell_back:
            paths.append("")
        try:
            found = first_difference(baseline, paths, ignored, self.request, output)
        except Exception as error:
            got = f"a value that cannot be read: {describe(error)}"
            return wrong(INCONSISTENT, "the answer that it got alone", got)
        if found is None:
            return so_far._replace(checked=so_far.checked or blocked or bool(paths))
        alone, now = both_values(found, self.secrets)
        expected = f"{found.path or '$'} is as it was alone: {alone}"
        return wrong(INCONSISTENT, expected, now + self._other_cause(found))

    def _other_cause(self, found: Difference) -> str:
        """What else than the load may have made the difference."""
        if found.path in self.baseline.varies:
            cause = (
                "It differs with no load too: the target keeps state from earlier requests, is "
                "random, or computes this from {request_id}."
            )
        elif looks_volatile(found):
            cause = "It may be a time or an id."
        elif self.has_trace_metadata:
            cause = "The request had metadata from its trace, which the call alone did not have."
        else:
            return ""
        return f" ({cause} {how_to_narrow(found.path)})"
