"""The server's side of a client's TLS, with no I/O."""

import ssl
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

HANDSHAKE = b"\x16"
"""The first byte that a TLS client sends."""

_RECORD_HEAD_BYTES = 5
_RECORD_BYTES = 1 << 14
_SERVER_NAME, _ALPN = 0, 16


class Hello(NamedTuple):
    """What a client asks for. `ssl` tells of it only once it is too late to pass the bytes on."""

    host: str | None
    """A client sends none for an IP address."""
    protocols: list[str]

    @classmethod
    def read(cls, data: bytes) -> "Hello | None":
        """None until its record has arrived whole. The layout is that of RFC 8446, 4.1.2."""
        if len(data) < _RECORD_HEAD_BYTES + int.from_bytes(data[3:_RECORD_HEAD_BYTES]):
            return None
        rest = data[_RECORD_HEAD_BYTES + 38 :]  # Its type, length, version and random bytes.
        for width in (1, 2, 1):  # The session's id, the ciphers and the compressions.
            _, rest = _field(rest, width)
        rest, extensions = _field(rest, 2)[0], {}
        while rest:
            kind = int.from_bytes(rest[:2])
            extensions[kind], rest = _field(rest[2:], 2)
        host = _field(extensions.get(_SERVER_NAME, b"")[3:], 2)[0].decode("latin-1")
        return cls(host or None, [*_texts(extensions.get(_ALPN, b"")[2:])])


def _field(data: bytes, width: int) -> tuple[bytes, bytes]:
    """The bytes whose length the first `width` give, and all that follows them."""
    end = width + int.from_bytes(data[:width])
    return data[width:end], data[end:]


def _texts(data: bytes) -> Iterator[str]:
    while data:
        text, data = _field(data, 1)
        yield text.decode("latin-1")


class Session:
    def __init__(self, context: ssl.SSLContext) -> None:
        self.over = False
        self.alert: str | None = None
        """What OpenSSL calls the error that ended it."""
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._ssl = context.wrap_bio(self._incoming, self._outgoing, server_side=True)

    def decrypt(self, data: bytes) -> bytes:
        """It carries the handshake on too, so send `outgoing` afterwards."""
        self._incoming.write(data)
        pieces = []
        try:
            while not self.over:
                pieces.append(piece := self._ssl.read(_RECORD_BYTES))
                self.over = not piece
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            self.over, self.alert = True, error.reason
        return b"".join(pieces)

    def encrypt(self, data: bytes) -> bytes:
        if data and not self.over:
            self._ssl.write(data)
        return self.outgoing()

    def outgoing(self) -> bytes:
        return self._outgoing.read()

    def close(self) -> bytes:
        """The notice without which a client takes a reply that ends by closing to be cut short."""
        self.over = True
        with suppress(ssl.SSLError):
            self._ssl.unwrap()
        return self.outgoing()
