"""The one server that a port of the proxy leads to."""

import asyncio
import errno
import ssl

from stagestorm.faults.http.control import Open
from stagestorm.faults.http.framing import Head
from stagestorm.faults.http.pipe import Dropped, Pipe
from stagestorm.record.problems import CertificateUntrusted, OutOfSockets, Reason, TlsFailed
from stagestorm.services.supervisor import LOOPBACK

# Not EADDRNOTAVAIL, which `localhost` also gives when it is down and the machine has no IPv6.
_OUR_SHORTAGES = {errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM}
_TLS_HANDSHAKE = b"\x16"
_HTTP_2 = b"PRI * HTTP/2"


class Upstream:
    def __init__(self, route: Open, problems: set[Reason]) -> None:
        self.dependency = route.dependency
        self._route = route
        self._problems = problems
        self._contexts = {name: _context(name) for name in ("http/1.1", "h2") if route.tls}

    def addressed(self, request: Head) -> Head:
        """A `Host` that is not the proxy's address was the client's own choice, and is kept."""
        if (host := self._route.host_header) and request[b"host"].startswith(LOOPBACK.encode()):
            return request.changed({b"host": host.encode()})
        return request

    async def connect(self, opening: bytes = b"") -> Pipe:
        """`opening` is how the client began, if not with HTTP/1. Raises Dropped."""
        context = self._contexts.get("h2" if opening.startswith(_HTTP_2) else "http/1.1")
        try:
            _, pipe = await asyncio.get_running_loop().create_connection(
                Pipe,
                self._route.upstream_host,
                self._route.upstream_port,
                ssl=None if opening.startswith(_TLS_HANDSHAKE) else context,
            )
        except OSError as error:
            self._note(error)
            raise Dropped from None
        return pipe

    def _note(self, error: OSError) -> None:
        """The client sees only a dropped connection, so it cannot say that the fault was ours."""
        if isinstance(error, ssl.SSLCertVerificationError):
            why = error.verify_message.rstrip(".")
            self._problems.add(CertificateUntrusted(self.dependency, why))
        elif isinstance(error, ssl.SSLError):
            self._problems.add(TlsFailed(self.dependency, str(error.reason)))
        elif error.errno in _OUR_SHORTAGES:
            self._problems.add(OutOfSockets(self.dependency))


def _context(protocol: str) -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.set_alpn_protocols([protocol])
    return context
