"""Finds the proxy that the user's own variables name, and connects through it."""

import asyncio
import ipaddress
import socket
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

import aiohappyeyeballs
import h11

from stagestorm.hosts import canonical, endpoint, is_loopback
from stagestorm.masking import basic_credentials

# gRPC tries the variables in this order. Other clients try the scheme's, and then ALL_PROXY.
_GRPC_ORDER = ("grpc", "https", "http")
# With these statuses, the proxy works and reports that the server is down.
_SERVER_IS_DOWN = range(500, 600)
_NEXT_ADDRESS_AFTER_S = 0.25
_CONNECT_TIMEOUT_S = 10.0


class CompanyProxyError(ConnectionError):
    """The proxy failed, not the server behind it. The text names the proxy without its login."""


class CompanyProxy(NamedTuple):
    variable: str
    url: str

    def __repr__(self) -> str:
        """The URL may hold a password."""
        return f"the proxy in {self.variable} ({self.address})"

    @property
    def address(self) -> str:
        return self._parts()[2]

    @property
    def host(self) -> str:
        address = self._parts()[2]
        return canonical(address if address.endswith("]") else address.rsplit(":", 1)[0])

    @property
    def headers(self) -> list[tuple[bytes, bytes]]:
        """The headers to add to each request to the proxy."""
        login = self._parts()[1]
        basic = f"Basic {basic_credentials(login)}".encode()
        return [(b"Proxy-Authorization", basic)] if login else []

    async def connect(self) -> socket.socket:
        """Connects to the proxy, to send plain HTTP with full URLs. Raises CompanyProxyError."""
        scheme, _, address = self._parts()
        if scheme != "http":
            raise CompanyProxyError(
                f"{self} is a {scheme}:// proxy, and only http:// ones are supported"
            )
        try:
            parts = urlsplit(f"//{address}")
            async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                return await connected_socket(parts.hostname or "", parts.port or 80)
        except (OSError, ValueError) as error:
            raise CompanyProxyError(
                f"{self} cannot be reached: {str(error) or 'timed out'}"
            ) from error

    async def tunnel(self, host: str, port: int) -> socket.socket:
        """Raises CompanyProxyError, or ConnectionRefusedError if the server is down."""
        target = endpoint(host.encode("idna").decode(), port)
        connection = await self.connect()
        try:
            status = await self._send_connect(connection, target)
            if status in _SERVER_IS_DOWN:
                raise ConnectionRefusedError(f"{self} could not reach {target} (status {status})")
            if status >= 300:
                raise self.refusal(status)
        except BaseException:
            connection.close()
            raise
        return connection

    def refusal(self, status: int) -> CompanyProxyError:
        if status != 407:
            return CompanyProxyError(f"{self} refused the connection (status {status})")
        problem = "did not accept its user and password" if self.headers else "wants a login"
        return CompanyProxyError(f"{self} {problem} (status 407)")

    async def _send_connect(self, connection: socket.socket, target: str) -> int:
        loop, parser = asyncio.get_running_loop(), h11.Connection(h11.CLIENT)
        headers = [(b"Host", target.encode()), *self.headers]
        request = parser.send(h11.Request(method="CONNECT", target=target, headers=headers))
        try:
            await loop.sock_sendall(connection, request)
            while not isinstance(event := parser.next_event(), h11.Response):
                # Read one byte at a time, because the bytes after the head belong to the server.
                parser.receive_data(await loop.sock_recv(connection, 1))
        except (OSError, h11.ProtocolError) as error:
            raise CompanyProxyError(f"{self} gave no HTTP answer") from error
        return event.status_code

    def _parts(self) -> tuple[str, str, str]:
        """Scheme, login and address. A URL parser would stop at a `#` or `/` in the password."""
        scheme, _, rest = self.url.partition("://") if "://" in self.url else ("http", "", self.url)
        login, _, address = rest.rpartition("@")
        return scheme.lower(), login, address.partition("/")[0]


def proxy_for(scheme: str, host: str, port: int, proxies: Mapping[str, str]) -> CompanyProxy | None:
    """`proxies` has the form that `urllib.request.getproxies_environment` returns."""
    exempt = proxies.get("no", "").replace(",", " ").split()
    if is_loopback(host) or any(_exempts(entry, canonical(host), port) for entry in exempt):
        return None
    for name in _GRPC_ORDER if scheme == "grpc" else (scheme, "all"):
        if url := proxies.get(name):
            return CompanyProxy(f"{name.upper()}_PROXY", url)
    return None


def _exempts(entry: str, host: str, port: int) -> bool:
    """An entry of NO_PROXY is `*`, a network, or a domain with its subdomains and maybe a port."""
    with suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
    domain = canonical(entry.removesuffix(f":{port}").lstrip("*."))
    return entry == "*" or f".{host}".endswith(f".{domain}")


async def connected_socket(host: str, port: int) -> socket.socket:
    """Connects without a proxy, to whichever of the host's addresses answers first."""
    addresses = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return await aiohappyeyeballs.start_connection(
        addresses, happy_eyeballs_delay=_NEXT_ADDRESS_AFTER_S
    )
