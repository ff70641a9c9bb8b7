"""A node's Locust workers, and the coordinator's account of what they have sent.

There is no Locust master. Each worker computes its own exact share of the schedule, so a master
would have nothing to hand out, and its statistics round and drop what the ledger must keep.
"""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, suppress

import msgspec
from msgspec.structs import replace

from stagestorm.errors import Problem, SetupError
from stagestorm.load.control import LoadShare, LocustfileJob
from stagestorm.load.ledger import RequestLedger
from stagestorm.plan.address import Address
from stagestorm.plan.loader import LoadedPlan
from stagestorm.plan.schedule import Locustfile
from stagestorm.processes import rpc, wire
from stagestorm.processes.supervisor import Child, Supervisor, log_tail, python_module
from stagestorm.processes.wire import (
    Done,
    Hello,
    JobRefused,
    LoadProgress,
    Ready,
    Setup,
    Start,
    Stop,
)
from stagestorm.record.manifest import Outline
from stagestorm.record.problems import Reason, WorkerLost
from stagestorm.record.rows import RequestRow

LOCUST_MODULE = "stagestorm.load.worker"

_RATE_PER_WORKER = 10_000
_MAX_WORKERS = 16
_START_TIMEOUT_S = 180.0
_READY_TIMEOUT_S = 600.0


def workers_needed(loaded: LoadedPlan) -> int:
    schedule = loaded.traffic.schedule
    needed = math.ceil(schedule.peak_per_s / _RATE_PER_WORKER) if schedule else 1
    return loaded.plan.load.workers or min(_MAX_WORKERS, needed)


def locustfile_job(
    loaded: LoadedPlan, env: dict[str, str], host: str | None, *, dry_run: bool = False
) -> LocustfileJob:
    plan, draft, outline, source = loaded.plan, loaded.draft, loaded.outline, loaded.traffic.source
    assert isinstance(source, Locustfile)
    hosts, secrets = list(draft.allowed_hosts), draft.secrets.values
    needed_s = max([outline.warmup_s, *(fault.end_s for fault in outline.faults)])
    return LocustfileJob(
        source, plan.target.timeout_s, host, env, hosts, secrets, plan.seed, needed_s, dry_run
    )


def _name_of(worker: int) -> str:
    return f"locust-{worker}"


class LocustWorker:
    """One Locust process. `stack` ends it."""

    def __init__(self, supervisor: Supervisor, stack: AsyncExitStack, number: int) -> None:
        self.number = number
        self.name = _name_of(number)
        self.log = supervisor.log_of(self.name)
        self.control = rpc.Listener(supervisor.scratch / f"{self.name}.control")
        self.process: Child | None = None
        self._supervisor = supervisor
        self._stack = stack
        stack.callback(self.control.close)

    async def spawn(self) -> None:
        """Starts a new process. It is not called if Ray is to fork one."""
        command = python_module(LOCUST_MODULE, self.control.address)
        starting = self._supervisor.start(self.name, command, grace_s=0)
        self.process = await self._stack.enter_async_context(starting)

    async def prepare(self, job: LoadShare | LocustfileJob) -> list[Address]:
        """Returns the servers that a locustfile's users name. Raises SetupError."""
        if self.process:
            await self.process.until_ready(self.control.has_caller, _START_TIMEOUT_S)
        answer = None
        with suppress(TimeoutError):
            await asyncio.wait_for(self._connect(), _START_TIMEOUT_S)
            self._send(Setup(msgspec.json.encode(job).decode()))
            answer = await asyncio.wait_for(anext(self._messages, None), _READY_TIMEOUT_S)
        if isinstance(answer, JobRefused):
            raise SetupError(*answer.problems)
        if not isinstance(answer, Ready):
            raise SetupError(Problem(f"Locust did not start.{log_tail(self.log)}", ("load",)))
        servers = []
        for host in answer.hosts:
            with suppress(ValueError):
                servers.append(Address.parse(host))
        return servers

    async def run(
        self, origin_at: float, report: Callable[[int, LoadProgress | Done], None]
    ) -> None:
        """Returns when the worker is done, or has died."""
        self._send(Start(origin_at))
        async for message in self._messages:
            report(self.number, message)
            if isinstance(message, Done):
                return

    def stop(self) -> None:
        self._send(Stop())

    async def _connect(self) -> None:
        reader, self._writer = await self.control.accept()
        self._stack.callback(self._writer.close)
        self.control.close()  # So that a worker that dies is not replaced.
        self._messages = wire.messages(reader, wire.Control)
        if isinstance(hello := await anext(self._messages, None), Hello) and not self.process:
            adopting = self._supervisor.adopt(self.name, hello.pid)
            self.process = await self._stack.enter_async_context(adopting)

    def _send(self, message: wire.Control) -> None:
        if not self._writer.is_closing():
            self._writer.write(wire.frame(message))


class LoadTracker:
    """Follows the load of all the workers, so that each request is recorded exactly once."""

    def __init__(self, loaded: LoadedPlan) -> None:
        self.origin_at = 0.0
        self.problems: list[Reason] = []
        self.left_out: list[str] = []
        """The names of a locustfile's request events that were custom metrics."""
        self.ledger = RequestLedger(
            loaded.traffic.schedule, loaded.cases.order, loaded.plan.seed, loaded.outline.scheduled
        )
        self._loaded = loaded
        self._ended: set[int] = set()
        self._names: list[str] = []
        self._duration_s = loaded.outline.duration_s

    @property
    def outline(self) -> Outline:
        """The plan's outline, with what is known only once a closed loop has run."""
        outline = self._loaded.outline
        if isinstance(self._loaded.traffic.source, Locustfile):
            phase = replace(outline.phases[0], duration_s=self._duration_s)
            tags = {name: [index] for index, name in enumerate(self._names)}
            # A fault that is `during` a shape class's load lasts as long as that turns out to.
            planned, end_s = outline.phases[0], phase.end_s
            faults = [f.until(end_s) if f.ends_with(planned, end_s) else f for f in outline.faults]
            outline = replace(outline, windows=(phase, *faults), tags=tags, cases=0)
        return replace(outline, scheduled=self.ledger.scheduled)

    def progress(self, worker: int, progress: LoadProgress) -> None:
        self.ledger.report(worker, progress.rows, progress.sent)
        self._names += progress.names

    def ended(self, worker: int, done: Done | None) -> None:
        """With no `done`, the worker was lost, unless it had ended already."""
        if done:
            self._duration_s = done.duration_s or self._duration_s
            self.problems += done.problems
            self.left_out += done.left_out
        elif worker not in self._ended:
            at_s = max(0.001, time.monotonic() - self.origin_at)
            self.ledger.fail(worker, at_s)
            self._duration_s = min(self._duration_s, at_s)
            self.problems.append(WorkerLost(_name_of(worker), log=f"{_name_of(worker)}.log"))
        self._ended.add(worker)

    def unreported(self) -> Iterator[list[RequestRow]]:
        return self.ledger.unreported(self._duration_s)
