"""One of the fleet's places, kept filled: its actor is heard while it lives, and then replaced."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress

from stagestorm.errors import SetupError
from stagestorm.faults.injector import FaultError
from stagestorm.fleet.life import Life
from stagestorm.fleet.placement import Placement
from stagestorm.processes.peers import Peer
from stagestorm.processes.restart import RestartTracker
from stagestorm.processes.wire import Observations, Stop
from stagestorm.record.events import (
    ACTOR_DIED,
    ACTOR_KILLED,
    ACTOR_OUT_OF_MEMORY,
    ACTOR_REPLACED,
    ACTOR_START_FAILED,
)
from stagestorm.record.problems import ProcessDied, Reason
from stagestorm.record.rows import EventRow
from stagestorm.units import format_bytes

MAX_UNPLANNED_DEATHS = 3
_RETRY_S = (0.5, 1.0, 2.0, 4.0)
_WEIGH_EVERY_S = 0.1


class Seat:
    def __init__(self, index: int, first: Peer, placement: Placement) -> None:
        self.index = index
        self.name = first.name
        self.life: Life | None = None
        """The latest actor to have built the target, until it dies."""
        self.serving = False
        self.met: set[str] = set()
        """The faults that found an actor here to act on."""
        self.comeback = RestartTracker(first.name, first.log)
        self._first = first
        self._placement = placement
        self._report: Callable[[Observations], None] = lambda _: None
        self._switches: set[str] = set()
        self._pauses: set[str] = set()
        self._kills: set[str] = set()
        self._may_live = asyncio.Event()
        self._may_live.set()
        self._unplanned_deaths = 0
        self._stopping = False

    @property
    def problems(self) -> list[Reason]:
        died = ProcessDied(self.name, log=self._first.log.name)
        return [*([died] if self._unplanned_deaths else []), *self.comeback.problems]

    def keep(
        self, report: Callable[[Observations], None], limit_bytes: float | None
    ) -> asyncio.Task[None]:
        self._report = report
        self.life, self.serving = Life(self._first), True
        return asyncio.create_task(self._keep(self.life, limit_bytes))

    async def switch(self, fault: str, on: bool) -> None:
        (self._switches.add if on else self._switches.discard)(fault)
        if self.life:
            await self.life.switch(fault, on)

    def kill(self, fault: str) -> None:
        self._kills.add(fault)
        self._may_live.clear()
        if self.life and self.life.kill():
            self.serving = False
            self.met.add(fault)
            self._event(ACTOR_KILLED, fault)

    def pause(self, fault: str) -> None:
        self._pauses.add(fault)
        if self.life and self.serving and self.life.pause():
            self.met.add(fault)

    def release(self, fault: str) -> None:
        """End a kill or a pause. Another that overlaps it still holds."""
        self._kills.discard(fault)
        self._pauses.discard(fault)
        if not self._kills:
            self._may_live.set()
        if self.life and not self._pauses:
            self.life.resume()

    def stop(self) -> bool:
        """Whether there is an actor whose last words are worth waiting for."""
        self._stopping = True
        if self.life and self.serving:
            self.life.resume()
            self.life.peer.link.send(Stop())
        return self.serving

    async def _keep(self, life: Life, limit_bytes: float | None) -> None:
        await self._live(life, self._weigh(life, limit_bytes))
        while not self._stopping and self._unplanned_deaths <= MAX_UNPLANNED_DEATHS:
            try:
                # Ray starts the process during the kill, as that time is not the target's.
                async with self._placement.new_actor(self._first) as peer:
                    await self._may_live.wait()
                    self.comeback.begin()
                    await self._placement.build(self.index, peer)
                    self.comeback.succeed()
                    life = Life(peer)
                    await self._live(life, self._admit(life, limit_bytes))
            except SetupError as error:
                self.comeback.fail(error)
                self._event(ACTOR_START_FAILED)
                await asyncio.sleep(_RETRY_S[min(self.comeback.failures, len(_RETRY_S)) - 1])

    async def _live(self, life: Life, meanwhile: Coroutine[None, None, None]) -> None:
        self.life = life
        async with asyncio.TaskGroup() as tasks:
            beside = tasks.create_task(meanwhile)
            await life.hear(self._report)
            beside.cancel()
        self.life, self.serving = None, False
        if self._stopping:
            return
        life.tree.kill()
        if not life.ended_on_purpose:
            self._unplanned_deaths += 1
            self._event(ACTOR_DIED)

    async def _admit(self, life: Life, limit_bytes: float | None) -> None:
        """Requests reach a replacement only once it has the faults that the others have."""
        for fault in list(self._switches):
            if fault in self._switches:
                # The message stays first in its queue, however late it is read.
                with suppress(FaultError):
                    await life.switch(fault, True)
        await self._may_live.wait()
        if life.ended_on_purpose:
            return
        self._placement.admit(self._first, life.peer)
        self.serving = True
        self._event(ACTOR_REPLACED)
        for fault in self._pauses:
            self.pause(fault)
        await self._weigh(life, limit_bytes)

    async def _weigh(self, life: Life, limit_bytes: float | None) -> None:
        while limit_bytes:
            await asyncio.sleep(_WEIGH_EVERY_S)
            held_bytes = await asyncio.to_thread(life.tree.resident_above, limit_bytes)
            if held_bytes and not self._stopping and life.kill():
                self.serving = False
                # Pressure that ends an actor has had its effect, but no time to report it.
                self.met |= self._switches
                self._event(ACTOR_OUT_OF_MEMORY, format_bytes(held_bytes))

    def _event(self, kind: str, value: str | None = None) -> None:
        row = EventRow(time.monotonic(), kind, self.name, value, self.index)
        self._report(Observations([], [row]))
