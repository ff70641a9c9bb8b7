"""The HTTP proxy's process. It obeys the coordinator, and ends when that has gone."""

import asyncio
import gc
import socket
import sys
import time
from functools import partial

import uvloop

from stagestorm.faults.http.calls import Log, NoLog
from stagestorm.faults.http.control import (
    MAX_STALL_S,
    STALLED,
    Inject,
    Lift,
    Open,
    Order,
    Report,
)
from stagestorm.faults.http.greeter import Greeter
from stagestorm.faults.http.pipe import Pipe
from stagestorm.faults.http.relay import Relay
from stagestorm.faults.http.rules import Rules
from stagestorm.faults.http.upstream import Upstream
from stagestorm.plan.fault import fault_class
from stagestorm.processes.limits import allow_many_open_files
from stagestorm.processes.supervisor import LOOPBACK
from stagestorm.processes.wire import REPORT_EVERY_S, frame, messages
from stagestorm.record.fault_problems import HttpProxyRaised

_BACKLOG = max(4096, socket.SOMAXCONN)


class _Proxy:
    def __init__(self, seed: str, coordinator: asyncio.StreamWriter) -> None:
        self._coordinator = coordinator
        self._rules = Rules(seed)
        self._log = Log()
        self._obeyed = 0
        self._relays: set[asyncio.Task[None]] = set()
        self._listeners: list[asyncio.Server] = []
        self._greeters: list[Greeter] = []

    async def obey(self, order: Order) -> None:
        if isinstance(order, Open):
            await self._open(order)
        elif isinstance(order, Inject):
            self._rules.inject(fault_class(order.fields["type"]).model_construct(**order.fields))
        elif isinstance(order, Lift):
            self._rules.lift(order.fault)
        else:
            self._log.end_all()
        self._obeyed += 1
        self._report()

    async def keep_reporting(self) -> None:
        while True:
            due_at = time.monotonic() + REPORT_EVERY_S
            await asyncio.sleep(REPORT_EVERY_S)
            if time.monotonic() - due_at > MAX_STALL_S:
                self._log.problems.add(STALLED)
            self._report()

    def _report(self) -> None:
        log, rules = self._log, self._rules
        problems = [*log.problems, *filter(None, (each.rejection for each in self._greeters))]
        report = Report(
            self._obeyed, log.take_rows(), rules.matched, rules.hits, log.unread, problems
        )
        self._coordinator.write(frame(report))

    async def _open(self, route: Open) -> None:
        upstream, greeter = Upstream(route, self._log.problems), None
        if route.mode != "raw":
            self._greeters.append(greeter := Greeter(upstream, route.certificate))
        rules, log = (self._rules, self._log) if route.mode == "watched" else (Rules(""), NoLog())

        def accept(client: Pipe) -> None:
            relay = asyncio.create_task(Relay(client, upstream, rules, log).run(greeter))
            client.on_close = relay.cancel
            self._relays.add(relay)
            relay.add_done_callback(self._ended)

        listener = await asyncio.get_running_loop().create_server(
            partial(Pipe, accept), LOOPBACK, route.port, backlog=_BACKLOG
        )
        self._listeners.append(listener)

    def _ended(self, relay: asyncio.Task[None]) -> None:
        self._relays.remove(relay)
        if not relay.cancelled() and relay.exception():
            self._log.problems.add(HttpProxyRaised(log="http-proxy.log"))
            relay.result()  # The loop logs what a callback raises.


async def _serve(address: str, seed: str) -> None:
    reader, writer = await asyncio.open_unix_connection(address)
    proxy = _Proxy(seed, writer)
    reporting = asyncio.create_task(proxy.keep_reporting())
    async for order in messages(reader, Order):
        await proxy.obey(order)
    reporting.cancel()


if __name__ == "__main__":
    allow_many_open_files()
    # A full collection over all that was imported would hold up every call for some milliseconds.
    gc.freeze()
    uvloop.run(_serve(*sys.argv[1:]))
