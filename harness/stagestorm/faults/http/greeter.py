"""Meets a client that starts TLS: ends it with the run's certificate, or leaves it untouched.

It is left untouched wherever the upstream itself can serve the client and the proxy could not.
"""

import ssl
import time

from stagestorm.faults.http.control import Certificate
from stagestorm.faults.http.pipe import Pipe
from stagestorm.faults.http.tls import HANDSHAKE, Hello, Session
from stagestorm.faults.http.upstream import HTTP_1, HTTP_2, Upstream
from stagestorm.hosts import canonical
from stagestorm.record.fault_problems import CertificateRejected

# A client that hangs up any later had given up waiting, or had opened a connection to spare.
_REJECTS_WITHIN_S = 1.0
_REJECTIONS = ("UNKNOWN_CA", "CERTIFICATE")


class Greeter:
    def __init__(self, upstream: Upstream, certificate: Certificate | None) -> None:
        self._upstream = upstream
        self._hosts = certificate.hosts if certificate else []
        self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        # In this order, a client that speaks both is given the one whose calls can be told apart.
        self._context.set_alpn_protocols([HTTP_1, HTTP_2])
        if certificate:
            self._context.load_cert_chain(certificate.file)
        self._alert: str | None = None
        self._shunned = False
        self._accepted = False

    @property
    def rejection(self) -> CertificateRejected | None:
        """A client that pins a certificate, as many others, sends no alert and only hangs up."""
        if self._alert or (self._shunned and not self._accepted):
            return CertificateRejected(self._upstream.dependency, self._alert)
        return None

    async def greet(self, client: Pipe) -> bool:
        """Whether what the client sends can now be read from its buffer."""
        if not client.buffer:
            await client.more()
        if not client.buffer.startswith(HANDSHAKE):
            return True
        if not self._hosts:
            return False
        while not (hello := Hello.read(bytes(client.buffer))):
            await client.more()
        if not await self._ends(hello):
            return False
        began_at = time.monotonic()
        client.end_tls(session := Session(self._context))
        try:
            await client.more()
            self._accepted = True
        finally:
            self._shunned |= time.monotonic() - began_at < _REJECTS_WITHIN_S
            if session.alert and any(word in session.alert for word in _REJECTIONS):
                self._alert = session.alert
        return True

    async def _ends(self, hello: Hello) -> bool:
        named = (canonical(hello.host),) if hello.host else filter(_is_ip, self._hosts)
        if not (hosts := set(named).intersection(self._hosts)):
            return False
        if not any(map(self._upstream.serves_tls_for, hosts)):
            return True
        speaks_http_1 = not hello.protocols or HTTP_1 in hello.protocols
        return speaks_http_1 and await self._upstream.takes_a_go_between()


def _is_ip(host: str) -> bool:
    return ":" in host or host.replace(".", "").isdecimal()
