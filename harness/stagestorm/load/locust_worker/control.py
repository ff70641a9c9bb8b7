"""A Locust worker's side of its control connection."""

import select
from collections.abc import Iterable

from stagestorm.processes.wire import Channel, Control, Done, Ready, Start, connect


class Coordinator:
    def __init__(self, address: str) -> None:
        self.channel: Channel[Control] = Channel(connect(address), Control)

    def ready(self, hosts: Iterable[str] = ()) -> float | None:
        """Say so, and wait for the clock's reading at which to start. None means never."""
        self.channel.send(Ready(hosts=list(hosts)))
        if isinstance(start := self.channel.wait(), Start):
            return start.origin_at
        self.channel.send(Done(duration_s=0.001))
        return None

    def says_stop(self) -> bool:
        return bool(self.channel.receive()) or self.channel.closed

    def flush(self) -> None:
        while self.channel.backlog:
            select.select([], [self.channel.socket], [])
            self.channel.flush()
