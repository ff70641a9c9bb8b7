import asyncio
import time

import psutil

from processes import wait_until
from stagestorm.faults.process import Ballast, Burner


def test_ballast_is_resident_until_it_is_stopped_and_can_flap():
    def resident():
        return psutil.Process().memory_info().rss

    ballast, before = Ballast(80_000_000), resident()
    for interval in (1, 2):
        ballast.start()
        wait_until(lambda interval=interval: ballast.hits == interval, 10)
        assert resident() - before > 60e6
        ballast.stop()
        wait_until(lambda: resident() - before < 20e6, 10)


def test_a_burner_takes_the_loops_time_and_stops_by_itself():
    async def cpu_over(seconds):
        before = time.thread_time()
        await asyncio.sleep(seconds)
        return time.thread_time() - before

    async def scenario():
        Burner(0.8, longest_s=0.3).start()
        return await cpu_over(0.4), await cpu_over(0.1)

    during_s, after_s = asyncio.run(scenario())
    assert during_s > 0.01 > after_s
