"""A killed service has been tested only if something called it while it was dead."""

import asyncio
import sys

import pytest

from stagestorm.engine.dependencies import start_dependencies
from stagestorm.engine.services import answers
from stagestorm.faults.node import NodeFaults
from stagestorm.hosts import LOOPBACK
from stagestorm.outbound.guard import guarding
from stagestorm.plan.loader import load_plan
from stagestorm.processes.supervisor import Supervisor
from stagestorm.record.fault_problems import Untested

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sock_diag is Linux's")

PLAN = {
    "services": {"db": {"command": "{python} -S -m http.server --bind {host} {port}"}},
    "dependencies": {"db": {"service": "db", "env": {"DB_PORT": "{port}"}}},
    "target": {"function": "json:dumps"},
    "cases": [{"input": "x"}],
    "load": {"phases": [{"name": "all", "rate": "1/s", "duration": "20s"}]},
    "faults": [
        {"name": name, "type": "kill_service", "service": "db", "start": f"{2 * n + 2}s"}
        for n, name in enumerate(["uncalled", "through-proxy", "direct", "still-starting"])
    ],
}


def test_only_the_kills_that_met_a_call_count(tmp_path, monkeypatch):
    monkeypatch.setenv("STAGESTORM_TOXIPROXY", "embedded")
    plan = load_plan(PLAN).plan

    async def scenario(supervisor):
        async with (
            guarding(supervisor) as guard,
            start_dependencies(supervisor, plan, tmp_path, print, guard) as started,
        ):
            ports = {"through-proxy": int(started.env["DB_PORT"])}
            ports["direct"] = started.ports["service-db"]
            faults = NodeFaults(plan, started, None, lambda _: None)
            assert await answers(LOOPBACK, ports["through-proxy"], "/")
            for fault in plan.faults:
                await faults.inject(fault)
                if fault.name in ports:
                    assert not await answers(LOOPBACK, ports[fault.name], "/")
                await asyncio.sleep(0.1)
                await faults.lift(fault)
                await asyncio.sleep(0.01)
            faults.stop()
            return [each for fault in plan.faults for each in await faults.check_effect(fault)]

    with Supervisor() as supervisor:
        reasons = asyncio.run(scenario(supervisor))
    assert [d.fault for d in reasons if isinstance(d, Untested)] == ["uncalled", "still-starting"]
