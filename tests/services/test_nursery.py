import asyncio
import sys
from contextlib import closing

import psutil
import pytest

from processes import alive, wait_until
from stagestorm.engine.warm import can_be_forked
from stagestorm.errors import SetupError
from stagestorm.plan.model import Plan
from stagestorm.processes.fork_server import Nursery
from stagestorm.processes.supervisor import Supervisor

NURSE = """
import subprocess, sys, time
from stagestorm.processes.fork_server import nurse
seen = []
def main(word):
    seen.append(word)
    assert word != "crash", "it crashed"
    print(seen, subprocess.Popen(["sleep", "60"]).pid, flush=True)
    time.sleep(60)
nurse(sys.argv[1], main)
"""
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux forks.")


def with_nursery(test):
    async def main():
        with Supervisor() as supervisor, closing(Nursery(supervisor.scratch / "n")) as nursery:
            process = supervisor.keep("nurse", [sys.executable, "-c", NURSE, str(nursery.address)])
            await process.until_ready(nursery.is_open, 60)
            await test(supervisor, nursery, process)

    asyncio.run(main())


def test_each_fork_starts_clean_and_takes_only_its_own_children_with_it():
    async def test(supervisor, nursery, _):
        for word in ("one", "two"):
            async with supervisor.fork(word, nursery, word) as child:
                wait_until(lambda log=child.log: log.read_text().endswith("\n"))
                seen, pid = child.log.read_text().split()
                family = [psutil.Process(child.pid), psutil.Process(int(pid))]
            assert (seen, alive(family)) == (f"['{word}']", [])
        assert await nursery.is_open()

    with_nursery(test)


def test_a_fork_that_crashes_and_a_nursery_that_died_are_reported():
    async def test(supervisor, nursery, process):
        async with supervisor.fork("doomed", nursery, "crash") as child:
            with pytest.raises(SetupError, match=r"(?s)doomed ended.*it crashed"):
                await child.until_ready(lambda: asyncio.sleep(0, False), 60)
        await process.kill()
        assert not await nursery.is_open()
        with pytest.raises(SetupError, match="late could not be started"):
            await supervisor.fork("late", nursery, "late").__aenter__()

    with_nursery(test)


@pytest.mark.parametrize(
    ("keys", "forked"),
    [
        ({"expect": ["p95 < 1s"]}, True),
        ({"expect": ["peak_memory < 1GB"]}, False),
        ({"abort": ["memory_growth > 1GB"]}, False),
        ({"target": {"function": "app:f", "memory_limit": "1GB"}}, False),
    ],
)
def test_a_plan_that_weighs_its_actors_starts_cold(keys, forked):
    load = {"phases": [{"rate": "1/s", "duration": "1s"}]}
    plan = Plan.model_validate({"name": "p", "target": {"function": "app:f"}, "load": load, **keys})
    assert can_be_forked(plan) is forked
