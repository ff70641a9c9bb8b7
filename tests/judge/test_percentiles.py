import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recordings import judged, request
from stagestorm.judge.latency import Samples
from stagestorm.record.rows import StageRow, StageStatus


def test_percentiles_equal_numpys_on_the_saved_rows(tmp_path):
    random = np.random.default_rng(1)
    outcomes = random.choice(
        ["ok", "degraded", "wrong", "error", "timeout"], 2000, p=[0.6, 0.1, 0.1, 0.18, 0.02]
    )
    rows = [request(o, 0.1 if o == "error" else float(random.lognormal(3, 1))) for o in outcomes]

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

    found = Samples(np.array(answers_ms), cut_off=np.full(timeouts, 1e4)).ranked(percent)
    if np.isinf(found):
        assert with_timeouts_at(1e5) < with_timeouts_at(1e9)
    else:
        assert found == pytest.approx(with_timeouts_at(1e4))


TIMES_MS = st.lists(st.integers(0, 30).map(float), min_size=1, max_size=12)


@given(TIMES_MS, TIMES_MS, st.integers(0, 100))
def test_failures_count_wherever_they_raise_a_percentile(answers_ms, failures_ms, percent):
    slowest_first = sorted(failures_ms, reverse=True)
    with_some = (answers_ms + slowest_first[:k] for k in range(len(failures_ms) + 1))
    found = Samples(np.array(answers_ms), np.array(failures_ms)).shown([percent])
    assert found == [pytest.approx(max(np.percentile(some, percent) for some in with_some))]


@pytest.mark.parametrize("warmup_s", [0.0, 2.0])
def test_a_bound_and_the_tables_have_one_figure_in_which_slow_failures_count(tmp_path, warmup_s):
    took_ms = [3000.0] * 200 + [900.0, *[10.0] * 9] * 80
    rows = [request("error" if ms == 900 else "ok", ms) for ms in took_ms]
    status = {900: StageStatus.FAIL}
    stages = [
        StageRow(r, "retrieve", 0.0, ms, status.get(ms, StageStatus.OK))
        for r, ms in enumerate(took_ms)
    ]
    expect = ["p95(stage=retrieve) < 50ms", "p95 < 50ms", "p95(tag=all) < 50ms"]
    options = {"stages": stages, "tags": {"all": [0]}, "outline": {"warmup_s": warmup_s}}

    summary = judged(tmp_path, rows, expect, **options)

    shown = [summary.stages["retrieve"], summary, summary.tags["all"]]
    p95 = 900 if warmup_s else 3000
    assert [table.latency_ms.p95 for table in shown] == [p95] * 3
    assert [(e.verdict, e.observed) for e in summary.expectations[:3]] == [("fail", p95)] * 3


@pytest.mark.parametrize(("took_ms", "verdict"), [(900, "fail"), (1, "inconclusive")])
def test_failures_alone_can_break_a_bound_and_never_meet_it(tmp_path, took_ms, verdict):
    summary = judged(tmp_path, [request("error", took_ms)] * 100, ["max < 50ms"])
    assert (summary.expectations[0].verdict, summary.latency_ms.max) == (verdict, took_ms)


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
