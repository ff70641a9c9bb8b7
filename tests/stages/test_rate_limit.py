import asyncio

import pytest
from stageflow import Pipeline, PipelineContext, UnifiedStageExecutionError
from stageflow.pipeline.interceptors import CriticalInterceptorError

from stagestorm.stages import RateLimitInterceptor, failure_data


@pytest.fixture
def limiter(clock):
    async def sleep(seconds):
        await asyncio.sleep(0)
        await clock.sleep(seconds)

    return lambda per_s=10, **options: RateLimitInterceptor(
        per_s, **{"stages": ["ask", "embed"], "clock": clock, "sleep": sleep, **options}
    )


@pytest.fixture
def starts(clock):
    """When each of the stages, all arriving now, may start; None if it is refused."""

    async def start(limit, stage, tenant):
        try:
            await limit.before(stage, PipelineContext(metadata={"tenant": tenant}))
        except CriticalInterceptorError:
            return None
        return round(clock.now, 6)

    async def rush(limit, stages, tenants):
        runs = (start(limit, stage, tenant) for stage in stages for tenant in tenants)
        return await asyncio.gather(*runs)

    return lambda limit, stages, tenants="a": asyncio.run(rush(limit, stages, tenants))


def by_tenant(ctx):
    return ctx.metadata["tenant"]


@pytest.mark.parametrize(
    ("options", "times"),
    [
        ({}, [0, 0.1, 0.2, 0.3, 0.4]),
        ({"burst": 3}, [0, 0, 0, 0.1, 0.2]),
        ({"max_wait_s": 0.2}, [0, 0.1, 0.2, None, None]),
        ({"burst": 4, "max_wait_s": 0}, [0, 0, 0, 0, None]),
    ],
)
def test_runs_start_in_order_at_the_rate(limiter, starts, options, times):
    assert starts(limiter(**options), ["ask"] * 5) == times


def test_the_named_stages_share_the_rate_and_others_are_free(limiter, starts):
    assert starts(limiter(), ["ask", "embed", "other"]) == [0, 0.1, 0]


def test_a_quiet_spell_saves_no_more_than_the_burst(limiter, starts, clock):
    limit = limiter(burst=2, max_wait_s=0)
    starts(limit, ["ask"] * 50)
    clock.now = 60
    assert starts(limit, ["ask"] * 3) == [60, 60, None]


@pytest.mark.parametrize(
    ("late_s", "times"), [(0.002, [0, 0.102, 0.202, 0.302]), (1, [0, 1.1, 2.195, 3.29])]
)
def test_late_timers_are_made_up_for_but_stalls_are_not(limiter, starts, clock, late_s, times):
    limit = limiter(sleep=lambda seconds: clock.sleep(seconds + late_s))
    assert starts(limit, ["ask"] * 4) == times


def test_each_key_has_its_own_rate(limiter, starts):
    assert starts(limiter(key=by_tenant, max_wait_s=0), ["ask"], "abab") == [0, 0, None, None]


def test_only_idle_keys_are_forgotten(limiter, starts, clock):
    limit = limiter(key=by_tenant, max_wait_s=0)
    for clock.now in range(6):
        tenants = [(clock.now, number) for number in range(300)]
        assert starts(limit, ["ask", "ask"], tenants) == [clock.now] * 300 + [None] * 300
    assert len(limit._buckets) <= 900


def test_a_cancelled_wait_costs_others_nothing(limiter, clock):
    async def cancel():
        limit = limiter()
        tasks = [asyncio.create_task(limit.before("ask", PipelineContext())) for _ in range(4)]
        await asyncio.sleep(0)
        tasks[1].cancel()
        tasks[2].cancel()
        await tasks[3]

    asyncio.run(cancel())
    assert clock.now == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("options", "code", "calls"),
    [({"max_wait_s": 0}, "rate_limited", 1), ({"key": by_tenant}, "rate_limit_key", 0)],
)
def test_a_refusal_fails_the_run_and_never_calls_the_stage(limiter, script, options, code, calls):
    pipeline, limit = Pipeline().with_stage("ask", ask := script({}), "work"), limiter(**options)

    async def twice():
        for _ in range(2):
            await pipeline.run(input_text="hello", interceptors=[limit])

    with pytest.raises(UnifiedStageExecutionError) as refused:
        asyncio.run(twice())
    assert (failure_data(refused.value)["code"], ask.calls) == (code, calls)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("per_s", 0),
        ("stages", "ask"),
        ("stages", []),
        ("burst", 0),
        ("max_wait_s", -1),
        ("key", asyncio.sleep),
    ],
)
def test_bad_arguments_are_named(limiter, name, value):
    with pytest.raises(ValueError, match=f"`{name}` must be"):
        limiter(**{name: value})
