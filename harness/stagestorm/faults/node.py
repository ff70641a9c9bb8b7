"""Injects faults of every family on one machine."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from stagestorm.faults.http.proxies import HttpProxies
from stagestorm.faults.injector import Actors, Injector
from stagestorm.faults.process.injector import Processes
from stagestorm.faults.stage import StageInjector
from stagestorm.faults.tcp.proxies import TcpProxies
from stagestorm.plan.fault import Family, Fault
from stagestorm.plan.model import Plan
from stagestorm.processes.supervisor import Child
from stagestorm.record.problems import Reason
from stagestorm.record.rows import EventRow


class RunningDependencies(Protocol):
    @property
    def services(self) -> Sequence[Child]: ...

    @property
    def ports(self) -> Mapping[str, int | None]: ...

    @property
    def proxies(self) -> TcpProxies | None: ...

    @property
    def http(self) -> HttpProxies | None: ...


class NodeFaults:
    """An `Injector` that hands each fault to the injector of its family."""

    def __init__(
        self,
        plan: Plan,
        dependencies: RunningDependencies,
        actors: Actors | None,
        record: Callable[[list[EventRow]], None],
    ) -> None:
        tcp, http = dependencies.proxies, dependencies.http
        self._processes = Processes(
            plan, actors, dependencies.services, dependencies.ports, tcp, record
        )
        self._actors = actors
        self._proxies = [each for each in (tcp, http) if each]
        # A proxy runs whenever the plan has a fault that needs it.
        injectors: dict[Family, Injector | None] = {
            "tcp": tcp,
            "http": http,
            "stage": StageInjector(actors),
            "process": self._processes,
        }
        self._injectors = {family: each for family, each in injectors.items() if each}

    @property
    def problems(self) -> list[Reason]:
        """What has gone wrong so far with the proxies, the faults' code and restarting services."""
        problems = [each for part in (self._processes, *self._proxies) for each in part.problems]
        return problems + sorted(self._actors.fault_problems if self._actors else (), key=repr)

    async def inject(self, fault: Fault) -> None:
        await self._injectors[fault.family].inject(fault)

    async def lift(self, fault: Fault) -> None:
        await self._injectors[fault.family].lift(fault)

    async def check_effect(self, fault: Fault) -> list[Reason]:
        return await self._injectors[fault.family].check_effect(fault)

    def stop(self) -> None:
        """Stops watching the services. It may be called twice."""
        self._processes.stop()
