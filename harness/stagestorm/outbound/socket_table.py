"""Finds the TCP sockets of some process trees, with Linux's sock_diag or else with psutil.

A connection is attributed to a process only if that process was seen to hold its socket.
"""

import os
import select
import socket
import time
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

import psutil

from stagestorm.hosts import canonical, is_loopback
from stagestorm.processes import sock_diag
from stagestorm.processes.sock_diag import Socket
from stagestorm.processes.tree import ProcessTree

HostPort = tuple[str, int]
ListTrees = Callable[[], Iterable[ProcessTree]]

_CONNECT_TIMEOUT_S = 1.0
_NEXT_DESCRIPTORS = 8
_LOAD_AVERAGES = Path("/proc/loadavg")


class SeenConnection(NamedTuple):
    address: str
    port: int
    """Zero if it is unknown, as it may be for a connection that was refused."""
    pid: int | None
    program: str | None


class _Members:
    """The trees' processes. Each process of the machine is examined once."""

    def __init__(self, trees: ListTrees) -> None:
        self._list_trees = trees
        self._trees: frozenset[ProcessTree] = frozenset()
        self._outsiders: set[int] = set()
        self._members: dict[int, psutil.Process] = {}

    def trees_changed(self) -> bool:
        before, self._trees = self._trees, frozenset(self._list_trees())
        if before == self._trees:
            return False
        self._outsiders.clear()
        if before - self._trees:
            self._members.clear()
        return True

    @property
    def known(self) -> list[int]:
        return list(self._members)

    def pids(self) -> Iterator[int]:
        """Yields the known members first, newest first, as a socket may close at any moment."""
        known = self._members.copy()
        yield from reversed(known)
        self.refresh()
        yield from [pid for pid in reversed(self._members) if pid not in known]

    def refresh(self) -> None:
        running = set(psutil.pids())
        self._outsiders &= running
        self._members = {pid: each for pid, each in self._members.items() if pid in running}
        for pid in sorted(running - self._outsiders - self._members.keys()):
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                if any(tree.includes(process) for tree in self._trees):
                    self._members[pid] = process
                else:
                    self._outsiders.add(pid)

    def connection(self, peer: HostPort, pid: int) -> SeenConnection | None:
        """None if another process has reused the pid."""
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if process == self._members.get(pid, process):
                return SeenConnection(*peer, pid, process.name())
            self._members.pop(pid)
            return None
        return SeenConnection(*peer, pid, None)


class SocketTable:
    """Asks psutil for each member's connections, which needs no privilege even on macOS.

    Only one thread may use a table at a time.
    """

    def __init__(self, members: _Members) -> None:
        self._members = members
        self._server_ports: set[int] = set()
        self.outsiders_peers: set[HostPort] = set()
        """The remote peers that a process outside the trees was seen connected to."""

    def wait(self, timeout_s: float) -> None:
        """May return early when a connection to another machine closes."""
        time.sleep(timeout_s)

    def prepare(self) -> None:
        """Does the slow part of the next search for an owner ahead of time."""

    def has_changed(self) -> bool:
        """Whether `look` may find something new. It is far cheaper than `look`."""
        return True

    def look(self, known: Container[HostPort], *, loopback: bool) -> list[SeenConnection]:
        """The trees' outgoing connections to new peers. It may include loopback regardless."""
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
        """Each remote connection that closed with no known owner: its peer and round trip in s."""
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
        """Yields each socket's owner, local address and peer. A listener's peer is None."""
        self._members.trees_changed()
        for pid in (*more_pids, *self._members.pids()):
            with suppress(psutil.Error):
                for each in psutil.Process(pid).net_connections("tcp"):
                    if each.laddr and (each.raddr or each.status == psutil.CONN_LISTEN):
                        peer = (canonical(each.raddr.ip), each.raddr.port) if each.raddr else None
                        yield pid, (canonical(each.laddr.ip), each.laddr.port), peer


class _KernelTable(SocketTable):
    """Finds new sockets with sock_diag, and only then searches the members' descriptors."""

    def __init__(self, members: _Members) -> None:
        super().__init__(members)
        self._server_ports = {entry.port for entry in sock_diag.listeners()}
        """Ports are never removed, as an accepted connection can outlive its listener."""
        self._counters = os.open("/proc/thread-self/net/snmp", os.O_RDONLY)
        try:
            self._closings = sock_diag.Closings(loopback_ports=None)
        except OSError:
            os.close(self._counters)
            raise
        self._poll = select.poll()
        self._poll.register(self._closings, select.POLLIN)
        self._saw_closings = False
        self._next_descriptors: dict[int, list[str]] = {}
        self._opened = self._last_pid = b""
        self._missed: set[Socket] = set()
        """Sockets that one search found no owner for. They may have closed, or moved to a child."""
        self._foreign: dict[tuple[str, int, str, int], int] = {}
        """The inodes of the sockets that two searches in a row found no owner for.

        On loopback one search decides, because there are many sockets and none leaves the machine.
        """
        self._absent: set[tuple[str, int, str, int]] = set()
        """The foreign sockets that the last walk of the whole table did not find."""

    def wait(self, timeout_s: float) -> None:
        # Waking for each of many closings would cost too much, and `poll` counts in milliseconds.
        if self._saw_closings or timeout_s < 0.001:
            time.sleep(timeout_s)
        else:
            self._poll.poll(timeout_s * 1000)

    def prepare(self) -> None:
        before, self._last_pid = self._last_pid, _LOAD_AVERAGES.read_bytes().split()[-1]
        if before != self._last_pid:
            self._members.refresh()
        if before != self._last_pid or not self._next_descriptors:
            self._next_descriptors = {pid: _next_descriptors(pid) for pid in self._members.known}

    def has_changed(self) -> bool:
        # The second line that starts with "Tcp:" has the values, and the fifth is ActiveOpens.
        values = os.pread(self._counters, 8192, 0).rpartition(b"\nTcp:")[2]
        before, self._opened = self._opened, values.split(maxsplit=5)[4]
        return self._follow_trees() or before != self._opened or bool(self._missed)

    def look(self, known: Container[HostPort], *, loopback: bool) -> list[SeenConnection]:
        self._follow_trees()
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
        self.outsiders_peers.update(e[2:4] for e in foreign if not is_loopback(e.peer))
        self._missed = missed - foreign
        if loopback:
            self._forget_closed(entries)
        found = (
            self._members.connection(entry[2:4], owners[entry.inode])
            for entry in self._outgoing([new[inode] for inode in owners])
        )
        return list(filter(None, found))

    def closed_unseen(self) -> list[tuple[HostPort, float]]:
        closed = {entry[:5]: entry for entry in self._closings.take()}.values()
        self._saw_closings = bool(closed)
        unseen = [entry for entry in closed if not self._foreign.pop(entry[:4], None)]
        return [
            (entry[2:4], entry.traffic.round_trip_s if entry.traffic else 0.0)
            for entry in self._outgoing(unseen)
        ]

    def is_foreign_server(self, address: str, port: int) -> bool:
        self._follow_trees()
        servers = {e.inode for e in sock_diag.listeners() if _serves(e[:2], (address, port))}
        return bool(servers) and not any(_holders(servers, [os.getpid(), *self._members.pids()]))

    def close(self) -> None:
        self._closings.close()
        os.close(self._counters)

    def _newest_descriptors(self) -> dict[str, int]:
        """Maps each file that the members opened since `prepare` to the pid that holds it.

        This takes microseconds. A walk of the whole table is slower, and the socket may close
        first.
        """
        held: dict[str, int] = {}
        for pid, paths in self._next_descriptors.items():
            with suppress(OSError):
                for path in paths:
                    held[os.readlink(path)] = pid  # noqa: PTH115
        self._next_descriptors = {}
        return held

    def _forget_closed(self, entries: list[Socket]) -> None:
        """A socket leaves the table before its closing is read, so one absence is not enough."""
        absent = self._foreign.keys() - {entry[:4] for entry in entries}
        for key in absent & self._absent:
            del self._foreign[key]
        self._absent = absent

    def _follow_trees(self) -> bool:
        if changed := self._members.trees_changed():
            self._next_descriptors = {}
            self._missed.clear()
            self._foreign.clear()
        return changed

    def _outgoing(self, entries: list[Socket]) -> list[Socket]:
        if entries:
            self._server_ports.update(entry.port for entry in sock_diag.listeners())
        return [entry for entry in entries if entry.port not in self._server_ports]


def open_table(trees: ListTrees) -> SocketTable:
    try:
        return _KernelTable(_Members(trees))
    except OSError:
        return SocketTable(_Members(trees))


def _link(inode: int) -> str:
    return f"socket:[{inode}]"


def _next_descriptors(pid: int) -> list[str]:
    """The paths of the next descriptors that it will open. Each takes the lowest free number."""
    folder, taken = f"/proc/{pid}/fd", set()
    with suppress(OSError):
        taken = set(os.listdir(folder))  # noqa: PTH208
    free = (name for name in map(str, count()) if name not in taken)
    return [f"{folder}/{name}" for name in islice(free, _NEXT_DESCRIPTORS)]


def _holders(inodes: Iterable[int], pids: Iterable[int]) -> Iterator[tuple[int, int]]:
    """Yields the inode and the owner's pid of each of these sockets that one of `pids` holds."""
    wanted = {_link(inode): inode for inode in inodes}
    for pid in pids:
        for link in _descriptors(pid):
            if link in wanted:
                yield wanted.pop(link), pid
                if not wanted:
                    return


def _descriptors(pid: int) -> Iterator[str]:
    """Yields what each descriptor links to. The highest come first, as a new one is likely high."""
    with suppress(OSError):
        folder = os.open(f"/proc/{pid}/fd", os.O_RDONLY)
        try:
            for name in reversed(os.listdir(folder)):  # noqa: PTH208
                with suppress(OSError):
                    yield os.readlink(name, dir_fd=folder)
        finally:
            os.close(folder)


def _serves(bound: HostPort, wanted: HostPort) -> bool:
    """Whether a listener gets the connections to `wanted`."""
    address = canonical(wanted[0])
    any_loopback = address in ("localhost", "0.0.0.0", "::") and is_loopback(bound[0])
    wildcards = ("::",) if ":" in address else ("::", "0.0.0.0")
    return bound[1] == wanted[1] and (any_loopback or bound[0] in (address, *wildcards))
