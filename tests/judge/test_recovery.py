import random

import pytest

from recordings import fault, judged, over_time, request

OUTAGE = fault("outage", 4, 2)
DEGRADED, SLOW = request("degraded"), request(latency_ms=400)


def recover(tmp_path, *off, seconds=16, bound="3s", faults=(OUTAGE,), per_s=100):
    """`off` is (start, end, row) for each stretch in which the target is unhealthy."""

    def at(due_s):
        return next((row for start_s, end_s, row in off if start_s <= due_s < end_s), request())

    name = faults[-1].name
    summary = judged(
        tmp_path,
        over_time(at, seconds, per_s),
        [f"recovery < {bound} after {name}"],
        seconds=seconds,
        faults=faults,
    )
    window = summary.windows[name]
    return summary.expectations[0].verdict, window.recovery, window.recovery_s


@pytest.mark.parametrize(
    "row", [request("error"), request("timeout"), request("wrong"), DEGRADED, SLOW]
)
@pytest.mark.parametrize(("until_s", "verdict"), [(6, "pass"), (7.2, "pass"), (10, "fail")])
def test_recovery_is_the_time_until_it_is_healthy_again(tmp_path, row, until_s, verdict):
    took_s = pytest.approx(until_s - 6, abs=0.02)
    assert recover(tmp_path, (4, until_s, row)) == (verdict, "recovered", took_s)


@pytest.mark.parametrize("row", [request("error"), DEGRADED, SLOW])
def test_never_recovering_fails(tmp_path, row):
    assert recover(tmp_path, (4, 99, row)) == ("fail", "never", None)


def test_a_run_too_short_to_tell_is_inconclusive(tmp_path):
    assert recover(tmp_path, (4, 99, DEGRADED), seconds=8) == ("inconclusive", "unknown", None)
    assert recover(tmp_path, (4, 6, DEGRADED), seconds=6.5) == ("inconclusive", "unknown", None)
    assert recover(tmp_path, (4, 99, DEGRADED), bound="60s") == ("inconclusive", "unknown", None)


def test_one_hiccup_long_after_does_not_count(tmp_path):
    assert recover(tmp_path, (4, 7, DEGRADED), (13, 13.3, SLOW))[0] == "pass"


def test_a_relapse_does(tmp_path):
    relapse = (100, 102, request("error"))
    assert recover(tmp_path, (4, 7, DEGRADED), relapse, seconds=120, per_s=20)[0] == "fail"


def test_a_share_of_requests_that_stays_down_is_no_recovery(tmp_path):
    rows = over_time(lambda due_s: request(), 16)
    rows[400::25] = [DEGRADED] * len(rows[400::25])
    summary = judged(tmp_path, rows, ["recovery < 3s after outage"], seconds=16, faults=[OUTAGE])
    assert summary.expectations[0].verdict == "fail"


def test_living_on_a_fallback_does_not_become_normal_for_the_next_fault(tmp_path):
    faults = (OUTAGE, fault("again", 20, 2))
    assert recover(tmp_path, (4, 99, DEGRADED), seconds=30, faults=faults)[:2] == ("fail", "never")


def test_with_nothing_to_compare_with_it_is_inconclusive(tmp_path):
    assert recover(tmp_path, faults=(fault("first", 0, 2),))[:2] == ("inconclusive", "unknown")


def test_while_another_fault_is_active_it_is_inconclusive(tmp_path):
    faults = (fault("long", 3, 10), OUTAGE)
    assert recover(tmp_path, (3, 13, DEGRADED), faults=faults)[:2] == ("inconclusive", "unknown")


def test_requests_that_the_harness_failed_count_neither_way(tmp_path):
    assert recover(tmp_path, (6, 12, request("unsent")))[0] == "inconclusive"


@pytest.mark.parametrize("seed", range(10))
def test_a_noisy_target_raises_no_false_alarm(tmp_path, seed):
    draw = random.Random(seed)

    def at(due_s):
        failed = 4 <= due_s < 7 or draw.random() < 0.05
        return request("error" if failed else "ok", draw.lognormvariate(4, 0.8))

    summary = judged(
        tmp_path, over_time(at, 16), ["recovery < 3s after outage"], seconds=16, faults=[OUTAGE]
    )
    assert summary.expectations[0].verdict == "pass"


def test_in_a_closed_loop_the_silence_of_stuck_users_is_no_recovery(tmp_path):
    before = [request()._replace(due_s=n / 10) for n in range(50)]
    stuck = [request(latency_ms=4000)._replace(due_s=5.5)]
    rows = [*before, *stuck, *(request()._replace(due_s=9.5 + n / 10) for n in range(50))]
    options = {"seconds": 16, "faults": [OUTAGE], "outline": {"closed_loop": True}}
    found = judged(tmp_path, rows, ["recovery < 3s after outage"], **options).expectations[0]
    assert (found.verdict, found.observed) == ("fail", 3.5)
