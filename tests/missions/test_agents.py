import json

import pandas as pd
import pytest

from mission import broken, run_mission
from rehearsal import rehearse
from stagestorm.reference.missions import agent_jobs
from stagestorm.reference.missions.agent_confidence import astray, miscalibration, true_depot

FRAGILE = {"target.args.variant": "fragile"}


@pytest.fixture(autouse=True)
def _no_earlier_jobs():
    agent_jobs._RECORDS.clear()


def outcomes(*args, **options):
    return " ".join(reply.outcome for reply in rehearse(*args, **options))


@pytest.mark.parametrize(
    ("name", "overrides", "expected"),
    [
        ("agent-001", {}, "ok ok degraded degraded degraded ok"),
        ("agent-001", FRAGILE, "ok wrong wrong wrong wrong ok"),
        ("agent-002", {}, "ok ok degraded degraded degraded"),
        ("agent-002", FRAGILE, "ok wrong wrong wrong wrong"),
        ("agent-004", {"target.args.think_s": 0}, "ok ok degraded degraded degraded"),
    ],
)
def test_each_case_meets_its_fate(name, overrides, expected):
    assert outcomes(name, overrides) == expected


@pytest.mark.parametrize(("variant", "outcome"), [("hardened", "degraded"), ("fragile", "wrong")])
def test_the_check_sees_a_hung_tool_left_running(variant, outcome):
    args = {"target.args": {"variant": variant, "timeout_s": 0.2}}
    assert outcomes("agent-005", args, cases=[0], fault="tool-hung") == outcome


@pytest.mark.parametrize("name", ["agent-001", "agent-002", "agent-004", "agent-005"])
def test_a_job_that_is_handed_over_with_no_event_is_not_taken_for_done(name, monkeypatch):
    async def give_up(self, ctx):
        return {"ticket": "T0"}

    monkeypatch.setattr("stagestorm.stages.EscalationStage.execute", give_up)
    assert outcomes(name, cases=[0]) == "degraded"


def test_escalations_do_not_thin_out_the_parcels_that_go_astray():
    requests = pd.DataFrame({"outcome": ["ok", "wrong", *["degraded"] * 98]})
    assert astray(requests) == 0.5
    with pytest.raises(ValueError, match="no parcel"):
        astray(requests[2:])


def test_only_the_hardened_agent_escalates_when_its_sources_fail():
    how = {"cases": [0] * 30, "fault": "sources-crash"}
    assert outcomes("agent-009", **how).count("degraded") > 20
    assert set(outcomes("agent-009", FRAGILE, **how).split()) == {"ok", "wrong"}


def test_calibration_is_measured_against_the_truth_and_needs_the_decisions():
    requests = pd.DataFrame({"id": range(4)})
    depots = [true_depot(0), "nowhere", "nowhere", "nowhere"]
    data = json.dumps({"confidence": 0.75})
    events = pd.DataFrame(
        {"type": "route.decided", "request": range(4), "value": depots, "data": data}
    )
    assert miscalibration(requests, events) == 0.5
    with pytest.raises(ValueError, match="only 2 of 4"):
        miscalibration(requests, events[:2])


def stopped_for(run):
    data = run.table("events").query("type == 'fallback.used'")["data"]
    return {json.loads(text)["code"] for text in data}


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "codes"),
    [
        ("agent-001", {"plan_lost", "plan_unfinished"}),
        ("agent-002", {"goal_drift"}),
        ("agent-004", {"tool_recursion", "tool_loop"}),
        ("agent-005", {"tool_hung", "agent_timeout"}),
        ("agent-009", {"low_confidence"}),
    ],
)
def test_the_hardened_agent_passes(tmp_path, name, codes):
    run = run_mission(tmp_path, name)
    assert run.code == 0, run.stdout
    assert stopped_for(run) == codes
    assert run.outcomes["ok"] > 10
    assert run.summary["stages"]["agent"]["left_running"] == 0


def of_tags(metric, *tags):
    return {f"{metric}(tag={tag}) == 0" for tag in tags}


BROKEN = {
    "agent-001": of_tags("wrong", "stops", "restarts", "skips", "slips", "ignores-errors"),
    "agent-002": of_tags("wrong", "wanders", "swaps", "glances"),
    "agent-004": of_tags("timeout", "recursion", "mutual-recursion", "loop"),
    "agent-005": {
        "wrong(tag=sound) == 0 during tool-hung",
        "wrong(tag=sound) == 0 during model-hung",
        "wrong(tag=stubborn) == 0",
    },
    "agent-009": {
        "miscalibration < 0.12 during sources-crash",
        "miscalibration < 0.12 during sources-empty",
        "degraded_rate > 50% during sources-crash",
        "degraded_rate > 50% during sources-empty",
        "astray < 10% during rough",
    },
}


@pytest.mark.long
@pytest.mark.parametrize("name", BROKEN)
def test_the_fragile_agent_fails_for_its_flaw(tmp_path, name):
    run = run_mission(tmp_path, name, "fragile")
    assert run.code == 1
    assert broken(run) >= BROKEN[name]
    assert "miscalibration < 0.12 during calm" not in broken(run)
