"""A model picks the best policy. If it cannot be reached, the first on file is used unranked."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from stageflow import Pipeline, StageContext, StageOutput

from benchmarks.explore.pipelines import desk, model


@asynccontextmanager
async def build(flawed: bool = True) -> AsyncIterator[Pipeline]:
    async def retrieve(ctx: StageContext) -> StageOutput:
        question, policies = desk.question(ctx), list(desk.POLICIES.values())
        try:
            documents = [await rank(question, policies)]
        except model.ModelError:
            documents = policies if flawed else desk.look_up(question)
        return StageOutput.ok(documents=documents)

    async with model.connect() as rank:
        yield desk.pipeline(retrieve)
