"""Lets `stagestorm run` use a Ray that the test process keeps running.

Starting Ray and Locust is three quarters of the CPU time of a short run. The command is still a
process of its own, with its own signals, output and exit code: it runs this file, which points its
engine at the socket of that Ray's driver.
"""

import asyncio
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import psutil

from stagestorm import cli
from stagestorm.processes.rpc import RpcConnection


class Loan:
    """What one command needs to use the warm Ray."""

    def __init__(self, warm_ray):
        async def started():
            driver = await warm_ray.driver(3)
            (await driver.connect()).close()
            return driver

        with ThreadPoolExecutor() as pool:  # The test may be running an event loop of its own.
            driver = pool.submit(asyncio.run, started()).result()
        self.program = [sys.executable, "-P", __file__, str(driver.socket)]
        self._driver = psutil.Process(driver.child.pid)
        self._seen = set()

    def new_forks(self):
        """The processes below the fork servers that no earlier call has returned."""
        new = set(self._driver.children(recursive=True)) - self._seen
        self._seen |= new
        return [process for process in new if _is_below_fork_server(process)]


def _is_below_fork_server(process):
    with suppress(psutil.Error):
        return any("".join(p.cmdline()).startswith("ray::ForkServer") for p in process.parents())
    return False


class _BorrowedRay:
    child = SimpleNamespace(log=Path(os.devnull))

    def __init__(self, socket):
        self._socket = socket

    async def driver(self, cpus):
        return self

    async def connect(self):
        return RpcConnection(*await asyncio.open_unix_connection(self._socket))


if __name__ == "__main__":
    with cli.quick_imports():
        run = import_module("stagestorm.cli.run")
        engine = import_module("stagestorm.engine.run").Engine()
    engine.warm_ray = _BorrowedRay(sys.argv.pop(1))
    run.run_plans = partial(run.run_plans, engine=engine)
    cli.main()
