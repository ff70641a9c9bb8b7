"""Opens the path to each dependency, and works out how its clients are to find that path.

client ─► TCP proxy ─► HTTP proxy, if it speaks HTTP ─► dependency
"""

import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress

from yarl import URL

from stagestorm.engine.service import fill
from stagestorm.faults.http.proxies import HttpProxies, company_proxy_for
from stagestorm.faults.http.upstream import Certificate, Mode
from stagestorm.faults.tcp.proxies import TcpProxies
from stagestorm.hosts import canonical, endpoint
from stagestorm.outbound.authority import Authority
from stagestorm.plan.address import Address
from stagestorm.plan.dependencies import (
    Dependency,
    Direct,
    endpoints,
    has_tls,
    keeps_its_url,
    no_dependencies,
)
from stagestorm.plan.target import TARGET
from stagestorm.processes.supervisor import LOOPBACK


class Router:
    def __init__(
        self,
        tcp: TcpProxies,
        http: Callable[[], Awaitable[HttpProxies]],
        authority: Callable[[], Authority],
    ) -> None:
        """`http` and `authority` are called only if needed, and give the same one each time."""
        self.envs: dict[str, dict[str, str]] = {}
        """By dependency, the variables that lead to it."""
        self.routes: dict[str, dict[str, int]] = {}
        """By dependency, the loopback port that connections to each `host:port` are sent to."""
        self.direct: Direct = no_dependencies()
        self._tcp = tcp
        self._http = http
        self._authority = authority
        self._opened: list[tuple[str, Dependency, Address, bool]] = []

    async def open_target(self, server: Address, *, is_http: bool, is_routed: bool) -> int:
        """The port of the proxy in front of the server that the load goes to."""
        port = await self._open(TARGET, server, [server] if is_routed else [], is_http=is_http)
        self.routes[TARGET] = dict.fromkeys(endpoints(server) if is_routed else (), port)
        return port

    async def open(
        self,
        name: str,
        dependency: Dependency,
        address: Address,
        routed: Sequence[Address],
        *,
        is_http: bool,
    ) -> None:
        """`address` is where it is, and connections to those in `routed` are to lead there."""
        is_routed = any(endpoints(each) == endpoints(address) for each in routed)
        keeps_url = keeps_its_url(dependency)
        # Its own address leads elsewhere, so it keeps its TLS at that of its proxy.
        at_proxy = [Address(LOOPBACK, 0, "https://")] if keeps_url and not is_routed else []
        own = [address] if is_routed else []
        # A program of ours takes any Host, and with the proxy's, its redirects lead back there.
        sets_host = bool(dependency.upstream)
        known_as = [*routed, *own, *at_proxy]
        port = await self._open(name, address, known_as, is_http=is_http, sets_host=sets_host)
        self.routes[name] = {place: port for each in routed for place in endpoints(each)}
        url = dependency.upstream if keeps_url and is_routed else None
        self.envs[name] = env_for(dependency, address, port, url)
        self._opened.append((name, dependency, address, is_http))

    async def open_direct(self) -> None:
        """For the plan's Python check. Call it once every dependency is open."""
        routed = {place for routes in self.routes.values() for place in routes}
        for name, dependency, address, is_http in self._opened:
            host, port = address.host, address.port
            proxy = Address(LOOPBACK, self._tcp.port_of(name))
            places = [*endpoints(proxy), *self.routes[name]]
            if endpoint(host, port) in routed:
                host, port = await self._open_bypass(name, dependency, address, is_http=is_http)
            if is_http:
                origin = URL.build(scheme=address.scheme, host=host, port=port)
                self.direct["origins"] |= dict.fromkeys(places, str(origin))
            self.direct["env"] |= _direct_env(dependency, address, host, port)

    async def _open_bypass(
        self, name: str, dependency: Dependency, address: Address, *, is_http: bool
    ) -> tuple[str, int]:
        """Another port for a server whose own is routed. Clients pool connections by port."""
        mode: Mode = "unwatched" if is_http else "raw"
        port = await (await self._http()).open(
            name,
            address,
            sets_host=bool(dependency.upstream),
            certificate=self._certificate([address]) if is_http else None,
            mode=mode,
        )
        if not _may_have_tls(address):
            return LOOPBACK, port
        self.routes[name][endpoint(address.host, port)] = port
        return address.host, port

    async def _open(
        self,
        name: str,
        address: Address,
        known_as: Sequence[Address],
        *,
        is_http: bool,
        sets_host: bool = True,
    ) -> int:
        if not (is_http or company_proxy_for(address)):
            return await self._tcp.open(name, address.host, address.port)
        # Only the HTTP proxy can go through a company's, which takes plain HTTP as requests.
        passing: Mode = "unwatched" if address.scheme == "http" else "raw"
        port = await (await self._http()).open(
            name,
            address,
            sets_host=sets_host,
            aliases=[each for each in known_as if endpoints(each) != endpoints(address)],
            certificate=self._certificate(known_as) if is_http else None,
            mode="watched" if is_http else passing,
        )
        return await self._tcp.open(name, LOOPBACK, port)

    def _certificate(self, known_as: Sequence[Address]) -> Certificate | None:
        if hosts := sorted({canonical(each.host) for each in known_as if _may_have_tls(each)}):
            with suppress(ValueError):  # A name that no certificate can have, as with a `_` in it.
                return Certificate(str(self._authority().issue(hosts)), hosts)
        return None


def _may_have_tls(address: Address) -> bool:
    return has_tls(address) or not address.scheme


def env_for(
    dependency: Dependency, address: Address, port: int, url: str | None = None
) -> dict[str, str]:
    """The variables that lead to its proxy at `port`."""
    env = _filled(dependency.env, LOOPBACK, port, url or address.moved_to(LOOPBACK, port))
    if dependency.simulate and not os.environ.get("OPENAI_API_KEY"):
        env.setdefault("OPENAI_API_KEY", "simulated")  # The official client will not start without.
    return env


def _direct_env(dependency: Dependency, address: Address, host: str, port: int) -> dict[str, str]:
    templates = dependency.env or {
        name: "{url}" for name, value in os.environ.items() if value == dependency.upstream
    }
    if address.scheme == "https":
        # A template such as `http://{host}:{port}` counts on the proxy for TLS.
        templates = {name: text for name, text in templates.items() if "{url}" in text}
    return _filled(
        templates, host, port, address.moved_to(f"[{host}]" if ":" in host else host, port)
    )


def _filled(templates: Mapping[str, str], host: str, port: int, url: str) -> dict[str, str]:
    return {name: fill(text, host=host, port=port, url=url) for name, text in templates.items()}
