"""Injects the faults that are done to a run's actors and services, if they are on this machine."""

from collections.abc import Callable, Sequence

import psutil

from stagestorm.dependencies import Dependencies
from stagestorm.faults.injector import FaultError
from stagestorm.fleet.fleet import Fleet
from stagestorm.fleet.outage import Outage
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
from stagestorm.record.problems import DependencyUnused, NeverTookHold, Reason, TooLittleMemory
from stagestorm.record.rows import EventRow

_MOST_OF_FREE_MEMORY = 0.8


class ProcessFaults:
    def __init__(self, plan: Plan, fleet: Fleet | None, dependencies: Dependencies) -> None:
        self._plan = plan
        self._fleet = fleet
        self._dependencies = dependencies
        self._outages: dict[str, Outage] = {}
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

    async def inject(self, fault: ProcessFault) -> None:
        if isinstance(fault, KillService):
            if outage := self._outages.get(fault.aim):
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
                await outage.end(fault.name)
        elif isinstance(fault, KillActor | PauseActor):
            for seat in self._seats(fault):
                seat.release(fault.name)
        else:
            self._ballast_bytes.pop(fault.name, None)
            await self._switch(fault, on=False)

    async def doubts(self, faults: Sequence[ProcessFault]) -> list[Reason]:
        found = [
            await self._unused(fault) if isinstance(fault, KillService) else self._missed(fault)
            for fault in faults
            if fault.name in self._injected
        ]
        return list(filter(None, found))

    async def _unused(self, fault: KillService) -> Reason | None:
        """Only a service that is reached through a proxy can be known to have been ignored."""
        plan, proxies = self._plan, self._dependencies.proxies
        names = [name for name, each in plan.dependencies.items() if each.service == fault.service]
        if not (names and proxies) or (plan.endpoint and plan.endpoint.service == fault.service):
            return None
        for name in names:
            if await proxies.bytes_carried(name):
                return None
        return DependencyUnused(fault.name, " or ".join(names))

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
        if wanted_bytes > _MOST_OF_FREE_MEMORY * free_bytes:
            raise FaultError(TooLittleMemory(fault.name, wanted_bytes))
        self._ballast_bytes[fault.name] = size_bytes

    def _seats(self, fault: ActorFault) -> list[Seat]:
        chosen = fault.chosen(self._plan.target.actors)
        return [seat for seat in self._fleet.seats if seat.index in chosen] if self._fleet else []

    async def _switch(self, fault: ActorFault, on: bool) -> None:
        if self._fleet:
            await self._fleet.switch(fault.name, on, self._seats(fault))
