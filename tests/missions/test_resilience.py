"""The missions on routing, rate limits and retrieval, run for real on both variants."""

import json

import pytest

from mission import broken, run_mission

pytestmark = pytest.mark.long


def passed(folder, name):
    run = run_mission(folder, name)
    assert run.code == 0, run.stdout
    return run


def failed(folder, name):
    run = run_mission(folder, name, "fragile")
    assert run.code == 1, run.stdout
    return run


def events(run, type):
    table = run.table("events").sort_values("at_s", kind="stable")
    return table[table["type"] == type]


def findings(run):
    return {finding["kind"] for finding in run.summary["findings"]}


def retried_early(run):
    """How many calls the proxy saw again before their Retry-After was over."""
    calls = run.table("calls").sort_values("at_s")
    waited_s = calls.groupby("fingerprint")["at_s"].shift(-1) - calls["at_s"]
    return (waited_s < 0.9 * calls["retry_after_s"]).sum()


def test_route_002_hardened(tmp_path):
    run = passed(tmp_path, "route-002")
    assert run.outcomes == {"ok": 330, "blocked": 110}
    decided, requests = events(run, "route.decided"), run.table("requests")
    assert set(decided["request"]) == set(requests.loc[requests["outcome"] == "ok", "id"])
    reasons = {json.loads(data)["reason_code"] for data in decided["data"]}
    assert reasons > {"warranty", "low_confidence", "no_match"}


def test_route_002_fragile(tmp_path):
    assert broken(failed(tmp_path, "route-002")) == {
        "wrong == 0",
        "route_accuracy(tag=steered) == 100%",
        "amplification(dependency=llm) == 0.75",
    }


def test_route_003_hardened(tmp_path):
    run = passed(tmp_path, "route-003")
    assert run.outcomes == {"ok": 844}
    assert events(run, "route.decided")["value"].nunique() == 6


def test_route_003_fragile(tmp_path):
    texts = broken(failed(tmp_path, "route-003"))
    assert texts >= {"route_accuracy == 100% during 100x", "wrong == 0"}
    assert "route_accuracy == 100% during 1x" not in texts


def test_route_004_hardened(tmp_path):
    run = passed(tmp_path, "route-004")
    changes = events(run, "breaker.changed")
    opened_s = []
    for tier in ("primary", "secondary", "local"):
        own = changes[changes["subject"] == f"answer.{tier}"]
        states = list(own["value"])
        assert states[:-1] == ["open", "half_open"] * (len(states) // 2)
        assert states[-1] == "closed"
        opened_s.append(own["at_s"].iloc[0])
    assert opened_s == sorted(opened_s)
    assert set(events(run, "fallback.used")["value"]) == {"secondary", "local"}


def test_route_004_fragile(tmp_path):
    assert broken(failed(tmp_path, "route-004")) >= {
        "amplification(dependency=primary) <= 1 during all-down",
        "error_rate == 100% during all-down",
        "fallback_rate == 100% during one-down",
        "amplification(dependency=primary) < 0.3 during one-down",
        "amplification(dependency=secondary) < 0.3 during two-down",
        "wrong == 0",
    }


def test_work_004_hardened(tmp_path):
    run = passed(tmp_path, "work-004")
    calls = run.table("calls")
    refused = calls.loc[calls["status"] == 429, "dependency"].value_counts()
    assert set(refused[refused >= 10].index) == set(calls["dependency"]) - {"paced"}
    reasons = [json.loads(data)["reason"] for data in events(run, "retry.exhausted")["data"]]
    assert set(reasons) == {"attempts", "budget", "retry_after"}
    assert len(reasons) == run.outcomes["error"]
    assert retried_early(run) == 0
    assert "retry_after_ignored" not in findings(run)


def test_work_004_fragile(tmp_path):
    run = failed(tmp_path, "work-004")
    assert broken(run) >= {
        *(
            f"amplification(dependency={provider}) < 0.28 during throttled"
            for provider in ("bucket", "fixed", "sliding", "zero")
        ),
        "p10(tag=dated) > 900ms during throttled",
        "p50(tag=garbled) > 100ms during throttled",
        "unexplained == 0",
    }
    assert retried_early(run) > 500
    assert findings(run) >= {"retry_after_ignored", "retry_storm"}


def test_enrich_007_hardened(tmp_path):
    run = passed(tmp_path, "enrich-007")
    assert set(run.outcomes) == {"ok", "degraded"}
    assert len(events(run, "service.restarted")) == 1
    assert run.summary["dependencies"]["locked-out"]["statuses"]["401"] >= 3


def test_enrich_007_fragile(tmp_path):
    run = failed(tmp_path, "enrich-007")
    assert broken(run) >= {"wrong == 0", "timeout == 0", "max(tag=starved) < 1.2s during outage"}
    assert run.summary["tags"]["hung"]["outcomes"]["timeout"] >= 5
    assert run.summary["tags"]["locked-out"]["outcomes"]["wrong"] >= 20


def test_enrich_008_hardened(tmp_path):
    run = passed(tmp_path, "enrich-008")
    assert run.summary["tags"]["hot"]["outcomes"]["ok"] == 200
    assert run.summary["windows"]["100x"]["outcomes"]["error"] > 100


def test_enrich_008_fragile(tmp_path):
    texts = broken(failed(tmp_path, "enrich-008"))
    assert texts >= {
        "amplification < 0.03 during stampede",
        "error > 100 during 100x",
        "p95 < 500ms during 100x",
        "p50 < 100ms during eased",
    }
    assert "wrong == 0" not in texts
