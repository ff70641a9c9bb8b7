"""Locks another program's TCP port with a key, which needs no privilege on Linux.

Once a listening socket has a key (RFC 2385), the kernel drops every packet that was not signed with
it, so nobody else can connect. A process may borrow its child's socket, to give it one. The layout
is that of `struct tcp_md5sig` in `linux/tcp.h`.
"""

import ctypes
import errno
import os
import socket
import struct
import sys

_PIDFD_OPEN, _PIDFD_GETFD = 434, 438
_TCP_MD5SIG_EXT, _BY_PREFIX = 32, 1
# The peers' address and the length of its prefix are left at zero. A key for 127.0.0.1 alone would
# let in whoever called from 127.0.0.2.
_SIGNATURE = struct.Struct("=H126xBxH4x80s")


def lock(pid: int, descriptor: int) -> bytes:
    """Gives that process's listening socket a new key. Raises OSError if the system will not."""
    if sys.platform != "linux":
        raise OSError(errno.ENOSYS, "only Linux lends a socket")
    process = _system_call(_PIDFD_OPEN, pid, 0)
    try:
        borrowed = _system_call(_PIDFD_GETFD, process, descriptor, 0)
    finally:
        os.close(process)
    with socket.socket(fileno=borrowed) as listener:
        sign(listener, key := os.urandom(32))
    return key


def sign(end: socket.socket, key: bytes) -> None:
    """A client calls this before it connects."""
    signature = _SIGNATURE.pack(socket.AF_INET, _BY_PREFIX, len(key), key)
    end.setsockopt(socket.IPPROTO_TCP, _TCP_MD5SIG_EXT, signature)


def _system_call(*arguments: int) -> int:
    result: int = ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, arguments))
    if result < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result
