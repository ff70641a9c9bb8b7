"""The one server that a port of the proxy leads to."""

import asyncio
import errno
import re
import socket
import ssl
from contextlib import suppress
from typing import Any

from stagestorm.faults.http.control import Open
from stagestorm.faults.http.framing import Head
from stagestorm.faults.http.pipe import Dropped, Pipe
from stagestorm.hosts import canonical, endpoint
from stagestorm.outbound.authority import trusting_as_the_user_does
from stagestorm.outbound.company_proxy import CompanyProxyError
from stagestorm.processes.supervisor import LOOPBACK
from stagestorm.record.fault_problems import (
    CertificateUntrusted,
    OutOfSockets,
    TlsFailed,
    UpstreamProxyFailed,
)
from stagestorm.record.problems import Reason

HTTP_1, HTTP_2 = "http/1.1", "h2"

# Not EADDRNOTAVAIL, which `localhost` also gives when it is down and the machine has no IPv6.
_OUR_SHORTAGES = {errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM}
_HTTP_2_PREFACE = b"PRI * HTTP/2"
_CERTIFICATE_REQUEST = (22, 13)  # The types of its record and of its message.
_SURVEY_TIMEOUT_S = 5.0
_LOOPBACK = LOOPBACK.encode()


class Upstream:
    def __init__(self, route: Open, problems: set[Reason]) -> None:
        self.dependency = route.dependency
        self._route = route
        self._problems = problems
        self._aliases = {alias.encode() for alias in route.aliases}
        # A company's proxy takes plain HTTP as requests, since it seldom opens a tunnel to port 80.
        self._relaying_proxy = None if route.tls else route.company_proxy
        self._contexts = {name: _context(name) for name in (HTTP_1, HTTP_2) if route.tls}
        self._survey_context = _context() if route.tls and route.certificate else None
        self._surveying: asyncio.Task[bool | None] | None = None

    def addressed(self, request: Head) -> Head:
        """A `Host` that names neither the proxy nor an alias is the client's choice, and stays."""
        host, sent = (self._route.host_header or "").encode(), request[b"host"]
        if host and sent != host and (self._names_proxy(sent) or sent.lower() in self._aliases):
            request = request.changed({b"host": host})
        if proxy := self._relaying_proxy:
            origin = endpoint(self._route.upstream_host, self._route.upstream_port).encode()
            request = Head(re.sub(rb"\A(\S+ )/", rb"\1http://%s/" % origin, request.raw))
            request = request.changed({name.lower(): value for name, value in proxy.headers})
        return request

    def _names_proxy(self, host: bytes) -> bool:
        name, _, port = host.partition(b":")
        return name == _LOOPBACK and port != b"%d" % self._route.upstream_port

    def serves_tls_for(self, host: str) -> bool:
        return self._route.tls and host == canonical(self._route.upstream_host)

    async def takes_a_go_between(self) -> bool:
        """Whether it serves the proxy as it would the client. Asked until it has once answered."""
        if not self._surveying or (self._surveying.done() and self._surveying.result() is None):
            self._surveying = asyncio.create_task(self._survey())
        return await asyncio.shield(self._surveying) is not False

    async def connect(self, opening: bytes = b"", *, raw: bool = False) -> Pipe:
        """`opening` is how the client began, if not with HTTP/1. Raises Dropped."""
        protocol = HTTP_2 if opening.startswith(_HTTP_2_PREFACE) else HTTP_1
        try:
            if self._relaying_proxy and not (opening or raw):
                return await _pipe_over(await self._relaying_proxy.connect())
            return await self._dial(None if raw else self._contexts.get(protocol))
        except OSError as error:
            self._note(error)
            raise Dropped from None

    async def _dial(self, context: ssl.SSLContext | None) -> Pipe:
        host, port = self._route.upstream_host, self._route.upstream_port
        if proxy := self._route.company_proxy:
            return await _pipe_over(await proxy.tunnel(host, port), context, host)
        _, pipe = await asyncio.get_running_loop().create_connection(Pipe, host, port, ssl=context)
        return pipe

    async def _survey(self) -> bool | None:
        """Not if it asks for the client's certificate, lacks HTTP/1 or is not trusted."""
        context, messages = self._survey_context, set()
        assert context

        def hear(_: Any, _way: str, _version: int, content: int, message: int, _data: Any) -> None:
            messages.add((content, message))

        # `ssl` has no public way to tell that a server asked for a certificate.
        context._msg_callback = hear  # type: ignore[attr-defined]
        try:
            async with asyncio.timeout(_SURVEY_TIMEOUT_S):
                speaks_http_1 = await self._speaks_http_1(context)
        except OSError as error:
            # The client then meets the same server, and decides for itself.
            if _CERTIFICATE_REQUEST in messages or isinstance(error, ssl.SSLError):
                return False
            self._note(error)
            return None
        return speaks_http_1 and _CERTIFICATE_REQUEST not in messages

    async def _speaks_http_1(self, context: ssl.SSLContext) -> bool:
        """A server that is offered nothing that it speaks may refuse, or may only keep silent."""
        if await self._picks(context, HTTP_1, HTTP_2) != HTTP_2:
            return True
        with suppress(ssl.SSLError):
            return await self._picks(context, HTTP_1) == HTTP_1
        return False

    async def _picks(self, context: ssl.SSLContext, *protocols: str) -> str | None:
        context.set_alpn_protocols(protocols)
        pipe = await self._dial(context)
        picked: str | None = pipe.transport.get_extra_info("ssl_object").selected_alpn_protocol()
        pipe.close()
        return picked

    def _note(self, error: OSError) -> None:
        """The client sees only a dropped connection, so it cannot say that the fault was ours."""
        if isinstance(error, ssl.SSLCertVerificationError):
            why = error.verify_message.rstrip(".")
            self._problems.add(CertificateUntrusted(self.dependency, why))
        elif isinstance(error, ssl.SSLError):
            self._problems.add(TlsFailed(self.dependency, str(error.reason)))
        elif isinstance(error, CompanyProxyError):
            self._problems.add(UpstreamProxyFailed(self.dependency, str(error)))
        elif error.errno in _OUR_SHORTAGES:
            self._problems.add(OutOfSockets(self.dependency))


async def _pipe_over(
    connection: socket.socket, context: ssl.SSLContext | None = None, host: str | None = None
) -> Pipe:
    _, pipe = await asyncio.get_running_loop().create_connection(
        Pipe, sock=connection, ssl=context, server_hostname=host if context else None
    )
    return pipe


def _context(*protocols: str) -> ssl.SSLContext:
    context = trusting_as_the_user_does()
    context.set_alpn_protocols(protocols)
    return context
