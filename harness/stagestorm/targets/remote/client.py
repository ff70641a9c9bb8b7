"""An HTTP client that sends each request once, at once, to the one server that the plan names."""

import errno
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any
from urllib.parse import quote

import aiohttp
from aiohttp.http import HttpProcessingError
from multidict import CIMultiDict
from yarl import URL

from stagestorm.limits import allow_many_open_files
from stagestorm.masking import basic_credentials
from stagestorm.plan.address import Address
from stagestorm.plan.remote import Server
from stagestorm.plan.template import Part, Template, in_header, in_url, split
from stagestorm.record.rows import Exchange
from stagestorm.services.supervisor import LOOPBACK
from stagestorm.targets.base import Failure, Result, Route
from stagestorm.targets.remote.connections import Connections, open_connections
from stagestorm.targets.remote.reply import BadReply, Reply, note

_OUR_SHORTAGES = {errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM}
_USUALLY_EMPTY = ("GET", "HEAD", "OPTIONS")
_as_written = partial(quote, safe="/?:@!$&'()*+,;=%[]")


class Client:
    def __init__(
        self, connections: Connections, settings: Server, path: str, headers: Mapping[str, str]
    ) -> None:
        """The plan's own headers take the place of those in `headers`."""
        self._connections = connections
        self._most_bytes = settings.max_reply_bytes
        self._head = Template(_head(path, headers, settings))
        self._states_type = settings.header("content-type") is not None

    async def send(
        self,
        method: str,
        values: Mapping[str, Any],
        body: Callable[[Mapping[str, Any]], tuple[str, str]] | None,
        read: Callable[[Reply], Awaitable[Result]],
    ) -> Result:
        """`body` gives the text and its content type. `read` gets the reply if it is a 2xx."""
        try:
            request = self._written(method, values, body(values) if body else None)
        except ValueError as error:
            return Failure("unfilled_placeholder", str(error), unsent=True)
        head_only = method == "HEAD"
        try:
            with await self._connections.send(request, head_only=head_only) as response:
                reply = Reply(response, self._most_bytes, head_only)
                note(Exchange(reply.status))
                return await (read(reply) if 200 <= reply.status < 300 else reply.refusal())
        except BadReply as bad:
            return bad.failure
        except HttpProcessingError as error:
            return Failure("bad_reply", f"it is not HTTP: {error.message}")
        except aiohttp.ClientError as error:
            return _failure(error)

    def _written(
        self, method: str, values: Mapping[str, Any], body: tuple[str, str] | None
    ) -> bytes:
        head, data = f"{method} {self._head.fill(values)}", body[0].encode() if body else b""
        if body and not self._states_type:
            head += f"Content-Type: {body[1]}\r\n"
        if body or method not in _USUALLY_EMPTY:
            head += f"Content-Length: {len(data)}\r\n"
        return f"{head}\r\n".encode() + data


def _head(path: str, headers: Mapping[str, str], settings: Server) -> Iterator[Part]:
    """From after the method, up to the headers that describe the body."""
    yield "" if path.startswith("/") else "/"
    yield from split(path, in_url, _as_written)
    yield " HTTP/1.1\r\n"
    for name, value in headers.items():
        if settings.header(name.lower()) is None:
            yield f"{name}: {value}\r\n"
    for name, value in settings.headers.items():
        yield from (f"{name}: ", *split(value, in_header), "\r\n")


@asynccontextmanager
async def open_client(
    settings: Server, route: Route, path: str, headers: Mapping[str, str] | None = None
) -> AsyncIterator[Client]:
    address = Address.parse(route.origin) if route.origin else settings.address
    # `check` builds the target without starting its server, and sends nothing.
    address = address or Address(LOOPBACK, 0, "http://")
    # Built from the parsed address, so that no other parser can find another host in it.
    origin = URL.build(scheme=address.scheme, host=address.host, port=address.port)
    sent = CIMultiDict({"Host": origin.host_port_subcomponent or "", "User-Agent": "stagestorm"})
    sent.update(aiohttp.ClientRequest.DEFAULT_HEADERS.items())
    sent.update(headers or {})
    if address.login:
        sent["Authorization"] = f"Basic {basic_credentials(address.login)}"
    to = origin.with_host(LOOPBACK).with_port(route.proxy_port) if route.proxy_port else origin
    tls_name = origin.raw_host if address.scheme == "https" else None
    allow_many_open_files()
    async with open_connections(to, tls_name) as connections:
        yield Client(connections, settings, path, sent)


def _failure(error: aiohttp.ClientError) -> Failure:
    if isinstance(error, aiohttp.ClientSSLError):
        return Failure("tls", str(error))
    if isinstance(error, aiohttp.ClientConnectorError):
        if error.os_error.errno in _OUR_SHORTAGES:
            message = f"this machine had no socket or port to spare: {error.os_error.strerror}"
            return Failure("out_of_sockets", message, unsent=True)
        return Failure("cannot_connect", str(error))
    if isinstance(error, aiohttp.ClientPayloadError):
        return Failure("cut_off", str(error))
    return Failure("disconnected", str(error))
