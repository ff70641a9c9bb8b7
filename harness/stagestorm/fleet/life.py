"""One actor process that has built the target: its words heard, and its switches confirmed."""

import asyncio
import time
from collections.abc import Callable

from stagestorm.faults.injector import FaultError
from stagestorm.fleet.process_tree import ProcessTree
from stagestorm.processes.peers import Peer
from stagestorm.processes.wire import REPORT_EVERY_S, Observations, Switch
from stagestorm.record.fault_problems import SwitchUnconfirmed

ECHO_TIMEOUT_S = 10.0


class Life:
    def __init__(self, peer: Peer) -> None:
        self.peer = peer
        self.tree = ProcessTree(peer.pid)
        self.ended_on_purpose = False
        self._paused = self._over = False
        self._switched = self._echoed = 0
        self._changed = asyncio.Event()
        self._lag_s, self._heard_at = 0.0, time.monotonic()

    @property
    def held_by_us(self) -> bool:
        return self._paused or self.ended_on_purpose

    def take_loop_lag_s(self) -> float:
        """The worst since it was last asked. A held loop says nothing, so silence counts too."""
        lag_s, self._lag_s = self._lag_s, 0.0
        return max(lag_s, time.monotonic() - self._heard_at - 2 * REPORT_EVERY_S)

    async def hear(self, on_observations: Callable[[Observations], None]) -> None:
        """Returns at its end."""
        try:
            while isinstance(message := await self.peer.link.receive(), Observations | Switch):
                if isinstance(message, Switch):
                    self._echoed += 1
                    self._changed.set()
                else:
                    self._lag_s = max(self._lag_s, message.loop_lag_s)
                    self._heard_at = time.monotonic()
                    on_observations(message)
        finally:
            self._over = True
            self._changed.set()

    async def switch(self, fault: str, on: bool) -> None:
        """A paused actor is not waited for: it finds the message when it wakes."""
        self.peer.link.send(Switch(fault, on))
        self._switched = mine = self._switched + 1
        try:
            async with asyncio.timeout(ECHO_TIMEOUT_S):
                while self._echoed < mine and not (self._paused or self._over):
                    self._changed.clear()
                    await self._changed.wait()
        except TimeoutError:
            raise FaultError(SwitchUnconfirmed(fault, on, self.peer.name, ECHO_TIMEOUT_S)) from None

    def pause(self) -> bool:
        """Whether it was alive to be paused."""
        self._paused = self._paused or self.tree.pause()
        self._changed.set()
        return self._paused

    def resume(self) -> None:
        self.tree.resume()
        self._paused = False

    def kill(self) -> bool:
        """Whether it was alive to be killed. If not, its death is still to be explained."""
        killed = not (self._over or self.ended_on_purpose) and self.tree.kill()
        self.ended_on_purpose |= killed
        return killed
