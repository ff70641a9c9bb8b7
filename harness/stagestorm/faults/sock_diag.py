"""What this machine's TCP sockets have carried, from Linux's sock_diag(7), which `ss` uses too.

It needs no privilege, and stays out of the data's way. The layouts are those of `linux/inet_diag.h`
and `linux/tcp.h`. Everything here raises OSError on a system that does not have it.
"""

import errno
import os
import socket
import struct
import sys
from collections.abc import Iterator
from typing import NamedTuple

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY = 4, 20
_DUMP_REQUEST, _ERROR, _DONE = 0x301, 2, 3
_INET_DIAG_INFO = 2
_TCP_DESTROY_GROUPS = 0b101  # For IPv4 and IPv6.
_ALL_BUT_LISTENING = 0xFFFF_FFFF & ~(1 << 10)
_BUFFER_BYTES = 1 << 16

_HEADER = struct.Struct("=IHHII")
_REQUEST = struct.Struct("=BBBxIHH44x")
_SOCKET = struct.Struct("=4xHH16x16s32x")
_ATTRIBUTE = struct.Struct("=HH")
# tcpi_last_data_sent, tcpi_last_data_recv, tcpi_bytes_acked, tcpi_data_segs_in, tcpi_data_segs_out
_INFO = struct.Struct("=44xI4xI64xQ24xII")
_LOOPBACKS = {
    socket.inet_pton(socket.AF_INET, "127.0.0.1").ljust(16, b"\0"),
    socket.inet_pton(socket.AF_INET6, "::ffff:127.0.0.1"),
    socket.inet_pton(socket.AF_INET6, "::1"),
}


class Traffic(NamedTuple):
    packets_sent: int
    """With data in them, as is `packets_received`."""
    packets_received: int
    connected: bool
    awaits_reply: bool
    """The last data went out, not in."""
    idle_s: float


class Socket(NamedTuple):
    """One end of a connection over loopback."""

    port: int
    peer_port: int
    """Zero after a blocking `connect` has failed, as the kernel then forgets it."""
    traffic: Traffic | None
    """None once it has been closed, and only lingers in the table."""


def sockets_to(port: int) -> list[Socket]:
    """The clients of a port that are in the kernel's table."""
    ports = 0, socket.htons(port)
    found: list[Socket] = []
    with _netlink() as link:
        for family in (socket.AF_INET, socket.AF_INET6):
            wanted = (family, socket.IPPROTO_TCP, 1 << (_INET_DIAG_INFO - 1), _ALL_BUT_LISTENING)
            size = _HEADER.size + _REQUEST.size
            header = _HEADER.pack(size, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, 0, 0)
            link.send(header + _REQUEST.pack(*wanted, *ports))
            found += filter(None, map(_socket, _dump(link)))
    return found


class Closings:
    """Hears of each socket as it is closed. One that was refused is never in the table."""

    def __init__(self) -> None:
        self._link = _netlink()
        try:
            self._link.bind((0, _TCP_DESTROY_GROUPS))
        except OSError:
            self._link.close()
            raise
        self._link.setblocking(False)
        self.overflowed = False
        """Some were not heard of, as they came faster than they were taken."""

    def fileno(self) -> int:
        return self._link.fileno()

    def take(self) -> Iterator[Socket]:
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
                yield from filter(None, (_socket(body) for _, body in _messages(data)))

    def close(self) -> None:
        self._link.close()


def _netlink() -> socket.socket:
    if sys.platform != "linux":
        raise OSError(errno.EAFNOSUPPORT, "only Linux has sock_diag")
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG)


def _dump(link: socket.socket) -> Iterator[bytes]:
    while True:
        for kind, body in _messages(link.recv(_BUFFER_BYTES)):
            if kind in (_DONE, _ERROR):
                if code := -struct.unpack_from("=i", body)[0]:
                    raise OSError(code, os.strerror(code))
                return
            yield body


def _messages(data: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(data):
        size, kind, *_ = _HEADER.unpack_from(data, at)
        yield kind, data[at + _HEADER.size : at + size]
        at += _aligned(size)


def _socket(body: bytes) -> Socket | None:
    port, peer_port, peer = _SOCKET.unpack_from(body)
    if peer not in _LOOPBACKS:
        return None
    ports, at = (socket.ntohs(port), socket.ntohs(peer_port)), _SOCKET.size
    while at < len(body):
        size, kind = _ATTRIBUTE.unpack_from(body, at)
        if kind == _INET_DIAG_INFO:
            if size < _ATTRIBUTE.size + _INFO.size:
                raise OSError(errno.ENOTSUP, "the kernel does not count a socket's packets")
            sent_ms, got_ms, acked, got, sent = _INFO.unpack_from(body, at + _ATTRIBUTE.size)
            awaits_reply = sent > 0 and (not got or sent_ms < got_ms)
            idle_s = min(sent_ms, got_ms) / 1000
            return Socket(*ports, Traffic(sent, got, acked > 0, awaits_reply, idle_s))
        at += _aligned(size)
    return Socket(*ports, None)


def _aligned(size: int) -> int:
    return (size + 3) & ~3
