"""What tells a worker when its next request is due: the schedule, or users who wait their turn."""

import heapq
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from stagestorm.load.orders import Share
from stagestorm.plan.schedule import Schedule
from stagestorm.plan.traffic import Users
from stagestorm.record.rows import RequestRow

# A request that never reached the target ends at once, and its user must not spin on that.
_PAUSE_AFTER_LOSS_S = 1.0


class Arrival(NamedTuple):
    id: int
    case: int
    due_s: float
    metadata: dict[str, int] | None = None


class Source(Protocol):
    next_due_s: float
    """Infinite while none is known to be coming."""

    def take(self) -> Arrival: ...

    def ended(self, rows: list[RequestRow], now_s: float) -> None: ...


def source_of(share: Share) -> Source:
    if isinstance(share.source, Users):
        return _ClosedLoop(share, share.source)
    return _OpenLoop(scheduled(share, share.source))


def scheduled(share: Share, schedule: Schedule) -> Iterator[Arrival]:
    for chunk in schedule.chunks(share.deck, share.seed):
        mine = np.isin(chunk.id % share.period, share.turns)
        columns = [column[mine].tolist() for column in (chunk.id, chunk.case, chunk.due_s)]
        if schedule.replay and schedule.replay.tokens:
            columns.append(schedule.replay.metadata(chunk.id[mine]))
        yield from map(Arrival, *columns)


class _OpenLoop:
    def __init__(self, arrivals: Iterator[Arrival]) -> None:
        self._arrivals = arrivals
        self._next = Arrival(0, 0, 0.0)
        self.take()

    def take(self) -> Arrival:
        taken, self._next = self._next, next(self._arrivals, Arrival(0, 0, math.inf))
        self.next_due_s = self._next.due_s
        return taken

    def ended(self, rows: list[RequestRow], now_s: float) -> None:
        pass


class _ClosedLoop:
    """A user is no more than the time at which it is next due."""

    def __init__(self, share: Share, users: Users) -> None:
        self._users = users
        # Spread over one think time, or they would all march in step.
        spread_s = min(users.think_s, users.duration_s)
        self._due_s = [spread_s * user / users.count for user in range(users.count)]
        deal = share.deck.dealer(share.seed)
        blocks = (deal(1024).tolist() for _ in itertools.count())
        self._requests = enumerate(itertools.chain.from_iterable(blocks))
        self.next_due_s = 0.0

    def take(self) -> Arrival:
        due_s = heapq.heappop(self._due_s)
        self.next_due_s = self._due_s[0] if self._due_s else math.inf
        return Arrival(*next(self._requests), due_s)

    def ended(self, rows: list[RequestRow], now_s: float) -> None:
        for row in rows:
            if row.latency_ms is None:
                free_s = now_s + _PAUSE_AFTER_LOSS_S
            else:
                free_s = row.due_s + row.latency_ms / 1000
            if (due_s := free_s + self._users.think_s) < self._users.duration_s:
                heapq.heappush(self._due_s, due_s)
                self.next_due_s = self._due_s[0]
