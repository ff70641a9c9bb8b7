"""Injects the faults that are done to a run's actors and services, if they are on this machine."""

import asyncio
from collections.abc import Callable, Sequence

import psutil

from stagestorm.engine.dependencies import Dependencies
from stagestorm.faults.call_watch import CallWatch
from stagestorm.faults.injector import FaultError
from stagestorm.faults.process.outage import Outage
from stagestorm.fleet.fleet import Fleet
from stagestorm.fleet.seat import Seat
from stagestorm.plan.faults.process import (
    ActorFault,
    KillActor,
    KillService,
    MemoryPressure,
    PauseActor,
    ProcessFault,
)
from stagestorm.plan.model import Plan
from stagestorm.record.fault_problems import (
    DependencyUnused,
    NeverTookHold,
    NoCall,
    TooLittleMemory,
)
from stagestorm.record.problems import Reason
from stagestorm.record.rows import EventRow

_MAX_OF_FREE_MEMORY = 0.8


class ProcessFaults:
    def __init__(self, plan: Plan, fleet: Fleet | None, dependencies: Dependencies) -> None:
        self._plan = plan
        self._fleet = fleet
        self._dependencies = dependencies
        self._outages: dict[str, Outage] = {}
        self._watches: dict[str, CallWatch] = {}
        self._injected: set[str] = set()
        self._ballast_bytes: dict[str, float] = {}

    @property
    def problems(self) -> list[Reason]:
        return [each for outage in self._outages.values() for each in outage.comeback.problems]

    def listen(self, record: Callable[[list[EventRow]], None]) -> None:
        self._outages = {s.name: Outage(s, record) for s in self._dependencies.services}

    def stop(self) -> None:
        for outage in self._outages.values():
            outage.stop_watching()
        for watch in self._watches.values():
            watch.stop()

    async def inject(self, fault: ProcessFault) -> None:
        if isinstance(fault, KillService):
            if outage := self._outages.get(fault.aim):
                # Probes of a service that is still starting again must not pass for calls.
                outage.stop_watching()
                await asyncio.sleep(0)
                with self._watch(fault).injecting(own_refusals=1):
                    await outage.begin(fault.name)
        elif isinstance(fault, KillActor):
            for seat in self._seats(fault):
                seat.kill(fault.name)
        elif isinstance(fault, PauseActor):
            for seat in self._seats(fault):
                seat.pause(fault.name)
        else:
            if isinstance(fault, MemoryPressure):
                self._reserve(fault)
            await self._switch(fault, on=True)
        self._injected.add(fault.name)

    async def lift(self, fault: ProcessFault) -> None:
        if isinstance(fault, KillService):
            if outage := self._outages.get(fault.aim):
                with self._watch(fault).lifting():
                    await outage.end(fault.name)
        elif isinstance(fault, KillActor | PauseActor):
            for seat in self._seats(fault):
                seat.release(fault.name)
        else:
            self._ballast_bytes.pop(fault.name, None)
            await self._switch(fault, on=False)

    async def doubts(self, faults: Sequence[ProcessFault]) -> list[Reason]:
        found = [
            await self._uncalled(fault) if isinstance(fault, KillService) else self._missed(fault)
            for fault in faults
            if fault.name in self._injected
        ]
        return list(filter(None, found))

    def _watch(self, fault: KillService) -> CallWatch:
        """Over the service's own port, and those of the proxies that lead to it."""
        if fault.name not in self._watches:
            port, proxies = self._dependencies.ports[fault.aim], self._dependencies.proxies
            ports = [proxies.port_of(name) for name in self._served_by(fault)] if proxies else []
            # A service with no port, such as a queue's worker, is never called.
            watch = CallWatch([port, *ports], closes=port) if port else CallWatch([], needed=0)
            self._watches[fault.name] = watch
        return self._watches[fault.name]

    def _served_by(self, fault: KillService) -> list[str]:
        dependencies = self._plan.dependencies
        return [name for name, each in dependencies.items() if each.service == fault.service]

    async def _uncalled(self, fault: KillService) -> Reason | None:
        """A cluster's node sees no call: its own reach the service through the coordinator."""
        names, proxies = self._served_by(fault), self._dependencies.proxies
        doubt = self._watch(fault).doubt(fault.name, fault.service, names)
        is_target = self._plan.endpoint and self._plan.endpoint.service == fault.service
        if not (isinstance(doubt, NoCall) and names and proxies) or is_target:
            return doubt
        carried = [await proxies.bytes_carried(name) for name in names]
        return doubt if any(carried) else DependencyUnused(fault.name, " or ".join(names))

    def _missed(self, fault: ActorFault) -> Reason | None:
        hits = self._fleet.hits[fault.name] if self._fleet else 0
        if hits or any(fault.name in s.met for s in self._seats(fault)):
            return None
        return NeverTookHold(fault.name, fault.aim, isinstance(fault, MemoryPressure))

    def _reserve(self, fault: MemoryPressure) -> None:
        """Out of memory, the system would kill a process of its own choosing, and maybe not ours.

        Faults that start together have taken nothing yet, so the active ones are all counted.
        """
        size_bytes = fault.size * len(self._seats(fault))
        wanted_bytes = size_bytes + sum(self._ballast_bytes.values())
        free_bytes = psutil.virtual_memory().available
        if wanted_bytes > _MAX_OF_FREE_MEMORY * free_bytes:
            raise FaultError(TooLittleMemory(fault.name, wanted_bytes))
        self._ballast_bytes[fault.name] = size_bytes

    def _seats(self, fault: ActorFault) -> list[Seat]:
        chosen = fault.chosen(self._plan.target.actors)
        return [seat for seat in self._fleet.seats if seat.index in chosen] if self._fleet else []

    async def _switch(self, fault: ActorFault, on: bool) -> None:
        if self._fleet:
            await self._fleet.switch(fault.name, on, self._seats(fault))
