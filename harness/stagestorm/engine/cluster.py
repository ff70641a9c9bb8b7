"""The Ray cluster that a run gets: a new private one, a warm one, or the user's.

`open_cluster` is the one place that chooses. The rest of the engine treats all three alike.
"""

import asyncio
import os
import re
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import Any, TypeVar, cast

from stagestorm.engine import placement
from stagestorm.engine.load_workers import LOCUST_MODULE
from stagestorm.engine.node import Node, NodeSockets
from stagestorm.engine.placement import NodeShare
from stagestorm.engine.ray_driver import ACTOR_MODULE, ClusterInfo, Driver
from stagestorm.engine.services import answers
from stagestorm.errors import SetupError
from stagestorm.judge.grammar import Observable
from stagestorm.judge.metrics import needs_of
from stagestorm.plan.address import Address
from stagestorm.plan.model import Plan
from stagestorm.processes.rpc import ConnectionLost, Proxy, RemoteError, RpcConnection
from stagestorm.processes.supervisor import Supervisor, log_tail, python_module
from stagestorm.record.problems import ProcessDied, Reason
from stagestorm.units import count_of

T = TypeVar("T")

_START_TIMEOUT_S = 180.0
_ANSWER_TIMEOUT_S = 10.0
# Ray places a group that fits in milliseconds.
_RESERVE_TIMEOUT_S = 3.0
_ON_A_NODE = "Run Stagestorm on one of the cluster's nodes, such as its head."
# A fork is given the whole environment, but by then these variables have been read: by Python, by
# the C library, or by a library that was imported before the fork.
_READ_AT_START = re.compile(
    r"(PYTHON|LD_|LC_|MALLOC_|GLIBC_|SSL_|OPENSSL_|AIOHTTP_|OMP_|OPENBLAS_|MKL_).*|TZ|LANG"
)


class DriverProcess:
    """The Ray driver's process. It starts at once, and belongs to no event loop."""

    def __init__(self, supervisor: Supervisor, cpus: int, address: str = "") -> None:
        self.socket = supervisor.scratch / "ray.control"
        command = python_module(Driver.__module__, str(self.socket), str(cpus), address)
        # The outbound guard must know the ports of a private Ray for the run's own.
        self.child = supervisor.keep("ray", command, trusted=bool(address))

    async def connect(self) -> RpcConnection:
        """Waits until Ray is up. Raises SetupError."""
        connections: list[RpcConnection] = []

        async def connected() -> bool:
            with suppress(OSError):
                connections.append(RpcConnection(*await asyncio.open_unix_connection(self.socket)))
            return bool(connections)

        await self.child.until_ready(connected, _START_TIMEOUT_S)
        return connections[0]


class Cluster:
    """A private Ray of one node, for one run. Its methods do not wait for Ray to be up."""

    warm = False
    info: ClusterInfo | None = None
    """Only for the user's cluster."""

    def __init__(self, process: DriverProcess | None) -> None:
        """A locustfile's run has no actors, and so no Ray."""
        self.driver = cast(Driver, Proxy(self._call))
        self._process = process
        self._connecting = asyncio.create_task(process.connect()) if process else None
        self._launches: list[asyncio.Future[Any]] = []

    async def problems(self) -> list[Reason]:
        """If Ray has died, it may have failed to replace an actor."""
        return [] if not self._process or await _is_up(self._process) else [ProcessDied("ray")]

    async def place(self, plan: Plan, workers: int) -> list[NodeShare]:
        """Raises SetupError."""
        if not self._process:
            return [placement.LOCUSTFILE_SHARE]
        return placement.divide(plan, [plan.target.actors], [None], workers)

    async def launch(self, node: Node, share: NodeShare, sockets: NodeSockets) -> None:
        """Starts a node's actors and Locust workers, which then connect to its sockets."""
        for number, bundle in share.actors.items():
            self._in_background(self.driver.run_actor(sockets.actors[number].address, bundle))
        await node.spawn_locust()

    async def unless_failed(self, work: Awaitable[T]) -> T:
        """Abandons `work` and raises SetupError if Ray fails to start what was launched."""
        task: asyncio.Future[Any] = asyncio.ensure_future(work)
        try:
            for finished in asyncio.as_completed([task, *self._launches]):
                await finished
                if task.done():
                    break
            return cast(T, task.result())
        finally:
            task.cancel()
            await asyncio.wait([task])

    async def release(self) -> None:
        """Ends the actors, so that Ray does not replace them."""
        if self._process:
            await self._process.child.end()

    async def close(self) -> None:
        await self._disconnect()
        if self._process:
            await self._process.child.end()

    async def _disconnect(self) -> None:
        tasks = [*self._launches, self._connecting] if self._connecting else []
        for task in tasks:
            task.cancel()
        for result in await asyncio.gather(*tasks, return_exceptions=True):
            if isinstance(result, RpcConnection):
                result.close()

    def _in_background(self, call: Awaitable[None]) -> None:
        self._launches.append(asyncio.ensure_future(call))

    async def _call(self, method: str, *args: Any) -> Any:
        """Raises SetupError."""
        assert self._process
        assert self._connecting
        try:
            return await (await asyncio.shield(self._connecting)).call(method, *args)
        except ConnectionLost:
            what = "The Ray driver ended."
        except RemoteError as error:
            what = f"The Ray driver failed: {error.summary}"
        except SetupError as error:
            if self._connecting.exception():
                raise
            what = str(error)
        raise SetupError(f"{what}{log_tail(self._process.child.log)}")


class WarmCluster(Cluster):
    """A private Ray that outlives the run. Its actors fork new processes for each run.

    Building the target again in an old process would not do: module-level breakers, caches and
    stray threads would carry one run's damage into the next.
    """

    warm = True

    async def launch(self, node: Node, share: NodeShare, sockets: NodeSockets) -> None:
        for module, own in ((ACTOR_MODULE, sockets.actors), (LOCUST_MODULE, sockets.workers)):
            for number, (address, log) in own.items():
                self._in_background(self.driver.run_fork(module, number, address, log))

    async def release(self) -> None:
        """A fork is not replaced once the node has closed its socket."""

    async def close(self) -> None:
        await self._disconnect()


class JoinedCluster(Cluster):
    """The user's cluster, which was up before the run."""

    def __init__(self, process: DriverProcess, address: str, say: Callable[[str], None]) -> None:
        super().__init__(process)
        self._address = address
        self._say = say

    async def place(self, plan: Plan, workers: int) -> list[NodeShare]:
        self.info = info = await self._join(plan.target.actors)
        machines = {machine.node_id: machine for machine in info.machines}
        # Asking for more than is free would make an autoscaler add nodes.
        choices = placement.bundle_choices(plan) if info.free_cpus >= plan.target.actors else ()
        for cpus, strategy in choices:
            if node_ids := await self.driver.reserve(cpus, strategy, _RESERVE_TIMEOUT_S):
                shares = placement.divide(plan, cpus, [machines[n] for n in node_ids], workers)
                break
        else:
            raise placement.no_room(plan, info.free_cpus, len(machines))
        actors, nodes = count_of(plan.target.actors, "actor"), count_of(len(shares), "node")
        self._say(f"Placing {actors} on {nodes}.")
        if len(shares) > 1 and placement.loses_actors(plan) and len(shares[-1].actors) == 1:
            self._say(
                "Warning: a node has room for only one actor. While that one is dead, its share "
                "of the load is lost. On one machine, the other actors would take it."
            )
        return shares

    async def release(self) -> None:
        with suppress(SetupError, TimeoutError):
            await asyncio.wait_for(self.driver.release(), _ANSWER_TIMEOUT_S)

    async def _join(self, cpus: int) -> ClusterInfo:
        try:
            info = await asyncio.wait_for(self.driver.describe(cpus), _START_TIMEOUT_S)
        except (SetupError, TimeoutError) as error:
            why = str(error) or f"it did not answer in {_START_TIMEOUT_S:g}s."
            raise SetupError(
                f"Could not join the Ray cluster at {self._address}: {why}\n{_ON_A_NODE}"
            ) from None
        if info.own_host not in {machine.host for machine in info.machines}:
            here = f"This machine ({info.own_host})"
            raise SetupError(f"{here} is not in the Ray cluster. {_ON_A_NODE}")
        return info


class WarmRay:
    """Keeps a private Ray up between runs, which come one at a time, on any event loop."""

    def __init__(self) -> None:
        self._held = ExitStack()
        self._process: DriverProcess | None = None
        self._started_with: dict[str, str] = {}

    async def driver(self, cpus: int) -> DriverProcess:
        """Starts Ray if it is not up, or if a variable that is read at start-up has changed."""
        settings = {name: os.environ[name] for name in filter(_READ_AT_START.fullmatch, os.environ)}
        if not (self._process and settings == self._started_with and await _is_up(self._process)):
            self.close()
            self._process = DriverProcess(self._held.enter_context(Supervisor()), cpus)
            self._started_with = settings
        return self._process

    def close(self) -> None:
        self._process = None
        self._held.close()


async def _is_up(process: DriverProcess) -> bool:
    with suppress(SetupError, ConnectionLost, RemoteError, TimeoutError):
        async with asyncio.timeout(_ANSWER_TIMEOUT_S):
            connection = await process.connect()
            try:
                return await cast(Driver, connection.proxy).is_up()
            finally:
                connection.close()
    return False


def can_run_warm(plan: Plan) -> bool:
    """A fork reports less memory than a new process, so a memory bound could pass wrongly.

    On macOS, system libraries do not survive a fork.
    """
    bounds_memory = any(needs_of(each.metric) is Observable.MEMORY for each in plan.clauses)
    return sys.platform == "linux" and not (bounds_memory or plan.target.memory_limit)


@asynccontextmanager
async def open_cluster(
    supervisor: Supervisor,
    plan: Plan,
    address: str | None,
    warm: WarmRay | None,
    say: Callable[[str], None],
) -> AsyncIterator[Cluster]:
    """`address` is `--ray`. Yields while Ray is still starting. Raises SetupError."""
    actors = plan.target.actors
    if plan.load.locustfile:
        if address is not None:
            say("Warning: --ray changes nothing, as a locustfile runs in one process here.")
        cluster = Cluster(None)
    elif address is not None:
        address = await address_to_join(address)
        cluster = JoinedCluster(DriverProcess(supervisor, actors, address), address, say)
    elif warm and can_run_warm(plan):
        cluster = WarmCluster(await warm.driver(actors + 1))
    else:
        cluster = Cluster(DriverProcess(supervisor, actors))
    try:
        yield cluster
    finally:
        await cluster.close()


async def address_to_join(given: str) -> str:
    """With any other form, Ray would start a cluster or use its client. Raises SetupError."""
    address = (os.environ.get("RAY_ADDRESS") or given) if given == "auto" else given
    if address == "auto":
        return address
    source = "--ray" if address == given else "RAY_ADDRESS"
    try:
        parsed = Address.parse(address)
    except ValueError:
        parsed = None
    if not parsed or parsed.before or parsed.after:
        raise SetupError(
            f"{source} must be `auto` or the HOST:PORT of a cluster's head, such as "
            f"10.0.0.1:6379, not '{address}'. {_ON_A_NODE}"
        )
    if not await answers(parsed.host, parsed.port):
        raise SetupError(f"Nothing answers at {address}, which {source} names. Is Ray running?")
    return address
