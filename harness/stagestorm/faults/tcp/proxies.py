"""A proxy in front of each dependency, and the TCP faults that are injected there."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from stagestorm.errors import Problem, SetupError
from stagestorm.faults.call_watch import CallWatch
from stagestorm.faults.injector import FaultError
from stagestorm.faults.tcp import Stream, TcpFault, ToxicFault
from stagestorm.faults.tcp.api import ByteCounts, ProxyError
from stagestorm.faults.tcp.connections import ConnectionCount, clients_of, connections_needed
from stagestorm.faults.tcp.install import SETTING
from stagestorm.faults.tcp.servers import OwnServer, SharedServer, open_server
from stagestorm.faults.tcp.toxics import LATENCY, TIMEOUT, ProxyState, state_under
from stagestorm.plan.address import Address
from stagestorm.plan.fault import Fault
from stagestorm.processes.supervisor import Supervisor
from stagestorm.record.fault_problems import (
    CutNothing,
    DependencyUnused,
    NoProxyMetrics,
    ProxyAction,
    ProxyChanged,
    ProxyFailed,
    ProxyTakenOver,
)
from stagestorm.record.problems import Reason

_SETTLE_POLLS = 40
_SETTLE_POLL_S = 0.05


@dataclass
class _TcpProxy:
    name: str
    port: int
    planned: set[TcpFault]
    active: set[TcpFault] = field(default_factory=set)
    faulted: ProxyState | None = None
    """What was last read back, if a fault was active then."""
    changed_by_others: bool = False
    changing: asyncio.Lock = field(default_factory=asyncio.Lock)
    counting: asyncio.Task[ByteCounts | None] | None = None
    """Reads the traffic once, for all its faults. A failure is kept too, as it may take seconds."""


class TcpProxies:
    """One run's proxies, which `tcp_proxies` provides. Faults on a dependency may overlap."""

    def __init__(
        self,
        kind: Literal["toxiproxy", "embedded"],
        server: OwnServer | SharedServer,
        supervisor: Supervisor,
        planned: Sequence[Fault],
    ) -> None:
        self.kind = kind
        self.process = server.process
        """None if the user runs the server."""
        self._server = server
        self._api = server.api
        self._supervisor = supervisor
        self._planned = planned
        self._proxies: dict[str, _TcpProxy] = {}
        self._counts: dict[TcpFault, ConnectionCount] = {}
        self._watches: dict[TcpFault, CallWatch] = {}

    @property
    def problems(self) -> list[Reason]:
        if self._server.taken_over:
            return [ProxyTakenOver()]
        return [
            ProxyChanged(name) for name, proxy in self._proxies.items() if proxy.changed_by_others
        ]

    async def answers(self) -> bool:
        try:
            await self._api.version()
        except ProxyError:
            return False
        return True

    async def open(self, dependency: str, host: str, port: int) -> int:
        """The loopback port that now leads to `host` and `port`. Raises SetupError."""
        listen_port = self._supervisor.reserve_port()
        upstream = f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"
        planned = {f for f in self._planned if isinstance(f, TcpFault) and f.aim == dependency}
        try:
            with self._trying_to("open", dependency):
                name = await self._server.create(dependency, listen_port, upstream)
                await self._api.apply(name, state_under((), planned))
        except FaultError as error:
            raise SetupError(str(error)) from None
        self._proxies[dependency] = _TcpProxy(name, listen_port, planned)
        return listen_port

    async def inject(self, fault: TcpFault) -> None:
        """If this fails the fault may still take effect, so it counts as injected until lifted."""
        proxy = self._proxies[fault.dependency]
        with self._trying_to("inject", fault.dependency, fault.name):
            async with proxy.changing:
                proxy.counting = None
                proxy.planned.add(fault)
                proxy.active.add(fault)
                with self._watch(fault).injecting():
                    await self._change(proxy, proxy.active)
        if 0 < fault.connection_share < 1:
            await self._counts.setdefault(fault, ConnectionCount(fault, proxy.port)).begin()

    async def lift(self, fault: TcpFault) -> None:
        """Does nothing if the fault is not injected. A lift that failed can be tried again."""
        if not (proxy := self._proxies.get(fault.dependency)):
            return
        if count := self._counts.get(fault):
            await count.end()
        with self._trying_to("lift", fault.dependency, fault.name):
            async with proxy.changing:
                if fault in proxy.active:
                    with self._watch(fault).lifting():
                        await self._change(proxy, proxy.active - {fault})
                    proxy.active.remove(fault)

    async def check_effect(self, fault: TcpFault) -> list[Reason]:
        reason = None if fault.inert else await self._why_untested(fault)
        return [reason] if reason else []

    async def bytes_carried(self, dependency: str, stream: Stream = "upstream") -> int:
        """Bytes sent to the dependency or, `downstream`, by it. Call it after the last traffic."""
        counts = await self._byte_counts(dependency)
        return counts[self._proxies[dependency].name, stream] if counts else 0

    def port_of(self, dependency: str) -> int:
        return self._proxies[dependency].port

    def _watch(self, fault: TcpFault) -> CallWatch:
        if fault not in self._watches:
            port = self.port_of(fault.dependency)
            self._watches[fault] = CallWatch(
                [port],
                closes=port if fault.closes_port else None,
                replies="downstream" in fault.streams,
                needed=0 if fault.inert else connections_needed(fault.connection_share),
            )
        return self._watches[fault]

    async def _change(self, proxy: _TcpProxy, active: set[TcpFault]) -> None:
        """On a shared server, another client's `/reset` lifts our faults too."""
        wanted = state_under(active, proxy.planned)
        expected, proxy.faulted = proxy.faulted, None
        found = await self._api.apply(proxy.name, wanted)
        proxy.changed_by_others |= expected not in (None, found)
        proxy.faulted = wanted if active else None

    async def _why_untested(self, fault: TcpFault) -> Reason | None:
        name = fault.dependency
        if (counts := await self._byte_counts(name)) is None:
            return NoProxyMetrics()
        if not await self.bytes_carried(name):
            # With only -runtime-metrics, the page is there, but looks as if nothing had connected.
            return DependencyUnused(fault.name, name, not (counts or self.process))
        most = max([await self.bytes_carried(name, stream) for stream in fault.streams])
        if most < fault.acts_after_bytes:
            return CutNothing(fault.name, fault.acts_after_bytes, most)
        if fault in self._counts and (too_few := self._counts[fault].check_effect()):
            return too_few
        watch = self._watches.get(fault)
        return watch.check_effect(fault.name, name, [name]) if watch else None

    async def _byte_counts(self, dependency: str) -> ByteCounts | None:
        proxy = self._proxies[dependency]
        proxy.counting = proxy.counting or asyncio.create_task(self._settled_counts(proxy))
        with self._trying_to("count", dependency):
            return await proxy.counting

    async def _settled_counts(self, proxy: _TcpProxy) -> ByteCounts | None:
        """Toxiproxy counts a connection only when it has seen it end. So this waits, for about two
        seconds at most, until the server holds no client's socket and this proxy's count is steady.
        """
        earlier = None
        for _ in range(_SETTLE_POLLS):
            clients = await asyncio.to_thread(clients_of, proxy.port)
            if (counts := await self._api.bytes_received()) is None:
                break
            own = counts[proxy.name, "upstream"], counts[proxy.name, "downstream"]
            if own == earlier and not any(clients.values()):
                break
            earlier = own
            await asyncio.sleep(_SETTLE_POLL_S)
        return counts

    async def _stop_counting(self) -> None:
        for count in self._counts.values():
            await count.end()
        for watch in self._watches.values():
            watch.stop()

    @contextmanager
    def _trying_to(
        self, action: ProxyAction, dependency: str, fault: str | None = None
    ) -> Iterator[None]:
        try:
            yield
        except ProxyError as error:
            process, cause = self.process, str(error)
            if process and not process.running:
                cause = f"{process.name} {process.how_it_ended()}"
            raise FaultError(ProxyFailed(action, dependency, cause, fault)) from None


@asynccontextmanager
async def tcp_proxies(
    supervisor: Supervisor,
    toxiproxy: Path | Address | None,
    faults: Sequence[Fault],
    say: Callable[[str], None],
) -> AsyncIterator[TcpProxies]:
    """`toxiproxy` is a binary to start, a running server's address, or None for embedded."""
    if not toxiproxy and (problems := list(beyond_embedded(faults))):
        raise SetupError(*problems)
    async with open_server(supervisor, toxiproxy, say) as server:
        proxies = TcpProxies("toxiproxy" if toxiproxy else "embedded", server, supervisor, faults)
        try:
            yield proxies
        finally:
            await proxies._stop_counting()


def beyond_embedded(faults: Sequence[Fault]) -> Iterator[Problem]:
    """A problem for each fault that the embedded proxy cannot inject."""
    for index, fault in enumerate(faults):
        if not isinstance(fault, ToxicFault) or fault.inert:
            continue
        kind, attributes = fault.toxic()
        if kind != LATENCY.type and (kind != TIMEOUT.type or attributes["timeout"]):
            need = f"`{fault.type}`"
        elif fault.share < 1:
            need = "a `share` of connections"
        elif fault.streams != ("downstream",):
            need = f"`direction: {fault.direction}`"
        else:
            continue
        yield Problem(
            f"{need} needs the real Toxiproxy, and the embedded proxy is standing in. "
            f"Run `stagestorm doctor --install`, and leave {SETTING} unset.",
            ("faults", index),
        )
