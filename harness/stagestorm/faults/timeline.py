"""Injects and lifts a plan's faults on time, and records when each really happened."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from stagestorm.faults.injector import FaultError, Injector
from stagestorm.plan.fault import Fault
from stagestorm.record.events import FAULT_ENDED, FAULT_STARTED
from stagestorm.record.problems import Reason
from stagestorm.record.rows import EventRow


class Timeline:
    def __init__(
        self,
        faults: Sequence[Fault],
        injector: Injector,
        record: Callable[[list[EventRow]], None],
    ) -> None:
        self.problems: list[Reason] = []
        self._faults = faults
        self._injector = injector
        self._record = record

    async def run(
        self, origin_at: float, stop: asyncio.Event, may_begin: Callable[[], Awaitable[bool]]
    ) -> None:
        """Returns when the last fault is over. `stop` lifts those active and skips the rest.

        `may_begin` is awaited before any fault is injected, and can cancel them all.
        """
        if self._faults and await may_begin():
            async with asyncio.TaskGroup() as tasks:
                for fault in self._faults:
                    tasks.create_task(self._play(fault, origin_at, stop))

    async def check_effect(self) -> None:
        """Call it once the target has stopped, as a proxy counts a connection when it ends."""
        for fault in self._faults:
            try:
                self._note(*await self._injector.check_effect(fault))
            except FaultError as error:
                self._note(error.reason)

    async def _play(self, fault: Fault, origin_at: float, stop: asyncio.Event) -> None:
        for start_s, end_s in fault.spans:
            await sleep_until(origin_at + start_s, stop)
            if stop.is_set():
                return
            await self._change(self._injector.inject, fault, FAULT_STARTED)
            await sleep_until(origin_at + end_s, stop)
            await self._change(self._injector.lift, fault, FAULT_ENDED)

    async def _change(
        self, change: Callable[[Fault], Awaitable[None]], fault: Fault, event: str
    ) -> None:
        try:
            await change(fault)
        except FaultError as error:
            self._note(error.reason)
        else:
            self._record([EventRow(time.monotonic(), event, fault.name, fault.type)])

    def _note(self, *reasons: Reason) -> None:
        self.problems[:] = dict.fromkeys([*self.problems, *reasons])


async def sleep_until(moment_at: float, stop: asyncio.Event) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(stop.wait(), max(0.0, moment_at - time.monotonic()))
