import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recordings import judged, request
from stagestorm.judge.measure import percentile
from stagestorm.record.rows import StageRow, StageStatus


def test_percentiles_equal_numpys_on_the_saved_rows(tmp_path):
    random = np.random.default_rng(1)
    outcomes = random.choice(
        ["ok", "degraded", "wrong", "error", "timeout"], 2000, p=[0.6, 0.1, 0.1, 0.18, 0.02]
    )
    rows = [request(o, latency_ms=float(random.lognormal(3, 1))) for o in outcomes]

    summary = judged(tmp_path, rows, ["p95 < 1s", "p99.5 < 1s"])

    saved = pd.read_parquet(tmp_path / "requests.parquet")
    latency_ms = saved.loc[saved["outcome"] != "error", "latency_ms"]
    found = summary.latency_ms
    assert [found.p50, found.p95, found.p99] == list(np.percentile(latency_ms, [50, 95, 99]))
    assert found.max == latency_ms.max()
    assert [e.observed for e in summary.expectations[:2]] == list(
        np.percentile(latency_ms, [95, 99.5])
    )


@given(st.lists(st.floats(0, 1e4), min_size=1), st.integers(0, 5), st.floats(1, 100))
def test_a_percentile_is_numpys_or_lands_on_a_timeout(answers_ms, timeouts, percent):
    def with_timeouts_at(ms):
        return np.percentile([*answers_ms, *[ms] * timeouts], percent)

    found = percentile(np.array(answers_ms), timeouts, percent)
    if np.isinf(found):
        assert with_timeouts_at(1e5) < with_timeouts_at(1e9)
    else:
        assert found == pytest.approx(with_timeouts_at(1e4))


def test_fast_errors_do_not_flatter_a_percentile(tmp_path):
    rows = [request("error", latency_ms=1)] * 900 + [request(latency_ms=800)] * 100
    assert judged(tmp_path, rows, ["p50 < 100ms"]).expectations[0].verdict == "fail"


@pytest.mark.parametrize(
    ("timeouts", "expectation", "verdict"),
    [
        (400, "p99 < 60s", "fail"),
        (5, "p99 < 60s", "fail"),
        (4, "p99 < 60s", "fail"),  # It lies between the last answer and the first timeout.
        (3, "p99 < 60s", "pass"),
        (1, "max < 60s", "fail"),
        (400, "p99 > 1s", "pass"),
        (400, "p99 > 60s", "inconclusive"),
    ],
)
def test_a_timeout_ranks_above_every_answer(tmp_path, timeouts, expectation, verdict):
    rows = [request()] * (400 - timeouts) + [request("timeout")] * timeouts
    assert judged(tmp_path, rows, [expectation]).expectations[0].verdict == verdict


def test_a_timeout_shows_as_the_deadline(tmp_path):
    summary = judged(tmp_path, [request("timeout")] * 10, ["p99 < 60s"])
    assert (summary.expectations[0].observed, summary.expectations[0].shown) == (5000, "≥5s")
    assert summary.latency_ms.p50 == 5000


def stage_runs(requests, duration_ms, status="ok"):
    return [StageRow(r, "retrieve", 0.0, duration_ms, StageStatus(status)) for r in requests]


@pytest.mark.parametrize(
    ("last_tenth", "its_stages", "verdict"),
    [
        (request(), stage_runs(range(90, 100), 10), "pass"),
        (request(), stage_runs(range(90, 100), 500), "fail"),
        (request("blocked"), [], "pass"),
        (request("blocked"), stage_runs(range(90, 100), 1, "interrupted"), "pass"),
        (request("timeout"), stage_runs(range(90, 100), 10, "unfinished"), "fail"),
        (
            request("error", kind="stage_timeout"),
            stage_runs(range(90, 100), 10, "interrupted"),
            "fail",
        ),
        (request("timeout", kind="actor_blocked"), [], "inconclusive"),
    ],
)
def test_a_stages_percentile(tmp_path, last_tenth, its_stages, verdict):
    summary = judged(
        tmp_path,
        [request()] * 90 + [last_tenth] * 10,
        ["p95(stage=retrieve) < 80ms"],
        stages=stage_runs(range(90), 10) + its_stages,
    )
    assert summary.expectations[0].verdict == verdict


def test_a_stage_that_never_ran_is_inconclusive(tmp_path):
    summary = judged(tmp_path, [request()] * 100, ["p95(stage=retrieve) < 80ms"])
    assert summary.verdict == "inconclusive"
