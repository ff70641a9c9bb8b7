"""Finds out whether anything called some loopback ports while a fault was active.

A proxy cannot tell: it counts a connection only when that ends, and never one that it refused. The
clients' own sockets can. A call is an attempt to connect, or data on a connection that was open.
"""

import asyncio
import math
import socket
import time
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from stagestorm.hosts import LOOPBACK
from stagestorm.processes.sock_diag import Closings, Socket, SocketTraffic, sockets_to
from stagestorm.record.fault_problems import CallsUnseen, NoCall
from stagestorm.record.problems import Reason

# A connection that carried data this shortly before an interval may be in the middle of a reply.
_MID_REPLY_S = 0.25
# A pool that was idle this long, and connects this soon after a fault starts, is only refilling.
_IDLE_S, _REFILL_S = 1.0, 0.1
# Linux steps by 16 at most. This allows for a few more connections in between.
_MAX_PORT_STEP = 48
# Shared, as the watches of two faults on one port see each other's probes.
_probe_ports: deque[int] = deque(maxlen=64)


class CallWatch:
    """Wrap each injection of one fault in `injecting`, and each lifting in `lifting`."""

    def __init__(
        self,
        ports: Collection[int],
        *,
        closes: int | None = None,
        replies: bool = True,
        needed: int = 1,
    ) -> None:
        """It stops once `needed` connections have had a call, summed over all intervals.

        `closes` is the port that the fault closes. `replies` is true if the fault acts on replies.
        """
        self._ports, self._closes, self._replies, self._needed = ports, closes, replies, needed
        self._calls = 0
        self._may_have_missed = False
        self._refills_until = 0.0
        self._may_be_refills = False
        self._closings: Closings | None = None
        self._before: dict[tuple[int, int], SocketTraffic | None] | None = None
        """The clients' sockets once the fault had taken effect. None until then, and after it."""
        self._refused_somewhere: list[int] = []
        """The clients' ports of failed connections whose destination the kernel forgot."""

    def check_effect(self, fault: str, aim: str, dependencies: Collection[str]) -> Reason | None:
        if self._calls >= self._needed and not self._may_be_refills:
            return None
        if self._calls > 0 or self._may_have_missed:
            return CallsUnseen(fault, aim, tuple(dependencies))
        return NoCall(fault, aim)

    @contextmanager
    def injecting(self, own_refusals: int = 0) -> Iterator[None]:
        """A fault can meet a call before it is confirmed, and a breaker may then stop the rest.

        `own_refusals` is how often the injection itself will find the port closed.
        """
        if max(0, self._calls) < self._needed and not self._closings:
            self._calls = max(0, self._calls) - own_refusals
            with self._tolerating_errors():
                self._note_busy(clients := self._clients())
                idle_s = min((c.traffic.idle_s for c in clients if c.traffic), default=0.0)
                self._refills_until = math.inf if idle_s >= _IDLE_S else 0.0
                # The kernel shows a blocking connect that was refused as one to port 0.
                self._closings = Closings([*self._ports, 0] if self._closes else self._ports)
                asyncio.get_running_loop().add_reader(self._closings, self._read_closings)
        yield
        self._refills_until = min(self._refills_until, time.monotonic() + _REFILL_S)
        self._read_closings()
        if self._closings:
            with self._tolerating_errors():
                clients = self._clients()
                self._note_busy(clients)
                self._before = {(c.port, c.peer_port): c.traffic for c in clients}
            self._read_closings()

    @contextmanager
    def lifting(self) -> Iterator[None]:
        """Lifting may release what the fault held, or close connections, and neither is a call."""
        self._read_closings()
        if self._before is not None:
            with self._tolerating_errors():
                for client in self._clients():
                    self._count_if_used(client)
            self._read_closings()
        # What is left has gone from the table and was not closed: it was reset, perhaps in a call.
        self._may_have_missed |= any((self._before or {}).values())
        self._before = None
        try:
            yield
        finally:
            self._read_closings()
            self.stop()

    def stop(self) -> None:
        if closings := self._closings:
            self._closings = self._before = None
            self._refused_somewhere.clear()
            self._may_have_missed |= closings.overflowed
            asyncio.get_running_loop().remove_reader(closings)
            closings.close()

    def _read_closings(self) -> None:
        calls = max(0, self._calls)
        with self._tolerating_errors():
            for closed in self._closings.take() if self._closings else ():
                self._on_close(closed)
            if self._closes and self._before is not None and self._refused_somewhere:
                self._calls += _were_refused_by(self._closes, self._refused_somewhere)
                self._refused_somewhere.clear()
        self._may_be_refills |= self._calls > calls and time.monotonic() < self._refills_until
        if self._calls >= self._needed:
            self.stop()

    def _on_close(self, closed: Socket) -> None:
        if closed.traffic and not closed.traffic.connected:
            if self._closes and closed.port not in _probe_ports:
                self._calls += closed.peer_port == self._closes
                if not closed.peer_port:
                    self._refused_somewhere.append(closed.port)
                    self._may_have_missed = True
        elif closed.peer_port in self._ports:
            if self._before is None:
                self._note_busy([closed])
            else:
                self._count_if_used(closed)

    def _count_if_used(self, client: Socket) -> None:
        """Call it only for the last sight of a socket in an interval, or it is counted twice."""
        assert self._before is not None
        key, now = (client.port, client.peer_port), client.traffic
        if key not in self._before:
            self._calls += 1
        elif (was := self._before[key]) and now:
            got_more = self._replies and now.packets_received != was.packets_received
            self._calls += got_more or now.packets_sent != was.packets_sent
        elif was:
            # It has just been closed, and its closing, with its counts, is still to be read.
            return
        self._before[key] = None

    def _note_busy(self, clients: list[Socket]) -> None:
        """A call that is under way as the fault starts may meet it, and leave no trace here."""
        self._may_have_missed |= any(
            c.traffic.awaits_reply or c.traffic.idle_s < _MID_REPLY_S for c in clients if c.traffic
        )

    def _clients(self) -> list[Socket]:
        return [client for port in self._ports for client in sockets_to(port)]

    @contextmanager
    def _tolerating_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            self._may_have_missed = True
            self.stop()


def _were_refused_by(closed_port: int, client_ports: list[int]) -> bool:
    """Whether it was this port that refused any of these clients.

    The clients of one destination get rising ports, from a start that is random for each
    destination (RFC 6056, algorithm 4). So a probe of our own gets a port just above theirs.
    """
    with socket.socket() as probe:
        probe.setblocking(False)
        probe.connect_ex((LOOPBACK, closed_port))
        _probe_ports.append(port := probe.getsockname()[1])
    return any(0 < port - theirs <= _MAX_PORT_STEP for theirs in client_ports)
