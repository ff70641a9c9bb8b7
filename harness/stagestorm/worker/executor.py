"""Runs requests against a target: one task each, one deadline each, and exactly one reply each."""

import asyncio
import contextvars
import time
from collections.abc import Callable, Sequence

from stagestorm.outcomes import Outcome
from stagestorm.plan.cases import Case
from stagestorm.plan.model import Plan
from stagestorm.processes.wire import REPLY_GRACE_S, Reply, Request
from stagestorm.record.rows import TIMED_OUT, Exchange
from stagestorm.targets.base import CURRENT, Failure, OpenTarget, Trace
from stagestorm.worker.conversation import Conversation, NoReply
from stagestorm.worker.grading import Grader, RequestGrades


class Executor:
    """Create it after building the target: requests inherit the context variables set by then."""

    def __init__(
        self, plan: Plan, cases: Sequence[Case], target: OpenTarget, grader: Grader
    ) -> None:
        self._cases = cases
        self._timeout_s = plan.target.timeout_s
        self._cancels = plan.target.on_timeout == "cancel"
        self._reply_path = plan.target.reply
        self._target = target
        self._owner = plan.target.kind.code_name
        self._grader = grader
        self._context = contextvars.copy_context()
        self._loop = asyncio.get_running_loop()
        # The event loop itself holds tasks only weakly.
        self._tasks: dict[int, asyncio.Task[None]] = {}

    def submit(self, request: Request, reply: Callable[[Reply], None]) -> None:
        self._tasks[request.id] = self._loop.create_task(
            self._serve_and_release(request, reply), context=self._context.copy()
        )

    async def _serve_and_release(self, request: Request, reply: Callable[[Reply], None]) -> None:
        try:
            await self._serve(request, reply)
        finally:
            del self._tasks[request.id]

    async def _serve(self, request: Request, reply: Callable[[Reply], None]) -> None:
        trace, case = Trace(request.id, request.recorded), self._cases[request.case]
        CURRENT.set(trace)
        conversation = Conversation(self._target, self._owner, case, request.id, request.metadata)
        grades = RequestGrades(request, case)
        turns, due_at, earlier = case.script, request.due_at, None
        deadline_at = request.due_at + self._timeout_s
        started_at, grading_s = time.monotonic(), 0.0
        queued_s = self._grader.checking_since(request.due_at)

        def time_out() -> None:
            trace.ended = True
            exchange = _merged(earlier, trace.exchange, failed=True)
            times = started_at, deadline_at
            reply(Reply(request.id, Outcome.TIMEOUT, *times, False, TIMED_OUT, exchange, queued_s))

        def expire() -> None:
            time_out()
            if self._cancels:
                self._tasks[request.id].cancel()
            trace.at_deadline(deadline_at + grading_s)

        for number, turn in enumerate(turns, 1):
            # A request that is already past its deadline still starts, as on a real server.
            left_s = max(0.0, deadline_at + grading_s - time.monotonic())
            timer = self._loop.call_later(left_s, expire)
            result = await conversation.send(turn, due_at, trace)
            answered_at = time.monotonic()
            timer.cancel()
            if trace.ended:
                return
            if (ended_at := answered_at - grading_s) > deadline_at:
                # The target blocked the event loop, so the timer had no chance to fire.
                time_out()
                return
            if not self._grader.grade_turn(grades, result, trace) or number == len(turns):
                break
            assert not isinstance(result, Failure)
            try:
                conversation.remember(result, self._reply_path)
            except NoReply as error:
                self._grader.no_reply(grades, str(error))
                break
            # The next turn starts now. Time spent grading is not held against the target.
            earlier = _merged(earlier, trace.exchange)
            trace.next_turn()
            due_at = time.monotonic()
            grading_s += due_at - answered_at
        trace.ended = True
        checking_s = self._grader.checking_since(request.due_at)
        if grades.answers:
            left_s = deadline_at - answered_at + REPLY_GRACE_S * 0.75
            await self._grader.run_python_check(grades, left_s)
        outcome, checked, detail = self._grader.final_grade(grades, result)
        exchange = _merged(earlier, trace.exchange, failed=outcome is Outcome.ERROR)
        times = started_at, ended_at
        reply(Reply(request.id, outcome, *times, checked, detail, exchange, checking_s))


def _merged(
    earlier: Exchange | None, latest: Exchange | None, *, failed: bool = False
) -> Exchange | None:
    """A conversation is recorded with its last response, but the longest waits of any turn."""
    if earlier is None:
        return latest
    if failed and (latest is None or latest.first_token_ms is None):
        # An earlier turn's first token must not stand in for one that never came.
        earlier = earlier._replace(first_token_ms=None)
    if latest is None:
        return earlier
    return latest._replace(
        first_token_ms=_longest(earlier.first_token_ms, latest.first_token_ms),
        longest_token_gap_ms=_longest(earlier.longest_token_gap_ms, latest.longest_token_gap_ms),
    )


def _longest(*waits_ms: float | None) -> float | None:
    return max((wait for wait in waits_ms if wait is not None), default=None)
