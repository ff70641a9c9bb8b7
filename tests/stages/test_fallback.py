import asyncio
from dataclasses import replace
from functools import partial

import pytest
from stageflow import StageCancellationRequested, StageOutput

from stagestorm.stages import CircuitBreaker, FallbackChainStage


def test_a_healthy_first_tier_is_no_fallback(script, ctx, sink):
    spare = script(None)
    chain = FallbackChainStage({"db": script({"rows": 1}), "cache": spare})
    assert asyncio.run(chain.execute(ctx)).data == {
        "rows": 1,
        "served_by": "db",
        "route_history": [{"tier": "db", "status": "ok"}],
    }
    assert (spare.calls, sink.events) == (0, [])


def test_tiers_are_tried_in_order(script, ctx, sink):
    steps = {"a": OSError(), "b": StageOutput.fail("bad"), "c": StageOutput.retry("busy"), "d": {}}
    chain = FallbackChainStage({tier: script(step) for tier, step in steps.items()})
    assert asyncio.run(chain.execute(ctx)).data["route_history"] == [
        {"tier": "a", "status": "fail", "error": "OSError"},
        {"tier": "b", "status": "fail", "error": "bad"},
        {"tier": "c", "status": "fail", "error": "busy"},
        {"tier": "d", "status": "ok"},
    ]
    assert sink.values("fallback.used", "tier") == ["d"]
    assert sink.values("fallback.used", "stage") == ["fetch"]


def test_it_fails_openly_when_every_tier_does(script, ctx, sink):
    chain = FallbackChainStage({"db": script(OSError("down")), "cache": script(KeyError(7))})
    output = asyncio.run(chain.execute(ctx))
    assert output.status == "fail"
    assert output.error == "Every tier failed. db: OSError: down; cache: KeyError: 7"
    assert sink.events == []


@pytest.mark.parametrize("output", [StageOutput.cancel("no"), StageOutput.skip("nothing")])
def test_a_decision_is_not_a_failure(script, ctx, output):
    chain = FallbackChainStage({"db": script(output), "cache": script(None)})
    result = asyncio.run(chain.execute(ctx))
    assert (result.status, result.data["served_by"]) == (output.status, "db")


@pytest.mark.parametrize(
    ("error", "is_cancelled"), [(StageCancellationRequested(), False), (OSError(), True)]
)
def test_a_cancelled_run_tries_no_more_tiers(script, ctx, error, is_cancelled):
    chain = FallbackChainStage({"db": script(error), "cache": script(None)})
    with pytest.raises(StageCancellationRequested):
        asyncio.run(chain.execute(replace(ctx, _cancellation_probe=lambda: is_cancelled)))


def test_a_failing_tier_is_spared_until_it_is_back(script, ctx, sink, clock):
    db = script(OSError(), StageOutput.fail("down"), None)
    chain = FallbackChainStage(
        {"db": db, "cache": script(None)}, breaker=partial(CircuitBreaker, failures=2, clock=clock)
    )
    outputs = [asyncio.run(chain.execute(ctx)) for _ in range(5)]
    assert db.calls == 2
    assert outputs[-1].data["route_history"][0]["status"] == "breaker_open"
    assert sink.values("fallback.used", "tier") == ["cache"] * 5

    clock.now = 10
    assert asyncio.run(chain.execute(ctx)).data["served_by"] == "db"
    assert sink.values("breaker.changed", "state") == ["open", "half_open", "closed"]
    assert set(sink.values("breaker.changed", "breaker")) == {"fetch.db"}


@pytest.mark.parametrize("tiers", [{}, [print], {"a.b": print}, {"": print}])
def test_bad_tiers_are_refused(tiers):
    with pytest.raises(ValueError, match="`tiers` must be"):
        FallbackChainStage(tiers)
