"""An HTTP client that sends each request once, without delay, to the server that the plan names.

It uses aiohttp's pool, TLS and parser, but not its session. A session builds and checks each
request anew, which costs more than everything else an actor does for one. It also resends a GET
whose connection was dropped. Doing without it relies on aiohttp's undocumented protocol class.
"""

import asyncio
import errno
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any
from urllib.parse import quote
from urllib.request import getproxies_environment

import aiohttp
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError, RawResponseMessage
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from stagestorm.masking import basic_credentials
from stagestorm.outbound.company_proxy import CompanyProxy, proxy_for
from stagestorm.outbound.forward_server import OWN_ANSWER
from stagestorm.plan.template import (
    NotInReply,
    Template,
    TemplatePart,
    as_text,
    in_header,
    in_url,
    needs_reply,
    split,
)
from stagestorm.processes.limits import allow_many_open_files
from stagestorm.targets.base import (
    CURRENT,
    BadReply,
    CallResult,
    ConversationState,
    Failure,
    ServerRoute,
    TargetCall,
)
from stagestorm.targets.body import MULTIPART
from stagestorm.targets.http import HttpServerKind
from stagestorm.targets.reply import HttpReply

# A server that closes an idle connection just as we reuse it would be blamed for an error, since
# nothing is retried. So we close first: the shortest common limit is Gunicorn's, at 2 s.
_IDLE_S = 1.5
_MAX_HEADER_BYTES = 65_536
_NO_LIMIT = aiohttp.ClientTimeout(total=None)
_SWITCHING_PROTOCOLS = 101
_LOCAL_SHORTAGES = {errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM}
_USUALLY_EMPTY = ("GET", "HEAD", "OPTIONS")
_as_written = partial(quote, safe="/?:@!$&'()*+,;=%[]")


class HttpClient:
    def __init__(
        self,
        pool: "_Pool",
        settings: HttpServerKind,
        origin: URL,
        path: str,
        headers: Mapping[str, str],
    ) -> None:
        """The plan's own headers take the place of those in `headers`."""
        self._pool = pool
        self._max_bytes = settings.max_reply_bytes
        self._origin = origin
        self._before_path = pool.before_path
        self._path = Template(
            ["" if path.startswith("/") else "/", *split(path, in_url, _as_written)]
        )
        usual = {name: v for name, v in headers.items() if settings.header(name.lower()) is None}
        usual |= pool.headers
        first = {name: v for name, v in settings.headers.items() if not needs_reply(v)}
        self._first_headers = Template(_header_parts(usual, first))
        self._later_headers = Template(_header_parts(usual, settings.headers))
        self._cookie = Template(split(settings.header("cookie") or "", in_header))
        self._content_type = Template(split(settings.header("content-type") or "", in_header))

    async def send(
        self,
        method: str,
        call: TargetCall,
        body: Callable[[Mapping[str, Any]], tuple[str, str]] | None,
        read: Callable[[HttpReply], Awaitable[CallResult]],
        not_2xx: Callable[[HttpReply, str], CallResult] = HttpReply.failure,
    ) -> CallResult:
        """`body` gives the text and its content type. `read` gets the reply if it is a 2xx."""
        values, session = _placeholder_values(call), call.session
        try:
            path = self._path.fill(values)
            request = self._request_bytes(
                method, path, call, values, body(values) if body else None
            )
        except NotInReply as error:
            return Failure.not_in_reply(error)
        except ValueError as error:
            return Failure("unfilled_placeholder", str(error), unsent=True)
        head_only = method == "HEAD"
        try:
            connection, head, content = await self._pool.send(request, head_only=head_only)
            try:
                if self._before_path and OWN_ANSWER in head.headers.items():
                    return Failure("proxy", head.reason, unsent=True)
                reply = HttpReply(head, content, self._max_bytes, head_only)
                if trace := CURRENT.get():
                    trace.status = reply.status
                if session:
                    self._keep_headers(session, path, head.headers)
                if 200 <= reply.status < 300:
                    return await read(reply)
                return not_2xx(reply, await reply.error_body())
            finally:
                _release(connection)
        except BadReply as bad:
            return bad.failure
        except HttpProcessingError as error:
            return Failure("bad_reply", f"it is not HTTP: {error.message}")
        except aiohttp.ClientError as error:
            return _failure(error)

    def _request_bytes(
        self,
        method: str,
        path: str,
        call: TargetCall,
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

    def _keep_headers(
        self, session: ConversationState, path: str, headers: CIMultiDictProxy[str]
    ) -> None:
        session.replies.insert(0, {"headers": headers})
        if cookies := headers.getall("Set-Cookie", ()):
            session.cookies = session.cookies or CookieJar()
            session.cookies.keep(cookies, self._url(path))

    def _url(self, path: str) -> URL:
        return self._origin.with_path(path.partition("?")[0], encoded=True)


def _header_parts(usual: Mapping[str, str], own: Mapping[str, str]) -> Iterator[TemplatePart]:
    """All headers except Cookie and Content-Type, which are decided for each request."""
    for name, value in usual.items():
        yield f"{name}: {value}\r\n"
    for name, value in own.items():
        if name.lower() not in ("cookie", "content-type"):
            yield from (f"{name}: ", *split(value, in_header), "\r\n")


@asynccontextmanager
async def open_client(
    settings: HttpServerKind,
    route: ServerRoute,
    path: str,
    headers: Mapping[str, str] | None = None,
) -> AsyncIterator[HttpClient]:
    address = route.address(settings)
    # Built from the parsed address, so that no other parser can find another host in it.
    origin = URL.build(scheme=address.scheme, host=address.host, port=address.port)
    sent = CIMultiDict({"Host": origin.host_port_subcomponent or "", "User-Agent": "stagestorm"})
    sent.update(aiohttp.ClientRequest.DEFAULT_HEADERS.items())
    sent.update(headers or {})
    if address.login:
        sent["Authorization"] = f"Basic {basic_credentials(address.login)}"
    host, port = route.connect_to(settings)
    to = origin.with_host(host).with_port(port)
    tls_name = origin.raw_host if address.scheme == "https" else None
    # In an actor this is the run's forward proxy, which is set only if the user has a proxy too.
    proxy = proxy_for(address.scheme, to.host or "", to.port or 0, getproxies_environment())
    allow_many_open_files()
    async with aiohttp.TCPConnector(
        limit=0,
        keepalive_timeout=_IDLE_S,
        # A look-up needs a file too, and one that failed for want of it would look like an outage.
        ttl_dns_cache=None,
        # aiohttp's own context is made on import, which may be before SSL_CERT_FILE is set.
        ssl=ssl.create_default_context() if tls_name else True,
    ) as connector:
        yield HttpClient(_Pool(connector, to, tls_name, proxy), settings, origin, path, sent)


def _failure(error: aiohttp.ClientError) -> Failure:
    if isinstance(error, aiohttp.ClientSSLError):
        return Failure("tls", str(error))
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return Failure("proxy", error.message, unsent=True)
    if isinstance(error, aiohttp.ClientConnectorError):
        if error.os_error.errno in _LOCAL_SHORTAGES:
            message = f"this machine had no socket or port to spare: {error.os_error.strerror}"
            return Failure("out_of_sockets", message, unsent=True)
        if isinstance(error, aiohttp.ClientProxyConnectionError):
            return Failure("proxy", f"the run's forward proxy is down: {error}", unsent=True)
        return Failure("cannot_connect", str(error))
    if isinstance(error, aiohttp.ClientPayloadError):
        return Failure("cut_off", str(error))
    return Failure("disconnected", str(error))


def _placeholder_values(call: TargetCall) -> dict[str, Any]:
    return {
        "input": call.input,
        "metadata": call.metadata,
        # Text, as it is in a case's checks, so that the two compare equal.
        "request_id": str(call.request),
        "reply": call.session.replies if call.session else (),
        "messages": [*call.messages, *_as_messages(call.input)],
    }


def _as_messages(sent: Any) -> list[Any]:
    """An input may be messages already, or the parts of one, such as text and an image."""
    if isinstance(sent, list) and sent and all(isinstance(item, dict) for item in sent):
        if all("role" in item for item in sent):
            return sent
        if all("type" in item for item in sent):
            return [{"role": "user", "content": sent}]
    return [{"role": "user", "content": as_text(sent)}]


class _Pool:
    """The connections to one server. `tls_name` is the name that its certificate must have."""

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

    async def send(
        self, request: bytes, *, head_only: bool
    ) -> tuple[Connection, RawResponseMessage, aiohttp.StreamReader]:
        """Returns once the reply's head has arrived. Raises ClientError or HttpProcessingError."""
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
                    return connection, head, content
        except BaseException:
            _drop(connection)
            raise


def _release(connection: Connection) -> None:
    """Frees the connection for another request. aiohttp closes one with more to read."""
    # A server may answer before it has read the whole request.
    if (transport := connection.transport) and transport.get_write_buffer_size():
        _drop(connection)
    else:
        connection.release()


def _drop(connection: Connection) -> None:
    """Closing alone would wait for a server that has stopped reading."""
    if (transport := connection.transport) and transport.get_write_buffer_size():
        transport.abort()
    connection.close()


class CookieJar:
    """The cookies of one conversation."""

    def __init__(self) -> None:
        # `unsafe` lets a server that is named by its IP address set them.
        self._jar = aiohttp.CookieJar(unsafe=True, quote_cookie=False)

    def header(self, url: URL, stated: str) -> str:
        """`stated` is the plan's own header. The server's cookie wins if both have a name."""
        kept = self._jar.filter_cookies(_as_secure(url))
        pairs = (pair.strip() for pair in stated.split(";"))
        own = [pair for pair in pairs if pair and pair.partition("=")[0] not in kept]
        # A browser sends a value as it was set. The filter gives it with its quotes undone.
        as_set = {(one.key, one.value): one.coded_value for one in self._jar}
        sent = (f"{name}={as_set.get((name, one.value), one.value)}" for name, one in kept.items())
        return "; ".join([*own, *sent])

    def keep(self, set_cookie_headers: Sequence[str], url: URL) -> None:
        self._jar.update_cookies_from_headers(set_cookie_headers, _as_secure(url))


def _as_secure(url: URL) -> URL:
    """A server that is tested without its TLS front end still sets `Secure`."""
    return url.with_scheme("https")
