"""What faults declare for the judge, and how a node and the timeline check their effect."""

import asyncio

import pytest
from msgspec.structs import replace

from stagestorm.engine.dependencies import Dependencies
from stagestorm.faults.node import NodeFaults
from stagestorm.faults.timeline import Timeline
from stagestorm.plan.fault import fault_class
from stagestorm.plan.loader import load_plan
from stagestorm.record.fault_problems import NeverTookHold, NoProxyMetrics, NoStageCall
from stagestorm.record.manifest import Outline, with_fault_facts

WHEN = {"start": "1s", "duration": "1s"}
DB, CALL = {"dependency": "db"}, {"call": "json:loads"}
FORMAT_1_FAULTS = {
    **dict.fromkeys(("timeout", "disconnect", "reset"), DB),
    **dict.fromkeys(("latency", "slow_close", "http_delay"), DB | {"delay": "1s"}),
    **dict.fromkeys(("http_truncated", "http_malformed", "http_empty"), DB),
    **dict.fromkeys(("stage_error", "stage_hang", "stage_empty"), CALL),
    "bandwidth": DB | {"rate": "1KB/s"},
    "slice": DB | {"size": "1KB"},
    "cut": DB | {"after": "1KB"},
    "http_status": DB | {"status": 500},
    "fail_first": DB | {"attempts": 1},
    "rate_limit": DB | {"limit": 1},
    "stage_delay": CALL | {"delay": "1s"},
    "kill_actor": {},
    "pause_actor": {"actor": 1},
    "memory_pressure": {"size": "1GB"},
    "cpu_pressure": {"actor": "all"},
    "kill_service": {"service": "db"},
}


@pytest.mark.parametrize("kind", FORMAT_1_FAULTS)
def test_a_fault_declares_the_facts_that_an_old_folder_is_given(kind):
    window = (
        fault_class(kind).model_validate(FORMAT_1_FAULTS[kind] | WHEN | {"type": kind}).window()
    )
    bare = replace(
        window, on_dependency=False, connections="", kills="", takes_memory=False, actor=None
    )
    assert with_fault_facts(Outline("old", 0, 1, (bare,)), {"windows": [{}]}).windows == (window,)


def test_a_node_with_no_actors_does_not_claim_that_a_fault_in_actors_was_tested():
    plan = load_plan(
        {
            "target": {"function": "json:dumps"},
            "cases": [{"input": "x"}],
            "load": {"phases": [{"rate": "1/s", "duration": "9s"}]},
            "faults": [{"type": "stage_hang", **CALL, **WHEN}, {"type": "pause_actor", **WHEN}],
        }
    ).plan
    node = NodeFaults(plan, Dependencies(), None, print)

    async def play():
        for fault in plan.faults:
            await node.inject(fault)
            await node.lift(fault)
        return [each for fault in plan.faults for each in await node.check_effect(fault)]

    assert [type(reason) for reason in asyncio.run(play())] == [NoStageCall, NeverTookHold]


def test_a_reason_that_several_faults_share_is_reported_once():
    class Uncounted:
        async def check_effect(self, fault):
            return [NoProxyMetrics()]

    faults = [
        fault_class(kind).model_validate(DB | {"type": kind}) for kind in ("timeout", "reset")
    ]
    timeline = Timeline(faults, Uncounted(), print)
    asyncio.run(timeline.check_effect())
    assert timeline.problems == [NoProxyMetrics()]
