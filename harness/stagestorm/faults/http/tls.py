"""Decides whether to terminate a client's TLS with the run's certificate, and does so.

TLS passes through untouched wherever the upstream can serve the client and the proxy could not.
"""

import ssl
import time
from collections.abc import Iterator
from typing import NamedTuple

from stagestorm.faults.http.pipe import Pipe, TlsSession
from stagestorm.faults.http.upstream import HTTP_1, HTTP_2, Certificate, Upstream
from stagestorm.hosts import canonical
from stagestorm.record.fault_problems import CertificateRejected

_HANDSHAKE = b"\x16"
"""The first byte that a TLS client sends."""

_RECORD_HEAD_BYTES = 5
_SERVER_NAME, _ALPN = 0, 16
# A client that hangs up any later had given up waiting, or had opened a spare connection.
_REJECTS_WITHIN_S = 1.0
_REJECTIONS = ("UNKNOWN_CA", "CERTIFICATE")


class ClientHello(NamedTuple):
    """What a client asks for. `ssl` reports it only when it is too late to pass the bytes on."""

    host: str | None
    """A client sends none for an IP address."""
    protocols: list[str]

    @classmethod
    def read(cls, data: bytes) -> "ClientHello | None":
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


class TlsTerminator:
    def __init__(self, upstream: Upstream, certificate: Certificate | None) -> None:
        self._upstream = upstream
        self._hosts = certificate.hosts if certificate else []
        self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        # In this order, a client that speaks both is given the one whose calls can be told apart.
        self._context.set_alpn_protocols([HTTP_1, HTTP_2])
        if certificate:
            self._context.load_cert_chain(certificate.file)
        self._alert: str | None = None
        self._hung_up = False
        self._accepted = False

    @property
    def rejection(self) -> CertificateRejected | None:
        """Many clients, such as those that pin a certificate, send no alert and just hang up."""
        if self._alert or (self._hung_up and not self._accepted):
            return CertificateRejected(self._upstream.dependency, self._alert)
        return None

    async def accept(self, client: Pipe) -> bool:
        """Whether what the client sends can now be read from its buffer."""
        if not client.buffer:
            await client.more()
        if not client.buffer.startswith(_HANDSHAKE):
            return True
        if not self._hosts:
            return False
        while not (hello := ClientHello.read(bytes(client.buffer))):
            await client.more()
        if not await self._terminates(hello):
            return False
        began_at = time.monotonic()
        client.terminate_tls(session := TlsSession(self._context))
        try:
            await client.more()
            self._accepted = True
        finally:
            self._hung_up |= time.monotonic() - began_at < _REJECTS_WITHIN_S
            if session.alert and any(word in session.alert for word in _REJECTIONS):
                self._alert = session.alert
        return True

    async def _terminates(self, hello: ClientHello) -> bool:
        named = (canonical(hello.host),) if hello.host else filter(_is_ip, self._hosts)
        if not (hosts := set(named).intersection(self._hosts)):
            return False
        if not any(map(self._upstream.serves_tls_for, hosts)):
            return True
        speaks_http_1 = not hello.protocols or HTTP_1 in hello.protocols
        return speaks_http_1 and await self._upstream.allows_interception()


def _is_ip(host: str) -> bool:
    return ":" in host or host.replace(".", "").isdecimal()
