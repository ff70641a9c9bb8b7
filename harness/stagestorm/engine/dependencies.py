"""Brings up a plan's services and simulators, and puts a proxy in front of each dependency."""

import os
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
)
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, TypeVar

from stagestorm.engine.service import answers, port_for, start_service
from stagestorm.errors import KeyPath, SetupError
from stagestorm.faults.http.proxies import HttpProxies, company_proxy_for, http_proxies
from stagestorm.faults.router import Router, env_for
from stagestorm.faults.tcp.install import obtain_toxiproxy
from stagestorm.faults.tcp.proxies import TcpProxies, tcp_proxies
from stagestorm.masking import Secrets
from stagestorm.outbound.authority import Authority
from stagestorm.outbound.guard import Guard
from stagestorm.plan.address import Address
from stagestorm.plan.dependencies import (
    Dependency,
    Direct,
    Service,
    Simulator,
    endpoints,
    no_dependencies,
    routed,
    speaks_http,
    valid_dependencies,
)
from stagestorm.plan.fault import DependencyFault
from stagestorm.plan.model import Plan
from stagestorm.plan.target import TARGET
from stagestorm.processes.supervisor import LOOPBACK, Child, Supervisor, python_module
from stagestorm.record.rows import CallRow

T = TypeVar("T")

_SIMULATED_TARGET: KeyPath = ("target", "openai", "simulate")
_SERVICE = "service-"


@dataclass
class Dependencies:
    env: dict[str, str] = field(default_factory=dict)
    """What the target's environment gains."""
    routes: dict[str, dict[str, int]] = field(default_factory=dict)
    """By dependency, the loopback port that takes the connections to each `host:port`."""
    authority: Authority | None = None
    """Only if a route may have TLS."""
    direct: Direct = field(default_factory=no_dependencies)
    """For the plan's Python check."""
    services: list[Child] = field(default_factory=list)
    ports: dict[str, int | None] = field(default_factory=dict)
    """Of the services and simulators, by name."""
    proxies: TcpProxies | None = None
    http: HttpProxies | None = None
    forward_proxies: list[Child] = field(default_factory=list)
    origin: str | None = None
    """Where the load goes, if the run started that server, or its HTTP proxy makes the TLS."""
    proxy_port: int | None = None
    """The port of the proxy in front of the server that the load goes to, if it has one."""

    @property
    def proxy_processes(self) -> list[Child]:
        own = [part.process for part in (self.proxies, self.http) if part and part.process]
        return own + self.forward_proxies

    @property
    def simulators(self) -> list[Child]:
        return [child for child in self.services if not child.name.startswith(_SERVICE)]

    @property
    def proxy_kind(self) -> Literal["toxiproxy", "embedded", "none"]:
        return self.proxies.kind if self.proxies else "none"

    @property
    def shared_proxy_check(self) -> Callable[[], Awaitable[bool]] | None:
        """The health check of a Toxiproxy that the user runs, whose process we cannot watch."""
        return self.proxies.answers if self.proxies and not self.proxies.process else None

    @property
    def counted(self) -> tuple[str, ...]:
        """The dependencies of which every call was recorded."""
        return self.http.counted if self.http else ()

    @property
    def called(self) -> set[str]:
        """The dependencies that have had an HTTP call."""
        return self.http.called if self.http else set()

    def listen(self, record: Callable[[list[CallRow]], None]) -> None:
        """`record` gets the calls so far, and each later one."""
        if self.http:
            self.http.listen(record)

    async def stop(self) -> None:
        """Ends the services, and collects the last calls. The proxies stay up."""
        await self.stop_services()
        if self.http:
            await self.http.finish()

    async def stop_services(self) -> None:
        """Call it before traffic is counted: a connection that a service holds open is not."""
        for child in reversed(self.services):
            await child.end()


@dataclass(frozen=True)
class _Program:
    """A service or a simulator, with its port chosen before anything starts."""

    name: str
    service: Service
    port: int | None


@asynccontextmanager
async def start_dependencies(
    supervisor: Supervisor,
    plan: Plan,
    folder: Path,
    say: Callable[[str], None],
    guard: Guard,
    secrets: Secrets | None = None,
    running: Mapping[str, int | None] | None = None,
) -> AsyncIterator[Dependencies]:
    """Proxies open first, so that a service can be told of them and be what is under test.

    Then simulators start, and then services, in the plan's order, each once the last is ready.
    None starts on a cluster's node, which is told the ports of those `running` at the coordinator.
    """
    programs = {
        key: _Program(name, service, running[name] if running else port_for(supervisor, service))
        for key, name, service in _programs(plan)
    }
    async with AsyncExitStack() as stack:
        ports = {program.name: program.port for program in programs.values()}
        started = Dependencies(ports=ports, forward_proxies=guard.processes)
        server = _server(plan, programs)
        if server and plan.endpoint and not plan.endpoint.address:
            started.origin = server.moved_to(server.host, server.port)

        async def http() -> HttpProxies:
            if not started.http:
                starting = http_proxies(supervisor, plan.seed, secrets or Secrets())
                started.http = await stack.enter_async_context(starting)
            return started.http

        def authority() -> Authority:
            if not started.authority:
                folder = _for_certificates(stack, supervisor, plan)
                started.authority = Authority(supervisor.scratch, folder)
            return started.authority

        envs: dict[str, dict[str, str]] = {}
        if plan.dependencies or (server and _aimed_at_target(plan)):
            binary = await obtain_toxiproxy(supervisor, say)
            started.proxies = await stack.enter_async_context(
                tcp_proxies(supervisor, binary, plan.faults, say)
            )
            router = Router(started.proxies, http, authority)
            await _open_proxies(router, plan, programs, started)
            envs, started.routes, started.direct = router.envs, router.routes, router.direct
        guard.declare((a.host, a.port) for _, a in outside_addresses(plan))
        guard.declare((LOOPBACK, port) for port in started.ports.values() if port)
        env_of = _Environments(guard, started, envs).without
        started.env = await env_of(())
        for key, program in () if running else programs.items():
            backed = [
                name for name, each in plan.dependencies.items() if _backer(name, each) == key
            ]
            starting = _run(supervisor, key, program, folder, await env_of(backed))
            started.services.append(await stack.enter_async_context(starting))
        for name, address in outside_addresses(plan):
            if not (company_proxy_for(address) or await answers(address.host, address.port)):
                say(f"Warning: nothing answers at {name}'s address, {address.host}:{address.port}.")
        yield started


def _programs(plan: Plan) -> Iterator[tuple[KeyPath, str, Service]]:
    if plan.endpoint and plan.endpoint.simulator:
        yield _SIMULATED_TARGET, "target-simulator", _simulator(plan.endpoint.simulator, plan.seed)
    for name, dependency in plan.dependencies.items():
        if dependency.simulate:
            simulator = _simulator(dependency.simulate, plan.seed)
            yield _backer(name, dependency), f"simulated-{name}", simulator
    for name, service in plan.services.items():
        yield ("services", name), _SERVICE + name, service


def _backer(name: str, dependency: Dependency) -> KeyPath:
    """The key of the program behind a dependency, if the run starts one."""
    return ("services", dependency.service) if dependency.service else ("dependencies", name)


def _server(plan: Plan, programs: Mapping[KeyPath, _Program]) -> Address | None:
    """Where the load goes, if it goes to a server."""
    if not (endpoint := plan.endpoint):
        return None
    key = ("services", endpoint.service) if endpoint.service else _SIMULATED_TARGET
    return endpoint.address or Address(LOOPBACK, programs[key].port or 0, "http://")


def _aimed_at_target(plan: Plan) -> set[str]:
    faults = (fault for fault in plan.faults if isinstance(fault, DependencyFault))
    return {fault.family for fault in faults if fault.dependency == TARGET}


async def _open_proxies(
    router: Router, plan: Plan, programs: Mapping[KeyPath, _Program], started: Dependencies
) -> None:
    server = _server(plan, programs)
    if server and (families := _aimed_at_target(plan)):
        is_http, has_tls = "http" in families, server.scheme == "https"
        # Our own client can be told of the proxy. A locustfile's has nothing but the URL.
        keeps_url = has_tls and bool(plan.load.locustfile)
        port = await router.open_target(server, is_http=is_http, is_routed=keeps_url)
        if not keeps_url:
            started.proxy_port = port
            if is_http and has_tls:
                plain = replace(server, before="http" + server.before[len("https") :])
                started.origin = plain.moved_to(server.host, server.port)
    addresses = routed(plan.dependencies, server)
    for name, dependency in plan.dependencies.items():
        program = programs.get(_backer(name, dependency))
        is_http = speaks_http(dependency, plan.services)
        address = _address(dependency, (program.port or 0) if program else 0, is_http)
        await router.open(name, dependency, address, addresses[name], is_http=is_http)
    if plan.check:
        await router.open_direct()


def _for_certificates(stack: AsyncExitStack, supervisor: Supervisor, plan: Plan) -> Path:
    """A service of root's may become another user, and all its TLS needs the trusted roots.

    That user may then open a file whose name it was given, but cannot list the folder.
    """
    if os.geteuid() or not plan.services:
        return supervisor.scratch
    folder = Path(stack.enter_context(TemporaryDirectory(prefix="certificates-")))
    folder.chmod(0o711)
    return folder


class _Environments:
    """What each of the user's processes gains."""

    def __init__(
        self, guard: Guard, started: Dependencies, envs: Mapping[str, Mapping[str, str]]
    ) -> None:
        self._guard = guard
        self._routes = started.routes
        self._envs = envs
        self._authority = started.authority.file if started.authority else None
        self._trust = started.authority.env() if started.authority else {}
        self._guarded: dict[tuple[str, ...], dict[str, str]] = {}

    async def without(self, dependencies: Collection[str]) -> dict[str, str]:
        """A service is not led to those that it backs, where it would only call itself."""
        routes = _joined(each for name, each in self._routes.items() if name not in dependencies)
        if (places := tuple(routes)) not in self._guarded:
            self._guarded[places] = await self._guard.open(routes, self._authority)
        given = (env for name, env in self._envs.items() if name not in dependencies)
        return _joined([self._guarded[places], self._trust, *given])


@asynccontextmanager
async def _run(
    supervisor: Supervisor, key: KeyPath, program: _Program, folder: Path, env: Mapping[str, str]
) -> AsyncIterator[Child]:
    starting = start_service(
        supervisor, program.name, program.service, folder, port=program.port, inherited=env
    )
    async with AsyncExitStack() as stack:
        try:
            running = await stack.enter_async_context(starting)
        except SetupError as error:
            raise SetupError(*(replace(p, key=key) for p in error.problems)) from None
        yield running.process


def outside_addresses(plan: Plan) -> Iterator[tuple[str, Address]]:
    if plan.endpoint and plan.endpoint.address:
        yield "the target", plan.endpoint.address
    for name, dependency in plan.dependencies.items():
        if dependency.address:
            yield name, dependency.address


def _joined(mappings: Iterable[Mapping[str, T]]) -> dict[str, T]:
    return {key: value for mapping in mappings for key, value in mapping.items()}


def stand_in_env(plan: Mapping[str, Any], port: int) -> dict[str, str]:
    """The variables that a run would set, all pointing at `port`. The plan need not be valid."""
    return _joined(
        env_for(dependency, _address(dependency, port, is_http=True), port)
        for dependency in valid_dependencies(plan).values()
    )


def stand_in_routes(plan: Mapping[str, Any], port: int) -> dict[str, int]:
    """The routes that a run would have, all leading to `port`. The plan need not be valid."""
    addresses = routed(valid_dependencies(plan), None).values()
    return {place: port for each in addresses for address in each for place in endpoints(address)}


def _address(dependency: Dependency, port: int, is_http: bool) -> Address:
    if dependency.address:
        return dependency.address
    if dependency.simulate:
        return Address(LOOPBACK, port, "http://", "/v1")
    return Address(LOOPBACK, port, "http://" if is_http else "")


def _simulator(simulator: Simulator, seed: int) -> Service:
    options = {
        "--port": "{port}",
        "--latency-s": simulator.latency_s,
        "--token-delay-s": simulator.token_delay_s,
        "--concurrency": simulator.concurrency,
        "--seed": seed,
    }
    arguments = (str(word) for option in options.items() for word in option)
    command = python_module("stagestorm.reference.llm_server", *arguments)
    return Service(command=command, ready="/health")
