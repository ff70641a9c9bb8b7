import asyncio
import socket
import sys
from pathlib import Path

import pytest

from stagestorm.engine.services import answers, start_service
from stagestorm.faults.injector import FaultError
from stagestorm.faults.process.injector import Outage
from stagestorm.hosts import LOOPBACK
from stagestorm.plan.dependencies import Service
from stagestorm.processes.restart import RestartTracker
from stagestorm.processes.supervisor import Supervisor
from stagestorm.record.fault_problems import AlreadyDead, SurvivedKill
from stagestorm.record.problems import RestartFailed

# Given `once`, it refuses to start on the folder that it has used before.
SERVER = """
import os, socket, sys, time
os.makedirs(sys.argv[2] + "/data", exist_ok=sys.argv[3] != "once")
server = socket.create_server(("127.0.0.1", int(sys.argv[1])))
time.sleep(60)
"""


def with_service(scenario, starts="often"):
    async def main():
        service = Service(command=["{python}", "-S", "-c", SERVER, "{port}", "{dir}", starts])
        with Supervisor() as supervisor:
            async with start_service(supervisor, "db", service, Path.cwd()) as running:
                events = []
                await scenario(Outage(running.process, events.extend), running, events)
        assert not running.process.running

    asyncio.run(asyncio.wait_for(main(), 60))


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.01)


def test_a_service_is_down_until_the_last_of_its_faults_ends():
    async def scenario(outage, running, events):
        await outage.begin("first")
        await outage.begin("second")
        await outage.end("first")
        assert not running.process.running
        await outage.end("second")
        await until(lambda: len(events) == 2)
        assert [event.type for event in events] == ["service.killed", "service.restarted"]
        assert await answers(LOOPBACK, running.port)
        assert outage.restart.problems == []

    with_service(scenario)


def test_a_kill_that_the_server_outlives_is_no_outage():
    async def main():
        with Supervisor() as supervisor, socket.create_server((LOOPBACK, 0)) as server:
            client = [sys.executable, "-S", "-c", "import time; time.sleep(60)"]
            async with supervisor.start("db", client) as child:
                await child.until_ready(lambda: answers(*server.getsockname()), 10)
                outage = Outage(child, lambda _: None)
                with pytest.raises(FaultError) as failure:
                    await outage.begin("crash")
                assert failure.value.reason == SurvivedKill("crash", "db")
                await outage.end("crash")
                outage.stop_watching()
                assert child.running

    asyncio.run(asyncio.wait_for(main(), 60))


def test_a_restart_that_fails_is_a_problem_and_no_later_kill_hides_it():
    async def scenario(outage, running, events):
        await outage.begin("crash")
        await outage.end("crash")
        await until(lambda: outage.restart.problems)
        (problem,) = outage.restart.problems
        assert (type(problem), problem.process) == (RestartFailed, "db")
        assert "exited with code 1" in problem.error
        with pytest.raises(FaultError) as failure:
            await outage.begin("crash")
        assert failure.value.reason == AlreadyDead("crash", "db")

    with_service(scenario, "once")


@pytest.mark.parametrize(("waited_s", "problems"), [(15, 0), (17, 1)])
def test_a_start_is_a_problem_only_once_it_has_taken_far_longer_than_the_first(waited_s, problems):
    restart = RestartTracker("db", Path("db.log"), iter([0, waited_s]).__next__)
    restart.usual_s = 2
    restart.begin()
    assert len(restart.problems) == problems
