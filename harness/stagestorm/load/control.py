"""The jobs that the coordinator gives a Locust worker, and the worker's connection to it."""

import select
from collections.abc import Iterable

import msgspec

from stagestorm.plan.schedule import CaseOrder, Locustfile, Schedule, Users
from stagestorm.processes.wire import Channel, Control, Done, Ready, Start, connect

QUIT_TIMEOUT_S = 60.0
"""How long a locustfile may take to stop its users and run its `quitting` listeners."""


class LoadShare(msgspec.Struct, frozen=True, tag=True):
    """Send part of the plan's own load: the requests for which `id % period` is in `turns`."""

    source: Schedule | Users
    timeout_s: float
    actors: list[str]
    """The socket addresses of the actors on the worker's machine."""
    case_order: CaseOrder = CaseOrder()
    seed: int = 0
    turns: tuple[int, ...] = (0,)
    period: int = 1
    first_actor: int = 0
    """The run-wide number of `actors[0]`."""


class LocustfileJob(msgspec.Struct, frozen=True, tag=True):
    """Run a user's locustfile."""

    file: Locustfile
    timeout_s: float
    host: str | None
    env: dict[str, str]
    allowed_hosts: list[str]
    secrets: list[str]
    seed: int
    needed_s: float
    """How long the load must last to cover the plan's faults and warm-up."""
    dry_run: bool
    """Only check that the file loads, and fire none of its events."""


class CoordinatorLink:
    def __init__(self, address: str) -> None:
        self.channel: Channel[Control] = Channel(connect(address), Control)

    def wait_for_start(self, hosts: Iterable[str] = ()) -> float | None:
        """Sends `Ready`. Returns the start time of the load, or None if the run is called off."""
        self.channel.send(Ready(hosts=list(hosts)))
        if isinstance(start := self.channel.wait(), Start):
            return start.origin_at
        self.channel.send(Done(duration_s=0.001))
        return None

    def stop_requested(self) -> bool:
        return bool(self.channel.receive()) or self.channel.closed

    def flush(self) -> None:
        while self.channel.backlog:
            select.select([], [self.channel.socket], [])
            self.channel.flush()
