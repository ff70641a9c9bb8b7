"""What the forward proxy decides: who may use it, and where each request goes."""

import asyncio
import hmac
import ssl
from base64 import b64decode
from contextlib import suppress
from functools import cache
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import urlsplit

import h11

from stagestorm.inprocess.policy import Attempt, Policy, canonical, endpoint
from stagestorm.outbound.company_proxy import Proxy, connected_socket, proxy_for

SETTINGS_VARIABLE = "STAGESTORM_FORWARD_PROXY"
"""Other users can read a command line, but not an environment."""
OWN_ANSWER = ("Proxy-Status", "stagestorm")
"""The header that marks an answer as the proxy's own. Its status line then says why."""

LOOPBACK = "127.0.0.1"
_DEFAULT_PORTS = {"http": 80, "ws": 80, "https": 443, "wss": 443, "ftp": 21}


class Settings(NamedTuple):
    port: int
    token: str
    policy: str
    own_proxies: dict[str, str]
    ready_file: str


class Refusal(Exception):
    def __init__(self, status: HTTPStatus, why: str) -> None:
        why = why.encode("unicode_escape").decode()
        self.answer = (
            f"HTTP/1.1 {status.value} {why}\r\n{': '.join(OWN_ANSWER)}\r\n"
            'Proxy-Authenticate: Basic realm="stagestorm"\r\nContent-Type: text/plain\r\n'
            f"Connection: close\r\nContent-Length: {len(why) + 1}\r\n\r\n{why}\n"
        ).encode()


class Destination(NamedTuple):
    scheme: str
    """Empty for a tunnel."""
    host: str
    port: int

    @classmethod
    def of(cls, request: h11.Request) -> "Destination":
        target = request.target.decode()
        with suppress(ValueError, KeyError):
            url = urlsplit(f"//{target}" if request.method == b"CONNECT" else target)
            if url.hostname:
                port = url.port or _DEFAULT_PORTS[url.scheme]
                return cls(url.scheme, canonical(url.hostname), port)
        raise Refusal(HTTPStatus.BAD_REQUEST, "A proxy needs CONNECT HOST:PORT, or a whole URL")


class Login(NamedTuple):
    scheme: str
    """Of the variable that the client obeyed."""
    proxies: dict[str, str]
    """What the client would have chosen from, if the run had not set the variables."""


class Upstream(NamedTuple):
    to: Destination
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    proxy: Proxy | None
    """If the connection is to the user's proxy, and is no tunnel through it."""


class Gateway:
    def __init__(self, settings: Settings) -> None:
        self._token = settings.token.encode()
        self._policy = Policy.from_json(settings.policy)
        self._own_proxies = settings.own_proxies
        self.note = cache(self._policy.note)

    def login(self, request: h11.Request) -> Login:
        """It is `SCHEME:TOKEN`, and may go on with a dot and the app's own proxy, in hex."""
        basic = dict(request.headers).get(b"proxy-authorization", b"").rpartition(b" ")[2]
        with suppress(ValueError):
            scheme, _, password = b64decode(basic).decode().partition(":")
            token, _, in_hex = password.partition(".")
            if hmac.compare_digest(token.encode(), self._token):
                apps = bytes.fromhex(in_hex).decode()
                return Login(scheme, {scheme: apps} if apps else self._own_proxies)
        why = "This proxy serves one Stagestorm run, with the login in its proxy variables"
        raise Refusal(HTTPStatus.PROXY_AUTHENTICATION_REQUIRED, why)

    async def open(self, to: Destination, login: Login, program: str | None) -> Upstream:
        """Raises Refusal, ProxyError, or another OSError if the server cannot be reached."""
        proxy, address = None, (to.host, to.port)
        if port := self._policy.route(*address):
            address = (LOOPBACK, port)
        elif self._policy.allows(to.host):
            self.note(Attempt(*address, "allowed", program=program))
            proxy = proxy_for(login.scheme, *address, login.proxies)
        else:
            self.note(Attempt(*address, "refused", program=program))
            why = f"Stagestorm refused {endpoint(*address)}, since no --allow-host names it"
            raise Refusal(HTTPStatus.FORBIDDEN, why)

        # Some clients, such as axios, send an https URL in the clear and leave TLS to the proxy.
        tls = _tls_context(self._policy.authority) if to.scheme in ("https", "wss") else None
        if proxy and to.scheme and not tls:
            return Upstream(to, *await asyncio.open_connection(sock=await proxy.connect()), proxy)
        if to.scheme == "ftp":
            raise Refusal(HTTPStatus.NOT_IMPLEMENTED, "Stagestorm passes FTP on only in a tunnel")
        streams = await asyncio.open_connection(
            sock=await (proxy.tunnel(*address) if proxy else connected_socket(*address)),
            ssl=tls,
            server_hostname=to.host if tls else None,
        )
        return Upstream(to, *streams, None)


@cache
def _tls_context(authority: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if authority:
        context.load_verify_locations(authority)
    return context
