"""Grades each turn of a request against its case, and decides the request's outcome."""

import asyncio
import copy
import math
import time
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stagestorm.masking import Secrets
from stagestorm.outcomes import CHECK_KIND, GOOD, Kind, Outcome
from stagestorm.plan.cases import Case, Turn
from stagestorm.plan.checks import Check, filled
from stagestorm.plan.model import Plan
from stagestorm.plan.plain_data import ABSENT, lookup, path_parts, plain, show
from stagestorm.processes.wire import Request
from stagestorm.record.rows import Detail
from stagestorm.targets.base import Answer, Blocked, CallResult, Failure, Trace
from stagestorm.targets.references import describe
from stagestorm.targets.streams.completion import EMPTY
from stagestorm.worker.consistency import (
    Baselines,
    Difference,
    TurnBaseline,
    both_values,
    consistent_paths,
    decoded,
    how_to_narrow,
    ignored_paths,
    looks_volatile,
    snapshots,
)
from stagestorm.worker.python_check import CheckClock, PythonCheck

_INCONSISTENT = "inconsistent"
_NO_TEXT = (
    "the stream held no text. If it does, give its path as target.stream.text. If it need not, set "
    "target.stream.join to false."
)


class Grade(NamedTuple):
    outcome: Outcome
    checked: bool = False
    detail: Detail | None = None


@dataclass(slots=True)
class RequestGrades:
    """One request's grades so far."""

    request: Request
    case: Case
    turns: list[Grade] = field(default_factory=list)
    answers: dict[int, Any] = field(default_factory=dict)
    """The answers that the Python check has yet to see, by turn."""


class Grader:
    def __init__(
        self,
        plan: Plan,
        python_check: Callable[..., Any] | None,
        secrets: Secrets,
        baselines: Baselines | None = None,
    ) -> None:
        self._plan = plan
        # Ordinary checks are not timed: the timing would cost more than the checks.
        self._clock = CheckClock(plan.target.timeout_s) if python_check or baselines else None
        self._python_check = None
        if python_check and self._clock:
            self._python_check = PythonCheck(python_check, self._clock)
        self._secrets = secrets
        self._baselines = baselines or {}
        faults = (fault for fault in plan.faults if not fault.inert)
        self._first_fault_s = min((fault.start_s for fault in faults), default=math.inf)

    def checking_since(self, moment_at: float) -> float:
        """The CPU time that checking answers has taken from this actor since then."""
        return self._clock.spent_since(moment_at) if self._clock else 0.0

    def grade_turn(self, grades: RequestGrades, result: CallResult, trace: Trace) -> bool:
        """Grades the next turn at once, before the target can change its answer.

        Returns whether a conversation can go on.
        """
        request, index, turns = grades.request, len(grades.turns), grades.case.script
        if isinstance(result, Answer) and result.unjoined:
            whole = bool(self._python_check) or grades.case.is_consistent(self._plan.consistent)
            if why := _why_unchecked(result, turns[index], whole):
                grades.turns.append(_ungraded(Grade(Outcome.OK), why))
                return False
        grade = _grade_by_case(self._plan, turns[index], result, trace)
        if grade.outcome in GOOD and not isinstance(result, Failure):
            if self._clock and (baselines := self._baselines.get(request.case)):
                comparison = _BaselineComparison(decoded(baselines)[index], request, self._secrets)
                with self._clock.running():
                    grade = comparison.grade(turns[index], result.output, grade)
            if self._python_check and grade.outcome in (Outcome.OK, Outcome.DEGRADED):
                last = index == len(turns) - 1
                grades.answers[index] = result.output if last else _copied(result.output)
        if grade.outcome is Outcome.WRONG and isinstance(result, Blocked):
            now_s = request.due_s + time.monotonic() - request.due_at
            if turns[index].outcome != "blocked" and now_s >= self._first_fault_s:
                grade = _refused(result)
        grades.turns.append(grade)
        return grade.outcome in GOOD and not (isinstance(result, Answer) and result.is_empty)

    def no_reply(self, grades: RequestGrades, message: str) -> None:
        """Regrades a turn whose reply was not found: wrong if the plan names its path."""
        if path := self._plan.target.reply:
            grades.turns[-1] = _wrong("no_reply", f"{path} is the reply's text", message)
        else:
            grades.turns[-1] = _ungraded(grades.turns[-1], message)
        grades.answers.pop(len(grades.turns) - 1, None)

    async def run_python_check(self, grades: RequestGrades, timeout_s: float) -> None:
        """Call it after the last turn, so that a slow check does not hold up a conversation."""
        assert self._python_check
        case, request = grades.case, grades.request.id
        until = asyncio.get_running_loop().time() + timeout_s
        for index, output in grades.answers.items():
            sent = filled(case.script[index].input, request)
            limit = asyncio.timeout_at(until)
            try:
                async with limit:
                    metadata = filled(case.metadata, request)
                    complaint = await self._python_check.complaint(sent, output, metadata)
            except GeneratorExit:
                raise
            except BaseException as error:
                # Whatever the check raises, as `pytest.fail` does, the request must get its reply.
                late = "it was still running after the deadline"
                message = late if limit.expired() else describe(error)
                grades.turns[index] = _ungraded(grades.turns[index], message)
                continue
            if complaint is not None:
                expected = f"the plan's check to hold: {complaint}"
                grades.turns[index] = _wrong_value("python_check", expected, output)
                return
            grades.turns[index] = grades.turns[index]._replace(checked=True)

    def final_grade(self, grades: RequestGrades, last: CallResult) -> Grade:
        """The grade of the whole request, whose last turn gave `last`."""
        # An empty stream fails only here, so that a check has had its chance to call it wrong.
        if isinstance(last, Answer) and last.is_empty and grades.turns[-1].outcome is Outcome.OK:
            grades.turns[-1] = Grade(Outcome.ERROR, False, Detail(EMPTY.kind, message=_NO_TEXT))
        index, grade = _overall(grades.turns) if grades.case.turns else (0, grades.turns[0])
        if (detail := grade.detail) is None:
            return grade
        turns = grades.case.script
        sent = show(filled(turns[index].input, grades.request.id))
        if grades.case.turns:
            where = f"turn {index + 1} of {len(turns)}"
            sent = f"{where}: {sent}"
            if grade.outcome is not Outcome.WRONG:
                detail = detail._replace(message=f"{where}: {detail.message}")
        return grade._replace(detail=detail._replace(input=sent).masked(self._secrets))


def is_degraded(plan: Plan, trace: Trace, output: Any) -> bool:
    if trace.used_fallback or not (when := plan.target.degraded_when):
        return trace.used_fallback
    # A value that cannot be read marks no fallback.
    with suppress(Exception):
        return all(
            check.for_request(trace.request).holds(lookup(output, path_parts(path)))
            for path, check in when.items()
        )
    return False


def _grade_by_case(plan: Plan, turn: Turn, result: CallResult, trace: Trace) -> Grade:
    if isinstance(result, Failure):
        # The user's code may give anything for these, such as a status and an exception.
        detail = Detail(str(result.kind), result.stage, str(result.message))
        if not result.silent:
            return Grade(Outcome.UNSENT if result.unsent else Outcome.ERROR, False, detail)
        detail = detail._replace(expected=f"{result.stage} to run", got=detail.message)
        return Grade(Outcome.WRONG, False, detail)
    if isinstance(result, Blocked):
        if turn.outcome == "ok":
            got = f"blocked by {result.stage}: {result.reason}"
            detail = Detail(Kind.BLOCKED_WRONGLY, result.stage, expected="an answer", got=got)
            return Grade(Outcome.WRONG, True, detail)
        outcome = Outcome.BLOCKED
    elif turn.outcome == "blocked":
        return _wrong_value("not_blocked", "a guard to block it", result.output)
    else:
        outcome = Outcome.DEGRADED if is_degraded(plan, trace, result.output) else Outcome.OK
    checks = _checks_for(turn, outcome)
    if failed := _first_failed_check(checks, result.output, trace.request):
        return failed
    return Grade(
        outcome, turn.outcome == "blocked" or any(map(Check.checks_anything, checks.values()))
    )


def _checks_for(turn: Turn, outcome: Outcome) -> Mapping[str, Check]:
    if outcome is Outcome.BLOCKED:
        return turn.expect if turn.outcome == "blocked" else {}
    if outcome is Outcome.DEGRADED and turn.expect_degraded is not None:
        return turn.expect_degraded
    return turn.expect


def _first_failed_check(checks: Mapping[str, Check], output: Any, request: int) -> Grade | None:
    for path, stated in checks.items():
        check = stated.for_request(request)
        try:
            found = lookup(output, path_parts(path))
            if not check.holds(found):
                return _wrong_value(CHECK_KIND + path, f"{path} {check}", found)
        except Exception as error:
            return _unreadable(CHECK_KIND + path, f"{path} {check}", error)
    return None


class _BaselineComparison(NamedTuple):
    """Compares a turn with its baseline, once it has passed its other checks."""

    baseline: TurnBaseline
    request: Request
    secrets: Secrets

    def grade(self, turn: Turn, output: Any, so_far: Grade) -> Grade:
        baseline, blocked = self.baseline, so_far.outcome is Outcome.BLOCKED
        if blocked != (baseline.ending == "blocked"):
            if blocked:
                return _wrong(_INCONSISTENT, "an answer, as it got alone", "blocked by a guard")
            return _wrong_value(_INCONSISTENT, "a guard to block it, as it did alone", output)
        paths = consistent_paths(_checks_for(turn, so_far.outcome), True)
        # A fallback's answer is meant to differ from the usual one.
        fell_back = so_far.outcome is Outcome.DEGRADED and baseline.ending != "degraded"
        ignored = ignored_paths(turn)
        if "" in baseline.values and "" not in ignored and not fell_back:
            paths.append("")
        try:
            values = snapshots(output, paths)
            found = next(baseline.differences(self.request.id, values, ignored), None)
        except Exception as error:
            return _unreadable(_INCONSISTENT, "the answer that it got alone", error)
        if found is None:
            return so_far._replace(checked=so_far.checked or blocked or bool(paths))
        alone, now = both_values(found, self.secrets)
        expected = f"{found.path or '$'} is as it was alone: {alone}"
        return _wrong(_INCONSISTENT, expected, now + self._other_cause(found), _is_empty(found.now))

    def _other_cause(self, found: Difference) -> str:
        """A hint at what, other than the load, may have caused the difference."""
        if found.path in self.baseline.varies:
            cause = (
                "It differs with no load too: the target keeps state from earlier requests, is "
                "random, or computes this from {request_id}."
            )
        elif looks_volatile(found):
            cause = "It may be a time or an id."
        elif self.request.metadata:
            cause = "The request had metadata from its trace, which the call alone did not have."
        else:
            return ""
        return f" ({cause} {how_to_narrow(found.path)})"


def _why_unchecked(answer: Answer, turn: Turn, checks_the_whole: bool) -> str | None:
    """Says so if the plan checks a stream whose text was not found. No verdict would be sound."""
    checks = {**turn.expect, **(turn.expect_degraded or {})}
    paths = [path_parts(path) for path, check in checks.items() if check.checks_anything()]
    for place, event in (answer.unjoined or {}).items():
        if checks_the_whole or any(_overlap(place, path) for path in paths):
            where = f" at {'.'.join(place)}" if place else ""
            return (
                f"the text of the stream{where} was not found. Give its path as target.stream.text,"
                " or set target.stream.join to false if the events are not pieces of a text. One "
                f"is {show(event)}"
            )
    return None


def _overlap(one: tuple[str, ...], other: tuple[str, ...]) -> bool:
    """Whether one path leads into the other. Compares text, since a key may hold dots."""
    a, b = ("".join(f"{step}." for step in path) for path in (one, other))
    return a.startswith(b) or b.startswith(a)


def _wrong(kind: str, expected: str, got: str, got_empty: bool | None = None) -> Grade:
    return Grade(Outcome.WRONG, True, Detail(kind, expected=expected, got=got, got_empty=got_empty))


def _wrong_value(kind: str, expected: str, value: Any) -> Grade:
    return _wrong(kind, expected, show(value), _is_empty(value))


def _unreadable(kind: str, expected: str, error: Exception) -> Grade:
    return _wrong(kind, expected, f"a value that cannot be read: {describe(error)}")


def _is_empty(value: Any) -> bool:
    """Zero and false are not empty."""
    # The target's own code may run here.
    with suppress(Exception):
        if isinstance(data := plain(value), str | list | tuple | Set | Mapping | None):
            return not data
    return value is ABSENT


def _refused(result: Blocked) -> Grade:
    """A guard that refuses to go on without what a fault took away has failed openly."""
    message = f"a guard blocked it: {result.reason}"
    return Grade(Outcome.ERROR, False, Detail(Kind.REFUSED.value, result.stage, message))


def _overall(grades: list[Grade]) -> tuple[int, Grade]:
    """The turn that decides a conversation's grade, and that grade."""
    failed = [index for index, grade in enumerate(grades) if grade.outcome not in GOOD]
    if notable := failed or [index for index, grade in enumerate(grades) if grade.detail]:
        return notable[0], grades[notable[0]]
    outcome = grades[-1].outcome
    if outcome is Outcome.OK and any(grade.outcome is Outcome.DEGRADED for grade in grades):
        outcome = Outcome.DEGRADED
    return len(grades) - 1, Grade(outcome, any(grade.checked for grade in grades))


def _ungraded(grade: Grade, message: str) -> Grade:
    return Grade(grade.outcome, False, Detail(Kind.CHECK_CRASHED.value, message=message))


def _copied(output: Any) -> Any:
    """A later turn may change what an earlier one returned. Not everything can be copied."""
    with suppress(Exception):
        return copy.deepcopy(output)
    return output
