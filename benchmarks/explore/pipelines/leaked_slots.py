"""A request that gives up waiting for a slot stays in the queue, and never returns what it gets.

Requests wait that long only when the model is slow and the load is high.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from stageflow import Pipeline, StageContext, StageOutput

from benchmarks.explore.pipelines import desk, model

SLOTS = 10
MAX_WAIT_S = 0.3


@asynccontextmanager
async def build(flawed: bool = True) -> AsyncIterator[Pipeline]:
    slots = asyncio.Semaphore(SLOTS)

    async def answer(ctx: StageContext) -> StageOutput:
        documents = model.documents(ctx)
        turn = asyncio.ensure_future(slots.acquire())
        try:
            await asyncio.wait([turn], timeout=MAX_WAIT_S)
            if not turn.done():
                raise model.ModelError("Every slot is taken.")
            return StageOutput.ok(text=await ask(desk.question(ctx), documents))
        except asyncio.CancelledError:
            turn.cancel()
            raise
        finally:
            if turn.done():
                slots.release()
            elif not flawed:
                turn.cancel()

    async with model.connect() as ask:
        yield desk.pipeline(answer=answer)
