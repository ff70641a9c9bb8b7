import asyncio
from dataclasses import replace

import pytest
from stageflow import StageCancellationRequested, StageOutput

from stagestorm.stages import CacheStage, FallbackChainStage


@pytest.fixture
def cache(clock):
    return lambda stage, **options: CacheStage(
        stage, **{"key": lambda ctx: ctx.stage_name, "ttl_s": 10, "clock": clock, **options}
    )


def slowly(result):
    async def step():
        await asyncio.sleep(0)
        if isinstance(result, Exception):
            raise result
        return result

    return step


def together(stage, contexts):
    async def stampede():
        return await asyncio.gather(*map(stage.execute, contexts), return_exceptions=True)

    return asyncio.run(stampede())


def test_a_stampede_makes_one_call_each_time_the_entry_expires(cache, script, ctx, clock):
    inner = script(slowly({"n": 1}), slowly({"n": 2}))
    stage = cache(inner)
    for clock.now, calls in ((0, 1), (9.9, 1), (10, 2)):
        assert together(stage, [ctx] * 50) == [StageOutput.ok(n=calls)] * 50
        assert inner.calls == calls


def test_keys_are_kept_apart(cache, ctx):
    async def echo(ctx):
        await asyncio.sleep(0)
        return {"key": ctx.stage_name}

    outputs = together(cache(echo), [replace(ctx, stage_name=key) for key in "abab"])
    assert [output.data["key"] for output in outputs] == list("abab")


def test_no_run_sees_what_another_did_to_its_output(cache, script, ctx):
    stage = cache(script(slowly({"rows": [1]})))
    for _ in range(3):
        for output in together(stage, [ctx] * 3):
            assert output.data["rows"] == [1]
            output.data["rows"].append(2)


@pytest.mark.parametrize("result", [OSError(), StageOutput.fail("down"), StageOutput.retry("busy")])
def test_a_failure_is_shared_but_not_kept(cache, script, ctx, result):
    stage = cache(script(slowly(result), {"n": 1}))
    assert together(stage, [ctx] * 3) == [result] * 3
    assert together(stage, [ctx]) == [StageOutput.ok(n=1)]


def test_a_fallback_is_announced_to_every_run_and_not_kept(cache, script, ctx, sink):
    tiers = {"db": script(slowly(OSError()), None), "spare": script(None)}
    stage = cache(FallbackChainStage(tiers))
    together(stage, [ctx] * 3)
    assert sink.values("fallback.used", "tier") == ["spare"] * 3
    assert together(stage, [ctx])[0].data["served_by"] == "db"


def test_so_is_a_fallback_of_any_stage_at_any_depth(cache, ctx, sink):
    async def stale(ctx):
        await asyncio.sleep(0)
        await ctx.event_sink.emit(type="fallback.used", data={"stage": "fetch", "tier": "stale"})

    stage = cache(FallbackChainStage({"first": stale}))
    for rounds in (1, 2):
        together(stage, [ctx] * 3)
        assert sink.values("fallback.used", "tier") == ["stale"] * 3 * rounds


def test_a_fallback_is_not_kept_where_nobody_hears_events(cache, script, ctx):
    stage = cache(FallbackChainStage({"db": script(OSError(), None), "spare": script(None)}))
    outputs = together(stage, [replace(ctx, event_sink=None)] * 2)
    assert [output.data["served_by"] for output in outputs] == ["spare", "db"]


def test_an_async_key_is_refused(cache, script):
    with pytest.raises(ValueError, match=r"`key` must be .* not async"):
        cache(script(), key=asyncio.sleep)


@pytest.mark.parametrize("cancelled", [0, 1], ids=["the caller", "a waiter"])
def test_a_cancelled_task_takes_no_other_with_it(cache, script, ctx, cancelled):
    inner = script(slowly({"n": 1}))
    stage = cache(inner)

    async def cancel():
        tasks = [asyncio.create_task(stage.execute(ctx)) for _ in range(4)]
        await asyncio.sleep(0)
        tasks.pop(cancelled).cancel()
        return await asyncio.gather(*tasks)

    assert asyncio.run(cancel()) == [StageOutput.ok(n=1)] * 3
    assert inner.calls == (1 if cancelled else 2)


@pytest.mark.parametrize("ending", [StageCancellationRequested(), StageOutput.cancel("gone")])
def test_a_cancelled_run_takes_no_other_with_it(cache, script, ctx, ending):
    stage = cache(script(slowly(ending), {"n": 1}))
    gone = replace(ctx, _cancellation_probe=lambda: True)
    assert together(stage, [gone, ctx]) == [ending, StageOutput.ok(n=1)]


@pytest.mark.parametrize(
    ("options", "calls"), [({"max_entries": 2}, 4), ({"ttl_s": 0}, 6), ({}, 3)]
)
def test_the_entry_used_longest_ago_is_dropped(cache, script, ctx, options, calls):
    stage = cache(inner := script({}), **options)
    together(stage, [replace(ctx, stage_name=key) for key in "abacab"])
    assert inner.calls == calls


@pytest.mark.parametrize("name", ["key", "ttl_s", "max_entries"])
def test_bad_arguments_are_named(cache, script, name):
    with pytest.raises(ValueError, match=f"`{name}` must be .*, got -1"):
        cache(script(), **{name: -1})
