"""Has actors placed, and has them build the target: the first ones, and their replacements."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

from stagestorm.errors import Problem, SetupError
from stagestorm.fleet.hosts import Host
from stagestorm.fleet.process_tree import ProcessTree
from stagestorm.processes.peers import Peer, listening
from stagestorm.processes.supervisor import log_tail
from stagestorm.processes.wire import Ready, Refused, Setup
from stagestorm.worker.assignment import Assignment
from stagestorm.worker.consistent import hand_baselines_to, may_be_asked_for, share_baselines

_BUILD_TIMEOUT_S = 600.0


def requests_address(actor: Peer) -> Path:
    return actor.address.with_suffix(".requests")


async def assign(actor: Peer, assignment: Assignment) -> list[Problem]:
    """Wait until the actor is ready, and return its warnings. Raises SetupError."""
    actor.link.send(Setup(replace(assignment, log=str(actor.log)).to_json()))
    try:
        async with asyncio.timeout(_BUILD_TIMEOUT_S):
            answer = await actor.link.receive()
        what = "its process died while it was being imported or built"
    except TimeoutError:
        answer, what = None, f"it was not built after {_BUILD_TIMEOUT_S:g}s"
    if isinstance(answer, Ready):
        return answer.warnings
    if isinstance(answer, Refused):
        raise SetupError(*answer.problems)
    raise SetupError(Problem(f"{what}.{log_tail(actor.log)}", ("target",)))


class Placement:
    _assignment: Assignment

    def __init__(self, host: Host) -> None:
        self._host = host
        self._numbers = itertools.count(1)

    async def build_first(self, actors: Mapping[int, Peer], assignment: Assignment) -> None:
        """Raises SetupError."""
        self._assignment = assignment = replace(assignment, consistent=may_be_asked_for(assignment))
        # The first actor runs `before_run`, which must be over before any other builds.
        first = [0] if assignment.plan.get("before_run") and 0 in actors else []
        for group in (first, [index for index in actors if index not in first]):
            try:
                async with asyncio.TaskGroup() as tasks:
                    for index in group:
                        tasks.create_task(self._build_new(index, actors[index]))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
        if assignment.consistent:
            await share_baselines(list(actors.values()), assignment)

    @asynccontextmanager
    async def new_actor(self, first: Peer) -> AsyncIterator[Peer]:
        """A process to follow `first`, with its name and log. Raises SetupError."""
        address = first.address.with_name(f"new-{next(self._numbers)}.control")
        async with listening(Peer(first.name, address, first.log)) as peer:
            await self._host.place(peer)
            tree = ProcessTree(peer.pid)
            try:
                yield peer
            except SetupError:
                tree.kill()
                raise

    async def build(self, index: int, replacement: Peer) -> None:
        """Raises SetupError."""
        # `before_run` resets outside state, which the other actors are using by now.
        plan = {key: value for key, value in self._assignment.plan.items() if key != "before_run"}
        await self._assign(index, replacement, replace(self._assignment, plan=plan))
        if self._assignment.consistent:
            await hand_baselines_to(replacement)

    def admit(self, first: Peer, replacement: Peer) -> None:
        """Move its socket to where the Locust workers keep looking for the first actor's."""
        requests_address(replacement).replace(requests_address(first))

    async def end(self) -> None:
        """End every actor, and all that it started."""
        await self._host.end()

    async def _build_new(self, index: int, actor: Peer) -> None:
        await self._host.place(actor)
        await self._assign(index, actor, self._assignment)

    async def _assign(self, index: int, actor: Peer, assignment: Assignment) -> None:
        address = str(requests_address(actor))
        await assign(actor, replace(assignment, actor=index, requests_address=address))
