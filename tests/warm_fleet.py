"""Lets `stagestorm run` use a Ray and a Locust that the test process keeps running.

Starting them is three quarters of the CPU time of a short run. The command is still a process of
its own, with its own signals, output and exit code: it runs this file, and inherits the sockets
through which the fleet is asked to fork.
"""

import asyncio
import socket
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module

import psutil

from stagestorm import cli
from stagestorm.engine.warm import Nurseries, Warm, can_be_forked
from stagestorm.plan.model import Plan
from stagestorm.processes.fork_server import Nursery

_TWO_ACTORS = {
    "name": "any",
    "target": {"function": "app:echo", "actors": 2},
    "load": {"phases": [{"rate": "1/s", "duration": "1s"}]},
}


class Loan:
    """What one command needs to use the fleet."""

    def __init__(self, warm):
        starting = warm.nurseries_for(Plan.model_validate(_TWO_ACTORS))
        with ThreadPoolExecutor() as pool:  # The test may be running an event loop of its own.
            kept = pool.submit(asyncio.run, starting).result()
        sockets = [nursery._connection for nursery in (kept.workers, *kept.actors)]
        self.descriptors = [each.fileno() for each in sockets]
        self.program = [sys.executable, "-P", __file__, ",".join(map(str, self.descriptors))]
        self.fork_servers = [*map(_peer_of, sockets)]


def _peer_of(connection):
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return psutil.Process(struct.unpack("3i", credentials)[0])


class _InheritedNursery(Nursery):
    def __init__(self, descriptor):
        self._connection = socket.socket(fileno=int(descriptor))


class _InheritedFleet(Warm):
    def __init__(self, descriptors):
        workers, *actors = map(_InheritedNursery, descriptors)
        self._kept = Nurseries(workers, actors)

    async def nurseries_for(self, plan):
        fits = can_be_forked(plan) and plan.target.actors <= len(self._kept.actors)
        return self._kept if fits else None


if __name__ == "__main__":
    run = import_module("stagestorm.cli.run")
    run.run_plans = partial(run.run_plans, warm=_InheritedFleet(sys.argv.pop(1).split(",")))
    cli.main()
