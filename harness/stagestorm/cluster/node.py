"""The coordinator's view of one node: its orders and answers, its clock, and whether it lives."""

import asyncio
import itertools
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
from stagestorm.engine.node import Listener
from stagestorm.errors import SetupError
from stagestorm.faults.injector import FaultError
from stagestorm.processes.wire import Observations, frame, messages
from stagestorm.record.fault_problems import NodeUnconfirmed
from stagestorm.record.manifest import Node, TcpProxyKind
from stagestorm.record.outbound import Contact, ProbeResult
from stagestorm.record.problems import ClockOff, NodeDown, Opaque, Reason
from stagestorm.record.rows import CallRow, EventRow, ResourceRow, StageRow

Timed = TypeVar("Timed", StageRow, EventRow, CallRow, ResourceRow)

_PING_EVERY_S = 0.5
_PINGS_TO_MEASURE = 20
_SUSPECT_AFTER_S = 1.5
_MAX_SILENCE_S = 10.0
_MAX_ORDER_S = 60.0
_MAX_CLOCK_DOUBT_S = 0.1
# These have one name in the whole run. Any other log is named for its node.
_NUMBERED = ("actor-", "locust-")


class NodeLost(Exception):
    """The node has died, or cannot be reached."""


class RemoteNode:
    def __init__(
        self,
        name: str,
        part: Part,
        link: Streams,
        on_lost: Callable[[], None],
        on_contact: Callable[[Contact], None],
    ) -> None:
        self.name = name
        self.part = part
        self.clock = Clock()
        self.proxy: TcpProxyKind = "none"
        self.counted: tuple[str, ...] = ()
        self.called: set[str] = set()
        self.learned: Sequence[str] = ()
        """The secrets that its processes came to know."""
        self.lost: NodeDown | None = None
        self._reader, self._writer = link
        self._on_lost = on_lost
        self._on_contact = on_contact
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
                async for message in messages(self._reader, m.Answer | m.Rows | m.Contacted):
                    self._hear(message)
            self._lose()
            pinging.cancel()

    async def ask(
        self, order: m.Order, kind: Any = None, timeout_s: float | None = _MAX_ORDER_S
    ) -> Any:
        """Raises NodeLost or, if it could not be done, SetupError or FaultError."""
        answer = None
        if not self.lost:
            number = self._tell(order)
            self._waiting[number] = coming = asyncio.get_running_loop().create_future()
            try:
                answer = await asyncio.wait_for(coming, timeout_s)
            except TimeoutError:
                self._lose(silent_s=timeout_s)
            finally:
                del self._waiting[number]
        if answer is None:
            raise NodeLost(self.lost)
        if answer.failure:
            raise FaultError(self._located(answer.failure))
        if answer.problems:
            raise SetupError(*(replace(p, message=self.said(p.message)) for p in answer.problems))
        return msgspec.msgpack.decode(answer.value, type=kind)

    async def change(self, fault: str, on: bool) -> None:
        """Waiting for a silent node would keep the fault on the others. Raises as `ask` does."""
        asking = asyncio.create_task(self.ask(m.Change(fault, on)))
        try:
            while not (await asyncio.wait([asking], timeout=0.1))[0]:
                if time.monotonic() - self._heard_at > _SUSPECT_AFTER_S:
                    raise FaultError(self._located(NodeUnconfirmed(fault, on)))
            asking.result()
        finally:
            asking.cancel()

    def said(self, text: str) -> str:
        return f"On {self._label}: {text}"

    async def measure_clock(self) -> None:
        """Raises NodeLost."""
        for _ in range(_PINGS_TO_MEASURE):
            self.clock.measure(*await self._ping())
        self._measured = True

    async def send_probe(self, number: int, case: int) -> ProbeResult:
        """Raises SetupError."""
        try:
            probed: m.Probed = await self.ask(m.SendProbe(number, case), m.Probed, None)
        except NodeLost as error:
            raise SetupError(str(error)) from None
        self.called |= probed.called
        return probed.probe

    def listen(self, listener: Listener) -> None:
        self._listener = listener
        self._tell(m.Listen())

    async def stop(self) -> list[Reason]:
        """Stop its part of the target, and return all that went wrong there."""
        problems: list[Reason] = []
        self.counted = ()
        try:
            finished: m.Finished = await self.ask(m.Finish(), m.Finished)
            problems, self.counted = list(map(self._located, finished.problems)), finished.counted
            self.learned = finished.learned
        except (NodeLost, SetupError) as error:
            problems = [self.lost or Opaque(str(error))]
        self._listener = None
        if (doubt_s := self.clock.doubt_s) > _MAX_CLOCK_DOUBT_S:
            problems.append(self._located(ClockOff(doubt_s * 1000)))
        return problems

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

    @property
    def _label(self) -> str:
        return f"{self.name} ({self.part.machine.host})"

    def _located(self, reason: Reason) -> Reason:
        log = reason.log and self._log_name(reason.log)
        return msgspec.structs.replace(reason, node=self._label, log=log)

    def _log_name(self, name: str) -> str:
        return name if name.startswith(_NUMBERED) else f"{self.name}-{name}"

    def _tell(self, order: m.Order) -> int:
        number = next(self._numbers)
        if not self.lost:
            with suppress(RuntimeError):  # It has been dismissed.
                self._writer.write(frame((number, order)))
        return number

    def _hear(self, message: m.Answer | m.Rows | m.Contacted) -> None:
        self._heard_at = time.monotonic()
        if isinstance(message, m.Answer):
            if (waiting := self._waiting.get(message.number)) and not waiting.done():
                waiting.set_result(message)
        elif isinstance(message, m.Contacted):
            self._on_contact(msgspec.structs.replace(message.contact, node=self._label))
        elif listener := self._listener:
            self.called.update(call.dependency for call in message.calls)
            stages, events = self._on_our_clock(message.stages), self._on_our_clock(message.events)
            listener.observations(Observations(stages, events))
            listener.calls(self._on_our_clock(message.calls))
            listener.resources(self._on_our_clock(message.resources))

    def _on_our_clock(self, rows: Sequence[Timed]) -> list[Timed]:
        return [row._replace(at_s=row.at_s - self.clock.offset_s) for row in rows]

    async def _ping(self) -> tuple[float, float, float]:
        asked_at = time.monotonic()
        return asked_at, await self.ask(m.Ping(), float, _MAX_SILENCE_S), time.monotonic()

    async def _keep_pinging(self) -> None:
        with suppress(NodeLost):
            while True:
                trip = await self._ping()
                if self._measured:
                    self.clock.verify(*trip)
                await asyncio.sleep(_PING_EVERY_S)

    def _lose(self, silent_s: float | None = None) -> None:
        if not self.lost:
            self.lost = NodeDown(self._label, silent_s)
            self._writer.transport.abort()
            for waiting in self._waiting.values():
                if not waiting.done():
                    waiting.set_result(None)
            self._on_lost()
