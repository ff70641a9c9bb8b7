"""Repeats a stage that failed for a passing reason, without making an outage worse."""

import asyncio
from collections.abc import Awaitable, Callable
from random import random as uniform_random

from stageflow import StageCancellationRequested, StageContext, StageOutput, StageStatus

from stagestorm.stages._failure import failure
from stagestorm.stages._retry_after import seconds_to_wait
from stagestorm.stages._wrapper import Runner, Wrapper, describe, require
from stagestorm.stages.events import RETRY_EXHAUSTED, RETRY_SCHEDULED


class RetryStage(Wrapper):
    """Runs `stage` again when it raises, times out or returns `StageOutput.retry()`.

        generate = RetryStage(Generate(), attempts=3, attempt_timeout_s=5)
        pipeline = Pipeline().with_stage("generate", generate, "transform")

    Any other output is final, `fail()` and `cancel()` included. Giving up returns a
    `failure` with the code `retry_exhausted`.

    Args:
        stage: A stage class, a stage instance or an async function of the context.
        attempts: The most calls to make, counting the first.
        attempt_timeout_s: How long one call may take before it is cancelled and retried.
        backoff_s: The first wait is random, up to this. The bound doubles after each attempt.
        max_wait_s: No wait is longer. An exception's `retry_after`, or that key in the data of
            `retry()`, is added to the wait; if it alone is longer than this, the stage gives up.
        budget: The retries that each run earns for all runs to spend, so 0.2 lets an outage add
            a fifth to the dependency's load. None for no limit.
        budget_burst: The most retries that can be saved up, and the number to begin with.
        retry_on: The exceptions to retry. Others pass through.
        sleep: Waits for a number of seconds.
        random: Gives a number from 0 to 1.
    """

    def __init__(
        self,
        stage: Runner,
        *,
        attempts: int = 3,
        attempt_timeout_s: float | None = None,
        backoff_s: float = 0.1,
        max_wait_s: float = 10.0,
        budget: float | None = 0.2,
        budget_burst: int = 10,
        retry_on: type[Exception] | tuple[type[Exception], ...] = Exception,
        sleep: Callable[[float], Awaitable[object]] = asyncio.sleep,
        random: Callable[[], float] = uniform_random,
    ) -> None:
        super().__init__({"attempt": stage})
        require(attempts >= 1, "attempts", attempts, "at least 1")
        timeout_is_valid = attempt_timeout_s is None or attempt_timeout_s > 0
        require(timeout_is_valid, "attempt_timeout_s", attempt_timeout_s, "above 0, or None")
        require(backoff_s >= 0, "backoff_s", backoff_s, "0 or more")
        require(max_wait_s >= 0, "max_wait_s", max_wait_s, "0 or more")
        require(budget is None or budget >= 0, "budget", budget, "0 or more, or None")
        require(budget_burst >= 1, "budget_burst", budget_burst, "at least 1")
        classes = retry_on if isinstance(retry_on, tuple) else (retry_on,)
        are_classes = all(
            isinstance(each, type) and issubclass(each, Exception) for each in classes
        )
        require(are_classes, "retry_on", retry_on, "an exception class, or a tuple of them")
        self._attempts = attempts
        self._attempt_timeout_s = attempt_timeout_s
        self._backoff_s = backoff_s
        self._max_wait_s = max_wait_s
        self._budget = _Budget(budget, budget_burst)
        self._retry_on = retry_on
        self._sleep = sleep
        self._random = random

    async def execute(self, ctx: StageContext) -> StageOutput:
        self._budget.earn()
        attempt, backoff_s = 1, self._backoff_s
        while (output := await self._attempt(ctx)).status is StageStatus.RETRY:
            asked_s = seconds_to_wait(output.data.get("retry_after"))
            if attempt >= self._attempts:
                return _give_up(ctx, attempt, "attempts", output)
            if asked_s > self._max_wait_s:
                return _give_up(ctx, attempt, "retry_after", output)
            if not self._budget.spend():
                return _give_up(ctx, attempt, "budget", output)
            # Jitter goes on top of Retry-After, or all who were refused together return together.
            wait_s = asked_s + self._random() * min(backoff_s, self._max_wait_s - asked_s)
            details = {"attempt": attempt, "wait_s": wait_s, "error": output.error}
            ctx.try_emit_event(RETRY_SCHEDULED, {"stage": ctx.stage_name, **details})
            await self._sleep(wait_s)
            ctx.raise_if_cancelled()
            attempt, backoff_s = attempt + 1, backoff_s * 2
        return output

    async def _attempt(self, ctx: StageContext) -> StageOutput:
        """One call, with every failure that is worth retrying turned into `retry()`."""
        deadline = asyncio.timeout(self._attempt_timeout_s)
        try:
            async with deadline:
                return await self._run("attempt", ctx)
        except StageCancellationRequested:
            raise
        except Exception as error:
            if deadline.expired():
                return StageOutput.retry(f"no answer in {self._attempt_timeout_s:g}s")
            if not isinstance(error, self._retry_on):
                raise
            retry_after = getattr(error, "retry_after", None)
            return StageOutput.retry(describe(error), {"retry_after": retry_after})


class _Budget:
    """A token bucket that runs fill, not time: retries <= burst + per_run × runs."""

    def __init__(self, per_run: float | None, burst: int) -> None:
        self._per_run = per_run
        self._burst = burst
        self._saved = float(burst)

    def earn(self) -> None:
        # Rounded, or ten times 0.1 would fall just short of one retry.
        self._saved = min(round(self._saved + (self._per_run or 0), 9), self._burst)

    def spend(self) -> bool:
        if self._per_run is None:
            return True
        if self._saved < 1:
            return False
        self._saved -= 1
        return True


# For each reason to give up, what the message adds, and the hint.
_WHY = {
    "attempts": ("", "Check the dependency, or fall back to another."),
    "budget": (
        " (the retry budget is spent)",
        "Many runs are failing at once. Wait for the dependency to recover.",
    ),
    "retry_after": (
        " (asked to wait longer than max_wait_s)",
        "Try again after `retry_after` seconds.",
    ),
}


def _give_up(ctx: StageContext, attempts: int, reason: str, last: StageOutput) -> StageOutput:
    details = {"attempts": attempts, "reason": reason}
    ctx.try_emit_event(RETRY_EXHAUSTED, {"stage": ctx.stage_name, **details, "error": last.error})
    why, hint = _WHY[reason]
    return failure(
        f"Gave up after attempt {attempts}{why}: {last.error}",
        code="retry_exhausted",
        hint=hint,
        **details,
        last_error=last.error,
        retry_after=seconds_to_wait(last.data.get("retry_after")) or None,
    )
