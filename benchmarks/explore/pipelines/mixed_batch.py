"""The backup search is called in batches, a page at a time. Later pages get the first's results.

A batch fills more than a page only under load, and the backup is used only in an outage.
"""

import asyncio

from stageflow import Pipeline, StageContext, StageOutput

from benchmarks.explore.pipelines import desk
from stagestorm.stages import FallbackChainStage

GATHER_S = 0.1
PAGE = 12


class BatchedSearch:
    def __init__(self, flawed: bool) -> None:
        self._flawed = flawed
        self._waiting: list[tuple[str, asyncio.Future[list[str]]]] = []

    async def execute(self, ctx: StageContext) -> StageOutput:
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_later(GATHER_S, self._flush)
        self._waiting.append((desk.question(ctx), found := loop.create_future()))
        return StageOutput.ok(documents=await found)

    def _flush(self) -> None:
        batch, self._waiting = self._waiting, []
        results: list[list[str]] = []
        for start in range(0, len(batch), PAGE):
            page = batch[start : start + PAGE]
            results += [desk.look_up(question) for question, _ in page]
            for row, (_, found) in enumerate(page):
                if not found.done():
                    found.set_result(results[row if self._flawed else start + row])


def build(flawed: bool = True) -> Pipeline:
    tiers = {"live": desk.timed(desk.search), "batched": desk.timed(BatchedSearch(flawed))}
    return desk.pipeline(FallbackChainStage(tiers, breaker=desk.quick_breaker))
