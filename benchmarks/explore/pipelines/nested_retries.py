"""The client retries, and so does the stage around it: an outage gets ten calls a request."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from stageflow import Pipeline, StageContext, StageOutput

from benchmarks.explore.pipelines import desk, model
from stagestorm.stages import RetryStage


@asynccontextmanager
async def build(flawed: bool = True) -> AsyncIterator[Pipeline]:
    client_retries = 4 if flawed else 0

    async def generate(ctx: StageContext) -> StageOutput:
        question, documents = desk.question(ctx), model.documents(ctx)
        for _ in range(client_retries):
            with suppress(model.ModelError):
                return StageOutput.ok(text=await ask(question, documents))
        return StageOutput.ok(text=await ask(question, documents))

    answer = RetryStage(generate, attempts=2, backoff_s=0.01, budget=None)
    async with model.connect() as ask:
        yield desk.pipeline(answer=answer)
