import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stagestorm.plan.schedule import CaseOrder, Schedule, Segment

KINDS = ["poisson", "uniform", "bursty"]
RATES = st.just(0.0) | st.floats(0.01, 900)


def arrivals(schedule, weights=(1,), seed=0):
    chunks = schedule.chunks(CaseOrder(len(weights), weights), seed)
    return [np.concatenate(column) for column in zip(*chunks, strict=True)]


@given(
    st.lists(st.tuples(st.integers(1, 5000), RATES, RATES), max_size=5),
    st.sampled_from(KINDS),
    st.integers(0, 2**63 - 1),
)
def test_arrivals_are_counted_sorted_inside_their_phases_and_repeatable(phases, kind, seed):
    segments, start_ms = [], 0
    for duration_ms, *rates in [*phases, (1000, 3, 3)]:
        segments.append(Segment(start_ms / 1000, duration_ms / 1000, *rates))
        start_ms += duration_ms
    schedule = Schedule(tuple(segments), kind)
    ids, due_s, cases = arrivals(schedule, (1, 2), seed)
    assert ids.tolist() == list(range(schedule.total))
    assert abs(schedule.total - sum(segment.expected for segment in segments)) < 0.501
    assert (np.diff(due_s) >= 0).all()
    edges_s = [*(segment.start_s for segment in segments), start_ms / 1000]
    assert np.diff(np.searchsorted(due_s, edges_s)).tolist() == schedule.counts
    assert np.array_equal(arrivals(schedule, (1, 2), seed), [ids, due_s, cases])


def test_a_seed_means_the_same_in_every_version():
    _, due_s, cases = arrivals(Schedule((Segment(0, 1, 4, 4),)), (1, 1, 1), seed=7)
    assert (due_s.round(6).tolist(), cases.tolist()) == (
        [0.300761, 0.401041, 0.831662, 0.857752],
        [1, 0, 2, 1],
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("rates", "early"), [((0, 4000), 0.25), ((4000, 0), 0.75)])
def test_a_ramp_is_straight(kind, rates, early):
    _, due_s, _ = arrivals(Schedule((Segment(0, 100, *rates),), kind))
    assert (due_s < 50).mean() == pytest.approx(early, abs=0.02)


@pytest.mark.parametrize(("kind", "spread"), [("poisson", 1), ("uniform", 0), ("bursty", 4.17)])
def test_gaps_and_weights(kind, spread):
    _, due_s, cases = arrivals(Schedule((Segment(0, 20, 1000, 1000),), kind), (3, 1))
    assert np.diff(due_s).std() * 1000 == pytest.approx(spread, rel=0.05, abs=0.01)
    assert (cases == 0).mean() == pytest.approx(0.75, abs=0.02)


@pytest.mark.parametrize("kind", KINDS)
def test_a_huge_plan_is_never_held_in_memory(kind):
    tracemalloc.start()
    try:
        next(Schedule((Segment(0, 500, 10_000, 10_000),), kind).chunks(CaseOrder(), 0))
        assert tracemalloc.get_traced_memory()[1] < 4_000_000
    finally:
        tracemalloc.stop()


@given(st.integers(1, 3000), st.integers(0, 2**32))
def test_every_case_is_sent_before_any_of_equal_weight_is_sent_again(size, seed):
    pick = CaseOrder(size, (1.0,) * size).picker(seed)
    assert [sorted(pick(size).tolist()) for _ in range(3)] == [list(range(size))] * 3


def test_a_generators_cases_are_sent_in_turn():
    assert CaseOrder(3).picker(seed=1)(7).tolist() == [0, 1, 2, 0, 1, 2, 0]


def down(start):
    return f"faults: [{{type: timeout, dependency: db, start: {start}, duration: 1s}}]"


WARMS_UP = """
faults: [{type: pause_actor, start: 2s, duration: 10s}]
load: {phases: [{rate: 50/s, duration: 10s, warmup: true}, {name: main, rate: 50/s, duration: 20s}]}
"""
QUIET_END = "load: {phases: [{rate: 9/s, duration: 5s}, {rate: 0/s, duration: 5s}]}"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("expect: [p95 < 1s, wrong == 0]", None),
        ("expect: [p99 < 1s]", "it needs 300 of the requests, and its window has 100"),
        ("expect: [error_rate < 1% during calm]", "it needs 300"),
        (down("0s"), "no request is judged before the first fault"),
        (f"{down('2s')}\nload: baseline\nexpect: [error_rate < 5%]", "within the warm-up"),
        (
            f"{WARMS_UP}\nexpect: [error_rate < 9% during main, p50 < 1s during main]",
            "within the warm-up",
        ),
        (f"{down('6s')}\n{QUIET_END}", "no request is due during this fault"),
    ],
)
def test_what_cannot_pass_is_warned_of(load, text, said):
    warnings = load(text).warnings
    assert [said in str(warning) for warning in warnings] == ([True] if said else [])
