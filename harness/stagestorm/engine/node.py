"""What a run has on one machine besides its load: actors, proxies and services, with their faults.

A run on one machine has one site. On a cluster each node has one, and the coordinator has another
for the plan's services.
"""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from stagestorm.engine.dependencies import Dependencies
from stagestorm.faults.node import NodeFaults
from stagestorm.fleet.fleet import Fleet
from stagestorm.fleet.resources import Watched, sample_resources
from stagestorm.fleet.vigil import Part, Vigil, keep_asking
from stagestorm.plan.model import Plan
from stagestorm.processes.wire import Observations
from stagestorm.record.manifest import TcpProxyKind
from stagestorm.record.outbound import ProbeResult
from stagestorm.record.problems import ProcessDied, Reason
from stagestorm.record.rows import CallRow, EventRow, ResourceRow


class Listener(Protocol):
    def observations(self, seen: Observations) -> None: ...

    def events(self, rows: Sequence[EventRow]) -> None: ...

    def calls(self, rows: Sequence[CallRow]) -> None: ...

    def resources(self, rows: Sequence[ResourceRow]) -> None: ...


class Site:
    def __init__(self, plan: Plan, fleet: Fleet | None, dependencies: Dependencies) -> None:
        self._record: Callable[[list[EventRow]], None] = lambda _: None
        self.faults = NodeFaults(plan, dependencies, fleet, lambda rows: self._record(rows))
        self._fleet = fleet
        self._dependencies = dependencies

    @property
    def proxy(self) -> TcpProxyKind:
        return self._dependencies.proxies.kind if self._dependencies.proxies else "none"

    @property
    def counted(self) -> tuple[str, ...]:
        """The dependencies of which every call was recorded."""
        return self._dependencies.http.counted if self._dependencies.http else ()

    @property
    def called(self) -> set[str]:
        """The dependencies that have had an HTTP call."""
        return self._dependencies.http.called if self._dependencies.http else set()

    async def send_probe(self, number: int, case: int) -> ProbeResult:
        assert self._fleet
        return await self._fleet.send_probe(number, case)

    async def halt(self) -> None:
        """Stop the user's code at once, without waiting for the load to wind down."""
        self.faults.stop()
        if self._fleet:
            self._fleet.halt()
        await asyncio.gather(*(service.kill() for service in self._dependencies.services))

    def listen(self, listener: Listener) -> None:
        self._record = listener.events
        if self._fleet:
            self._fleet.listen(listener.observations)
        if self._dependencies.http:
            self._dependencies.http.listen(listener.calls)

    async def stop(self) -> list[Reason]:
        """Stop the target, hear its last words, and return all that went wrong here.

        The proxies stay up, to be asked what they carried.
        """
        dependencies = self._dependencies
        parts = (self._fleet, self.faults)
        problems = [problem for part in parts if part for problem in part.problems]
        problems += (
            ProcessDied(child.name, child.how_it_ended(), log=child.log.name)
            for child in (*dependencies.services, *dependencies.proxy_processes)
            if not child.running
        )
        self.faults.stop()
        if self._fleet:
            await self._fleet.stop()
        await self._dependencies.stop_services()
        if self._dependencies.http:
            await self._dependencies.http.finish()
            problems += self._dependencies.http.problems
        return problems

    async def watch(self, listener: Listener, beside: Sequence[Watched], prefix: str = "") -> None:
        """Sample this machine's processes, and note those of ours that fail, until cancelled.

        `beside` are the run's other processes here. `prefix` tells one node's from another's.
        """
        proxies, fleet = self._dependencies.proxy_processes, self._fleet
        of_ours = [*beside, *(Watched(prefix + p.name, "proxy", p.pid) for p in proxies)]

        def processes() -> Iterator[Watched]:
            yield from of_ours
            yield from fleet.processes() if fleet else ()
            yield from (Watched(s.name, "service", s.pid) for s in self._dependencies.services)

        def parts() -> Iterator[Part]:
            """A plan's own services are the user's. A Locust worker's failure is in the ledger."""
            yield from (Part(each.name, each.pid) for each in of_ours if each.role == "proxy")
            yield from (Part(each.name, each.pid) for each in self._dependencies.simulators)
            yield from fleet.parts() if fleet else ()

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(sample_resources(processes, listener.resources))
            tasks.create_task(Vigil(parts).keep(listener.events))
            if (tcp := self._dependencies.proxies) and not tcp.process:
                tasks.create_task(keep_asking(f"{prefix}toxiproxy", tcp.answers, listener.events))
