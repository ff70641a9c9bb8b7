"""The coordinator's view of the actors: start them, have them build, hear them, stop them."""

import asyncio
import os
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from stagestorm.fleet.hosting import Cluster
from stagestorm.fleet.hosts import forked_from, on_ray
from stagestorm.fleet.placement import Placement, requests_address
from stagestorm.fleet.resources import Watched
from stagestorm.fleet.seat import Seat
from stagestorm.fleet.single_request import send_probe
from stagestorm.fleet.vigil import Part
from stagestorm.plan.draft import Draft
from stagestorm.plan.model import Plan
from stagestorm.processes.fork_server import Nursery
from stagestorm.processes.peers import Peer, listening_for
from stagestorm.processes.supervisor import Supervisor
from stagestorm.processes.wire import Observations
from stagestorm.record.outbound import ProbeResult
from stagestorm.record.problems import Reason
from stagestorm.worker.assignment import Assignment

_STOP_TIMEOUT_S = 5.0


def assignment_for(
    draft: Draft, env: Mapping[str, str], casebook: Path | None = None
) -> Assignment:
    return Assignment(
        plan={key: value for key, value in draft.document.data.items() if key != "cases"},
        casebook=str(casebook or ""),
        search_paths=draft.search_paths,
        python_path=[str(Path(path).absolute()) for path in sys.path],
        folder=str(draft.working),
        env={**os.environ, **env, **draft.secrets.environment},
        secrets=draft.secrets.values,
    )


class Fleet:
    def __init__(self, placement: Placement, actors: Mapping[int, Peer]) -> None:
        """`actors` are those of this machine, by their numbers in the whole run."""
        self.hits: Counter[str] = Counter()
        """For each fault inside the actors, how many calls it has met."""
        self.request_addresses = [str(requests_address(actor)) for actor in actors.values()]
        self._first_actors = actors
        self._placement = placement
        self._limit_bytes: float | None = None
        self._timeout_s = 0.0
        self._keepers: dict[Seat, asyncio.Task[None]] = {}
        self.seats = [Seat(index, actor, placement) for index, actor in actors.items()]

    @property
    def problems(self) -> list[Reason]:
        return [problem for seat in self.seats for problem in seat.problems]

    def processes(self) -> Iterator[Watched]:
        for seat in self.seats:
            if life := seat.life:
                yield Watched(seat.name, "actor", life.peer.pid, life.take_loop_lag_s)

    def parts(self) -> Iterator[Part]:
        for seat in self.seats:
            if (life := seat.life) and not life.held_by_us:
                yield Part(seat.name, life.peer.pid, seat.index)

    async def prepare(self, assignment: Assignment) -> None:
        """Returns once every actor has built the target and is taking requests."""
        target = Plan.model_validate(assignment.plan).target
        self._limit_bytes, self._timeout_s = target.memory_limit, target.timeout_s
        began_at = time.monotonic()
        await self._placement.build_first(self._first_actors, assignment)
        for seat in self.seats:
            seat.comeback.usual_s = time.monotonic() - began_at

    async def send_probe(self, number: int, case: int) -> ProbeResult:
        return await send_probe(self.request_addresses[0], number, case, self._timeout_s)

    def halt(self) -> None:
        """Have the actors take no more requests. `stop` still follows."""
        for seat in self._keepers:
            seat.stop()

    def listen(self, on_observations: Callable[[Observations], None]) -> None:
        def report(seen: Observations) -> None:
            self.hits.update(seen.hits)
            on_observations(seen)

        self._keepers = {seat: seat.keep(report, self._limit_bytes) for seat in self.seats}

    @property
    def slots(self) -> list[Seat]:
        return self.seats

    async def switch(self, fault: str, on: bool, seats: Iterable[Seat] | None = None) -> None:
        """Turn a fault on or off in these actors, or all, and in any that replaces one of them.

        Raises FaultError if one that is neither paused nor dead does not confirm it in time.
        """
        switches = (seat.switch(fault, on) for seat in (self.seats if seats is None else seats))
        for error in await asyncio.gather(*switches, return_exceptions=True):
            if error:
                raise error

    async def stop(self) -> None:
        """Let the actors report and close their targets, then end them, stuck or not."""
        if reporting := [keeper for seat, keeper in self._keepers.items() if seat.stop()]:
            await asyncio.wait(reporting, timeout=_STOP_TIMEOUT_S)
        await self.stop_listening()
        await self._placement.end()
        for keeper in self._keepers.values():
            if not keeper.cancelled():
                keeper.result()

    async def stop_listening(self) -> None:
        for keeper in self._keepers.values():
            keeper.cancel()
        await asyncio.gather(*self._keepers.values(), return_exceptions=True)


@asynccontextmanager
async def start_fleet(
    supervisor: Supervisor,
    numbers: Sequence[int],
    cluster: Cluster | None = None,
    nurseries: Sequence[Nursery] = (),
) -> AsyncIterator[Fleet]:
    """On a private Ray, a node of a cluster, or warm actors. Yields while Ray is starting."""
    async with listening_for(supervisor, [f"actor-{number}" for number in numbers]) as actors:
        warm = forked_from(supervisor, actors, nurseries) if nurseries else None
        async with warm or on_ray(supervisor, actors, cluster) as host:
            fleet = Fleet(Placement(host), dict(zip(numbers, actors, strict=True)))
            try:
                yield fleet
            finally:
                await fleet.stop_listening()
