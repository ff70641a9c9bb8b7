"""Connections to one server: aiohttp's pool, TLS and parser, without its session.

A session builds and checks each request anew, which costs more than all else that an actor does
for one. It also resends a GET whose connection was dropped. What stands in its place here rests on
aiohttp's protocol class, which is not a documented part of it.
"""

import asyncio
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp
from aiohttp.connector import Connection
from aiohttp.http import RawResponseMessage
from yarl import URL

from stagestorm.outbound.company_proxy import CompanyProxy

# A server that closes an idle connection just as we reuse it would be blamed for an error, since
# nothing is retried. So we close first: the shortest common limit is Gunicorn's, at 2 s.
_IDLE_S = 1.5
_MAX_HEADER_BYTES = 65_536
_NO_LIMIT = aiohttp.ClientTimeout(total=None)
_SWITCHING_PROTOCOLS = 101


class Response:
    """Its head has arrived. Leaving it frees the connection, or closes one with more to read."""

    __slots__ = ("_connection", "content", "head")

    def __init__(
        self, connection: Connection, head: RawResponseMessage, content: aiohttp.StreamReader
    ) -> None:
        self.head = head
        self.content = content
        self._connection = connection

    def __enter__(self) -> "Response":
        return self

    def __exit__(self, *_: object) -> None:
        # A server may answer before it has read the whole request.
        if (transport := self._connection.transport) and transport.get_write_buffer_size():
            _drop(self._connection)
        else:
            self._connection.release()


class Connections:
    def __init__(
        self,
        connector: aiohttp.BaseConnector,
        to: URL,
        tls_name: str | None,
        proxy: CompanyProxy | None,
    ) -> None:
        self._connector = connector
        login = {name.decode(): value.decode() for name, value in proxy.headers} if proxy else {}
        self._server = aiohttp.ClientRequest(
            "GET",
            to,
            server_hostname=tls_name,
            proxy=URL(f"http://{proxy.address}") if proxy else None,
            # aiohttp would add the Host on first use, which would change the key of its pool.
            proxy_headers=login | {"Host": to.host_port_subcomponent or ""} if proxy else None,
            loop=asyncio.get_running_loop(),
        )
        # With TLS there is a tunnel. Without, each request is addressed to the proxy.
        self.before_path = str(to) if proxy and not tls_name else ""
        self.headers = login if self.before_path else {}

    async def send(self, request: bytes, *, head_only: bool) -> Response:
        """Raises aiohttp's ClientError, or HttpProcessingError if the reply is not HTTP."""
        connection = await self._connector.connect(self._server, [], _NO_LIMIT)
        try:
            protocol = connection.protocol
            assert protocol is not None
            protocol.set_response_params(
                skip_payload=head_only, read_until_eof=True, max_field_size=_MAX_HEADER_BYTES
            )
            # If the server has hung up already, reading tells how.
            if (transport := protocol.transport) and not transport.is_closing():
                transport.write(request)
            while True:
                head, content = await protocol.read()
                if head.code // 100 != 1 or head.code == _SWITCHING_PROTOCOLS:
                    return Response(connection, head, content)
        except BaseException:
            _drop(connection)
            raise


@asynccontextmanager
async def open_connections(
    to: URL, tls_name: str | None, proxy: CompanyProxy | None
) -> AsyncIterator[Connections]:
    """`tls_name` is the name that the certificate must have."""
    async with aiohttp.TCPConnector(
        limit=0,
        keepalive_timeout=_IDLE_S,
        # A look-up needs a file too, and one that failed for want of it would look like an outage.
        ttl_dns_cache=None,
        # aiohttp's own context is made on import, which may be before SSL_CERT_FILE is set.
        ssl=ssl.create_default_context() if tls_name else True,
    ) as connector:
        yield Connections(connector, to, tls_name, proxy)


def _drop(connection: Connection) -> None:
    """Closing alone would wait for a server that has stopped reading."""
    if (transport := connection.transport) and transport.get_write_buffer_size():
        transport.abort()
    connection.close()
