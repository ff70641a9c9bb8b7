"""An actor's process: it builds the target, and then answers requests until it is stopped.

Requests come from the Locust workers, on one socket for each. Control calls come from the node.
"""

import asyncio
import faulthandler
import gc
import os
import socket
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from weakref import WeakSet

from stagestorm.errors import SetupError
from stagestorm.masking import Secrets
from stagestorm.plan.model import Plan
from stagestorm.processes import rpc
from stagestorm.processes.fork import disconnect
from stagestorm.processes.tree import MARK_VARIABLE
from stagestorm.processes.wire import REPORT_EVERY_S, Channel, Reply, Request, Rows, connect
from stagestorm.targets.base import ServerRoute
from stagestorm.targets.observer import Observer
from stagestorm.worker.assignment import ActorAssignment
from stagestorm.worker.baselines import take_baselines
from stagestorm.worker.build import BuiltTarget, Code, before_run, build_target
from stagestorm.worker.case_store import CaseStore
from stagestorm.worker.consistency import Baselines
from stagestorm.worker.executor import Executor
from stagestorm.worker.grading import Grader
from stagestorm.worker.hooks import import_on, new_event_loop

_CANCEL_WAIT_S = 1.0

# Others learn of an actor's death when its sockets close, so no fork of it may keep them open.
_SOCKETS: WeakSet[socket.socket] = WeakSet()
os.register_at_fork(
    after_in_child=lambda: disconnect(n for s in _SOCKETS if (n := s.fileno()) >= 0)
)


def main(control_address: str) -> None:
    try:
        _SOCKETS.add(control := connect(control_address))
        # Once the run's folder is deleted, another user could make one, and send us pickles.
        if Path(control_address).parent.lstat().st_uid != os.geteuid():
            raise PermissionError
    except OSError:
        return  # The run is over.
    if (told := rpc.handshake(control, os.getpid())) is None:
        return
    os.environ[MARK_VARIABLE] = told.mark
    plan = told.assignment.enter()
    faulthandler.enable()
    loop = new_event_loop(plan)
    reader, writer = loop.run_until_complete(asyncio.open_unix_connection(sock=control))
    # Collecting our heap and Ray's would be a pause that the target does not have in production.
    # What the target allocates from here on is collected as usual.
    gc.freeze()
    try:
        with ExitStack() as stack:
            code, problems, unsure = import_on(loop, plan, told.assignment, stack)
            if problems or unsure:
                raise SetupError(*problems, *unsure)
            loop.run_until_complete(_build_and_serve(plan, told, code, (reader, writer)))
    except SetupError as error:
        rpc.send(writer, error)
    except Exception:
        traceback.print_exc()  # The node sees the connection close.
    writer.close()
    with suppress(ConnectionError):
        loop.run_until_complete(writer.wait_closed())


async def _build_and_serve(
    plan: Plan, told: ActorAssignment, code: Code, streams: rpc.Streams
) -> None:
    assignment = told.assignment
    secrets, cases = Secrets.of_run(assignment.secrets), CaseStore(Path(assignment.case_store))
    observer, route = (
        Observer(told.number, secrets),
        ServerRoute(assignment.origin, assignment.proxy_port),
    )
    if told.runs_before_run:
        await before_run(code)
    async with build_target(plan, cases, code, observer, route) as built:
        rpc.send(streams[1], None)  # No error: it is built.
        # It is made here so that the node's calls inherit the target's context variables.
        await Worker(plan, code, cases, built, observer, secrets, streams).run()


class Worker:
    """The methods that the node calls, once the target is built."""

    def __init__(
        self,
        plan: Plan,
        code: Code,
        cases: CaseStore,
        built: BuiltTarget,
        observer: Observer,
        secrets: Secrets,
        streams: rpc.Streams,
    ) -> None:
        self._plan = plan
        self._code = code
        self._cases = cases
        self._built = built
        self._observer = observer
        self._secrets = secrets
        self._node = rpc.RpcConnection(*streams, serving=self)
        self._serving = ExitStack()
        self._stopped = asyncio.Event()
        self._reporting: asyncio.Task[None] | None = None
        self._tasks_before: set[asyncio.Task[object]] = set()

    async def take_baselines(self) -> Baselines | None:
        """None if no case is `consistent`. Raises SetupError."""
        if not (self._plan.consistent or self._cases.mentions("consistent")):
            return None

        async def announce(case: int | None) -> None:
            await self._node.call("sending_alone", case)

        target = self._built.target
        baselines = await take_baselines(self._plan, self._cases, target, self._secrets, announce)
        await announce(None)
        return baselines

    async def serve(self, requests_address: str, baselines: Baselines | None) -> None:
        grader = Grader(self._plan, self._code.get(("check",)), self._secrets, baselines)
        executor = Executor(self._plan, self._cases, self._built.target, grader)
        self._serving.enter_context(_taking_requests(requests_address, executor))
        self._tasks_before = asyncio.all_tasks()
        self._reporting = asyncio.create_task(self._keep_reporting())
        # With no reports, rows would be missing. Ending makes the node record a death.
        self._reporting.add_done_callback(lambda _: self.stop())

    async def switch(self, fault: str, on: bool) -> None:
        self._built.faults.switch(fault, on)

    def stop(self) -> None:
        self._stopped.set()

    async def run(self) -> None:
        """Returns when it is stopped or the node has gone, and nothing of a request is left."""
        self._node.on_close(self.stop)
        with self._serving:
            await self._stopped.wait()
        if self._reporting and not self._reporting.cancel():
            self._reporting.result()
        self._observer.end_all()
        self._built.faults.all_off()
        self._report()
        await self._node.flush()
        if self._reporting and (left_running := asyncio.all_tasks() - self._tasks_before):
            for task in left_running:
                task.cancel()
            await asyncio.wait(left_running, timeout=_CANCEL_WAIT_S)

    async def _keep_reporting(self) -> None:
        while True:
            due_at = time.monotonic() + REPORT_EVERY_S
            await asyncio.sleep(REPORT_EVERY_S)
            self._report(loop_lag_s=max(0.0, time.monotonic() - due_at))

    def _report(self, loop_lag_s: float = 0.0) -> None:
        rows, faults = Rows(*self._observer.drain()), self._built.faults
        self._node.notify("report", rows, faults.new_hits(), faults.bugs.problems, loop_lag_s)


@contextmanager
def _taking_requests(address: str, executor: Executor) -> Iterator[None]:
    loop, sockets = asyncio.get_running_loop(), list[_RequestSocket]()
    Path(address).unlink(missing_ok=True)  # That of the actor that this one replaces.
    with socket.socket(socket.AF_UNIX) as listener:
        _SOCKETS.add(listener)
        listener.bind(address)
        listener.listen()
        loop.add_reader(
            listener, lambda: sockets.append(_RequestSocket(listener.accept()[0], executor))
        )
        try:
            yield
        finally:
            loop.remove_reader(listener)
            for each in sockets:
                each.close()


class _RequestSocket:
    """The connection from one Locust worker.

    A reply is written at once, whereas a transport would write it at the end of the loop's turn.
    The next request may block the loop, and this one must not time out because of that.
    """

    def __init__(self, connection: socket.socket, executor: Executor) -> None:
        _SOCKETS.add(connection)
        self._channel: Channel[list[Request]] = Channel(connection, list[Request])
        self._submit = executor.submit
        self._loop = asyncio.get_running_loop()
        self._open = True
        self._loop.add_reader(connection, self._read)

    def close(self) -> None:
        if self._open:
            self._open = False
            self._loop.remove_reader(self._channel.socket)
            self._loop.remove_writer(self._channel.socket)
            self._channel.socket.close()

    def _read(self) -> None:
        for batch in self._channel.receive(once=True):
            for request in batch:
                self._submit(request, self._reply)
        if self._channel.closed:
            self.close()

    def _reply(self, reply: Reply) -> None:
        if self._open:
            waiting = self._channel.backlog
            self._channel.send(reply)
            if self._channel.backlog and not waiting:
                self._loop.add_writer(self._channel.socket, self._write)

    def _write(self) -> None:
        self._channel.flush()
        if not self._channel.backlog:
            self._loop.remove_writer(self._channel.socket)
