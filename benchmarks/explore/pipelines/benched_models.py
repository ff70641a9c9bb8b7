"""A model that fails is benched until the other has answered. If both fail, neither comes back."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from stageflow import Pipeline, StageContext, StageOutput

from benchmarks.explore.pipelines import desk, model


@asynccontextmanager
async def build(flawed: bool = True) -> AsyncIterator[Pipeline]:
    benched: set[model.Ask] = set()

    async def answer(ctx: StageContext) -> StageOutput:
        documents = model.documents(ctx)
        playing = [ask for ask in (main, spare) if ask not in benched]
        for ask in playing if flawed else playing or [main, spare]:
            try:
                text = await ask(desk.question(ctx), documents)
            except model.ModelError:
                benched.add(ask)
            else:
                benched.clear()
                return StageOutput.ok(text=text)
        raise model.ModelError("No model is available.")

    async with model.connect("MAIN_URL") as main, model.connect("SPARE_URL") as spare:
        yield desk.pipeline(answer=answer)
