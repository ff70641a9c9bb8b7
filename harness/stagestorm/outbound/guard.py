"""The outbound guard of one machine: it sets up the user's processes, and hears where they call.

Python code is refused inside its own process, and whatever obeys the proxy variables by the forward
proxy. Both write to the journal. All else is seen only by its sockets, once it has connected.
"""

import asyncio
import json
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
    nullcontext,
    suppress,
)
from pathlib import Path
from secrets import token_hex

from stagestorm.errors import Problem, SetupError
from stagestorm.inprocess.policy import (
    VARIABLE,
    Attempt,
    Policy,
    canonical,
    guarded_python_path,
    is_loopback,
    matches,
)
from stagestorm.outbound.forward import forward_proxy
from stagestorm.plan.draft import Draft
from stagestorm.plan.model import Outbound
from stagestorm.record.outbound import Contact
from stagestorm.record.problems import CallBlocked, CalledOut, OutboundStop
from stagestorm.services.supervisor import LOOPBACK, Child, Supervisor

_READ_EVERY_S = 0.05


class Guard:
    def __init__(
        self,
        supervisor: Supervisor,
        stack: AsyncExitStack,
        allowed: Collection[str],
        expected: Collection[str],
    ) -> None:
        self.tripped = asyncio.Event()
        """Set once there is an offence."""
        self.on_contact: Callable[[Contact], None] = lambda _: None
        self.unwatched: set[str] = set()
        """Addresses that Stagestorm's own code connects to from inside the user's processes."""
        self.processes: list[Child] = []
        """The forward proxies."""
        self._supervisor = supervisor
        self._stack = stack
        self._expected = expected
        journal = supervisor.scratch / f"outbound-{token_hex(4)}.jsonl"
        self._journal = stack.enter_context(journal.open("xb+"))
        self._unread = b""
        self._policy = Policy(list(allowed), {}, str(journal))
        self._contacts: dict[tuple[str, int], Contact] = {}
        self._declared: set[tuple[str, int]] = set()
        self._names: dict[str, str] = {}
        """By address, the allowed name that it was looked up for."""
        self._considered: set[tuple[str, int]] = set()
        self._reading = asyncio.Lock()

    async def open(
        self, routes: Mapping[str, int] = {}, authority: Path | None = None
    ) -> dict[str, str]:
        """The variables that put a process under the guard, and all that it starts.

        Processes that need other routes get a call of their own.
        """
        policy = self._policy._replace(routes=dict(routes), authority=authority and str(authority))
        env, process = await self._stack.enter_async_context(
            forward_proxy(self._supervisor, policy, os.environ, len(self.processes) + 1)
        )
        self.processes.append(process)
        return env | {VARIABLE: policy.to_json(), "PYTHONPATH": guarded_python_path(os.environ)}

    def declare(self, servers: Iterable[tuple[str, int]]) -> None:
        """These are named in the plan, so a call to one is no news."""
        self._declared |= {_key(*server) for server in servers}

    @property
    def contacts(self) -> list[Contact]:
        """Every server that was called, or was to be, and that the plan does not name."""
        return [
            contact
            for contact in self._contacts.values()
            if contact.fate != "allowed" or _key(contact.host, contact.port) not in self._declared
        ]

    @property
    def offences(self) -> list[OutboundStop]:
        return [
            CallBlocked(c.host, c.port, c.why or "", node=c.node)
            if c.fate == "blocked"
            else CalledOut(c.host, c.port, c.fate == "escaped", c.caller, node=c.node)
            for c in self._contacts.values()
            if c.stops_the_run
        ]

    def add(self, contact: Contact) -> None:
        """Of this machine's, or of a node's."""
        known = self._contacts.get(key := (contact.host, contact.port))
        if not known or (contact.stops_the_run and not known.stops_the_run):
            self._contacts[key] = contact
            self.on_contact(contact)
            if contact.stops_the_run:
                self.tripped.set()

    async def look(self) -> None:
        """Take in all that has happened so far."""
        await self._read_journal()

    def closely(self) -> AbstractContextManager[None]:
        """For as long as there is no load to take CPU from."""
        return nullcontext()

    async def during(self, send: Callable[[], Awaitable[None]]) -> None:
        """Sends one request under close watch."""
        await send()
        await self.look()

    @asynccontextmanager
    async def before_load(self) -> AsyncIterator[None]:
        """An offence abandons what is inside, and raises SetupError in place of any it caused."""
        failures: tuple[Problem, ...] = ()
        try:
            async with asyncio.timeout(None) as abandon:

                async def abandon_when_tripped() -> None:
                    await self.tripped.wait()
                    abandon.reschedule(0)

                waiting = asyncio.create_task(abandon_when_tripped())
                try:
                    with self.closely():
                        yield
                finally:
                    waiting.cancel()
        except SetupError as error:
            failures = error.problems
        except TimeoutError:
            if not abandon.expired():
                raise
        await self.look()
        if (
            problems := [Problem(offence.in_lines(), outbound=True) for offence in self.offences]
            or failures
        ):
            raise SetupError(*problems)

    async def _keep_reading(self) -> None:
        while True:
            await asyncio.sleep(_READ_EVERY_S)
            await self._read_journal()

    async def _read_journal(self) -> None:
        async with self._reading:
            *lines, self._unread = (self._unread + self._journal.read()).split(b"\n")
            for line in lines:
                with suppress(ValueError):  # A full disk cuts a line short.
                    await self._consider(Attempt(*json.loads(line)))

    async def _consider(self, attempt: Attempt) -> None:
        host, port = canonical(attempt.host), attempt.port
        host = LOOPBACK if host == "0.0.0.0" else host
        caller = _shortened(attempt.where) if attempt.where else attempt.program
        if attempt.address:
            self._names[attempt.address] = host
        if attempt.fate == "refused" and matches(host, self._expected):
            self.add(Contact(host, port, "expected", caller))
        elif attempt.fate != "allowed":
            self.add(Contact(host, port, attempt.fate, caller, attempt.why))
        elif port and (host, port) not in self._considered:
            self._considered.add((host, port))
            if not is_loopback(host) or await self._is_a_strangers(host, port):
                self.add(Contact(host, port, "allowed", caller))

    async def _is_a_strangers(self, host: str, port: int) -> bool:
        return port not in self._supervisor.ports


def _key(host: str, port: int) -> tuple[str, int]:
    host = canonical(host)
    return "localhost" if host in (LOOPBACK, "::1") else host, port


def _shortened(where: str) -> str:
    """From the working folder, or from the library's own name."""
    return where.rpartition("-packages/")[2].removeprefix(f"{Path.cwd()}{os.sep}")


@asynccontextmanager
async def guarding(
    supervisor: Supervisor, allowed: Collection[str] = (), expected: Collection[str] = ()
) -> AsyncIterator[Guard]:
    """`allowed` hosts may be called. A refusal of an `expected` one is no offence."""
    async with AsyncExitStack() as stack:
        guard = Guard(supervisor, stack, allowed, expected)
        stack.callback(asyncio.create_task(guard._keep_reading()).cancel)
        yield guard


def guarding_plan(supervisor: Supervisor, draft: Draft) -> AbstractAsyncContextManager[Guard]:
    """The plan need not be valid."""
    expected: list[str] = []
    with suppress(ValueError):
        expected = Outbound.model_validate(draft.document.data.get("outbound", {})).expect_refused
    return guarding(supervisor, draft.allowed_hosts, expected)
