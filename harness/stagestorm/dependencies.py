"""Brings up a plan's services and simulators, and puts a proxy in front of each dependency."""

import os
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from yarl import URL

from stagestorm.errors import KeyPath, SetupError
from stagestorm.faults.http.proxies import HttpProxies, http_proxies
from stagestorm.faults.tcp import TcpProxies, tcp_proxies
from stagestorm.masking import Secrets
from stagestorm.outbound.guard import Guard
from stagestorm.plan.address import Address
from stagestorm.plan.dependencies import Dependency, Direct, Service, Simulator, no_dependencies
from stagestorm.plan.faults.base import DependencyFault
from stagestorm.plan.http_checks import speaks_http
from stagestorm.plan.model import Plan
from stagestorm.plan.remote import TARGET
from stagestorm.services.service import answers, fill, port_for, start_service
from stagestorm.services.supervisor import LOOPBACK, Child, Supervisor, python_module
from stagestorm.services.toxiproxy import obtain_toxiproxy

_SIMULATED_TARGET: KeyPath = ("target", "openai", "simulate")
_SERVICE = "service-"


@dataclass
class Dependencies:
    env: dict[str, str] = field(default_factory=dict)
    """What the target's environment gains."""
    routes: dict[str, int] = field(default_factory=dict)
    """By the `endpoint` that the target connects to, the port of the proxy that takes it."""
    authority: Path | None = None
    """The certificate that the run's processes must trust, if a route has TLS."""
    direct: Direct = field(default_factory=no_dependencies)
    """For the plan's Python check."""
    services: list[Child] = field(default_factory=list)
    ports: dict[str, int | None] = field(default_factory=dict)
    """Of the services and simulators, by name."""
    proxies: TcpProxies | None = None
    http: HttpProxies | None = None
    origin: str | None = None
    """Where the load goes, if the run started that server, or its HTTP proxy makes the TLS."""
    proxy_port: int | None = None
    """The port of the proxy in front of the server that the load goes to, if it has one."""

    @property
    def proxy_processes(self) -> list[Child]:
        return [part.process for part in (self.proxies, self.http) if part and part.process]

    @property
    def simulators(self) -> list[Child]:
        return [child for child in self.services if not child.name.startswith(_SERVICE)]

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
        started = Dependencies(ports={program.name: program.port for program in programs.values()})
        server = _server(plan, programs)
        aimed_at = {
            fault.family
            for fault in plan.faults
            if isinstance(fault, DependencyFault) and fault.dependency == TARGET
        }
        if "http" in aimed_at or any(
            speaks_http(dependency, plan.services) for dependency in plan.dependencies.values()
        ):
            starting = http_proxies(supervisor, plan.seed, secrets or Secrets())
            started.http = await stack.enter_async_context(starting)
        if plan.dependencies or (server and aimed_at):
            binary = await obtain_toxiproxy(supervisor, say)
            started.proxies = await stack.enter_async_context(
                tcp_proxies(supervisor, binary, plan.faults, say)
            )
        if server and started.proxies and aimed_at:
            http = started.http if "http" in aimed_at else None
            started.proxy_port = await _open(TARGET, server, started.proxies, http, sets_host=True)
            if http and server.scheme == "https":
                started.origin = _without_tls(server).moved_to(server.host, server.port)
        if server and plan.endpoint and not plan.endpoint.address:
            started.origin = server.moved_to(server.host, server.port)
        envs = await _open_proxies(plan, programs, started)
        guard.declare((a.host, a.port) for _, a in outside_addresses(plan))
        guard.declare((LOOPBACK, port) for port in started.ports.values() if port)
        guarded = await guard.open(started.routes, started.authority)
        started.env = _joined([guarded, *envs.values()])
        for key, program in () if running else programs.items():
            given = [
                env for name, env in envs.items() if _backer(name, plan.dependencies[name]) != key
            ]
            inherited = _joined([guarded, *given])
            started.services.append(
                await stack.enter_async_context(_run(supervisor, key, program, folder, inherited))
            )
        for name, address in outside_addresses(plan):
            if not await answers(address.host, address.port):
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


async def _open_proxies(
    plan: Plan, programs: Mapping[KeyPath, _Program], started: Dependencies
) -> dict[str, dict[str, str]]:
    """For each dependency, the variables that lead to its proxy."""
    envs = {}
    for name, dependency in plan.dependencies.items():
        assert started.proxies
        program = programs.get(_backer(name, dependency))
        http = started.http if speaks_http(dependency, plan.services) else None
        address = _address(dependency, (program.port or 0) if program else 0, is_http=bool(http))
        # A program of ours takes any Host, and with the proxy's, its redirects lead back there.
        port = await _open(name, address, started.proxies, http, sets_host=not program)
        envs[name] = _env(dependency, address, port)
        _add_direct(started.direct, dependency, address, port, is_http=bool(http))
    return envs


def _add_direct(
    direct: Direct, dependency: Dependency, address: Address, proxy_port: int, *, is_http: bool
) -> None:
    if is_http:
        origin = URL.build(scheme=address.scheme, host=address.host, port=address.port)
        direct["origins"][str(proxy_port)] = str(origin)
    # A template such as `http://{host}:{port}` counts on the proxy for TLS.
    if address.scheme != "https":
        url = address.moved_to(address.host, address.port)
        values = {"host": address.host, "port": address.port, "url": url}
        direct["env"] |= {name: fill(text, **values) for name, text in dependency.env.items()}


async def _open(
    name: str, address: Address, tcp: TcpProxies, http: HttpProxies | None, *, sets_host: bool
) -> int:
    """The port at the start of the path: client, TCP proxy, HTTP proxy if any, `address`."""
    if http:
        return await tcp.open(name, LOOPBACK, await http.open(name, address, sets_host=sets_host))
    return await tcp.open(name, address.host, address.port)


def _without_tls(address: Address) -> Address:
    if address.scheme != "https":
        return address
    return replace(address, before="http" + address.before[len("https") :])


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
        if dependency.upstream:
            yield name, Address.parse(dependency.upstream)


def _joined(envs: Iterable[Mapping[str, str]]) -> dict[str, str]:
    return {name: value for env in envs for name, value in env.items()}


def stand_in_env(plan: Mapping[str, Any], port: int) -> dict[str, str]:
    """The variables that a run would set, all pointing at `port`. The plan need not be valid."""
    env: dict[str, str] = {}
    section = plan.get("dependencies")
    for raw in section.values() if isinstance(section, dict) else ():
        with suppress(ValueError):
            dependency = Dependency.model_validate(raw)
            env |= _env(dependency, _address(dependency, port, is_http=True), port)
    return env


def stand_in_routes(plan: Mapping[str, Any], port: int) -> dict[str, int]:
    """The routes that a run would have, all leading to `port`. The plan need not be valid."""
    return {}


def _address(dependency: Dependency, port: int, is_http: bool) -> Address:
    if dependency.upstream:
        return Address.parse(dependency.upstream)
    if dependency.simulate:
        return Address(LOOPBACK, port, "http://", "/v1")
    return Address(LOOPBACK, port, "http://" if is_http else "")


def _env(dependency: Dependency, address: Address, port: int) -> dict[str, str]:
    values = {"host": LOOPBACK, "port": port, "url": _without_tls(address).moved_to(LOOPBACK, port)}
    env = {name: fill(template, **values) for name, template in dependency.env.items()}
    if dependency.simulate and not os.environ.get("OPENAI_API_KEY"):
        env.setdefault("OPENAI_API_KEY", "simulated")  # The official client will not start without.
    return env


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
