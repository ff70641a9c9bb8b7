import asyncio
import time
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from email.utils import formatdate

import pytest
from stageflow import (
    BaseInterceptor,
    ErrorAction,
    Pipeline,
    StageCancellationRequested,
    StageOutput,
    UnifiedStageExecutionError,
)

from stagestorm.stages import RetryStage


@pytest.fixture
def retry(clock):
    """A RetryStage that never really waits, and whose jitter is at its most."""
    return lambda stage, **options: RetryStage(
        stage, **{"sleep": clock.sleep, "random": lambda: 1.0, **options}
    )


def throttled(retry_after):
    error = ConnectionError("429")
    error.retry_after = retry_after
    return error


def forever():
    return asyncio.Event().wait()


def test_exceptions_and_retry_outputs_are_retried(retry, script, ctx, sink):
    stage = script(OSError("down"), StageOutput.retry("busy"), {"rows": 3})
    assert asyncio.run(retry(stage).execute(ctx)) == StageOutput.ok(rows=3)
    assert sink.values("retry.scheduled", "attempt") == [1, 2]
    assert sink.values("retry.scheduled", "stage") == ["fetch", "fetch"]
    assert sink.values("retry.exhausted", "attempts") == []


def test_giving_up_is_an_open_failure(retry, script, ctx, sink):
    stage = script(OSError("down"))
    output = asyncio.run(retry(stage).execute(ctx))
    assert (output.status, stage.calls) == ("fail", 3)
    assert output.error == "Gave up after attempt 3: OSError: down"
    assert sink.values("retry.exhausted", "attempts") == [3]
    assert sink.values("retry.exhausted", "stage") == ["fetch"]


@pytest.mark.parametrize(
    "output", [StageOutput.cancel("no"), StageOutput.fail("bad"), StageOutput.skip("nothing")]
)
def test_other_outputs_are_final(retry, script, ctx, output):
    stage = script(output)
    assert asyncio.run(retry(stage).execute(ctx)) is output
    assert stage.calls == 1


@pytest.mark.parametrize(
    ("error", "retry_on"),
    [(KeyError(), OSError), (TimeoutError(), KeyError), (StageCancellationRequested(), Exception)],
)
def test_other_exceptions_pass_through(retry, script, ctx, error, retry_on):
    stage = script(error)
    with pytest.raises(type(error)):
        asyncio.run(retry(stage, retry_on=retry_on).execute(ctx))
    assert stage.calls == 1


@pytest.mark.parametrize(("jitter", "waits"), [(1, [1, 2, 4, 5, 5]), (0.5, [0.5, 1, 2, 2.5, 2.5])])
def test_backoff_doubles_up_to_the_longest_wait(retry, script, ctx, clock, jitter, waits):
    stage = retry(script(OSError()), attempts=6, backoff_s=1, max_wait_s=5, random=lambda: jitter)
    asyncio.run(stage.execute(ctx))
    assert clock.waits == waits


@pytest.mark.parametrize(
    ("retry_after", "asked_s"),
    [(2, 2), (timedelta(seconds=2), 2), ("1.5", 1.5), ("Wed, 21 Oct 2015 07:28:00 GMT", 0)]
    + [(odd, 0) for odd in (None, "", "soon", -1, "nan", [], "1 Jan 99999999999 00:00 GMT")],
)
def test_retry_after_comes_before_the_backoff(retry, script, ctx, clock, retry_after, asked_s):
    steps = throttled(retry_after), StageOutput.retry("busy", {"retry_after": retry_after}), None
    asyncio.run(retry(script(*steps), backoff_s=1).execute(ctx))
    assert clock.waits == [asked_s + 1, asked_s + 2]


def test_retry_after_may_be_a_date(retry, script, ctx, clock):
    stage = script(throttled(formatdate(time.time() + 1000, usegmt=True)), None)
    asyncio.run(retry(stage, max_wait_s=2000).execute(ctx))
    assert clock.waits == [pytest.approx(1000, abs=60)]


@pytest.mark.parametrize("retry_after", [11, "inf"])
def test_it_gives_up_rather_than_retry_too_early(retry, script, ctx, clock, retry_after):
    output = asyncio.run(retry(script(throttled(retry_after))).execute(ctx))
    assert output.data["code"] == "retry_exhausted"
    assert output.data["detail"] == {
        "attempts": 1,
        "reason": "retry_after",
        "last_error": "ConnectionError: 429",
        "retry_after": float(retry_after),
    }
    assert clock.waits == []


@pytest.mark.parametrize(("budget", "calls"), [(0.1, 101 + 5 + 10), (0, 101 + 5), (None, 303)])
def test_the_budget_bounds_the_calls_in_an_outage(retry, script, ctx, budget, calls):
    stage = script(OSError())
    wrapped = retry(stage, budget=budget, budget_burst=5)

    async def outage():
        await asyncio.gather(*(wrapped.execute(ctx) for _ in range(101)))

    asyncio.run(outage())
    assert stage.calls == calls


def test_good_times_save_no_more_than_the_burst(retry, script, ctx):
    stage = script(*[None] * 100, OSError())
    wrapped = retry(stage, attempts=50, budget_burst=3)

    async def runs():
        return [await wrapped.execute(ctx) for _ in range(101)]

    detail = asyncio.run(runs())[-1].data["detail"]
    assert (detail["attempts"], detail["reason"]) == (4, "budget")


def test_a_hung_attempt_is_retried_whatever_retry_on_says(retry, script, ctx, sink):
    stage = retry(script(forever, None), attempt_timeout_s=0.01, retry_on=KeyError)
    assert asyncio.run(stage.execute(ctx)).status == "ok"
    assert sink.values("retry.scheduled", "error") == ["no answer in 0.01s"]


@pytest.mark.parametrize("step", [forever, OSError()], ids=["in an attempt", "in a wait"])
def test_cancelling_the_task_ends_it(retry, script, ctx, step):
    stage = script(step)

    async def cancel():
        wrapped = retry(stage, attempt_timeout_s=60, sleep=lambda _: forever())
        task = asyncio.create_task(wrapped.execute(ctx))
        await asyncio.sleep(0)
        task.cancel()
        await task

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancel())
    assert stage.calls == 1


def test_a_cancelled_run_is_not_retried(retry, script, ctx):
    stage = script(OSError())
    with pytest.raises(StageCancellationRequested):
        asyncio.run(retry(stage).execute(replace(ctx, _cancellation_probe=lambda: True)))
    assert stage.calls == 1


@pytest.mark.parametrize(
    ("result", "calls"), [(OSError(), 2), (TimeoutError(), 1), (StageOutput.retry("busy"), 1)]
)
def test_an_interceptor_could_not_do_this_job(script, result, calls):
    """If Stageflow's hooks gain the power, a `RetryInterceptor` is due."""

    class Insistent(BaseInterceptor):
        name = "insistent"

        async def before(self, *_):
            return None

        async def after(self, *_):
            return ErrorAction.RETRY

        on_error = after

    pipeline = Pipeline().with_stage("fetch", stage := script(result), "work")
    with suppress(UnifiedStageExecutionError):
        asyncio.run(pipeline.run(input_text="hello", interceptors=[Insistent()]))
    assert stage.calls == calls


@pytest.mark.parametrize(
    "name",
    [
        "attempts",
        "attempt_timeout_s",
        "backoff_s",
        "max_wait_s",
        "budget",
        "budget_burst",
        "retry_on",
    ],
)
def test_bad_arguments_are_named(script, name):
    with pytest.raises(ValueError, match=f"`{name}` must be .*, got -1"):
        RetryStage(script(), **{name: -1})
