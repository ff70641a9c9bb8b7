"""A service that faults kill, and that is started again when the last of them ends."""

import asyncio
import time
from collections.abc import Callable

from stagestorm.errors import SetupError
from stagestorm.faults.injector import FaultError
from stagestorm.processes.restart import RestartTracker
from stagestorm.processes.supervisor import Child
from stagestorm.record.events import SERVICE_KILLED, SERVICE_RESTARTED
from stagestorm.record.fault_problems import AlreadyDead, SurvivedKill
from stagestorm.record.problems import Opaque
from stagestorm.record.rows import EventRow

# A command such as `docker run` is only a client, and its server outlives it.
_DYING_S = 0.3


class Outage:
    def __init__(self, service: Child, record: Callable[[list[EventRow]], None]) -> None:
        self.comeback = RestartTracker(service.name, service.log)
        self.comeback.usual_s = service.ready_after_s
        self._service = service
        self._record = record
        self._faults: set[str] = set()
        self._turn = asyncio.Lock()
        self._watch: asyncio.Task[None] | None = None

    async def begin(self, fault: str) -> None:
        async with self._turn:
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
        """Returns once it is started, not ready: the time that takes is part of the recovery."""
        async with self._turn:
            was_last = self._faults == {fault}
            self._faults.discard(fault)
            if was_last:
                try:
                    self._service.start()
                except SetupError as error:
                    raise FaultError(Opaque(str(error))) from None
                self.comeback.begin()
                self._watch = asyncio.create_task(self._until_ready())

    def stop_watching(self) -> None:
        if self._watch:
            self._watch.cancel()

    async def _until_ready(self) -> None:
        try:
            await self._service.until_ready_again()
        except SetupError as error:
            self.comeback.fail(error)
        else:
            self.comeback.succeed()
            self._event(SERVICE_RESTARTED)

    def _event(self, kind: str, value: str | None = None) -> None:
        self._record([EventRow(time.monotonic(), kind, self._service.name, value)])
