"""Which TCP sockets belong to some families of processes: by Linux's sock_diag, or else by psutil.

A connection is put down to a process only if that process was seen to hold its socket.
"""

import os
import select
import socket
import time
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple, Protocol

import psutil

from stagestorm.hosts import canonical, is_loopback
from stagestorm.processes import sock_diag
from stagestorm.processes.sock_diag import SocketEntry
from stagestorm.processes.tree import ProcessTree

HostPort = tuple[str, int]
ListTrees = Callable[[], Iterable[ProcessTree]]

_CONNECT_TIMEOUT_S = 1.0
_NEXT_DESCRIPTORS = 8
_LOAD_AVERAGES = Path("/proc/loadavg")


class Connection(NamedTuple):
    address: str
    port: int
    """Zero if it is unknown, as it may be for a connection that was refused."""
    pid: int | None
    program: str | None


class SocketTable(Protocol):
    """For one thread at a time."""

    strangers_peers: set[HostPort]
    """The peers elsewhere that a process outside the families was seen to be connected to."""

    def wait(self, timeout_s: float) -> None:
        """It may return early when a connection to elsewhere is closed."""

    def prepare(self) -> None:
        """Does now what would delay the next search for an owner."""

    def has_news(self) -> bool:
        """Whether a look may find what the last did not. It is far cheaper than a look."""

    def look(self, known: Container[HostPort], *, loopback: bool) -> list[Connection]:
        """The families' outgoing connections to new peers, and maybe on loopback unasked."""

    def closed_unseen(self) -> list[tuple[HostPort, float]]:
        """The outgoing connections to elsewhere that closed before an owner was found.

        Each is given as its peer, and the seconds that a round trip to it took.
        """

    def is_foreign_server(self, address: str, port: int) -> bool: ...

    def close(self) -> None: ...


def open_table(families: ListTrees) -> SocketTable:
    try:
        return _KernelTable(_Members(families))
    except OSError:
        return _ProcessTables(_Members(families))


class _Members:
    """The families' processes. Each process of the machine is examined once."""

    def __init__(self, families: ListTrees) -> None:
        self._list_families = families
        self._families: frozenset[ProcessTree] = frozenset()
        self._strangers: set[int] = set()
        self._members: dict[int, psutil.Process] = {}

    def families_changed(self) -> bool:
        before, self._families = self._families, frozenset(self._list_families())
        if before == self._families:
            return False
        self._strangers.clear()
        if before - self._families:
            self._members.clear()
        return True

    @property
    def known(self) -> list[int]:
        return list(self._members)

    def pids(self) -> Iterator[int]:
        """A socket may go at any moment. So those already known come first, from the newest."""
        known = self._members.copy()
        yield from reversed(known)
        self.refresh()
        yield from [pid for pid in reversed(self._members) if pid not in known]

    def refresh(self) -> None:
        living = set(psutil.pids())
        self._strangers &= living
        self._members = {pid: each for pid, each in self._members.items() if pid in living}
        for pid in sorted(living - self._strangers - self._members.keys()):
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                if any(family.includes(process) for family in self._families):
                    self._members[pid] = process
                else:
                    self._strangers.add(pid)

    def connection(self, peer: HostPort, pid: int) -> Connection | None:
        """None if the pid has passed to another process."""
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if process == self._members.get(pid, process):
                return Connection(*peer, pid, process.name())
            self._members.pop(pid)
            return None
        return Connection(*peer, pid, None)


class _KernelTable:
    """Finds a new socket first, and only then searches the members' descriptors for it."""

    def __init__(self, members: _Members) -> None:
        self._members = members
        self._server_ports = {entry.port for entry in sock_diag.listeners()}
        """Never forgotten, as an accepted connection can outlive its listener."""
        self._counters = os.open("/proc/thread-self/net/snmp", os.O_RDONLY)
        try:
            self._closings = sock_diag.Closings(loopback=False)
        except OSError:
            os.close(self._counters)
            raise
        self._poll = select.poll()
        self._poll.register(self._closings, select.POLLIN)
        self._heard_some = False
        self.strangers_peers: set[HostPort] = set()
        self._next_descriptors: dict[int, list[str]] = {}
        self._opened = self._last_pid = b""
        self._missed: set[SocketEntry] = set()
        """Not found by one search. They may have been closed, or passed to a child, meanwhile."""
        self._foreign: dict[tuple[str, int, str, int], int] = {}
        """The inodes of those that outlived such a search, and were not found by the next.

        On loopback, where less is at stake and there are many, one search decides.
        """

    def wait(self, timeout_s: float) -> None:
        # Waking for each of many closings would cost too much, and `poll` counts in milliseconds.
        if self._heard_some or timeout_s < 0.001:
            time.sleep(timeout_s)
        else:
            self._poll.poll(timeout_s * 1000)

    def prepare(self) -> None:
        before, self._last_pid = self._last_pid, _LOAD_AVERAGES.read_bytes().split()[-1]
        if before != self._last_pid:
            self._members.refresh()
        if before != self._last_pid or not self._next_descriptors:
            self._next_descriptors = {pid: _next_descriptors(pid) for pid in self._members.known}

    def has_news(self) -> bool:
        # The second line that starts with "Tcp:" has the values, and the fifth is ActiveOpens.
        values = os.pread(self._counters, 8192, 0).rpartition(b"\nTcp:")[2]
        before, self._opened = self._opened, values.split(maxsplit=5)[4]
        return self._follow_families() or before != self._opened or bool(self._missed)

    def look(self, known: Container[HostPort], *, loopback: bool) -> list[Connection]:
        self._follow_families()
        held = self._newest_descriptors()
        entries = sock_diag.connections(loopback=loopback)
        new = {
            entry.inode: entry
            for entry in entries
            if entry.inode
            and entry.port not in self._server_ports
            and entry[2:4] not in known
            and self._foreign.get(entry[:4]) != entry.inode
        }
        owners = {inode: held[link] for inode in new if (link := _link(inode)) in held}
        if rest := new.keys() - owners.keys():
            owners.update(_holders(rest, self._members.pids()))
        missed = {entry for inode, entry in new.items() if inode not in owners}
        foreign = {each for each in missed if each in self._missed or is_loopback(each.peer)}
        self._foreign |= {entry[:4]: entry.inode for entry in foreign}
        self.strangers_peers.update(e[2:4] for e in foreign if not is_loopback(e.peer))
        self._missed = missed - foreign
        if loopback:
            self._foreign = {e[:4]: self._foreign[e[:4]] for e in entries if e[:4] in self._foreign}
        found = (
            self._members.connection(entry[2:4], owners[entry.inode])
            for entry in self._outgoing([new[inode] for inode in owners])
        )
        return list(filter(None, found))

    def closed_unseen(self) -> list[tuple[HostPort, float]]:
        closed = dict(self._closings.take_entries())
        self._heard_some = bool(closed)
        unseen = [entry for entry in closed if not self._foreign.pop(entry[:4], None)]
        return [
            (entry[2:4], traffic.round_trip_s if (traffic := closed[entry]) else 0.0)
            for entry in self._outgoing(unseen)
        ]

    def is_foreign_server(self, address: str, port: int) -> bool:
        self._follow_families()
        servers = {e.inode for e in sock_diag.listeners() if _serves(e[:2], (address, port))}
        return bool(servers) and not any(_holders(servers, [os.getpid(), *self._members.pids()]))

    def close(self) -> None:
        self._closings.close()
        os.close(self._counters)

    def _newest_descriptors(self) -> dict[str, int]:
        """What the members opened since `prepare`, and who did.

        This takes microseconds, where a socket may be gone by the end of a walk of the table.
        """
        held: dict[str, int] = {}
        for pid, paths in self._next_descriptors.items():
            with suppress(OSError):
                for path in paths:
                    held[os.readlink(path)] = pid  # noqa: PTH115
        self._next_descriptors = {}
        return held

    def _follow_families(self) -> bool:
        if changed := self._members.families_changed():
            self._next_descriptors = {}
            self._missed.clear()
            self._foreign.clear()
        return changed

    def _outgoing(self, entries: list[SocketEntry]) -> list[SocketEntry]:
        if entries:
            self._server_ports.update(entry.port for entry in sock_diag.listeners())
        return [entry for entry in entries if entry.port not in self._server_ports]


def _link(inode: int) -> str:
    return f"socket:[{inode}]"


def _next_descriptors(pid: int) -> list[str]:
    """The paths of the next few that it will open: a new one takes the lowest free number."""
    folder, taken = f"/proc/{pid}/fd", set()
    with suppress(OSError):
        taken = set(os.listdir(folder))  # noqa: PTH208
    free = (name for name in map(str, count()) if name not in taken)
    return [f"{folder}/{name}" for name in islice(free, _NEXT_DESCRIPTORS)]


def _holders(inodes: Iterable[int], pids: Iterable[int]) -> Iterator[tuple[int, int]]:
    """Each of those sockets that one of those processes holds, as its inode and the pid."""
    wanted = {_link(inode): inode for inode in inodes}
    for pid in pids:
        for link in _descriptors(pid):
            if link in wanted:
                yield wanted.pop(link), pid
                if not wanted:
                    return


def _descriptors(pid: int) -> Iterator[str]:
    """The highest first, where a new one is likeliest."""
    with suppress(OSError):
        folder = os.open(f"/proc/{pid}/fd", os.O_RDONLY)
        try:
            for name in reversed(os.listdir(folder)):  # noqa: PTH208
                with suppress(OSError):
                    yield os.readlink(name, dir_fd=folder)
        finally:
            os.close(folder)


class _ProcessTables:
    """Asks each member for its connections, which needs no privilege on macOS either."""

    def __init__(self, members: _Members) -> None:
        self._members = members
        self._server_ports: set[int] = set()
        self.strangers_peers: set[HostPort] = set()

    def wait(self, timeout_s: float) -> None:
        time.sleep(timeout_s)

    def prepare(self) -> None:
        pass

    def has_news(self) -> bool:
        return True

    def look(self, known: Container[HostPort], *, loopback: bool) -> list[Connection]:
        clients: list[tuple[int, HostPort, int]] = []
        for pid, (_, port), peer in self._sockets():
            if peer:
                clients.append((port, peer, pid))
            else:
                self._server_ports.add(port)
        found = (
            self._members.connection(peer, pid)
            for port, peer, pid in clients
            if port not in self._server_ports and peer not in known
        )
        return list(filter(None, found))

    def closed_unseen(self) -> list[tuple[HostPort, float]]:
        return []

    def is_foreign_server(self, address: str, port: int) -> bool:
        ours = (local for _, local, peer in self._sockets(os.getpid()) if not peer)
        if any(_serves(local, (address, port)) for local in ours) or not is_loopback(address):
            return False
        # Other processes' sockets cannot be listed without privilege.
        with suppress(OSError), socket.create_connection((address, port), _CONNECT_TIMEOUT_S):
            return True
        return False

    def close(self) -> None:
        pass

    def _sockets(self, *more_pids: int) -> Iterator[tuple[int, HostPort, HostPort | None]]:
        """Each one's holder, its own end, and its peer, which is None for a listener."""
        self._members.families_changed()
        for pid in (*more_pids, *self._members.pids()):
            with suppress(psutil.Error):
                for each in psutil.Process(pid).net_connections("tcp"):
                    if each.laddr and (each.raddr or each.status == psutil.CONN_LISTEN):
                        peer = (canonical(each.raddr.ip), each.raddr.port) if each.raddr else None
                        yield pid, (canonical(each.laddr.ip), each.laddr.port), peer


def _serves(bound: HostPort, wanted: HostPort) -> bool:
    """Whether a listener gets the connections to `wanted`."""
    address = canonical(wanted[0])
    any_loopback = address in ("localhost", "0.0.0.0", "::") and is_loopback(bound[0])
    wildcards = ("::",) if ":" in address else ("::", "0.0.0.0")
    return bound[1] == wanted[1] and (any_loopback or bound[0] in (address, *wildcards))
