"""Paces stages to a provider's quota, so that it has no cause to answer 429."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Collection, Hashable
from dataclasses import dataclass, field

from stageflow import BaseInterceptor, PipelineContext, StageResult
from stageflow.pipeline.interceptors import CriticalInterceptorError

from stagestorm.stages._failure import failure
from stagestorm.stages._wrapper import is_plain_function, require

# Timers fire a little late. Were that not made up for, a high rate could never be reached.
_TIMER_SLACK_S = 0.005
_MIN_TO_SWEEP = 256


@dataclass
class _Bucket:
    full_at: float
    """Each run moves this on by one interval."""
    waiting: int = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


class RateLimitInterceptor(BaseInterceptor):
    """Holds `stages` back so that, together, they start `per_s` times a second at most.

        limit = RateLimitInterceptor(50, stages=["generate"], burst=10)
        await pipeline.run(input_text=question, interceptors=[limit, *get_default_interceptors()])

    Runs wait in order of arrival. One that would wait too long fails at once, and `failure_data`
    gives the code `rate_limited`. It counts starts of a stage, not the attempts of a retry in it.

    Args:
        per_s: The steady rate.
        stages: The names of the stages that share it.
        burst: How many may start together after a quiet spell.
        max_wait_s: The longest wait to take on. At 0, whatever is over the rate fails.
        key: Gives each tenant, say, a rate of its own. A key is forgotten once it is idle.
        clock: Gives the time in seconds.
        sleep: Waits for a number of seconds.
    """

    name = "rate_limit"
    # First, since a refusal skips the `after` of every interceptor whose `before` has run.
    priority = 0

    def __init__(
        self,
        per_s: float,
        *,
        stages: Collection[str],
        burst: int = 1,
        max_wait_s: float = 1.0,
        key: Callable[[PipelineContext], Hashable] = lambda ctx: None,
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], Awaitable[object]] = asyncio.sleep,
    ) -> None:
        require(0 < per_s < math.inf, "per_s", per_s, "above 0")
        require(bool(stages) and not isinstance(stages, str), "stages", stages, "a list of names")
        require(burst >= 1, "burst", burst, "at least 1")
        require(0 <= max_wait_s < math.inf, "max_wait_s", max_wait_s, "0 or more, and finite")
        require(is_plain_function(key), "key", key, "a function of the context, and not async")
        self._per_s = per_s
        self._stages = frozenset(stages)
        self._head_start_s = (burst - 1) / per_s
        self._max_wait_s = max_wait_s
        self._key = key
        self._clock = clock
        self._sleep = sleep
        self._buckets: dict[Hashable, _Bucket] = {}
        self._sweep_at = _MIN_TO_SWEEP

    async def before(self, stage_name: str, ctx: PipelineContext) -> None:
        if stage_name not in self._stages:
            return
        try:
            bucket = self._bucket(self._key(ctx))
        except Exception as error:
            # Stageflow would log any other exception, and run the stage with no limit.
            hint = "Make `key` return a hashable value for every run."
            raise self._stop(f"`key` raised {error!r}.", "rate_limit_key", hint) from error
        wait_s = self._until_next_s(bucket) + bucket.waiting / self._per_s
        if round(wait_s, 9) > self._max_wait_s:
            message = f"Over the limit of {self._per_s:g} a second."
            hint = "Try again after `retry_after` seconds. The stage was not called."
            raise self._stop(message, "rate_limited", hint, per_s=self._per_s, retry_after=wait_s)
        bucket.waiting += 1
        try:
            # Turns are timed one by one. Times given out in advance would all fall due together
            # after a stall of the event loop.
            async with bucket.turn:
                slack_s = 0.0
                if (wait_s := self._until_next_s(bucket)) > 0:
                    await self._sleep(wait_s)
                    slack_s = _TIMER_SLACK_S
                bucket.full_at = max(bucket.full_at, self._clock() - slack_s) + 1 / self._per_s
        finally:
            bucket.waiting -= 1

    async def after(self, stage_name: str, result: StageResult, ctx: PipelineContext) -> None:
        """Only starts are counted."""

    def _until_next_s(self, bucket: _Bucket) -> float:
        now = self._clock()
        return max(bucket.full_at, now) - now - self._head_start_s

    def _bucket(self, key: Hashable) -> _Bucket:
        if key not in self._buckets:
            now = self._clock()
            if len(self._buckets) >= self._sweep_at:
                buckets = self._buckets.items()
                self._buckets = {k: b for k, b in buckets if b.waiting or b.full_at > now}
                self._sweep_at = max(_MIN_TO_SWEEP, 2 * len(self._buckets))
            self._buckets[key] = _Bucket(now)
        return self._buckets[key]

    def _stop(self, message: str, code: str, hint: str, **detail: object) -> Exception:
        """The one way for an interceptor to fail a stage. To skip it would pass for success."""
        error = failure(message, code=code, hint=hint, **detail).error
        assert error is not None
        return CriticalInterceptorError(error, self.name)
