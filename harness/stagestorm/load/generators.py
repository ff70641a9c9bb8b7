"""The coordinator's view of the Locust workers.

There is no Locust master. Each worker computes its own exact share of the schedule, so a master
would have nothing to hand out, and its statistics round and drop what the ledger must keep.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from stagestorm.errors import Problem, SetupError
from stagestorm.load.control import QUIT_TIMEOUT_S, LoadShare, LocustfileJob
from stagestorm.load.ledger import RequestLedger
from stagestorm.plan.address import Address
from stagestorm.plan.loader import LoadedPlan
from stagestorm.plan.traffic import Locustfile
from stagestorm.processes.fork_server import Nursery
from stagestorm.processes.peers import Peer, listening_for
from stagestorm.processes.supervisor import Child, Supervisor, log_tail, python_module
from stagestorm.processes.wire import (
    REPLY_GRACE_S,
    Done,
    Progress,
    Ready,
    Refused,
    Setup,
    Start,
    Stop,
)
from stagestorm.record.manifest import Outline
from stagestorm.record.problems import Reason, WorkerLost
from stagestorm.record.rows import Detail, RequestRow

_RATE_PER_WORKER = 10_000
_MAX_WORKERS = 16
_READY_TIMEOUT_S = 600.0
_OVERTIME_S = 10.0
_STOP_TIMEOUT_S = 3.0


class Post(NamedTuple):
    """Where a worker is: the actors beside it, its turns of the schedule, and its clock."""

    actors: list[str]
    turns: tuple[int, ...]
    first_actor: int = 0
    clock_offset_s: float = 0.0


class Generators:
    """Every request reaches `record` exactly once, whatever happens to a worker."""

    def __init__(
        self, loaded: LoadedPlan, workers: list[Peer], hosts: list[Child], *, remote: bool = False
    ) -> None:
        """`hosts` has each worker's process or, if `remote`, the one that it is reached through."""
        self.workers = workers
        self.processes = [] if remote else hosts
        self.problems: list[Reason] = []
        self.left_out: list[str] = []
        """The names of a locustfile's request events that were custom metrics."""
        self.servers: list[Address] = []
        """Where a locustfile says that its load goes."""
        self._loaded = loaded
        self._remote = remote
        self._hosts = hosts
        self._posts = [Post([], (index,)) for index in range(len(workers))]
        self._ledger = RequestLedger(
            loaded.traffic.schedule, loaded.cases.deck, loaded.plan.seed, loaded.outline.scheduled
        )
        self._names: list[str] = []
        self._duration_s = loaded.outline.duration_s

    @property
    def sent(self) -> int:
        return self._ledger.sent

    @property
    def outline(self) -> Outline:
        """The plan's outline, with what only running a closed loop could tell."""
        outline = self._loaded.outline
        if isinstance(self._loaded.traffic.source, Locustfile):
            phase = replace(outline.phases[0], duration_s=self._duration_s)
            tags = {name: [index] for index, name in enumerate(self._names)}
            # A fault that is `during` a shape class's load lasts as long as that turns out to.
            planned, end_s = outline.phases[0], phase.end_s
            faults = [f.until(end_s) if f.ends_with(planned, end_s) else f for f in outline.faults]
            outline = replace(outline, windows=(phase, *faults), tags=tags, cases=0)
        return replace(outline, scheduled=self._ledger.scheduled)

    async def prepare(self, posts: Sequence[Post]) -> None:
        self._posts, period = list(posts), sum(len(post.turns) for post in posts)
        loaded, source = self._loaded, self._loaded.traffic.source
        assert not isinstance(source, Locustfile)
        timeout_s, deck, seed = loaded.outline.timeout_s, loaded.cases.deck, loaded.plan.seed
        for index, (actors, turns, first_actor, _) in enumerate(posts):
            share = LoadShare(source, timeout_s, actors, deck, seed, turns, period, first_actor)
            self._ledger.assign(index, turns)
            await self._prepare(index, share)

    async def prepare_locustfile(
        self, env: dict[str, str], host: str | None, *, rehearsal: bool = False
    ) -> None:
        plan, draft, source = self._loaded.plan, self._loaded.draft, self._loaded.traffic.source
        assert isinstance(source, Locustfile)
        hosts, secrets = list(draft.allowed_hosts), draft.secrets.values
        timeout_s = plan.target.timeout_s
        outline = self._loaded.outline
        needed_s = max([outline.warmup_s, *(fault.end_s for fault in outline.faults)])
        script = LocustfileJob(
            source, timeout_s, host, env, hosts, secrets, plan.seed, needed_s, rehearsal
        )
        await self._prepare(0, script)

    async def _prepare(self, index: int, order: LoadShare | LocustfileJob) -> None:
        worker = self.workers[index]
        await worker.until_connected(self._hosts[index])
        worker.link.send(Setup(msgspec.json.encode(order).decode()))
        answer = None
        with suppress(TimeoutError):
            answer = await asyncio.wait_for(worker.link.receive(), _READY_TIMEOUT_S)
        if isinstance(answer, Refused):
            raise SetupError(*answer.problems)
        if not isinstance(answer, Ready):
            raise SetupError(Problem(f"Locust did not start.{log_tail(worker.log)}", ("load",)))
        for host in answer.hosts:
            with suppress(ValueError):
                self.servers.append(Address.parse(host))

    async def run(
        self, origin_at: float, record: Callable[[list[RequestRow]], None], stop: asyncio.Event
    ) -> None:
        """Returns once every request has ended, or soon after `stop` is set."""
        for worker, post in zip(self.workers, self._posts, strict=True):
            worker.link.send(Start(origin_at + post.clock_offset_s))
        outline = self._loaded.outline
        longest_s = outline.duration_s + outline.timeout_s + REPLY_GRACE_S + _OVERTIME_S
        longest_s += QUIT_TIMEOUT_S if self._loaded.plan.load.locustfile else 0
        listeners = [
            asyncio.create_task(self._hear(index, origin_at, record))
            for index in range(len(self.workers))
        ]
        everyone = asyncio.create_task(asyncio.wait(listeners, return_when="FIRST_EXCEPTION"))
        stopped = asyncio.create_task(stop.wait())
        try:
            await asyncio.wait(
                [everyone, stopped], timeout=longest_s, return_when="FIRST_COMPLETED"
            )
            for worker in self.workers:
                worker.link.send(Stop())
            finished, _ = await asyncio.wait(listeners, timeout=_STOP_TIMEOUT_S)
        finally:
            for task in (*listeners, everyone, stopped):
                task.cancel()
        await asyncio.wait(listeners)
        for listener in finished:
            listener.result()
        # A locustfile's connections count as traffic only once they are closed.
        await asyncio.gather(*(child.end() for child in self.processes))
        for rows in self._ledger.unreported(self._duration_s):
            record(rows)

    async def _hear(
        self, index: int, origin_at: float, record: Callable[[list[RequestRow]], None]
    ) -> None:
        worker, message = self.workers[index], None
        try:
            while isinstance(message := await worker.link.receive(), Progress):
                self._ledger.report(index, message.rows, message.sent)
                self._names += message.names
                record([*map(self._masked, message.rows)] if self._remote else message.rows)
        finally:
            if isinstance(message, Done):
                self._duration_s = message.duration_s or self._duration_s
                self.problems += message.problems
                self.left_out += message.left_out
            else:
                at_s = max(0.001, time.monotonic() - origin_at)
                self._ledger.fail(index, at_s)
                self._duration_s = min(self._duration_s, at_s)
                self.problems.append(WorkerLost(worker.name, log=worker.log.name))

    def _masked(self, row: RequestRow) -> RequestRow:
        """Other nodes are not told this shell's secrets, but a service here may echo one."""
        if row.detail is None:
            return row
        (kind, stage, *texts), mask = row.detail, self._loaded.draft.secrets.mask
        return row._replace(detail=Detail(kind, stage, *(text and mask(text) for text in texts)))


def workers_needed(loaded: LoadedPlan) -> int:
    schedule = loaded.traffic.schedule
    needed = math.ceil(schedule.peak_per_s / _RATE_PER_WORKER) if schedule else 1
    return loaded.plan.load.workers or min(_MAX_WORKERS, needed)


def worker_name(number: int) -> str:
    return f"locust-{number}"


def start_worker(
    supervisor: Supervisor, name: str, control_address: Path, nursery: Nursery | None = None
) -> AbstractAsyncContextManager[Child]:
    if nursery:
        return supervisor.fork(name, nursery, str(control_address))
    command = python_module("stagestorm.load.worker", str(control_address))
    return supervisor.start(name, command, grace_s=0)


@asynccontextmanager
async def start_generators(
    supervisor: Supervisor, loaded: LoadedPlan, nursery: Nursery | None = None
) -> AsyncIterator[Generators]:
    """On this machine. Yields at once, while the workers are still starting."""
    names = [worker_name(number) for number in range(workers_needed(loaded))]
    async with AsyncExitStack() as stack:
        peers = await stack.enter_async_context(listening_for(supervisor, names))
        starting = (start_worker(supervisor, peer.name, peer.address, nursery) for peer in peers)
        yield Generators(loaded, peers, [await stack.enter_async_context(s) for s in starting])
