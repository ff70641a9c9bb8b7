"""Grades a request turn by turn, and comes to one outcome for it."""

import asyncio
import copy
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from stagestorm.masking import Secrets
from stagestorm.outcomes import GOOD, Kind, Outcome
from stagestorm.plan.cases import Case
from stagestorm.plan.checks import filled, show
from stagestorm.plan.model import Plan
from stagestorm.processes.wire import Request
from stagestorm.record.rows import Detail
from stagestorm.targets.base import Blocked, Failure, Result
from stagestorm.targets.check_clock import CheckClock
from stagestorm.targets.consistency import Baselines, decoded
from stagestorm.targets.grading import Comparison, Grade, grade_turn, refused, wrong
from stagestorm.targets.python_check import PythonCheck
from stagestorm.targets.references import describe
from stagestorm.targets.trace import Trace


@dataclass(slots=True)
class Marks:
    """One request's grades so far."""

    request: Request
    case: Case
    grades: list[Grade] = field(default_factory=list)
    answers: dict[int, Any] = field(default_factory=dict)
    """By turn, those that the Python check has yet to see."""


class Grader:
    def __init__(
        self,
        plan: Plan,
        python_check: Callable[..., Any] | None,
        secrets: Secrets,
        baselines: Baselines | None = None,
    ) -> None:
        self._plan = plan
        # Plain checks cost less than timing them would.
        self.clock = CheckClock(plan.target.timeout_s) if python_check or baselines else None
        self._python_check = None
        if python_check and self.clock:
            self._python_check = PythonCheck(python_check, self.clock)
        self._secrets = secrets
        self._baselines = baselines or {}
        faults = (fault for fault in plan.faults if getattr(fault, "share", 1))
        self._first_fault_s = min((fault.start_s for fault in faults), default=math.inf)

    def mark(self, marks: Marks, result: Result, trace: Trace) -> bool:
        """Grades the next turn at once, before the target can change it. True if it was good."""
        request, index, turns = marks.request, len(marks.grades), marks.case.script
        grade = grade_turn(self._plan, turns[index], result, trace)
        if grade.outcome in GOOD and not isinstance(result, Failure):
            if self.clock and (baselines := self._baselines.get(request.case)):
                baseline = decoded(baselines)[index]
                comparison = Comparison(baseline, request.id, self._secrets, bool(request.metadata))
                with self.clock.running():
                    grade = comparison.grade(turns[index], result.output, grade)
            if self._python_check and grade.outcome in (Outcome.OK, Outcome.DEGRADED):
                last = index == len(turns) - 1
                marks.answers[index] = result.output if last else _copied(result.output)
        if grade.outcome is Outcome.WRONG and isinstance(result, Blocked):
            now_s = request.due_s + time.monotonic() - request.due_at
            if turns[index].outcome != "blocked" and now_s >= self._first_fault_s:
                grade = refused(result)
        marks.grades.append(grade)
        return grade.outcome in GOOD

    def no_reply(self, marks: Marks, message: str) -> None:
        """A path that the plan names has to be there. If it names none, nothing can be said."""
        if path := self._plan.target.reply:
            marks.grades[-1] = wrong("no_reply", f"{path} is the reply's text", message)
        else:
            marks.grades[-1] = _unknown(marks.grades[-1], message)
        marks.answers.pop(len(marks.grades) - 1, None)

    async def ask_python(self, marks: Marks, patience_s: float) -> None:
        """Left until the last turn is over, so that a slow check holds up no conversation."""
        assert self._python_check
        case, request = marks.case, marks.request.id
        until = asyncio.get_running_loop().time() + patience_s
        for index, output in marks.answers.items():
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
                marks.grades[index] = _unknown(marks.grades[index], message)
                continue
            if complaint is not None:
                expected = f"the plan's check to hold: {complaint}"
                marks.grades[index] = wrong("python_check", expected, show(output))
                return
            marks.grades[index] = marks.grades[index]._replace(checked=True)

    def total(self, marks: Marks) -> Grade:
        index, grade = _overall(marks.grades) if marks.case.turns else (0, marks.grades[0])
        if (detail := grade.detail) is None:
            return grade
        turns = marks.case.script
        sent = show(filled(turns[index].input, marks.request.id))
        if marks.case.turns:
            where = f"turn {index + 1} of {len(turns)}"
            sent = f"{where}: {sent}"
            if grade.outcome is not Outcome.WRONG:
                detail = detail._replace(message=f"{where}: {detail.message}")
        return grade._replace(detail=detail._replace(input=sent).masked(self._secrets))


def _overall(grades: list[Grade]) -> tuple[int, Grade]:
    """The turn that decides a conversation's grade, and that grade."""
    failed = [index for index, grade in enumerate(grades) if grade.outcome not in GOOD]
    if noted := failed or [index for index, grade in enumerate(grades) if grade.detail]:
        return noted[0], grades[noted[0]]
    outcome = grades[-1].outcome
    if outcome is Outcome.OK and any(grade.outcome is Outcome.DEGRADED for grade in grades):
        outcome = Outcome.DEGRADED
    return len(grades) - 1, Grade(outcome, any(grade.checked for grade in grades))


def _unknown(grade: Grade, message: str) -> Grade:
    return Grade(grade.outcome, False, Detail(Kind.CHECK_CRASHED.value, message=message))


def _copied(output: Any) -> Any:
    """A later turn may change what an earlier one returned. Not everything can be copied."""
    with suppress(Exception):
        return copy.deepcopy(output)
    return output
