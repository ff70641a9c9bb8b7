"""Runs one node's part of a plan: its actors, Locust workers and proxies, as the coordinator says.

It starts in the folder where Ray has unpacked the run's code. It ends, with all that it started,
once the coordinator has gone or fallen silent.
"""

import asyncio
import json
import os
import shutil
import socket
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
import psutil

from stagestorm.cluster import gate
from stagestorm.cluster import messages as m
from stagestorm.cluster.bundle import CASEBOOK
from stagestorm.engine.dependencies import start_dependencies
from stagestorm.engine.node import Site
from stagestorm.errors import Problem, SetupError
from stagestorm.faults.injector import FaultError
from stagestorm.fleet.fleet import start_fleet
from stagestorm.fleet.resources import Watched
from stagestorm.hosts import canonical, is_loopback
from stagestorm.load.generators import start_worker
from stagestorm.masking import Secrets
from stagestorm.masking.learned import Learned
from stagestorm.masking.shapes import after_cut
from stagestorm.outbound.guard import guarding
from stagestorm.plan.model import Plan
from stagestorm.processes.log_limit import limit_logs
from stagestorm.processes.supervisor import Supervisor
from stagestorm.processes.wire import REPORT_EVERY_S, Observations, frame, messages
from stagestorm.record.outbound import ProbeResult
from stagestorm.record.problems import ProcessDied, Reason
from stagestorm.record.rows import CallRow, EventRow, ResourceRow
from stagestorm.worker.assignment import Assignment
from stagestorm.worker.consistent import baselines_file

_MAX_SILENCE_S = 30.0
_MAX_LOG_BYTES = 2**20


class _Reporter:
    def __init__(self, link: asyncio.StreamWriter) -> None:
        self._link = link

    def send(self, message: m.Answer | m.Rows | m.Contacted) -> None:
        if not self._link.is_closing():
            self._link.write(frame(message))

    def observations(self, seen: Observations) -> None:
        self.send(m.Rows(seen.stages, seen.events))

    def events(self, rows: Sequence[EventRow]) -> None:
        self.send(m.Rows(events=list(rows)))

    def calls(self, rows: Sequence[CallRow]) -> None:
        self.send(m.Rows(calls=list(rows)))

    def resources(self, rows: Sequence[ResourceRow]) -> None:
        self.send(m.Rows(resources=list(rows)))


class Agent:
    def __init__(self, ticket: m.Ticket, stack: AsyncExitStack, reporter: _Reporter) -> None:
        self._ticket = ticket
        self._stack = stack
        self._reporter = reporter
        self._secrets = Secrets.find({}, os.environ)
        self._supervisor = stack.enter_context(Supervisor(secrets=self._secrets))

    async def obey(self, number: int, order: m.Order) -> None:
        value, problems, failure = None, [], None
        try:
            value = await self._carry_out(order)
        except SetupError as error:
            problems = list(error.problems)
        except FaultError as error:
            failure = error.reason.masked(self._secrets.mask)
        except Exception as error:
            problems = [Problem(f"Its agent failed: {traceback.format_exception(error)[-1]}")]
        problems = [Problem(self._secrets.mask(p.message), p.key) for p in problems]
        encoded = msgspec.Raw(msgspec.msgpack.encode(value))
        self._reporter.send(m.Answer(number, encoded, problems, failure))

    async def _carry_out(self, order: m.Order) -> Any:
        match order:
            case m.Ping():
                return time.monotonic()
            case m.Open():
                return await self._open(order)
            case m.Build(baselines):
                return await self._build(baselines)
            case m.SendProbe(number, case):
                return await self._send_probe(number, case)
            case m.Listen():
                return self._listen()
            case m.Change(name, on):
                injector, fault = self._site.faults, self._faults[name]
                return await (injector.inject if on else injector.lift)(fault)
            case m.Finish():
                return await self._finish()
            case m.Doubt(name):
                return await self._site.faults.check_effect([self._faults[name]])
            case m.Logs():
                return await asyncio.to_thread(self._logs)

    async def _open(self, order: m.Open) -> m.Opened:
        supervisor, enter = self._supervisor, self._stack.enter_async_context
        data, scratch = json.loads(order.plan_json), supervisor.scratch
        plan = Plan.model_validate(data)
        os.environ.update(order.env)
        secrets, self._has_services = self._secrets, bool(plan.services)
        secrets.add([*order.secrets, *Secrets.find({}, {}, order.search_paths).values])
        share = len(order.actors) / plan.target.actors
        self._faults = {fault.name: fault.for_node(share) for fault in plan.faults}
        expected = plan.outbound.expect_refused
        self._guard = guard = await enter(guarding(supervisor, order.allowed_hosts, expected))
        guard.contacts.on_new = lambda contact: self._reporter.send(m.Contacted(contact))
        guard.ray_addresses = _ray_addresses(self._ticket)
        self._fleet = await enter(start_fleet(supervisor, order.actors, self._ticket.cluster))

        sockets = {name: scratch / f"{name}.control" for name in order.workers}
        entrances = {door: str(sockets[name]) for name, door in order.workers.items()}
        tunnel = gate.Tunnel(self._ticket.gate, {**entrances, **order.forwarded})
        self._tunnel = await enter(gate.start(supervisor, "tunnel", tunnel))
        self._workers = [await enter(start_worker(supervisor, *each)) for each in sockets.items()]

        # With one seed, every node's proxy would pick the same calls for a fault's share.
        own = plan.model_copy(update={"seed": plan.seed + order.actors[0]})
        remarks: list[str] = []
        dependencies = await enter(
            start_dependencies(
                supervisor, own, scratch, remarks.append, guard, secrets, order.ports
            )
        )
        self._site = site = Site(plan, self._fleet, dependencies)
        self._stack.callback(site.process_faults.stop)
        # Ray shares the unpacked folder between runs, and baselines are written beside the cases.
        for name in (CASEBOOK, f"{CASEBOOK}.offsets"):
            await asyncio.to_thread(shutil.copy, name, scratch)
        search_paths = [str(Path.cwd() / path) for path in order.search_paths]
        self._assignment = Assignment(
            plan=data,
            casebook=str(scratch / CASEBOOK),
            search_paths=search_paths,
            python_path=[],
            folder=search_paths[-1],
            env={**os.environ, **dependencies.env, **secrets.environment},
            secrets=secrets.values,
            origin=dependencies.origin,
            proxy_port=dependencies.proxy_port,
            direct=dependencies.direct,
        )
        return m.Opened(self._fleet.request_addresses, site.proxy, site.counted, remarks)

    async def _build(self, baselines: str | None) -> str | None:
        file = baselines_file(self._assignment)
        if baselines is not None:
            file.write_text(baselines)
        with self._guard.closely():
            try:
                await self._fleet.prepare(replace(self._assignment, has_baselines=file.exists()))
            finally:
                await self._guard.look()
        return file.read_text() if baselines is None and file.exists() else None

    async def _send_probe(self, number: int, case: int) -> m.Probed:
        probes: list[ProbeResult] = []

        async def send() -> None:
            probes.append(await self._site.send_probe(number, case))

        with self._guard.closely():
            await self._guard.during(send)
        await asyncio.sleep(REPORT_EVERY_S)  # For the proxy's word of the calls.
        return m.Probed(probes[0], self._site.called)

    async def _halt_if_offended(self) -> None:
        await self._guard.contacts.offended.wait()
        await self._site.halt()

    def _listen(self) -> None:
        self._site.listen(self._reporter)
        prefix = f"{self._ticket.name}-"
        beside = [
            Watched(f"{prefix}agent", "coordinator", os.getpid()),
            Watched(f"{prefix}tunnel", "proxy", self._tunnel.pid),
            *(Watched(worker.name, "generator", worker.pid) for worker in self._workers),
        ]
        self._watching = asyncio.gather(
            self._site.watch(self._reporter, beside, prefix),
            limit_logs(self._supervisor.scratch),
            self._halt_if_offended(),
        )
        self._stack.callback(self._watching.cancel)

    async def _finish(self) -> m.Finished:
        self._watching.cancel()
        tunnel = self._tunnel
        problems: list[Reason] = (
            [] if tunnel.running else [ProcessDied("tunnel", tunnel.how_it_ended())]
        )
        await asyncio.gather(*(worker.end() for worker in self._workers))
        with self._guard.closely():
            problems += await self._site.stop()
            await self._guard.after_the_run()
        # The services run beside the coordinator, and may have logged what they were sent.
        learned = Secrets()
        if self._has_services:
            Learned(self._supervisor.learned).read(learned.add)
        return m.Finished(problems, self._site.counted, learned.values)

    def _logs(self) -> dict[str, str]:
        logs = {}
        for path in self._supervisor.scratch.glob("*.log"):
            with path.open("rb") as file:
                is_cut = file.seek(max(0, path.stat().st_size - _MAX_LOG_BYTES))
                end = file.read(_MAX_LOG_BYTES)
            text = (after_cut(end) if is_cut else end).decode(errors="replace")
            logs[path.name] = self._secrets.mask(text)
        return logs


def _ray_addresses(ticket: m.Ticket) -> set[str]:
    """The head's, and this node's own."""
    own = (each.address for addresses in psutil.net_if_addrs().values() for each in addresses)
    head = socket.gethostbyname(ticket.cluster.address.rpartition(":")[0])
    return {head, *(canonical(address) for address in own if not is_loopback(address))}


async def main(ticket: m.Ticket) -> None:
    try:
        reader, writer = await gate.knock(ticket.gate, ticket.door)
    except OSError as error:
        where = f"port {ticket.gate.port} of {ticket.gate.host}"
        sys.exit(f"It could not reach the coordinator at {where}: {str(error) or 'no answer'}.")
    async with AsyncExitStack() as stack:
        agent = Agent(ticket, stack, _Reporter(writer))
        obeying: set[asyncio.Task[None]] = set()
        # The first order comes only once the slowest node has arrived.
        with suppress(OSError):
            async with asyncio.timeout(m.ARRIVAL_TIMEOUT_S + _MAX_SILENCE_S) as silence:
                async for number, order in messages(reader, tuple[int, m.Order]):
                    silence.reschedule(asyncio.get_running_loop().time() + _MAX_SILENCE_S)
                    obeying.add(task := asyncio.create_task(agent.obey(number, order)))
                    task.add_done_callback(obeying.discard)
        for task in obeying:
            task.cancel()
        await asyncio.gather(*obeying, return_exceptions=True)
    writer.close()
    if silence.expired():
        sys.exit("It heard nothing from the coordinator.")


if __name__ == "__main__":
    _given = sys.stdin.buffer.read()
    if (_wanted := json.loads(_given)["version"]) != version("stagestorm"):
        sys.exit(f"It has Stagestorm {version('stagestorm')}, and the coordinator has {_wanted}.")
    asyncio.run(main(msgspec.json.decode(_given, type=m.Ticket)))
