"""The search and its test for a backlog, on simulated queues."""

import heapq

import numpy as np
import pytest
from benchmarks.capacity import ends_s

from stagestorm.judge.backlog import ceiling_per_s
from stagestorm.search.capacity.holds import held_per_s, next_trial
from stagestorm.search.capacity.steps import (
    RESOLUTION,
    Measurement,
    SearchLimits,
    TrialResult,
    bracket,
    evidence,
    next_short_trial,
)

LIMITS = SearchLimits(5.0, 10_000.0, 5.0)


def simulate(random, rate, seconds, slots, service_s, arrivals="poisson", spread=0.0):
    count = round(rate * seconds)
    sent_s = np.arange(count) / rate
    if arrivals == "poisson":
        sent_s = np.sort(random.uniform(0, seconds, count))
    services_s = service_s * random.lognormal(-(spread**2) / 2, spread, count)
    free_s, ended_s = [0.0] * slots, []
    for at_s, takes_s in zip(sent_s.tolist(), services_s.tolist(), strict=True):
        ended_s.append(max(at_s, free_s[0]) + takes_s)
        heapq.heapreplace(free_s, ended_s[-1])
    return sent_s, np.array(ended_s)


def ceiling(sent_s, ended_s, rate):
    return ceiling_per_s(sent_s, ended_s, np.ones(len(sent_s), bool), rate)


def stood(spec):
    return TrialResult.UNBROKEN if spec.scout else TrialResult.HELD


def queue(seed, slots, service_s, arrivals="poisson", p95_s=np.inf, spread=0.0):
    random = np.random.default_rng(seed)

    def trial(spec):
        rate, seconds = spec.rate_per_s, spec.duration_s + (0.5 if spec.scout else 1)
        sent_s, ended_s = simulate(random, rate, seconds, slots, service_s, arrivals, spread)
        behind, latency_s = ceiling(sent_s, ended_s, rate), np.percentile(ended_s - sent_s, 95)
        if behind is not None or latency_s > p95_s:
            return Measurement(spec, TrialResult.BROKE, behind, latency_s=latency_s)
        result = TrialResult.TOO_SHORT if latency_s > spec.duration_s / 2 else stood(spec)
        return Measurement(spec, result, latency_s=latency_s)

    return trial


def search(trial, limits=LIMITS):
    measurements = []
    while spec := next_short_trial(measurements, limits):
        assert 0 < spec.rate_per_s <= limits.max_per_s
        measurements.append(trial(spec))
        assert len(measurements) < 60
    below, high = bracket(evidence(measurements))
    return below[-1].rate_per_s if below else None, high and high.rate_per_s, measurements


def holding(holds, otherwise=TrialResult.BROKE):
    return lambda spec: Measurement(spec, stood(spec) if holds(spec.rate_per_s) else otherwise)


@pytest.mark.parametrize("arrivals", ["poisson", "uniform"])
@pytest.mark.parametrize(("slots", "service_s"), [(2, 0.2), (4, 0.05), (8, 0.02)])
def test_with_no_bound_it_lands_within_a_tenth_of_theory_in_two_minutes(slots, service_s, arrivals):
    for seed in range(8):
        low, _, measurements = search(queue(seed, slots, service_s, arrivals))
        assert low == pytest.approx(slots / service_s, rel=0.1)
        assert sum(measurement.spec.duration_s + 2 for measurement in measurements) < 110


def test_a_tight_bound_binds_before_saturation():
    found = [search(queue(seed, 4, 0.05, p95_s=0.1))[0] for seed in range(9)]
    sent_s, ended_s = simulate(np.random.default_rng(0), np.median(found), 500, 4, 0.05)
    assert np.percentile(ended_s - sent_s, 95) == pytest.approx(0.1, rel=0.1)
    assert max(found) < 0.85 * 80


def test_a_base_far_above_capacity_is_searched_down_from():
    low, high, measurements = search(queue(0, 2, 0.2), SearchLimits(500.0, 10_000.0, 500.0))
    assert 9 <= low < high <= 11
    assert len(measurements) < 10


def test_a_target_that_slows_when_swamped_is_not_judged_by_that():
    def trial(spec):
        if spec.rate_per_s <= 2000:
            return Measurement(spec, stood(spec))
        return Measurement(spec, TrialResult.BROKE, 2000 * (2000 / spec.rate_per_s) ** 0.6)

    low, high, measurements = search(trial)
    assert low <= 2000 < high
    assert len(evidence(measurements)) <= 5


def test_trials_lengthen_for_a_target_that_takes_seconds():
    low, _, measurements = search(queue(0, 60, 3.0, "uniform"))
    assert low == pytest.approx(20, rel=0.1)
    assert measurements[-1].spec.duration_s >= 24


def test_service_times_that_vary_are_seldom_taken_for_a_backlog():
    random = np.random.default_rng(0)
    runs = (simulate(random, 10, 13, 1000, 1.0, spread=0.8) for _ in range(200))
    assert sum(ceiling(*run, 10) is not None for run in runs) <= 4


def test_a_cold_start_does_not_hide_a_backlog():
    sent_s, ended_s = simulate(np.random.default_rng(0), 110, 9, 5, 0.05, "uniform")
    ended_s[:100] += 2
    assert ceiling(sent_s, ended_s, 110) == pytest.approx(100, rel=0.05)


@pytest.mark.parametrize(("one_in", "slots"), [(3, 2), (20, 2), (50, 1)])
def test_a_backlog_on_a_route_that_few_requests_take_is_seen(one_in, slots):
    random, max_per_s = np.random.default_rng(0), one_in * slots / 0.2

    def seen(rate):
        sent_s, ended_s = simulate(random, rate, 9, 1000, 0.01, spread=0.2)
        ended_s[::one_in] = ends_s(sent_s[::one_in], slots, 0.2)
        return ceiling(sent_s, ended_s, rate)

    assert seen(0.85 * max_per_s) is None
    assert seen(1.15 * max_per_s) == pytest.approx(max_per_s, rel=0.1)


def test_a_burst_allowance_is_outlasted_by_a_long_hold():
    def trial(spec):
        spent = (spec.rate_per_s - 10) * spec.duration_s > 100
        return Measurement(spec, TrialResult.BROKE if spent else stood(spec))

    assert search(trial)[0] > 15
    measurements = []
    while spec := next_trial(measurements, SearchLimits(5.0, 10_000.0, hold_s=120)):
        measurements.append(trial(spec))
    assert held_per_s(measurements) == pytest.approx(10, rel=0.1)
    assert all((r.spec.duration_s >= 120) == r.spec.hold for r in measurements)


def test_a_sharp_edge_is_bracketed_and_both_ends_are_repeated():
    low, high, measurements = search(holding(lambda rate: rate <= 137))
    assert low <= 137 < high <= low * RESOLUTION
    full = [
        measurement.spec.rate_per_s for measurement in measurements if not measurement.spec.scout
    ]
    assert full.count(low) == full.count(high) == 2


@pytest.mark.parametrize("seed", range(20))
def test_a_noisy_edge_ends_near_it(seed):
    random = np.random.default_rng(seed)
    low, high, _ = search(holding(lambda rate: rate <= 200 * random.lognormal(0, 0.08)))
    assert 160 < low < high < 250


@pytest.mark.parametrize("fluke", range(10))
def test_one_fluke_at_any_point_does_not_move_the_answer(fluke):
    numbers = iter(range(100))
    low, high, _ = search(holding(lambda rate: next(numbers) != fluke and rate <= 137))
    assert low <= 137 < high


@pytest.mark.parametrize("edge", [0, 137])
@pytest.mark.parametrize("stall", range(12))
def test_one_stall_of_the_harness_does_not_excuse_the_target(stall, edge):
    numbers, trial = iter(range(100)), holding(lambda rate: rate <= edge)

    def stalling(spec):
        return Measurement(spec, TrialResult.HARNESS) if next(numbers) == stall else trial(spec)

    measurements = search(stalling)[2]
    high = bracket(evidence(measurements) or measurements)[1]
    assert 2 * high.count(TrialResult.BROKE) > high.failures


def test_nothing_above_a_rate_that_broke_is_claimed():
    low, high, measurements = search(holding(lambda rate: rate < 60 or 100 < rate < 130))
    assert all(
        r.spec.rate_per_s > low for r in evidence(measurements) if r.result is TrialResult.BROKE
    )
    assert high <= low * RESOLUTION


def test_a_wrong_answer_is_never_outvoted():
    met = []

    def trial(spec):
        if spec.rate_per_s > 40 and not met:
            met.append(spec.rate_per_s)
            return Measurement(spec, TrialResult.BROKE, wrong=True)
        return Measurement(spec, stood(spec))

    assert search(trial)[1] == met[0]


@pytest.mark.parametrize(
    "result", [TrialResult.BROKE, TrialResult.INCONCLUSIVE, TrialResult.HARNESS]
)
def test_what_never_holds_is_given_up_soon(result):
    low, _, measurements = search(holding(lambda _: False, result))
    assert low is None
    assert len(measurements) <= 5


def test_what_never_breaks_stops_at_the_most():
    low, high, _ = search(holding(lambda _: True), SearchLimits(5.0, 1234.0))
    assert (low, high) == (1234, None)


def test_the_base_is_tried_if_it_lies_in_the_range():
    low, _, _ = search(holding(lambda rate: rate <= 101), SearchLimits(7.0, 1000.0, 100.5))
    assert low == 100.5


def test_full_trials_grow_until_a_tail_can_be_judged():
    def trial(spec):
        if spec.rate_per_s > 10:
            return Measurement(spec, TrialResult.BROKE)
        if spec.rate_per_s * spec.duration_s < 300:
            return Measurement(spec, TrialResult.UNBROKEN, requests_needed=300)
        return Measurement(spec, stood(spec))

    low, _, measurements = search(trial)
    full = [r.result for r in measurements if r.spec.rate_per_s == low and not r.spec.scout]
    assert sorted(full) == [TrialResult.HELD, TrialResult.UNBROKEN]
