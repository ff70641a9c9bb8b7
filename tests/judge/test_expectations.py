import pytest

from recordings import fault, judged, over_time, request
from stagestorm.judge.expectations import Expectation
from stagestorm.judge.grammar import parse_clause
from stagestorm.judge.measure import Why
from stagestorm.record.manifest import Window
from stagestorm.record.rows import ResourceRow


def first(tmp_path, rows, expectation, **options):
    return judged(tmp_path, rows, [expectation], **options).expectations[0]


MIXED = [
    *[request()] * 600,
    *[request("degraded")] * 200,
    *[request("blocked")] * 100,
    *[request("wrong")] * 40,
    *[request("error")] * 30,
    *[request("timeout")] * 20,
    *[request("lost", kind="actor_died")] * 10,
]


@pytest.mark.parametrize(
    ("expectation", "observed", "verdict"),
    [
        ("error_rate < 6%", 0.06, "fail"),
        ("error_rate <= 6%", 0.06, "pass"),
        ("wrong == 40", 40, "pass"),
        ("wrong_rate < 1%", 0.04, "fail"),
        ("degraded_rate >= 0.2", 0.2, "pass"),
        ("timeout = 0", 20, "fail"),
        ("goodput > 89%", 0.9, "pass"),
        ("goodput >= 100/s", 90, "fail"),
        ("qps > 5400/min", 94, "pass"),
        ("P50 < 0.1 s during all", 20, "pass"),
    ],
)
def test_metrics(tmp_path, expectation, observed, verdict):
    found = first(tmp_path, MIXED, expectation)
    assert (found.observed, found.verdict) == (observed, verdict)


@pytest.mark.parametrize(
    ("expectation", "needed"),
    [("p95 < 1s", 60), ("p99 < 1s", 300), ("error_rate < 1%", 300), ("goodput > 99%", 300)],
)
def test_a_tail_needs_enough_requests(tmp_path, expectation, needed):
    assert first(tmp_path, [request()] * needed, expectation).verdict == "pass"
    too_few = first(tmp_path, [request()] * (needed - 1), expectation)
    assert too_few.verdict == "inconclusive"
    assert (too_few.why, too_few.samples_needed) == (Why.TOO_FEW, needed)


def test_a_breach_needs_no_minimum(tmp_path):
    assert first(tmp_path, [request(latency_ms=2000)], "p99 < 1s").verdict == "fail"


@pytest.mark.parametrize(
    "expectation", ["wrong == 0", "error <= 1", "error_rate == 0%", "max < 1s"]
)
def test_a_count_needs_no_minimum(tmp_path, expectation):
    assert first(tmp_path, [request()], expectation).verdict == "pass"


@pytest.mark.parametrize("bound", ["wrong == 0", "p50 < 1s", "error_rate < 50%", "qps < 5"])
def test_an_expectation_on_an_empty_window_is_inconclusive(tmp_path, bound):
    phases = [Window("busy", "phase", 0, 10), Window("idle", "phase", 10, 5)]
    summary = judged(tmp_path, [request()] * 500, [f"{bound} during idle"], phases=phases)
    assert (summary.verdict, summary.exit_code) == ("inconclusive", 3)
    assert summary.expectations[0].observed is None


def test_during_and_after_go_by_when_a_request_was_due(tmp_path):
    rows = over_time(lambda due_s: request("degraded", latency_ms=3000), seconds=10)
    expect = [f"degraded >= 0 {when}" for when in ("during a", "after a", "after b")]
    summary = judged(tmp_path, rows, expect, faults=[fault("a", 2, 1), fault("b", 6, 2)])
    assert [e.observed for e in summary.expectations[:3]] == [100, 300, 200]


def test_a_tag_narrows_an_expectation_to_its_cases(tmp_path):
    rows = [request(case=0), request(latency_ms=900, case=1)] * 100
    expect = ["p95(tag=fast) < 100ms", "p95(tag=slow) < 100ms"]
    summary = judged(tmp_path, rows, expect, tags={"fast": [0], "slow": [1]})
    assert [e.verdict for e in summary.expectations[:2]] == ["pass", "fail"]


def test_peak_memory_is_the_largest_actors(tmp_path):
    samples = [
        ResourceRow(1.0, "actor-0", "actor", 100_000_000, 0),
        ResourceRow(2.0, "actor-1", "actor", 300_000_000, 0),
        ResourceRow(2.0, "service-db", "service", 900_000_000, 0),
    ]
    found = first(tmp_path, [request()], "peak_memory < 256MB", resources=samples)
    assert (found.observed, found.verdict) == (300_000_000, "fail")


@pytest.mark.parametrize("text", ["peak_memory < 256MB", "memory_growth < 20MB"])
def test_the_memory_of_actors_that_only_relay_is_not_the_servers(tmp_path, text):
    samples = [ResourceRow(at_s, "actor-0", "actor", 100_000_000, 0) for at_s in (1.0, 2.0)]
    summary = judged(tmp_path, [request()], [text], resources=samples, outline={"remote": True})
    assert summary.expectations[0].verdict == "inconclusive"
    assert summary.figures["peak_memory_bytes"] is summary.figures["memory_growth_bytes"] is None


class TestHarnessErrors:
    def test_send_lag_is_never_blamed_on_the_target(self, tmp_path):
        rows = [request(latency_ms=520, lag_ms=500)] * 100
        assert first(tmp_path, rows, "p95 < 100ms").verdict == "inconclusive"
        assert first(tmp_path, rows, "p95 < 10ms").verdict == "fail"
        assert first(tmp_path, rows, "p95 < 1s").verdict == "pass"

    @pytest.mark.parametrize(
        "failed",
        [
            request("unsent"),
            request("lost", kind="generator_died"),
            request("timeout", lag_ms=4000),
        ],
    )
    @pytest.mark.parametrize("bound", ["error_rate < 1%", "p99 < 1s", "wrong == 0", "wrong == 3"])
    def test_requests_that_it_failed_count_neither_way(self, tmp_path, failed, bound):
        assert first(tmp_path, [request()] * 900 + [failed] * 100, bound).verdict == "inconclusive"

    def test_nor_is_the_time_that_the_actor_spent_on_checks(self, tmp_path):
        rows = [request(latency_ms=520)._replace(check_delay_ms=500.0)] * 100
        assert first(tmp_path, rows, "p95 < 100ms").verdict == "inconclusive"

    def test_too_little_of_it_to_matter_changes_nothing(self, tmp_path):
        rows = [request()] * 999 + [request("unsent")]
        assert first(tmp_path, rows, "error_rate < 1%").verdict == "pass"

    def test_it_does_not_excuse_a_breach(self, tmp_path):
        rows = [request("wrong")] + [request("unsent")] * 999
        assert first(tmp_path, rows, "wrong == 0").verdict == "fail"

    def test_an_actors_death_counts_against_the_target(self, tmp_path):
        rows = [request()] * 900 + [request("lost", kind="actor_died")] * 100
        assert first(tmp_path, rows, "error_rate < 1%").verdict == "fail"

    @pytest.mark.parametrize(("remote", "verdict"), [(False, "fail"), (True, "inconclusive")])
    def test_an_actors_queue_is_ours_only_if_the_target_is_a_server(
        self, tmp_path, remote, verdict
    ):
        rows = [request(latency_ms=520)._replace(queue_ms=500.0)] * 100
        assert first(tmp_path, rows, "p95 < 100ms", outline={"remote": remote}).verdict == verdict


@pytest.mark.parametrize("metric", ["qps", "goodput"])
def test_a_target_that_falls_behind_is_not_credited_with_the_rate_offered(tmp_path, metric):
    twenty_a_second = [request(latency_ms=50 + 40 * index) for index in range(200)]
    found = first(tmp_path, twenty_a_second, f"{metric} > 90/s", seconds=2)
    assert (found.verdict, found.observed) == ("fail", pytest.approx(20, rel=0.01))


def test_one_that_is_slow_but_keeps_up_is(tmp_path):
    rows = [request(latency_ms=2000 + index % 7 * 100) for index in range(1000)]
    assert first(tmp_path, rows, "qps >= 100").verdict == "pass"


def test_a_warm_up_is_left_out_of_the_verdict_but_not_of_the_ledger(tmp_path):
    rows = [request("error")] * 100 + [request("degraded", 900)] * 100 + [request()] * 800
    summary = judged(tmp_path, rows, ["max < 100ms"], outline={"warmup_s": 2.0})
    assert (summary.verdict, summary.outcomes["error"]) == ("pass", 100)
    assert "200 requests, of which 100 failed" in summary.findings[0].text


def test_results_break_down_by_tag(tmp_path):
    rows = [request(case=0), request("wrong", 900, case=1)] * 10
    tags = judged(tmp_path, rows, tags={"fast": [0], "slow": [1], "both": [0, 1]}).tags
    seen = {name: (t.scheduled, t.outcomes["wrong"], t.latency_ms.max) for name, t in tags.items()}
    assert seen == {"fast": (10, 0, 20), "slow": (10, 10, 900), "both": (20, 10, 900)}


@pytest.mark.parametrize(
    ("text", "offered"),
    [
        ("goodput > 0.99 during x", ["'goodput > 99% during x'", "'goodput > 0.99/s during x'"]),
        ("goodput(tag=t95) >= 95", ["'goodput(tag=t95) >= 95%'", "'goodput(tag=t95) >= 95/s'"]),
        ("ok > 0.99", ["'ok_rate > 99%'"]),
        ("status_429 < 0.01", ["'status_429_rate < 1%'"]),
        ("errors == 0", ["'error_rate == 0%'", "timeouts"]),
        ("failures < 5", ["'error_rate == 0%'"]),
        ("success_rate > 99%", ["'goodput > 99%'"]),
    ],
)
def test_a_bound_that_looks_like_another_is_refused_with_the_fix(text, offered):
    with pytest.raises(ValueError, match=r"Write|Did you mean") as refusal:
        Expectation.of(parse_clause(text))
    assert [words for words in offered if words not in str(refusal.value)] == []


@pytest.mark.parametrize(("text", "bound"), [("goodput > 180", 180), ("goodput > 0", 0)])
def test_one_with_a_single_reading_needs_no_unit(text, bound):
    assert Expectation.of(parse_clause(text)).bound == bound


def test_a_saved_run_with_such_a_bound_still_opens(tmp_path):
    assert first(tmp_path, [request()] * 100, "goodput > 0.99").observed == 10


def test_a_closed_loop_that_was_stopped_is_not_blamed_for_what_it_never_sent(tmp_path):
    rows = [request()._replace(due_s=n / 100) for n in range(1, 301)]
    options = {"signal": 2, "outline": {"closed_loop": True}}
    summary = judged(tmp_path, rows, ["qps > 90", "ok > 500", "ok < 100"], **options)
    assert [e.verdict for e in summary.expectations[:3]] == ["inconclusive", "inconclusive", "fail"]
