"""The whole search, holds and all, on simulated targets in virtual time."""

import math

import numpy as np
import pytest
from benchmarks.capacity import Queue
from benchmarks.capacity_simulated import Quota, queueing, search, shedding

from stagestorm.search.capacity.holds import rest_s, sustained_per_s
from stagestorm.search.capacity.steps import SearchLimits

KINDS = ["sliding window", "fixed window", "token bucket"]
TO_100 = SearchLimits(5.0, 100.0, 5.0)


def healthy(sent_s):
    return sent_s + 0.01, np.ones(len(sent_s), bool)


def holds(found):
    return [(trial.rate_per_s, trial.result) for trial in found.trials if trial.hold]


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("limits", "verdict"),
    [
        (TO_100, "pass"),
        (SearchLimits(30.0, 100.0, 30.0), "fail"),
        (SearchLimits(5.0, 10_000.0, 5.0), "pass"),
        (SearchLimits(500.0, 10_000.0, 500.0), "fail"),
    ],
)
def test_a_quota_by_the_minute_is_found_within_the_budget(kind, shared, limits, verdict):
    found = search(0, Quota(kind, 1200, shared), limits)
    assert (found.verdict, found.confirmed, found.lower_bound) == (verdict, True, False)
    assert 17 < found.rate_per_s <= 20


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_window_is_seen_just_above_its_quota_wherever_its_minute_starts(kind, seed):
    assert 17 < search(seed, Quota(kind, 1200), SearchLimits(5.0, 22.0, 5.0)).rate_per_s <= 20.2


@pytest.mark.parametrize("max_per_s", [21.5, 24.0, 100.0])
def test_a_limiter_that_makes_requests_wait_is_a_quota_too(max_per_s):
    def waiting(sent_s):
        ended_s = sent_s.copy()
        for first in range(1200, len(sent_s), 1200):
            turn = ended_s[first : first + 1200]
            np.maximum(turn, ended_s[first - 1200 :][: len(turn)] + 60, out=turn)
        return healthy(ended_s)

    assert 17 < search(0, waiting, SearchLimits(5.0, max_per_s, 5.0)).rate_per_s <= 20.2


def test_what_a_full_bucket_can_hide_is_said_and_a_longer_hold_shows_it():
    hidden = search(0, Quota("token bucket", 1200), SearchLimits(5.0, 27.0, 5.0))
    assert "could hide a limit as low as 18/s" in hidden.notes[1]
    longer = SearchLimits(5.0, 27.0, 5.0, hold_s=300)
    assert search(0, Quota("token bucket", 1200), longer, budget_s=1500).rate_per_s <= 20


def test_a_bucket_that_empties_late_in_a_hold_gives_its_refill_rate():
    found = search(0, Quota("token bucket", 1200), SearchLimits(25.0, 33.0, 25.0))
    assert (found.verdict, found.rate_per_s) == ("fail", pytest.approx(19, abs=0.5))


@pytest.mark.parametrize("seed", range(4))
def test_a_target_that_sheds_load_to_a_fallback_is_searched_far_down(seed):
    """By Erlang's formula, two slots of 100 ms turn away 1% of random arrivals at 1.53/s."""
    found = search(seed, shedding(2, 0.1), SearchLimits(50.0, 100.0, 50.0))
    assert (found.verdict, found.rate_per_s) == ("fail", pytest.approx(1.53, rel=0.3))


def test_the_most_that_is_allowed_is_held_too():
    found = search(0, healthy, TO_100)
    assert (found.verdict, found.confirmed, holds(found)) == ("pass", True, [(100, "held")])
    assert (found.rate_per_s, found.lower_bound, found.multiple) == (100, True, 20)
    assert found.trials[-1].duration_s == 120


@pytest.mark.parametrize(("hold_s", "budget_s"), [(119, 600), (0, 600), (120, 100)])
def test_without_a_whole_hold_the_result_is_unconfirmed(hold_s, budget_s):
    found = search(0, healthy, SearchLimits(5.0, 100.0, 5.0, hold_s=hold_s), budget_s=budget_s)
    assert (found.verdict, found.confirmed, found.rate_per_s) == ("inconclusive", False, 100)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_no_budget_makes_a_quota_pass_for_more(kind, shared):
    for budget_s in range(30, 480, 50):
        found = search(
            1, Quota(kind, 1200, shared), SearchLimits(30.0, 100.0, 30.0), budget_s=budget_s
        )
        assert found.verdict != "pass"
        assert not (found.confirmed or holds(found)) or (found.rate_per_s or 0) <= 20


def test_short_trials_leave_time_for_a_hold():
    found = search(
        0, queueing(Queue(4, 0.05, "poisson")), SearchLimits(5.0, 1e4, 5.0), budget_s=180
    )
    assert (found.verdict, found.confirmed) == ("pass", True)


def test_a_collapse_is_not_taken_for_a_quota():
    def collapsing(sent_s):
        since_s = sent_s - sent_s[0]
        swamped = (len(sent_s) / since_s[-1] > 80) & (since_s > 30)
        return sent_s + 0.01, ~swamped | (np.arange(len(sent_s)) % 5 == 0)

    assert 72 < search(0, collapsing, TO_100, budget_s=math.inf).rate_per_s <= 80


def test_what_dies_after_a_while_at_any_rate_has_no_capacity():
    found = search(0, lambda at_s: (at_s + 0.01, at_s < at_s[0] + 40), TO_100, budget_s=math.inf)
    assert (found.verdict, found.rate_per_s) == ("fail", None)


def test_a_tight_bound_on_a_tail_is_not_overrated():
    target, limits = queueing(Queue(2, 0.2, "poisson")), SearchLimits(5.0, 10_000.0, 5.0)
    found = [search(seed, target, limits, p95_s=0.6) for seed in range(12)]
    errors = [one.rate_per_s / 7.05 - 1 for one in found if one.confirmed]
    assert len(errors) >= 9
    assert -0.1 < np.median(errors) < 0
    assert max(errors) < 0.1


@pytest.mark.parametrize(
    ("sent", "rate", "duration_s", "wait_s"),
    [
        ([], 20, 120, 0),
        ([(20, 120)], 20, 120, 0),
        ([(100, 120)], 20, 120, 48),
        ([(100, 120), (0, 40)], 20, 120, 8),
        ([(100, 9)], 20, 120, 36),
        ([(100, 9)], 20, 9, 0),
    ],
)
def test_a_trial_waits_until_earlier_ones_cannot_break_it(sent, rate, duration_s, wait_s):
    assert rest_s(sent, rate, duration_s) == wait_s


@pytest.mark.parametrize("end_s", [20, 50, 120])
@pytest.mark.parametrize("kind", KINDS)
def test_the_pace_is_read_even_from_a_hold_that_was_aborted(kind, end_s):
    sent_s = np.arange(0, end_s, 0.01)
    ended_s, full = Quota(kind, 1200)(sent_s)
    full[100] = False
    assert sustained_per_s(sent_s, ended_s, full, end_s, None) == pytest.approx(20, rel=0.03)
