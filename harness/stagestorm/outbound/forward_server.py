"""The forward proxy's process, which carries the bytes between the user's programs and servers.

Every run starts it, so it imports little. Only requests are parsed. What a server sends, and how it
hangs up, reaches the client unchanged.
"""

import asyncio
import json
import os
import socket
import struct
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from urllib.parse import urlsplit

import h11
import uvloop

from stagestorm.inprocess.policy import Attempt
from stagestorm.outbound.company_proxy import Proxy, ProxyError
from stagestorm.outbound.forward_gateway import (
    LOOPBACK,
    SETTINGS_VARIABLE,
    Destination,
    Gateway,
    Refusal,
    Settings,
    Upstream,
)
from stagestorm.processes.limits import allow_many_open_files

_BACKLOG = max(4096, socket.SOMAXCONN)
_READ_BYTES = 1 << 18
_FOR_THE_PROXY = (b"proxy-authorization", b"proxy-connection")
_STATUS = slice(len("HTTP/1.1 "), len("HTTP/1.1 200"))
_LINGER_S = 5.0


class _Client:
    """One connection of a program's. Each of its requests may be for another server."""

    def __init__(
        self, gateway: Gateway, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._gateway = gateway
        self._reader = reader
        self._writer = writer
        self._upstream: Upstream | None = None
        self._answering: asyncio.Task[None] | None = None
        self._awaits_answer = False
        self._is_tunnel = False

    async def serve(self) -> None:
        try:
            await self._serve_requests()
        except Refusal as refusal:
            await self._refuse(refusal)
        except (OSError, h11.RemoteProtocolError):
            # A refused connection cannot be had through a proxy. The nearest is a reset: a 502
            # would be an answer, which clients neither retry nor report in the same way.
            _reset(self._writer)
            if self._upstream:
                _reset(self._upstream.writer)
        finally:
            self._leave_upstream()
            self._writer.close()

    async def _serve_requests(self) -> None:
        data = b""
        while data := data or await self._reader.read(_READ_BYTES):
            if self._upstream and self._is_tunnel:
                await _send(self._upstream.writer, data)
                data = b""
            else:
                data = await self._pass_on_request(data)
        if self._upstream and self._answering:
            _end(self._upstream.writer)
            await self._answering

    async def _pass_on_request(self, data: bytes) -> bytes:
        """`data` is how it begins. Returns what has been read past its end."""
        parser = h11.Connection(h11.SERVER, max_incomplete_event_size=_READ_BYTES)
        parser.receive_data(data)
        while not isinstance(request := parser.next_event(), h11.Request):
            parser.receive_data(await self._reader.read(_READ_BYTES))
        upstream, data = await self._upstream_for(request), parser.trailing_data[0]
        if request.method == b"CONNECT":
            self._is_tunnel = True
            self._writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
            return data

        self._awaits_answer = True
        head = _head(request, upstream.proxy)
        while not isinstance(event := parser.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                await _send(upstream.writer, head + data)
                head, data = b"", await self._reader.read(_READ_BYTES)
                parser.receive_data(data)
        rest = parser.trailing_data[0]
        await _send(upstream.writer, head + data.removesuffix(rest))
        return rest

    async def _upstream_for(self, request: h11.Request) -> Upstream:
        login, to = self._gateway.login(request), Destination.of(request)
        if not self._upstream or self._upstream.to != to:
            self._leave_upstream()
            agent = dict(request.headers).get(b"user-agent", b"")
            program = agent.partition(b" ")[0].decode("latin-1") or None
            try:
                self._upstream = await self._gateway.open(to, login, program)
            except ProxyError as error:
                raise self._blocked(to, error) from None
            self._answering = asyncio.create_task(self._pass_on_answers(self._upstream))
        return self._upstream

    async def _pass_on_answers(self, upstream: Upstream) -> None:
        try:
            while data := await upstream.reader.read(_READ_BYTES):
                if self._awaits_answer:
                    self._awaits_answer, self._is_tunnel = False, data[_STATUS] == b"101"
                    if upstream.proxy and data[_STATUS] == b"407":
                        refusal = self._blocked(upstream.to, upstream.proxy.refusal(407))
                        await _send(self._writer, refusal.answer)
                        break
                await _send(self._writer, data)
            _end(self._writer)
        except OSError:
            _reset(self._writer)

    def _blocked(self, to: Destination, error: ProxyError) -> Refusal:
        self._gateway.note(Attempt(to.host, to.port, "blocked", why=str(error)))
        return Refusal(HTTPStatus.BAD_GATEWAY, str(error))

    async def _refuse(self, refusal: Refusal) -> None:
        """Closing with a body unread would reset the connection, and could lose the answer."""
        self._leave_upstream()
        with suppress(OSError):
            await _send(self._writer, refusal.answer)
            _end(self._writer)
            async with asyncio.timeout(_LINGER_S):
                while await self._reader.read(_READ_BYTES):
                    pass

    def _leave_upstream(self) -> None:
        if self._upstream and self._answering:
            self._answering.cancel()
            self._upstream.writer.close()
            self._upstream = None


def _head(request: h11.Request, proxy: Proxy | None) -> bytes:
    """As the client would have sent it to the server, or to the user's own proxy."""
    target = request.target
    headers = [
        pair for pair in request.headers.raw_items() if pair[0].lower() not in _FOR_THE_PROXY
    ]
    if proxy:
        headers += proxy.headers
    else:
        url = urlsplit(target)
        target = b"/" + target[len(url.scheme + b"://" + url.netloc) :].removeprefix(b"/")
    line = b"%b %b HTTP/%b" % (request.method, target, request.http_version)
    return b"\r\n".join([line, *map(b": ".join, headers), b"\r\n"])


async def _send(writer: asyncio.StreamWriter, data: bytes) -> None:
    if writer.is_closing():
        raise BrokenPipeError
    writer.write(data)
    await writer.drain()


def _end(writer: asyncio.StreamWriter) -> None:
    """The other side may still send, unless this is TLS."""
    if writer.can_write_eof() and not writer.is_closing():
        writer.write_eof()
    else:
        writer.close()


def _reset(writer: asyncio.StreamWriter) -> None:
    if not writer.is_closing():
        at_once = struct.pack("ii", 1, 0)
        with suppress(OSError):
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, at_once)
        writer.transport.abort()


async def _serve(settings: Settings) -> None:
    gateway = Gateway(settings)
    # The loop holds a task only weakly, and nothing else holds one whose client has hung up.
    clients: set[asyncio.Task[None]] = set()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        clients.add(task := asyncio.create_task(_Client(gateway, reader, writer).serve()))
        task.add_done_callback(clients.remove)

    server = await asyncio.start_server(accept, LOOPBACK, settings.port, backlog=_BACKLOG)
    await asyncio.to_thread(Path(settings.ready_file).touch)
    await server.serve_forever()


if __name__ == "__main__":
    allow_many_open_files()
    uvloop.run(_serve(Settings(*json.loads(os.environ[SETTINGS_VARIABLE]))))
