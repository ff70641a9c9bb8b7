"""The coordinator's view of one node: its orders and answers, its clock, and whether it lives."""

import asyncio
import itertools
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from stagestorm.cluster import messages as m
from stagestorm.cluster.clock import Clock
from stagestorm.cluster.gate import Streams
from stagestorm.cluster.layout import Part
from stagestorm.errors import SetupError
from stagestorm.record.manifest import Node, Proxy
from stagestorm.record.rows import CallRow, EventRow, ResourceRow, StageRow
from stagestorm.site import Listener
from stagestorm.wire import Observations, frame, messages

Timed = TypeVar("Timed", StageRow, EventRow, CallRow, ResourceRow)

_PING_EVERY_S = 0.5
_PINGS_TO_MEASURE = 20
_SUSPECT_AFTER_S = 1.5
_LONGEST_SILENCE_S = 10.0
_LONGEST_ORDER_S = 60.0
_MOST_CLOCK_DOUBT_S = 0.1
# These have one name in the whole run. Any other log is named for its node.
_NUMBERED = ("actor-", "locust-")


class NodeLost(Exception):
    """The node has died, or cannot be reached."""


class RemoteNode:
    def __init__(self, name: str, part: Part, link: Streams, on_lost: Callable[[], None]) -> None:
        self.name = name
        self.part = part
        self.clock = Clock()
        self.proxy: Proxy = "none"
        self.counted: tuple[str, ...] = ()
        self.lost: str | None = None
        """How it was lost, as a sentence."""
        self._reader, self._writer = link
        self._on_lost = on_lost
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[m.Answer | None]] = {}
        self._listener: Listener | None = None
        self._measured = False
        self._heard_at = time.monotonic()

    @property
    def summary(self) -> Node:
        offset_ms, error_ms = self.clock.offset_s * 1000, self.clock.doubt_s * 1000
        return Node(self.name, tuple(self.part.actors), len(self.part.turns), offset_ms, error_ms)

    async def attend(self) -> None:
        """Hear it, and keep asking whether it is there, until it is lost."""
        async with asyncio.TaskGroup() as tasks:
            pinging = tasks.create_task(self._keep_pinging())
            with suppress(OSError):
                async for message in messages(self._reader, m.Answer | m.Rows):
                    self._hear(message)
            self._lose("died, or its connection was cut")
            pinging.cancel()

    async def ask(
        self, order: m.Order, kind: Any = None, timeout_s: float | None = _LONGEST_ORDER_S
    ) -> Any:
        """Raises NodeLost, or SetupError if it could not be done."""
        answer = None
        if not self.lost:
            number = self._tell(order)
            self._waiting[number] = coming = asyncio.get_running_loop().create_future()
            try:
                answer = await asyncio.wait_for(coming, timeout_s)
            except TimeoutError:
                self._lose(f"did not answer for {timeout_s:g}s")
            finally:
                del self._waiting[number]
        if answer is None:
            raise NodeLost(self.lost)
        if answer.problems:
            raise SetupError(*(replace(p, message=self.said(p.message)) for p in answer.problems))
        return msgspec.msgpack.decode(answer.value, type=kind)

    async def change(self, fault: str, on: bool) -> None:
        """Waiting for a silent node would keep the fault on the others. Raises as `ask` does."""
        asking = asyncio.create_task(self.ask(m.Change(fault, on)))
        try:
            while not (await asyncio.wait([asking], timeout=0.1))[0]:
                if time.monotonic() - self._heard_at > _SUSPECT_AFTER_S:
                    change = "start" if on else "end"
                    raise SetupError(self.said(f"the {change} of {fault} was not confirmed."))
            asking.result()
        finally:
            asking.cancel()

    def said(self, text: str) -> str:
        text = re.sub(r"(?<=See logs/)\S+(?=\.log)", lambda name: self._log_name(name[0]), text)
        return f"On {self.name} ({self.part.machine.host}): {text}"

    async def measure_clock(self) -> None:
        """Raises NodeLost."""
        for _ in range(_PINGS_TO_MEASURE):
            self.clock.measure(*await self._ping())
        self._measured = True

    def listen(self, listener: Listener) -> None:
        self._listener = listener
        self._tell(m.Listen())

    async def stop(self) -> list[str]:
        """Stop its part of the target, and return all that went wrong there."""
        troubles, self.counted = [], ()
        try:
            finished: m.Finished = await self.ask(m.Finish(), m.Finished)
            troubles, self.counted = list(map(self.said, finished.troubles)), finished.counted
        except (NodeLost, SetupError) as error:
            troubles = [str(error)]
        self._listener = None
        if (doubt_s := self.clock.doubt_s) > _MOST_CLOCK_DOUBT_S:
            doubt = f"its clock may be {doubt_s * 1000:.0f} ms off, so faults met other requests"
            troubles.append(self.said(f"{doubt} than the timeline shows."))
        return troubles

    async def fetch_logs(self, log_of: Callable[[str], Path]) -> None:
        with suppress(NodeLost, SetupError, OSError):
            logs: dict[str, str] = await self.ask(m.Logs(), dict[str, str])
            for file, text in logs.items():
                log_of(self._log_name(Path(file).stem)).write_text(text, encoding="utf-8")

    def dismiss(self) -> None:
        """The agent closes its end once it has ended all that it started."""
        with suppress(OSError):
            if not self.lost:
                self._writer.write_eof()

    def _log_name(self, name: str) -> str:
        return name if name.startswith(_NUMBERED) else f"{self.name}-{name}"

    def _tell(self, order: m.Order) -> int:
        number = next(self._numbers)
        if not self.lost:
            with suppress(RuntimeError):  # It has been dismissed.
                self._writer.write(frame((number, order)))
        return number

    def _hear(self, message: m.Answer | m.Rows) -> None:
        self._heard_at = time.monotonic()
        if isinstance(message, m.Answer):
            if (waiting := self._waiting.get(message.number)) and not waiting.done():
                waiting.set_result(message)
        elif listener := self._listener:
            stages, events = self._on_our_clock(message.stages), self._on_our_clock(message.events)
            listener.observations(Observations(stages, events))
            listener.calls(self._on_our_clock(message.calls))
            listener.resources(self._on_our_clock(message.resources))

    def _on_our_clock(self, rows: Sequence[Timed]) -> list[Timed]:
        return [row._replace(at_s=row.at_s - self.clock.offset_s) for row in rows]

    async def _ping(self) -> tuple[float, float, float]:
        asked_at = time.monotonic()
        return asked_at, await self.ask(m.Ping(), float, _LONGEST_SILENCE_S), time.monotonic()

    async def _keep_pinging(self) -> None:
        with suppress(NodeLost):
            while True:
                trip = await self._ping()
                if self._measured:
                    self.clock.verify(*trip)
                await asyncio.sleep(_PING_EVERY_S)

    def _lose(self, how: str) -> None:
        if not self.lost:
            self.lost = f"{self.name} ({self.part.machine.host}) {how}."
            self._writer.transport.abort()
            for waiting in self._waiting.values():
                if not waiting.done():
                    waiting.set_result(None)
            self._on_lost()
