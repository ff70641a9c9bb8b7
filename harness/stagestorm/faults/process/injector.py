"""Injects process faults on one node, and gives them its actors and services to act on."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence

import psutil

from stagestorm.errors import SetupError
from stagestorm.faults.call_watch import CallWatch
from stagestorm.faults.injector import Actors, FaultError, Slot
from stagestorm.faults.process import ActorFault, KillService, ProcessFault
from stagestorm.faults.tcp.proxies import TcpProxies
from stagestorm.plan.model import Plan
from stagestorm.processes.restart import RestartTracker
from stagestorm.processes.supervisor import Child
from stagestorm.record.events import SERVICE_KILLED, SERVICE_RESTARTED
from stagestorm.record.fault_problems import (
    AlreadyDead,
    DependencyUnused,
    NoCall,
    SurvivedKill,
    TooLittleMemory,
)
from stagestorm.record.problems import Opaque, Reason
from stagestorm.record.rows import EventRow

_MAX_OF_FREE_MEMORY = 0.8
# A command such as `docker run` is only a client, and its server outlives it.
_DYING_S = 0.3


class Processes:
    def __init__(
        self,
        plan: Plan,
        actors: Actors | None,
        services: Sequence[Child],
        ports: Mapping[str, int | None],
        proxies: TcpProxies | None,
        record: Callable[[list[EventRow]], None],
    ) -> None:
        """`services` run on this node. `ports` are those of all the plan's services."""
        self._plan = plan
        self._actors = actors
        self._ports = ports
        self._proxies = proxies
        self._outages = {service.name: Outage(service, record) for service in services}
        self._watches: dict[str, CallWatch] = {}
        self._injected: set[str] = set()
        self._reserved_bytes: dict[str, float] = {}

    @property
    def problems(self) -> list[Reason]:
        return [each for outage in self._outages.values() for each in outage.restart.problems]

    def stop(self) -> None:
        for outage in self._outages.values():
            outage.stop_watching()
        for watch in self._watches.values():
            watch.stop()

    async def inject(self, fault: ProcessFault) -> None:
        await fault.inject(self)
        self._injected.add(fault.name)

    async def lift(self, fault: ProcessFault) -> None:
        self._reserved_bytes.pop(fault.name, None)
        await fault.lift(self)

    async def check_effect(self, fault: ProcessFault) -> list[Reason]:
        reason = await fault.check_effect(self) if fault.name in self._injected else None
        return [reason] if reason else []

    def slots(self, fault: ActorFault) -> list[Slot]:
        """Those on this node that the fault is aimed at."""
        slots = self._actors.slots if self._actors else ()
        return [slot for slot in slots if fault.actor in ("all", slot.index)]

    async def switch(self, fault: ActorFault, on: bool) -> None:
        if self._actors:
            await self._actors.switch(fault.name, on, self.slots(fault))

    def took_hold(self, fault: ActorFault) -> bool:
        hits = self._actors.hits.get(fault.name) if self._actors else 0
        return bool(hits) or any(fault.name in slot.met for slot in self.slots(fault))

    def reserve_memory(self, fault: ActorFault, size_bytes: float) -> None:
        """Raises FaultError if the machine could run out, and kill a process that is not ours.

        Faults that start together have taken nothing yet, so all the active ones are counted.
        """
        wanted_bytes = size_bytes + sum(self._reserved_bytes.values())
        if wanted_bytes > _MAX_OF_FREE_MEMORY * psutil.virtual_memory().available:
            raise FaultError(TooLittleMemory(fault.name, wanted_bytes))
        self._reserved_bytes[fault.name] = size_bytes

    async def kill_service(self, fault: KillService) -> None:
        if outage := self._outages.get(fault.aim):
            # Our own probes of a service that is still restarting must not count as calls.
            outage.stop_watching()
            await asyncio.sleep(0)
            with self._watch(fault).injecting(own_refusals=1):
                await outage.begin(fault.name)

    async def restart_service(self, fault: KillService) -> None:
        if outage := self._outages.get(fault.aim):
            with self._watch(fault).lifting():
                await outage.end(fault.name)

    async def check_service_calls(self, fault: KillService) -> Reason | None:
        """Only the coordinator sees calls, since a cluster's nodes reach a service through it."""
        names, proxies = self._served_by(fault), self._proxies
        reason = self._watch(fault).check_effect(fault.name, fault.service, names)
        is_target = self._plan.endpoint and self._plan.endpoint.service == fault.service
        if not (isinstance(reason, NoCall) and names and proxies) or is_target:
            return reason
        carried = [await proxies.bytes_carried(name) for name in names]
        return reason if any(carried) else DependencyUnused(fault.name, " or ".join(names))

    def _watch(self, fault: KillService) -> CallWatch:
        """Watches the service's own port, and those of the proxies that lead to it."""
        if fault.name not in self._watches:
            port, proxies = self._ports[fault.aim], self._proxies
            ports = [proxies.port_of(name) for name in self._served_by(fault)] if proxies else []
            # A service with no port, such as a queue's worker, is never called.
            watch = CallWatch([port, *ports], closes=port) if port else CallWatch([], needed=0)
            self._watches[fault.name] = watch
        return self._watches[fault.name]

    def _served_by(self, fault: KillService) -> list[str]:
        dependencies = self._plan.dependencies
        return [name for name, each in dependencies.items() if each.service == fault.service]


class Outage:
    """Keeps a service down while any fault holds it, and starts it when the last one ends."""

    def __init__(self, service: Child, record: Callable[[list[EventRow]], None]) -> None:
        self.restart = RestartTracker(service.name, service.log)
        self.restart.usual_s = service.ready_after_s
        self._service = service
        self._record = record
        self._faults: set[str] = set()
        self._lock = asyncio.Lock()
        self._watch: asyncio.Task[None] | None = None

    async def begin(self, fault: str) -> None:
        async with self._lock:
            if not self._faults:
                # A restart would hide a death that no fault caused.
                if not self._service.running:
                    raise FaultError(AlreadyDead(fault, self._service.name))
                self.stop_watching()
                await self._service.kill()
                self._event(SERVICE_KILLED, fault)
            is_first = not self._faults
            self._faults.add(fault)
            if is_first and await self._service.stays_ready(_DYING_S):
                raise FaultError(SurvivedKill(fault, self._service.name))

    async def end(self, fault: str) -> None:
        """Does not wait until the service is ready, since that time is part of the recovery."""
        async with self._lock:
            was_last = self._faults == {fault}
            self._faults.discard(fault)
            if was_last:
                try:
                    self._service.start()
                except SetupError as error:
                    raise FaultError(Opaque(str(error))) from None
                self.restart.begin()
                self._watch = asyncio.create_task(self._until_ready())

    def stop_watching(self) -> None:
        if self._watch:
            self._watch.cancel()

    async def _until_ready(self) -> None:
        try:
            await self._service.until_ready_again()
        except SetupError as error:
            self.restart.fail(error)
        else:
            self.restart.succeed()
            self._event(SERVICE_RESTARTED)

    def _event(self, kind: str, value: str | None = None) -> None:
        self._record([EventRow(time.monotonic(), kind, self._service.name, value)])
