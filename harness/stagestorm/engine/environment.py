"""All the processes of a run, brought up together and ready before the clock starts."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace

from msgspec import structs

from stagestorm.cluster.deployment import joining
from stagestorm.cluster.everywhere import Everywhere
from stagestorm.cluster.node import RemoteNode
from stagestorm.engine.dependencies import Dependencies, start_dependencies
from stagestorm.engine.node import Listener, Site
from stagestorm.engine.preflight import Runnable
from stagestorm.engine.warm import Warm
from stagestorm.errors import SetupError
from stagestorm.faults.injector import Injector
from stagestorm.fleet.fleet import assignment_for, start_fleet
from stagestorm.fleet.probe import import_problems
from stagestorm.fleet.resources import Watched
from stagestorm.load.generators import Generators, Post, start_generators
from stagestorm.outbound.guard import Guard
from stagestorm.plan.address import Address
from stagestorm.processes.supervisor import LOOPBACK, Child, Supervisor
from stagestorm.record.manifest import Node, Outline, TcpProxyKind
from stagestorm.record.outbound import ProbeResult
from stagestorm.record.problems import Reason
from stagestorm.worker.assignment import Assignment
from stagestorm.worker.hooks import run_hooks

Say = Callable[[str], None]


@dataclass(frozen=True)
class Rig:
    site: Site
    generators: Generators
    assignment: Assignment
    guard: Guard
    nodes: Sequence[RemoteNode] = ()
    """Those of a Ray cluster, which then hold the actors and the Locust workers."""
    gate: Child | None = None

    @property
    def proxy(self) -> TcpProxyKind:
        stands_in = any(node.proxy == "embedded" for node in self.nodes)
        return "embedded" if stands_in else self.site.proxy

    @property
    def node_summaries(self) -> tuple[Node, ...]:
        return tuple(node.summary for node in self.nodes)

    @property
    def injector(self) -> Injector:
        return Everywhere(self.site.faults, self.nodes) if self.nodes else self.site.faults

    @property
    def outline(self) -> Outline:
        """The plan's outline, with what only the running parts can tell."""
        counted = (name for name in self.site.counted if all(name in n.counted for n in self.nodes))
        return structs.replace(self.generators.outline, counted=tuple(counted))

    @property
    def called(self) -> set[str]:
        """The dependencies that have had an HTTP call."""
        return self.site.called.union(*(node.called for node in self.nodes))

    async def send_probe(self, number: int, case: int) -> ProbeResult:
        return await (self.nodes[0] if self.nodes else self.site).send_probe(number, case)

    def listen(self, listener: Listener) -> None:
        self.site.listen(listener)
        for node in self.nodes:
            node.listen(listener)

    async def stop(self) -> list[Reason]:
        """Stop the target, hear its last words, and return all that went wrong with the rig."""
        # The nodes first, as their actors may still be calling the services here.
        of_nodes = await asyncio.gather(*(node.stop() for node in self.nodes))
        groups = [*of_nodes, await self.site.stop(), self.generators.problems]
        return list(dict.fromkeys(problem for group in groups for problem in group))

    async def watch(self, listener: Listener) -> None:
        """Over this machine's processes, until cancelled. Each node watches its own."""
        beside = [
            Watched("coordinator", "coordinator", os.getpid()),
            *(Watched(w.name, "generator", w.pid) for w in self.generators.processes),
            *([Watched(self.gate.name, "proxy", self.gate.pid)] if self.gate else []),
        ]
        await self.site.watch(listener, beside)


@asynccontextmanager
async def set_up(
    supervisor: Supervisor,
    runnable: Runnable,
    guard: Guard,
    ray: str | None,
    warm: Warm | None,
    say: Say,
) -> AsyncIterator[Rig]:
    """`ray` is the address of a cluster to run on. Raises SetupError."""
    if ray is not None and runnable.loaded.plan.load.locustfile:
        say("Warning: a locustfile runs in one process on this machine, so --ray changes nothing.")
        ray = None
    async with AsyncExitStack() as stack:
        rig = await (
            _on_cluster(stack, supervisor, runnable, guard, ray, say)
            if ray is not None
            else _on_this_machine(stack, supervisor, runnable, guard, warm, say)
        )
        stack.callback(rig.site.faults.stop)
        yield rig


async def _on_this_machine(
    stack: AsyncExitStack,
    supervisor: Supervisor,
    runnable: Runnable,
    guard: Guard,
    warm: Warm | None,
    say: Say,
) -> Rig:
    """Ray and Locust start in the background while the services come up."""
    plan, enter = runnable.loaded.plan, stack.enter_async_context
    kept = await warm.nurseries_for(plan) if warm else None
    starting = start_fleet(supervisor, range(plan.target.actors), None, kept.actors if kept else ())
    fleet = None if plan.load.locustfile else await enter(starting)
    workers = kept.workers if kept else None
    generators = await enter(start_generators(supervisor, runnable.loaded, workers))
    dependencies, assignment = await _with_dependencies(stack, supervisor, runnable, guard, say)
    if fleet:
        await fleet.prepare(assignment)
        turns = range(len(generators.workers))
        await generators.prepare([Post(fleet.request_addresses, (turn,)) for turn in turns])
    else:
        await run_hooks(supervisor, assignment)
        host = dependencies.origin or plan.load.host
        if host and dependencies.proxy_port:
            host = Address.parse(host).moved_to(LOOPBACK, dependencies.proxy_port)
        await generators.prepare_locustfile(dependencies.env, host)
        guard.declare((server.host, server.port) for server in generators.servers)
    return Rig(Site(plan, fleet, dependencies), generators, assignment, guard)


async def _on_cluster(
    stack: AsyncExitStack,
    supervisor: Supervisor,
    runnable: Runnable,
    guard: Guard,
    ray: str,
    say: Say,
) -> Rig:
    deployment = await stack.enter_async_context(joining(supervisor, runnable, ray, say))
    dependencies, assignment = await _with_dependencies(stack, supervisor, runnable, guard, say)
    deployed = deployment.deployed(dependencies.ports, guard)
    generators, nodes, gate = await stack.enter_async_context(deployed)
    return Rig(
        Site(runnable.loaded.plan, None, dependencies), generators, assignment, guard, nodes, gate
    )


async def _with_dependencies(
    stack: AsyncExitStack, supervisor: Supervisor, runnable: Runnable, guard: Guard, say: Say
) -> tuple[Dependencies, Assignment]:
    plan, draft = runnable.loaded.plan, runnable.loaded.draft
    try:
        dependencies = await stack.enter_async_context(
            start_dependencies(supervisor, plan, draft.folder, say, guard, draft.secrets)
        )
    except SetupError as error:
        raise SetupError(*error.problems, *await import_problems(draft)) from None
    return dependencies, replace(
        assignment_for(draft, dependencies.env, runnable.casebook),
        origin=dependencies.origin,
        proxy_port=dependencies.proxy_port,
        direct=dependencies.direct,
    )
