"""Brings a plan up on the nodes of a cluster, and takes it down again."""

import asyncio
import json
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cached_property, partial
from importlib.metadata import version
from secrets import token_hex
from typing import Any

from stagestorm.cluster import gate
from stagestorm.cluster import messages as m
from stagestorm.cluster.bundle import pack
from stagestorm.cluster.driver import Driver, start_driver
from stagestorm.cluster.layout import Part, lay_out, loses_actors
from stagestorm.cluster.mailbox import Mailbox, mailbox
from stagestorm.cluster.node import NodeLost, RemoteNode
from stagestorm.engine.dependencies import outside_addresses
from stagestorm.engine.preflight import Runnable
from stagestorm.errors import SetupError
from stagestorm.fleet.fleet import assignment_for
from stagestorm.fleet.hosting import Cluster
from stagestorm.load.generators import Generators, Post, worker_name, workers_needed
from stagestorm.masking.learned import Learned
from stagestorm.outbound.guard import Guard
from stagestorm.processes.peers import Peer, listening_for
from stagestorm.processes.supervisor import LOOPBACK, Child, Supervisor
from stagestorm.units import count_of
from stagestorm.worker.consistent import may_be_asked_for

_LEAVE_TIMEOUT_S = 15.0


class Deployment:
    def __init__(
        self, supervisor: Supervisor, runnable: Runnable, driver: Driver, say: Callable[[str], None]
    ) -> None:
        self._supervisor = supervisor
        self._loaded = runnable.loaded
        self._assignment = assignment_for(runnable.loaded.draft, {}, runnable.casebook)
        self._casebook = runnable.casebook
        self._driver = driver
        self._say = say

    async def plan(self) -> None:
        """Pack the code, and choose the nodes. Raises SetupError."""
        plan, told = self._loaded.plan, self._assignment
        archive = self._supervisor.scratch / "code.zip"
        self._bundle = await asyncio.to_thread(
            pack, archive, plan, told.search_paths, self._casebook
        )
        self._survey = await self._driver.survey()
        self._parts = parts = lay_out(plan, self._survey.machines, workers_needed(self._loaded))
        self._say(
            f"Placing {count_of(plan.target.actors, 'actor')} on {count_of(len(parts), 'node')}."
        )
        if len(parts) > 1 and loses_actors(plan) and len(parts[-1].actors) == 1:
            self._say(
                "Warning: a node has room for only one actor. While that one is dead, its share "
                "of the load is lost, where on one machine the others would take it."
            )

    @asynccontextmanager
    async def deployed(
        self, ports: Mapping[str, int | None], guard: Guard
    ) -> AsyncIterator[tuple[Generators, list[RemoteNode], Child]]:
        """`ports` are those of the services that run here. The child is the gate."""
        supervisor, parts = self._supervisor, self._parts
        async with AsyncExitStack() as stack:
            enter = stack.enter_async_context
            boxes = [await enter(mailbox(supervisor, f"node-{n}")) for n in range(len(parts))]
            names = [worker_name(number) for part in parts for number in part.turns]
            workers = await enter(listening_for(supervisor, names))
            doors: list[gate.Door] = [
                *(box.address for box in boxes),
                *(str(worker.address) for worker in workers),
                *self._on_loopback(ports),
            ]
            way_in = gate.Pass(self._survey.host, supervisor.reserve_port(), token_hex(32))
            process = await enter(gate.start(supervisor, "gate", gate.Gate(way_in, doors)))
            generators = Generators(self._loaded, workers, [process] * len(workers), remote=True)

            failure = asyncio.create_task(self._driver.deploy(self._tickets(way_in)))
            stack.callback(failure.cancel)
            await _unless(failure, _arrival(boxes, parts))
            nodes = [
                RemoteNode(
                    f"node-{n}",
                    part,
                    box.link,
                    partial(_cut_off, workers, part),
                    guard.contacts.add,
                )
                for n, (part, box) in enumerate(zip(parts, boxes, strict=True))
            ]
            attending = [asyncio.create_task(node.attend()) for node in nodes]
            stack.push_async_callback(self._take_down, nodes, attending)
            await _unless(failure, self._prepare(nodes, generators, doors, ports))
            yield generators, nodes, process

    @cached_property
    def _secrets_in_plan(self) -> list[str]:
        """Those of this shell's secrets that a ${VAR} has put where the nodes will see them."""
        told = json.dumps(self._assignment.plan).encode() + self._casebook.read_bytes()
        secrets = self._loaded.draft.secrets.values
        return [secret for secret in secrets if json.dumps(secret)[1:-1].encode() in told]

    def _on_loopback(self, ports: Mapping[str, int | None]) -> list[tuple[str, int]]:
        """All that the plan expects on loopback is here, and each node gets a tunnel to it."""
        named = [a for _, a in outside_addresses(self._loaded.plan) if a.is_allowed(())]
        served = [(LOOPBACK, port) for port in ports.values() if port]
        hosts = [(LOOPBACK if a.host == "localhost" else a.host, a.port) for a in named]
        return list(dict.fromkeys([*served, *hosts]))

    def _tickets(self, way_in: gate.Pass) -> m.Deploy:
        clusters = [Cluster(self._survey.address, part.machine.node_id) for part in self._parts]
        tickets = [
            m.Ticket(version("stagestorm"), f"node-{number}", cluster, way_in, number)
            for number, cluster in enumerate(clusters)
        ]
        return m.Deploy(str(self._bundle.archive), tickets)

    async def _prepare(
        self,
        nodes: Sequence[RemoteNode],
        generators: Generators,
        doors: Sequence[gate.Door],
        ports: Mapping[str, int | None],
    ) -> None:
        opened = await _all(self._open(node, doors, ports) for node in nodes)
        # The first node runs `before_run` and takes the baselines, while all else is quiet.
        first = int(bool(self._loaded.plan.before_run) or may_be_asked_for(self._assignment))
        taken = await _all(node.ask(m.Build(), str | None, None) for node in nodes[:first])
        await _all(node.ask(m.Build(*taken), None, None) for node in nodes[first:])
        await _all(node.measure_clock() for node in nodes)
        await generators.prepare(
            [
                Post(each.request_addresses, turns, node.part.actors[0], node.clock.offset_s)
                for node, each in zip(nodes, opened, strict=True)
                for turns in node.part.turns.values()
            ]
        )

    async def _open(
        self, node: RemoteNode, doors: Sequence[gate.Door], ports: Mapping[str, int | None]
    ) -> m.Opened:
        variables, part = self._loaded.plan.target.kind.variables, node.part
        # Of this shell's environment, only the key that the plan itself reads travels.
        env = {name: os.environ[name] for name in variables if name in os.environ}
        forwarded = {n: door for n, door in enumerate(doors) if not isinstance(door, str)}
        order = m.Open(
            plan_json=json.dumps(self._assignment.plan),
            search_paths=self._bundle.search_paths,
            env=env,
            secrets=[*self._loaded.draft.secrets_with(env).values, *self._secrets_in_plan],
            actors=list(part.actors),
            workers={worker_name(number): len(self._parts) + number for number in part.turns},
            forwarded={} if part.machine.host == self._survey.host else forwarded,
            ports=dict(ports),
            allowed_hosts=list(self._loaded.draft.allowed_hosts),
        )
        opened: m.Opened = await node.ask(order, m.Opened, None)
        node.proxy, node.counted = opened.proxy, opened.counted
        for remark in opened.remarks:
            self._say(node.said(remark))
        return opened

    async def _take_down(
        self, nodes: Sequence[RemoteNode], attending: Sequence[asyncio.Task[None]]
    ) -> None:
        Learned(self._supervisor.learned).write(s for node in nodes for s in node.learned)
        await asyncio.gather(*(node.fetch_logs(self._supervisor.log_of) for node in nodes))
        for node in nodes:
            node.dismiss()
        done, left = await asyncio.wait(attending, timeout=_LEAVE_TIMEOUT_S)
        for task in left:
            task.cancel()
        for task in done:
            task.result()


def _cut_off(workers: Sequence[Peer], part: Part) -> None:
    """A node that has vanished closes no connection, so its workers would be waited for."""
    for number in part.turns:
        workers[number].hang_up()


async def _arrival(boxes: Sequence[Mailbox], parts: Sequence[Part]) -> None:
    try:
        async with asyncio.timeout(m.ARRIVAL_TIMEOUT_S):
            for box in boxes:
                await box.connected.wait()
    except TimeoutError:
        late = [
            p.machine.host for p, b in zip(parts, boxes, strict=True) if not b.connected.is_set()
        ]
        raise SetupError(
            f"Ray started no agent on {', '.join(late)} in {m.ARRIVAL_TIMEOUT_S:g}s."
        ) from None


async def _all(steps: Iterable[Awaitable[Any]]) -> list[Any]:
    """The first failure ends the rest."""
    tasks = [asyncio.ensure_future(step) for step in steps]
    try:
        return await asyncio.gather(*tasks)
    except NodeLost as error:
        raise SetupError(str(error)) from None
    finally:
        for task in tasks:
            task.cancel()


async def _unless(failure: asyncio.Task[str], work: Awaitable[None]) -> None:
    task = asyncio.ensure_future(work)
    try:
        await asyncio.wait([task, failure], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise SetupError(failure.result())
        task.result()
    finally:
        task.cancel()


@asynccontextmanager
async def joining(
    supervisor: Supervisor, runnable: Runnable, address: str, say: Callable[[str], None]
) -> AsyncIterator[Deployment]:
    """Raises SetupError, before anything has been started on the cluster."""
    async with start_driver(supervisor, address, runnable.loaded.plan.target.actors) as driver:
        deployment = Deployment(supervisor, runnable, driver, say)
        await deployment.plan()
        yield deployment
