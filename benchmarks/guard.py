"""What the outbound guard costs.

Two runs differ by more than the goal, so the guard is measured alone. That is all of its cost to a
request that opens no connection: its hooks act only on connections and look-ups.
"""

import asyncio
import socket
import time
from collections.abc import Iterator

import psutil
import uvloop

from benchmarks.bench import COMMON_RATE, FUNCTION, Bench
from benchmarks.ours import Load
from benchmarks.results import Goal, Row
from stagestorm.hosts import LOOPBACK
from stagestorm.outbound.guard import guarding
from stagestorm.processes.supervisor import Supervisor


def cost(bench: Bench) -> Iterator[Row]:
    with Supervisor() as supervisor:
        share = uvloop.run(_share_of_a_core(supervisor, int(bench.seconds(10))))
    bench.say(f"The guard alone: {share:.2%} of a core")
    for rate in (COMMON_RATE, 1000):
        work = bench.costs(bench.run(FUNCTION, Load(rate, bench.seconds(10))).whole())
        guard_us = share / work.per_s * 1e6
        yield Row(
            f"CPU of the outbound guard, function at {rate:,}/s",
            Goal("under", 2, "%"),
            guard_us / work.cpu_us() * 100,
            f"{guard_us:.1f} µs",
            f"the whole request {work.cpu_us():.0f} µs",
        )


async def _share_of_a_core(supervisor: Supervisor, seconds: int) -> float:
    """A connection is opened each second, as in a run whose metrics are scraped."""
    async with guarding(supervisor) as guard:
        await guard.open()
        proxies = [psutil.Process(child.pid) for child in guard.processes]

        def cpu_s() -> float:
            return time.process_time() + sum(sum(each.cpu_times()[:2]) for each in proxies)

        with socket.create_server((LOOPBACK, 0)) as server:
            await asyncio.sleep(1)
            before_s = cpu_s()
            for _ in range(seconds):
                with socket.create_connection(server.getsockname()):
                    await asyncio.sleep(1)
            return (cpu_s() - before_s) / seconds
