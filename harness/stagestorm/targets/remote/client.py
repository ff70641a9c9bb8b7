"""An HTTP client that sends each request once, at once, to the one server that the plan names."""

import errno
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any
from urllib.parse import quote
from urllib.request import getproxies_environment

import aiohttp
from aiohttp.http import HttpProcessingError
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from stagestorm.masking import basic_credentials
from stagestorm.outbound.company_proxy import proxy_for
from stagestorm.outbound.forward_server import OWN_ANSWER
from stagestorm.plan.address import Address
from stagestorm.plan.body import MULTIPART
from stagestorm.plan.remote import Server
from stagestorm.plan.template import (
    NotInReply,
    Part,
    Template,
    in_header,
    in_url,
    needs_reply,
    split,
)
from stagestorm.processes.limits import allow_many_open_files
from stagestorm.processes.supervisor import LOOPBACK
from stagestorm.targets.base import BadReply, Call, Failure, Result, Route, Session
from stagestorm.targets.remote.connections import Connections, open_connections
from stagestorm.targets.remote.cookies import Cookies
from stagestorm.targets.remote.reply import Reply
from stagestorm.targets.remote.values import values_of
from stagestorm.targets.trace import CURRENT

_OUR_SHORTAGES = {errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM}
_USUALLY_EMPTY = ("GET", "HEAD", "OPTIONS")
_as_written = partial(quote, safe="/?:@!$&'()*+,;=%[]")


class Client:
    def __init__(
        self,
        connections: Connections,
        settings: Server,
        origin: URL,
        path: str,
        headers: Mapping[str, str],
    ) -> None:
        """The plan's own headers take the place of those in `headers`."""
        self._connections = connections
        self._most_bytes = settings.max_reply_bytes
        self._origin = origin
        self._before_path = connections.before_path
        self._path = Template(
            ["" if path.startswith("/") else "/", *split(path, in_url, _as_written)]
        )
        usual = {name: v for name, v in headers.items() if settings.header(name.lower()) is None}
        usual |= connections.headers
        first = {name: v for name, v in settings.headers.items() if not needs_reply(v)}
        self._first_headers = Template(_header_parts(usual, first))
        self._later_headers = Template(_header_parts(usual, settings.headers))
        self._cookie = Template(split(settings.header("cookie") or "", in_header))
        self._content_type = Template(split(settings.header("content-type") or "", in_header))

    async def send(
        self,
        method: str,
        call: Call,
        body: Callable[[Mapping[str, Any]], tuple[str, str]] | None,
        read: Callable[[Reply], Awaitable[Result]],
        refused: Callable[[Reply, str], Result] = Reply.failure,
    ) -> Result:
        """`body` gives the text and its content type. `read` gets the reply if it is a 2xx."""
        values, session = values_of(call), call.session
        try:
            path = self._path.fill(values)
            request = self._written(method, path, call, values, body(values) if body else None)
        except NotInReply as error:
            return Failure.not_in_reply(error)
        except ValueError as error:
            return Failure("unfilled_placeholder", str(error), unsent=True)
        head_only = method == "HEAD"
        try:
            with await self._connections.send(request, head_only=head_only) as response:
                if self._before_path and OWN_ANSWER in response.head.headers.items():
                    return Failure("proxy", response.head.reason, unsent=True)
                reply = Reply(response, self._most_bytes, head_only)
                if trace := CURRENT.get():
                    trace.status = reply.status
                if session:
                    self._remember(session, path, response.head.headers)
                if 200 <= reply.status < 300:
                    return await read(reply)
                return refused(reply, await reply.complaint())
        except BadReply as bad:
            return bad.failure
        except HttpProcessingError as error:
            return Failure("bad_reply", f"it is not HTTP: {error.message}")
        except aiohttp.ClientError as error:
            return _failure(error)

    def _written(
        self,
        method: str,
        path: str,
        call: Call,
        values: Mapping[str, Any],
        body: tuple[str, str] | None,
    ) -> bytes:
        headers = self._later_headers if call.follows_a_reply else self._first_headers
        head = f"{method} {self._before_path}{path} HTTP/1.1\r\n{headers.fill(values)}"
        cookie = self._cookie.fill(values) if self._cookie.parts else ""
        if call.session and call.session.cookies:
            cookie = call.session.cookies.header(self._url(path), cookie)
        if cookie:
            head += f"Cookie: {cookie}\r\n"
        stated = self._content_type.fill(values) if self._content_type.parts else ""
        # Only the body knows the boundary between its parts.
        if body and (not stated or body[1].startswith(MULTIPART)):
            stated = body[1]
        if stated:
            head += f"Content-Type: {stated}\r\n"
        data = body[0].encode() if body else b""
        if body or method not in _USUALLY_EMPTY:
            head += f"Content-Length: {len(data)}\r\n"
        return f"{head}\r\n".encode() + data

    def _remember(self, session: Session, path: str, headers: CIMultiDictProxy[str]) -> None:
        session.replies.insert(0, {"headers": headers})
        if cookies := headers.getall("Set-Cookie", ()):
            session.cookies = session.cookies or Cookies()
            session.cookies.keep(cookies, self._url(path))

    def _url(self, path: str) -> URL:
        return self._origin.with_path(path.partition("?")[0], encoded=True)


def _header_parts(usual: Mapping[str, str], own: Mapping[str, str]) -> Iterator[Part]:
    """But for the cookies and the content type, which are decided for each request."""
    for name, value in usual.items():
        yield f"{name}: {value}\r\n"
    for name, value in own.items():
        if name.lower() not in ("cookie", "content-type"):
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
    # In an actor this is the run's forward proxy, and only where the user has a proxy to go on to.
    proxy = proxy_for(address.scheme, to.host or "", to.port or 0, getproxies_environment())
    allow_many_open_files()
    async with open_connections(to, tls_name, proxy) as connections:
        yield Client(connections, settings, origin, path, sent)


def _failure(error: aiohttp.ClientError) -> Failure:
    if isinstance(error, aiohttp.ClientSSLError):
        return Failure("tls", str(error))
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return Failure("proxy", error.message, unsent=True)
    if isinstance(error, aiohttp.ClientConnectorError):
        if error.os_error.errno in _OUR_SHORTAGES:
            message = f"this machine had no socket or port to spare: {error.os_error.strerror}"
            return Failure("out_of_sockets", message, unsent=True)
        if isinstance(error, aiohttp.ClientProxyConnectionError):
            return Failure("proxy", f"the run's forward proxy is down: {error}", unsent=True)
        return Failure("cannot_connect", str(error))
    if isinstance(error, aiohttp.ClientPayloadError):
        return Failure("cut_off", str(error))
    return Failure("disconnected", str(error))
