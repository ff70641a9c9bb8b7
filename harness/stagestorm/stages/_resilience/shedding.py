"""Refuses the work that there is no room for, so that the rest stays fast."""

import asyncio

from stageflow import StageContext, StageOutput

from stagestorm.stages._failure import OVERLOADED, failure
from stagestorm.stages._wrapper import Runner, Wrapper, require


class LoadSheddingStage(Wrapper):
    """Runs `stage` for `concurrency` runs at a time, behind a short queue.

        retrieve = LoadSheddingStage(vector_search, concurrency=8, queue=16, max_wait_s=0.1)
        pipeline = Pipeline().with_stage("retrieve", retrieve, "enrich")

    A run that finds the queue full, or waits in it too long, gets a `failure` with the code
    `overloaded`, and `stage` is not called. The queue is served in order of arrival.

    Args:
        stage: A stage class, a stage instance or an async function of the context.
        concurrency: The most calls in progress, such as the size of a connection pool.
        queue: The most runs that may wait. By default, as many as `concurrency`.
        max_wait_s: How long one may wait.
    """

    def __init__(
        self, stage: Runner, *, concurrency: int, queue: int | None = None, max_wait_s: float = 1.0
    ) -> None:
        super().__init__({"admitted": stage})
        is_count = isinstance(concurrency, int) and concurrency >= 1
        require(is_count, "concurrency", concurrency, "a whole number, at least 1")
        require(queue is None or queue >= 0, "queue", queue, "0 or more, or None")
        require(max_wait_s > 0, "max_wait_s", max_wait_s, "above 0")
        self._concurrency = concurrency
        self._queue = concurrency if queue is None else queue
        self._max_wait_s = max_wait_s
        self._slots = asyncio.Semaphore(concurrency)
        self._inside = 0

    async def execute(self, ctx: StageContext) -> StageOutput:
        if self._inside >= self._concurrency + self._queue:
            return self._shed("queue_full", "the queue is full")
        self._inside += 1
        try:
            return await self._in_turn(ctx)
        finally:
            self._inside -= 1

    async def _in_turn(self, ctx: StageContext) -> StageOutput:
        try:
            async with asyncio.timeout(self._max_wait_s):
                await self._slots.acquire()
        except TimeoutError:
            return self._shed("waited_too_long", f"no turn came in {self._max_wait_s:g}s")
        try:
            ctx.raise_if_cancelled()
            return await self._run("admitted", ctx)
        finally:
            self._slots.release()

    def _shed(self, reason: str, why: str) -> StageOutput:
        return failure(
            f"Overloaded: {why}.",
            code=OVERLOADED,
            hint="Send less, or add capacity. The stage was not called, so it is safe to repeat.",
            reason=reason,
            concurrency=self._concurrency,
            queue=self._queue,
        )
