import asyncio
from contextlib import suppress

import pytest
from stageflow import StageCancellationRequested

from stagestorm.stages import BreakerOpenError, CircuitBreaker


@pytest.fixture
def breaker(clock):
    return CircuitBreaker("db", failures=2, reset_after_s=10, clock=clock)


@pytest.fixture
def begin(breaker, ctx):
    """Starts a call, and gives the function that ends it, with an exception or without."""

    def begin():
        call = breaker.protect(ctx)
        call.__enter__()
        return lambda error=None: call.__exit__(error and type(error), error, None)

    return begin


def trip(begin):
    begin()(OSError())
    begin()(OSError())


def test_only_failures_in_a_row_open_it(breaker, begin):
    for error in (OSError(), None, OSError()):
        begin()(error)
    assert breaker.state == "closed"
    begin()(OSError())
    assert breaker.state == "open"


def test_the_exception_passes_through(breaker, ctx):
    with pytest.raises(KeyError), breaker.protect(ctx):
        raise KeyError


def test_while_open_it_refuses_and_says_for_how_long(begin, clock):
    trip(begin)
    clock.now = 4
    with pytest.raises(BreakerOpenError, match="db is open") as refusal:
        begin()
    assert refusal.value.retry_after == 6


def test_one_probe_closes_it(begin, clock, sink):
    trip(begin)
    clock.now = 10
    end_probe = begin()
    with pytest.raises(BreakerOpenError, match="half_open"):
        begin()
    end_probe()
    begin()(OSError())
    assert sink.values("breaker.changed", "state") == ["open", "half_open", "closed"]
    assert sink.values("breaker.changed", "breaker") == ["db"] * 3


def test_a_failed_probe_starts_the_wait_again(begin, clock, sink):
    trip(begin)
    clock.now = 10
    begin()(OSError())
    clock.now = 19
    with pytest.raises(BreakerOpenError):
        begin()
    assert sink.values("breaker.changed", "state") == ["open", "half_open", "open"]


@pytest.mark.parametrize("cancellation", [asyncio.CancelledError, StageCancellationRequested])
def test_a_cancelled_probe_makes_way_for_another(breaker, begin, clock, cancellation):
    trip(begin)
    clock.now = 10
    begin()(cancellation())
    assert breaker.state == "half_open"
    begin()()
    assert breaker.state == "closed"


@pytest.mark.parametrize("late", [None, OSError(), asyncio.CancelledError()])
def test_late_results_change_nothing(breaker, begin, clock, late):
    stragglers = [begin() for _ in range(4)]
    trip(begin)
    clock.now = 9
    stragglers.pop()(late)
    assert breaker.state == "open"

    clock.now = 10
    end_probe = begin()
    stragglers.pop()(late)
    with pytest.raises(BreakerOpenError, match="half_open"):
        begin()

    end_probe()
    for end in stragglers:
        end(late)
    assert breaker.state == "closed"


def test_a_timeout_inside_the_block_is_a_failure(breaker, ctx):
    async def hang():
        with suppress(TimeoutError), breaker.protect(ctx):
            async with asyncio.timeout(0):
                await asyncio.Event().wait()

    asyncio.run(hang())
    asyncio.run(hang())
    assert breaker.state == "open"


@pytest.mark.parametrize("name", ["failures", "reset_after_s"])
def test_bad_arguments_are_named(name):
    with pytest.raises(ValueError, match=name):
        CircuitBreaker("db", **{name: -1})


def test_an_ignored_exception_counts_neither_way(ctx):
    breaker = CircuitBreaker("db", failures=2)
    states = []
    for error in (OSError, KeyError, KeyError, OSError):
        with pytest.raises(error), breaker.protect(ctx, ignore=KeyError):
            raise error
        states.append(breaker.state)
    assert states == ["closed", "closed", "closed", "open"]
