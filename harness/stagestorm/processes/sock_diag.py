"""Reads this machine's TCP sockets and their traffic from Linux's sock_diag(7), as `ss` does.

It needs no privilege and does not touch the data. The layouts are those of `linux/inet_diag.h` and
`linux/tcp.h`. Everything here raises OSError on a system without sock_diag.
"""

import ctypes
import errno
import os
import socket
import struct
import sys
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import NamedTuple

_NETLINK_SOCK_DIAG = 4
# Unlike SOCK_DIAG_BY_FAMILY, this request gets IPv4 and IPv6 in one walk of the table.
_TCPDIAG_GETSOCK = 18
_DUMP_REQUEST, _ERROR, _DONE = 0x301, 2, 3
_INET_DIAG_INFO = 2
_TCP_DESTROY_GROUPS = 0b101  # For IPv4 and IPv6.
_TIME_WAIT, _LISTENING = 1 << 6, 1 << 10
_ALL_BUT_LISTENING = 0xFFE & ~_LISTENING
_SO_ATTACH_FILTER = 26
_BUFFER_BYTES = 1 << 16
# Classic BPF. Each step is an opcode, the steps to skip on yes and on no, and a value.
_Filter = list[tuple[int, int, int, int]]
_WORD, _HALF_WORD, _BYTE, _EQUALS, _KEEP = 0x20, 0x28, 0x30, 0x15, 0x06

_HEADER = struct.Struct("=IHHII")
_REQUEST = struct.Struct("=3xB2xH44xI4x")
_SOCKET = struct.Struct("=B3xHH16s16s28xI")
_ATTRIBUTE = struct.Struct("=HH")
# tcpi_last_data_sent, tcpi_last_data_recv, tcpi_bytes_acked, tcpi_min_rtt, tcpi_data_segs_in,
# tcpi_data_segs_out
_INFO = struct.Struct("=44xI4xI64xQ20xIII")
_NEVER_MEASURED = 0xFFFF_FFFF
_IPV4_IN_IPV6 = bytes(10) + b"\xff\xff"
_LOOPBACK_PEERS = ("127.0.0.1", "::1")


class SocketTraffic(NamedTuple):
    packets_sent: int
    """Counts only packets with data, as `packets_received` does."""
    packets_received: int
    connected: bool
    awaits_reply: bool
    """The last data went out, not in."""
    idle_s: float
    round_trip_s: float
    """The shortest round trip, or zero if none was measured."""


class Socket(NamedTuple):
    """A row of the kernel's table."""

    address: str
    port: int
    peer: str
    peer_port: int
    """Zero after a blocking `connect` has failed, as the kernel then forgets it."""
    inode: int
    """Zero if no process holds it."""
    traffic: SocketTraffic | None
    """None from `listeners` and `connections`, and for a closed one that lingers in the table."""


def sockets_to(port: int) -> list[Socket]:
    """The clients of a port on loopback."""
    sockets = map(_with_traffic, _dump(_ALL_BUT_LISTENING, info=True, peer_port=port))
    return [each for each in sockets if each.peer in _LOOPBACK_PEERS]


def listeners() -> list[Socket]:
    return [_socket(body) for body in _dump(_LISTENING)]


def connections(*, loopback: bool) -> list[Socket]:
    """The connecting, open and closing sockets. Without `loopback`, only those to other hosts."""
    only = b"" if loopback else _bytecode_against_loopback()
    return [_socket(body) for body in _dump(_ALL_BUT_LISTENING & ~_TIME_WAIT, only=only)]


class Closings:
    """Receives each socket as it closes. A refused connection is seen only here."""

    def __init__(self, loopback_ports: Collection[int] | None) -> None:
        """It receives the clients of these ports or, with None, those of other hosts.

        The kernel drops the rest, which on a busy machine would fill the queue.
        """
        self._loopback = loopback_ports is not None
        self._link = _netlink()
        try:
            wanted = _to_other_hosts() if loopback_ports is None else _to_ports(loopback_ports)
            _attach(self._link, wanted)
            self._link.bind((0, _TCP_DESTROY_GROUPS))
        except OSError:
            self._link.close()
            raise
        self._link.setblocking(False)
        self.overflowed = False
        """Some sockets were missed, because they closed faster than they were read."""

    def fileno(self) -> int:
        return self._link.fileno()

    def take(self) -> Iterator[Socket]:
        sockets = map(_with_traffic, self._bodies())
        return (each for each in sockets if each.peer in _LOOPBACK_PEERS or not self._loopback)

    def _bodies(self) -> Iterator[bytes]:
        while True:
            try:
                data = self._link.recv(_BUFFER_BYTES)
            except BlockingIOError:
                return
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                self.overflowed = True
            else:
                yield from (body for _, body in _messages(data))

    def close(self) -> None:
        self._link.close()


def _netlink() -> socket.socket:
    if sys.platform != "linux":
        raise OSError(errno.EAFNOSUPPORT, "only Linux has sock_diag")
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG)


def _dump(
    states: int, *, info: bool = False, peer_port: int = 0, only: bytes = b""
) -> Iterator[bytes]:
    request = _REQUEST.pack(info << (_INET_DIAG_INFO - 1), socket.htons(peer_port), states) + only
    header = _HEADER.pack(_HEADER.size + len(request), _TCPDIAG_GETSOCK, _DUMP_REQUEST, 0, 0)
    with _netlink() as link:
        link.send(header + request)
        while True:
            for kind, body in _messages(link.recv(_BUFFER_BYTES)):
                if kind in (_DONE, _ERROR):
                    if code := -struct.unpack_from("=i", body)[0]:
                        raise OSError(code, os.strerror(code))
                    return
                yield body


@lru_cache
def _bytecode_against_loopback() -> bytes:
    """Each step is an opcode and the jumps for yes and no. A jump past the end rejects."""
    step, jump, peer_is_in, bytecode_attribute = struct.Struct("=BBH"), 1, 8, 1
    program = b""
    for family, address, bits in ((socket.AF_INET, "127.0.0.0", 8), (socket.AF_INET6, "::1", 128)):
        network = struct.pack("=BB2xi", family, bits, -1) + socket.inet_pton(family, address)
        reject = step.pack(jump, step.size, len(program) + 2 * step.size)
        size = step.size + len(network)
        program = step.pack(peer_is_in, size, size + step.size) + network + reject + program
    return _ATTRIBUTE.pack(_ATTRIBUTE.size + len(program), bytecode_attribute) + program


def _to_ports(ports: Collection[int]) -> _Filter:
    steps = [(_HALF_WORD, 0, 0, _HEADER.size + 6)]
    for port in ports:
        steps += [(_EQUALS, 0, 1, port), (_KEEP, 0, 0, _BUFFER_BYTES)]
    return [*steps, (_KEEP, 0, 0, 0)]


def _to_other_hosts() -> _Filter:
    family, peer = _HEADER.size, _HEADER.size + 24
    return [
        (_BYTE, 0, 0, family),
        (_EQUALS, 0, 4, socket.AF_INET),
        (_WORD, 0, 0, peer),
        (_EQUALS, 12, 0, 0),  # It never had a peer.
        (_BYTE, 0, 0, peer),
        (_EQUALS, 10, 9, 127),
        (_WORD, 0, 0, peer),
        (_EQUALS, 0, 7, 0),
        (_WORD, 0, 0, peer + 4),
        (_EQUALS, 0, 5, 0),
        (_WORD, 0, 0, peer + 8),
        (_EQUALS, 4, 0, 0),  # :: or ::1
        (_EQUALS, 0, 2, 0xFFFF),  # IPv4 in IPv6
        (_BYTE, 0, 0, peer + 12),
        (_EQUALS, 1, 0, 127),
        (_KEEP, 0, 0, _BUFFER_BYTES),
        (_KEEP, 0, 0, 0),
    ]


def _attach(link: socket.socket, steps: _Filter) -> None:
    program = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *s) for s in steps))
    where = struct.pack("HP", len(steps), ctypes.addressof(program))
    link.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, where)


def _messages(data: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(data):
        size, kind, *_ = _HEADER.unpack_from(data, at)
        yield kind, data[at + _HEADER.size : at + size]
        at += _aligned(size)


def _socket(body: bytes, traffic: SocketTraffic | None = None) -> Socket:
    family, port, peer_port, address, peer, inode = _SOCKET.unpack_from(body)
    address, peer = _address(family, address), _address(family, peer)
    return Socket(address, socket.ntohs(port), peer, socket.ntohs(peer_port), inode, traffic)


@lru_cache(maxsize=1024)
def _address(family: int, packed: bytes) -> str:
    if family == socket.AF_INET:
        return socket.inet_ntoa(packed[:4])
    if packed.startswith(_IPV4_IN_IPV6):
        return socket.inet_ntoa(packed[12:])
    return socket.inet_ntop(socket.AF_INET6, packed)


def _with_traffic(body: bytes) -> Socket:
    at = _SOCKET.size
    while at < len(body):
        size, kind = _ATTRIBUTE.unpack_from(body, at)
        if kind == _INET_DIAG_INFO:
            if size < _ATTRIBUTE.size + _INFO.size:
                raise OSError(errno.ENOTSUP, "the kernel does not count a socket's packets")
            info = _INFO.unpack_from(body, at + _ATTRIBUTE.size)
            sent_ms, got_ms, acked, round_trip_us, got, sent = info
            awaits_reply = sent > 0 and (not got or sent_ms < got_ms)
            idle_s = min(sent_ms, got_ms) / 1000
            round_trip_s = 0.0 if round_trip_us == _NEVER_MEASURED else round_trip_us / 1e6
            traffic = SocketTraffic(sent, got, acked > 0, awaits_reply, idle_s, round_trip_s)
            return _socket(body, traffic)
        at += _aligned(size)
    return _socket(body)


def _aligned(size: int) -> int:
    return (size + 3) & ~3
