"""Faults on the processes that a run started: its actors and the plan's services."""

import asyncio
import ctypes
import mmap
import os
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from msgspec.structs import replace
from pydantic import AfterValidator, BeforeValidator

from stagestorm.errors import Problem, suggest
from stagestorm.faults.injector import Switchable
from stagestorm.plan.fault import Fault, Share
from stagestorm.plan.fields import MemoryBytes, Name
from stagestorm.record.fault_problems import NeverTookHold
from stagestorm.record.manifest import Window
from stagestorm.record.problems import Reason
from stagestorm.units import count_of

if TYPE_CHECKING:
    from stagestorm.faults.process.injector import Processes
    from stagestorm.plan.model import Plan

_CHUNK_BYTES = 2**20
_CYCLE_S = 0.01
_MAX_BURN_S = 0.04
_MAX_CPU = 0.95
# A burner stops by itself this long after its planned end, in case nothing switches it off.
_OVERTIME_S = 1.0


def _actor_or_all(value: object) -> object:
    if isinstance(value, str) and value.isdecimal():
        return int(value)
    if value != "all" and (type(value) is not int or value < 0):
        raise ValueError(f"{value!r} is not an actor. Write its number, counting from 0, or all.")
    return value


def _leaves_some_time(share: float) -> float:
    if not 0 < share <= _MAX_CPU:
        raise ValueError("must be more than 0% and at most 95%. To take it all, use pause_actor.")
    return share


class ProcessFault(Fault):
    """Its methods run on each node, and act on those of the processes that are there."""

    family = "process"

    async def inject(self, processes: "Processes") -> None:
        """Raises FaultError."""
        raise NotImplementedError

    async def lift(self, processes: "Processes") -> None:
        """Raises FaultError. It is called even if `inject` failed."""
        raise NotImplementedError

    async def check_effect(self, processes: "Processes") -> Reason | None:
        """Once the target has stopped: why the fault tested nothing, if so."""
        raise NotImplementedError


class ActorFault(ProcessFault):
    takes_memory: ClassVar[bool] = False

    actor: Annotated[int | Literal["all"], BeforeValidator(_actor_or_all)] = 0

    @property
    def aim(self) -> str:
        return "every actor" if self.actor == "all" else f"actor-{self.actor}"

    def problems(self, plan: "Plan") -> Iterator[Problem]:
        if reason := plan.target.kind.no_actors_reason:
            message = f"{reason} To end a server that the plan starts, use kill_service."
            yield Problem(message, ("type",))
        elif self.actor != "all" and self.actor >= plan.target.actors:
            has = count_of(plan.target.actors, "actor")
            message = f"there is no actor {self.actor}. The target has {has}, counted from 0."
            yield Problem(message, ("actor",))

    def window(self) -> Window:
        actor = None if self.actor == "all" else self.actor
        return replace(super().window(), actor=actor, takes_memory=self.takes_memory)

    async def lift(self, processes: "Processes") -> None:
        for slot in processes.slots(self):
            slot.release(self.name)

    async def check_effect(self, processes: "Processes") -> Reason | None:
        if processes.took_hold(self):
            return None
        return NeverTookHold(self.name, self.aim, self.takes_memory)


class PressureFault(ActorFault):
    """Acts from inside an actor. Override `switchable`."""

    def switchable(self) -> Switchable:
        """Called once in each actor, before the load."""
        raise NotImplementedError

    async def inject(self, processes: "Processes") -> None:
        await processes.switch(self, on=True)

    async def lift(self, processes: "Processes") -> None:
        await processes.switch(self, on=False)


class KillActor(ActorFault):
    """Kills an actor. When this ends, a new one builds the target and takes its place."""

    default_duration = "1s"
    kills = "actor"

    type: Literal["kill_actor"]

    async def inject(self, processes: "Processes") -> None:
        for slot in processes.slots(self):
            slot.kill(self.name)


class PauseActor(ActorFault):
    """Freezes an actor. It is still sent its share of the requests."""

    type: Literal["pause_actor"]

    async def inject(self, processes: "Processes") -> None:
        for slot in processes.slots(self):
            slot.pause(self.name)


class MemoryPressure(PressureFault):
    """Holds `size` of resident memory in an actor."""

    takes_memory = True

    type: Literal["memory_pressure"]
    size: MemoryBytes

    def switchable(self) -> Switchable:
        return Ballast(int(self.size))

    async def inject(self, processes: "Processes") -> None:
        processes.reserve_memory(self, self.size * len(processes.slots(self)))
        await super().inject(processes)


class CpuPressure(PressureFault):
    """Burns `share` of the time of an actor's event loop."""

    type: Literal["cpu_pressure"]
    share: Annotated[Share, AfterValidator(_leaves_some_time)] = 0.5

    def switchable(self) -> Switchable:
        return Burner(self.share, self.duration_s + _OVERTIME_S)


class KillService(ProcessFault):
    """Kills one of the plan's services. When this ends, it is started again."""

    default_duration = "1s"
    kills = "service"

    type: Literal["kill_service"]
    service: Name

    @property
    def aim(self) -> str:
        return f"service-{self.service}"

    def problems(self, plan: "Plan") -> Iterator[Problem]:
        if (name := self.service) not in plan.services:
            yield Problem(f"unknown service '{name}'. {suggest(name, plan.services)}", ("service",))

    async def inject(self, processes: "Processes") -> None:
        await processes.kill_service(self)

    async def lift(self, processes: "Processes") -> None:
        await processes.restart_service(self)

    async def check_effect(self, processes: "Processes") -> Reason | None:
        return await processes.check_service_calls(self)


class Ballast:
    """Holds memory. A thread fills it without the GIL, so that the target is not slowed."""

    def __init__(self, size_bytes: int) -> None:
        self.hits = 0
        self._size_bytes = size_bytes
        self._released = threading.Event()

    def start(self) -> None:
        self._released = threading.Event()
        threading.Thread(target=self._hold, args=[self._released], daemon=True).start()

    def stop(self) -> None:
        self._released.set()

    def _hold(self, released: threading.Event) -> None:
        # A page is resident only once it is written, and macOS would compress a page of zeros.
        noise = os.urandom(_CHUNK_BYTES)
        with mmap.mmap(-1, self._size_bytes, mmap.MAP_PRIVATE) as memory:
            address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
            for offset in range(0, self._size_bytes, _CHUNK_BYTES):
                if released.is_set():
                    return
                ctypes.memmove(address + offset, noise, min(len(noise), len(memory) - offset))
            self.hits += 1
            released.wait()


class Burner:
    """Spins on the event loop itself, in short turns.

    Spinning in other processes would do nothing on a machine with cores to spare, and on a small
    one would starve the load generator as much as the target.
    """

    def __init__(self, share: float, longest_s: float) -> None:
        self.hits = 0
        self._share = share
        self._longest_s = longest_s
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        self.hits += 1
        self._rest(time.monotonic() + self._longest_s)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _rest(self, last_at: float) -> None:
        rest_s = max(0.001, _CYCLE_S * (1 - self._share))
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(rest_s, self._burn, time.monotonic(), last_at)

    def _burn(self, rested_from: float, last_at: float) -> None:
        if (now := time.monotonic()) < last_at:
            # A busy loop comes back late, so the turn is in proportion to the rest that it had.
            owed_s = (now - rested_from) * self._share / (1 - self._share)
            until_at = now + min(owed_s, _MAX_BURN_S)
            while time.monotonic() < until_at:
                pass
            self._rest(last_at)
