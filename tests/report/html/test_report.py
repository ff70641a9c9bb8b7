"""What the report says of written-out recordings."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pages import HOSTILE, Report, chart, series
from recordings import fault, over_time, request
from stagestorm.judge.latency import Samples
from stagestorm.record.events import FAULT_ENDED, FAULT_STARTED
from stagestorm.record.manifest import NodeSummary, Window
from stagestorm.record.rows import CallRow, EventRow, Exchange, ResourceRow
from stagestorm.report.html.bins import MAX_BINS, Bins
from stagestorm.report.html.totals import OFF, ON, StateHistory


def total(report, key, name):
    """A rate's area, which is a count."""
    rates = series(chart(report.timeline, key))[name]
    return pytest.approx(np.diff(report.timeline["edges_s"]) @ rates, rel=1e-3)


def routed(request_id, route, router="router"):
    return EventRow(0.0, "route.decided", router, route, 0, request_id)


def test_it_opens_with_the_verdict_and_its_reasons(tmp_path):
    report = Report(tmp_path, [request()] * 90 + [request("wrong", kind="check:$")] * 10)
    opening = report.html.split("<main>")[1].split("</header>")[0]
    assert "fail</span>" in opening
    assert "wrong == 0: observed 10." in opening


def test_counts_and_percentiles_are_those_of_the_recording(tmp_path):
    latencies_ms = np.random.default_rng(0).lognormal(3, 1, 1000)
    outcomes = ["ok", "degraded", "wrong", "error"] * 250
    rows = [request(o, float(ms), kind="x") for o, ms in zip(outcomes, latencies_ms, strict=True)]
    report = Report(tmp_path, rows)
    counts = series(chart(report.timeline, "outcomes"))
    assert {name: sum(values) for name, values in counts.items()} == dict.fromkeys(outcomes, 250)
    assert total(report, "load", "offered") == 1000
    drawn = series(chart(report.timeline, "latency"))
    for index, due_together in enumerate(latencies_ms.reshape(20, 50)):
        failed = (np.arange(50) + 50 * index) % 4 == 3
        samples = Samples(due_together[~failed], due_together[failed])
        expected = pytest.approx(samples.shown([50, 95, 99]), rel=1e-3)
        assert [drawn[p][index] for p in ("P50", "P95", "P99")] == expected


def test_a_stall_shows_in_goodput_though_every_answer_comes(tmp_path):
    rows = over_time(lambda at_s: request(latency_ms=(6 - at_s) * 1000 if 4 <= at_s < 6 else 1), 10)
    load = series(chart(Report(tmp_path, rows).timeline, "load"))
    assert (set(load["offered"]), load["goodput"][8:13]) == ({100}, [0, 0, 0, 0, 500])


def test_faults_are_shaded_when_they_really_ran(tmp_path):
    events = [EventRow(4.3, FAULT_STARTED, "late"), EventRow(6.1, FAULT_ENDED, "late")]
    events += [EventRow(5.0, FAULT_STARTED, "stuck")]
    faults = [fault("late", 4, 2), fault("stuck", 5, 1), fault("never", 8, 1)]
    report = Report(tmp_path, [request()] * 100, faults=faults, events=events)
    assert [(f["name"], f["row"], f["spans"]) for f in report.timeline["faults"]] == [
        ("late", 0, [[4.3, 6.1, ON]]),
        ("stuck", 1, [[5.0, 10.0, ON]]),
    ]
    assert "faults injected 2 of 3" in report.section("health")


def test_breakers_fallbacks_429s_and_memory(tmp_path):
    changes = [(2, "open", 0), (3, "half_open", 0), (3.5, "closed", 0), (2.5, "open", 1)]
    events = [EventRow(at_s, "breaker.changed", "db", to, actor) for at_s, to, actor in changes]
    events += [EventRow(7, "actor.killed", "actor-1", "kill", 1)]
    events += [EventRow(2.5, "fallback.used", "retrieve", "cache", 0, 0)] * 7
    calls = [CallRow(1, "llm", "POST", "/", 0, status, 1.0) for status in (200, 429, 429, None)]
    resources = [ResourceRow(1.1, "actor-0", "actor", rss, 1.0) for rss in (5_000_000, 9_000_000)]
    rows = [request("error", kind="http")._replace(exchange=Exchange(429))] * 3 + [request()] * 97
    report = Report(tmp_path, rows, events=events, calls=calls, resources=resources)
    assert {
        lane["name"]: lane["spans"] for lane in chart(report.timeline, "breakers")["lanes"]
    } == {
        "db in actor-0": [[2, 3, 2], [3, 3.5, 1]],
        "db in actor-1": [[2.5, 7, 2]],
    }
    assert total(report, "fallbacks", "retrieve → cache") == 7
    assert total(report, "refusals", "429 from llm") == 2
    assert total(report, "refusals", "429 from the target") == 3
    assert series(chart(report.timeline, "memory"))["actor-0"][:4] == [None, None, 9_000_000, None]


def test_a_proxied_servers_429s_are_drawn_once(tmp_path):
    rows = [request("error", kind="http_429")._replace(exchange=Exchange(429))]
    calls = [CallRow(0, "target", "GET", "/", 0, 429, 1.0)]
    report = Report(tmp_path, rows, calls=calls, outline={"remote": True})
    assert list(series(chart(report.timeline, "refusals"))) == ["429 from target"]


def test_what_was_not_measured_is_not_shown_as_none(tmp_path):
    report = Report(tmp_path, [request()] * 100)
    assert "not measured" in chart(report.timeline, "refusals")["about"]
    assert "would have gone unseen" in report.section("wrong")


def test_latency_against_load_keeps_a_faults_latency_off_the_lines(tmp_path):
    low = [request(latency_ms=10)._replace(due_s=(i + 0.5) / 10) for i in range(100)]
    high = [
        request(latency_ms=400 if 200 <= i < 400 else 30)._replace(due_s=10 + (i + 0.5) / 100)
        for i in range(1000)
    ]
    phases = [Window("low", "phase", 0, 10), Window("high", "phase", 10, 10)]
    report = Report(tmp_path, low + high, phases=phases, faults=[fault("slow", 12, 2)])
    drawn = report.data["against_load"]
    lines = series(drawn)
    assert [p for p in zip(drawn["x"], lines["P99"], strict=True) if p[1]] == [(10, 10), (100, 30)]
    assert 400 in lines["P95 in or after a fault"]


def test_the_confusion_matrix_agrees_with_the_judge(tmp_path):
    rows = [request(case=0)] * 4 + [request("wrong", kind="check:r.route", got='"sales"', case=0)]
    rows += [request(case=1), request("error", kind="x", case=1), request(case=2)]
    events = [routed(0, "billing"), routed(0, "fast", "tier"), routed(1, "returns")]
    events += [routed(2, "returns"), routed(2, "billing"), routed(7, "billing")]
    outline = {"routes": {"billing": [0], "returns": [1]}}
    report = Report(tmp_path, rows, events=events, outline=outline)
    assert report.section("routing").endswith(
        "expected billing returns sales right no route seen "
        "billing 3 1 1 60% 0 returns 0 1 0 100% 1"
    )
    assert report.summary.figures["route_accuracy"] == pytest.approx(4 / 6)


def test_of_many_routes_the_most_missed_are_shown_and_no_request_is_dropped(tmp_path):
    rows = [request(case=i % 50) for i in range(1000)]
    events = [routed(i, f"made up {i}" if i % 50 > 30 else f"r{i % 50}") for i in range(1000)]
    outline = {"routes": {f"r{case}": [case] for case in range(50)}}
    words = Report(tmp_path, rows, events=events, outline=outline).section("routing")
    assert "Of 50 routes, these 16" in words
    lines = words.split("no route seen ")[1].split("r")[1:]
    assert {sum(map(int, line.split()[1:-2])) for line in lines} == {20}
    assert all(int(line.split()[0]) > 30 for line in lines)


def test_an_interrupted_run_is_drawn_only_as_far_as_it_went(tmp_path):
    rows = [request()] * 10 + [request("unsent", kind="cut_short")] * 990
    resources = [ResourceRow(40.0, "coordinator", "coordinator", 1, 97.0)]
    report = Report(tmp_path, rows, seconds=3600, signal=2, resources=resources)
    assert "the charts end at 40s of 1h." in report.section("timeline")
    assert "It did not send 990 requests. coordinator reached 97%" in report.section("health")


def test_a_cluster_shows_each_machine(tmp_path):
    nodes = (NodeSummary("head", (), 2, 0.0, 0.2), NodeSummary("far", (0, 1), 1, -1500.0, 3.0))
    health = Report(tmp_path, [request()], nodes=nodes).section("health")
    assert "head - 2 +0.0ms ±0.2ms far 0, 1 1 -1,500.0ms ±3ms" in health


def test_text_stays_text(tmp_path):
    detail = dict.fromkeys(("kind", "stage", "message", "input", "expected", "got"), HOSTILE)
    rows = [request("wrong", **detail), request("error", **detail)]
    outline = {"routes": {HOSTILE: [0]}}
    report = Report(tmp_path, rows, faults=[fault(HOSTILE, 0, 1)], outline=outline)
    assert "&lt;/script&gt;&lt;img" in report.html
    assert report.html.count("</script>") == 2
    assert [bad for bad in ("<img", "<!--", "\u202e", "\x1b") if bad in report.html] == []


@given(st.floats(0.01, 1e7), st.integers(0, 10**8))
def test_bins_cover_any_run_and_stay_few(end_s, requests):
    bins = Bins.fitting(end_s, requests)
    assert 1 <= bins.count <= MAX_BINS
    assert (np.diff(bins.edges_s) > 0).all()
    assert bins.of(np.array([-1, 0, end_s, np.nan])).tolist() == [-1, 0, bins.count - 1, -1]


def test_endless_flapping_takes_bounded_room_and_keeps_its_long_calm():
    history = StateHistory()
    for second in [*range(5000), *range(6000, 10_000)]:
        history.add(second, ON)
        history.add(second + 0.1, OFF)
    spans = history.spans(20_000)
    assert len(spans) <= 2000
    assert (spans[0][0], spans[-1][1]) == (0, 9999.1)
    assert not any(from_s < 5950 and to_s > 5050 for from_s, to_s, _ in spans)
