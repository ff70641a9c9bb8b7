import asyncio
from dataclasses import replace
from functools import partial

import pytest
from stageflow import StageCancellationRequested

from stagestorm.stages import CircuitBreaker, FallbackChainStage, LoadSheddingStage


class Gate:
    """A stage that holds each call until it is opened."""

    def __init__(self):
        self.opened = asyncio.Event()
        self.entered = []

    async def execute(self, ctx):
        self.entered.append(ctx.stage_name)
        await self.opened.wait()


async def arrive(stage, ctx, count):
    runs = [stage.execute(replace(ctx, stage_name=str(number))) for number in range(count)]
    tasks = [asyncio.create_task(run) for run in runs]
    await asyncio.sleep(0)
    return tasks


@pytest.mark.parametrize(("queue", "served"), [(0, 2), (3, 5), (None, 4)])
def test_it_serves_what_fits_in_order_and_refuses_the_rest_at_once(ctx, queue, served):
    async def rush():
        gate = Gate()
        tasks = await arrive(LoadSheddingStage(gate, concurrency=2, queue=queue), ctx, 8)
        assert gate.entered == ["0", "1"]
        refusals = [task.result().data for task in tasks[served:]]
        gate.opened.set()
        assert {output.status for output in await asyncio.gather(*tasks[:served])} == {"ok"}
        assert gate.entered == [str(number) for number in range(served)]
        return {(data["code"], data["detail"]["reason"]) for data in refusals}

    assert asyncio.run(rush()) == {("overloaded", "queue_full")}


def test_a_run_that_waits_too_long_is_refused(ctx):
    async def wait():
        gate = Gate()
        _, second = await arrive(LoadSheddingStage(gate, concurrency=1, max_wait_s=0.01), ctx, 2)
        return (await second).data["detail"]["reason"], gate.entered

    assert asyncio.run(wait()) == ("waited_too_long", ["0"])


def test_cancelled_runs_give_their_places_back(ctx):
    async def churn():
        gate = Gate()
        stage = LoadSheddingStage(gate, concurrency=1, queue=2)
        for _ in range(3):
            tasks = await arrive(stage, ctx, 3)
            assert not any(task.done() for task in tasks)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        return gate.entered

    assert asyncio.run(churn()) == ["0"] * 3


def test_the_stages_own_timeout_is_not_taken_for_overload(script, ctx):
    stage = LoadSheddingStage(script(TimeoutError(), None), concurrency=1, queue=0)
    with pytest.raises(TimeoutError):
        asyncio.run(stage.execute(ctx))
    assert asyncio.run(stage.execute(ctx)).status == "ok"


def test_no_work_is_done_for_a_run_that_has_ended(script, ctx):
    stage = LoadSheddingStage(inner := script(None), concurrency=1)
    with pytest.raises(StageCancellationRequested):
        asyncio.run(stage.execute(replace(ctx, _cancellation_probe=lambda: True)))
    assert inner.calls == 0


def test_what_a_tier_sheds_falls_back_without_opening_its_breaker(script, ctx, sink):
    async def overflow():
        gate = Gate()
        tiers = {"db": LoadSheddingStage(gate, concurrency=1, queue=0), "cache": script(None)}
        chain = FallbackChainStage(tiers, breaker=partial(CircuitBreaker, failures=1))
        tasks = await arrive(chain, ctx, 4)
        gate.opened.set()
        return [output.data["served_by"] for output in await asyncio.gather(*tasks)]

    assert asyncio.run(overflow()) == ["db", "cache", "cache", "cache"]
    assert sink.values("breaker.changed", "state") == []


@pytest.mark.parametrize("name", ["concurrency", "queue", "max_wait_s"])
def test_bad_arguments_are_named(script, name):
    with pytest.raises(ValueError, match=f"`{name}` must be .*, got -1"):
        LoadSheddingStage(script(), **{"concurrency": 1, name: -1})
