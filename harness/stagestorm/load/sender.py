"""Sends one worker's share of the load: each request when it is due, tracked until it ends.

The sender enforces deadlines as well as the actors do, because an actor with a blocked event loop
cannot. Nothing here waits: the caller supplies the time, and sleeps between steps.
"""

import heapq
import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stagestorm.load.control import LoadShare
from stagestorm.load.ledger import abandoned
from stagestorm.outcomes import Kind, Outcome
from stagestorm.plan.schedule import Schedule, Users
from stagestorm.processes.wire import REPLY_GRACE_S, Channel, Reply, Request
from stagestorm.record.rows import Detail, RequestRow

_MAX_PER_STEP = 2000
_STALL_S = 0.5
_RECONNECT_EVERY_S = 0.05
# A request that never reached the target ends at once. Without a pause, its user would spin.
_PAUSE_AFTER_LOSS_S = 1.0

_ACTOR_BLOCKED = Detail(
    Kind.ACTOR_BLOCKED.value, message="no answer by the deadline; its actor's event loop was held"
)


class _Flight(NamedTuple):
    case: int
    due_s: float
    sent_s: float
    actor: int


class Sender:
    def __init__(
        self,
        share: LoadShare,
        actors: Sequence[Channel[Reply]],
        reconnect: Callable[[int], Channel[Reply] | None],
    ) -> None:
        """`reconnect` gives a channel to a dead actor's replacement, once there is one."""
        self.origin_at = 0.0
        """The clock's reading when the schedule starts."""
        self.sent = 0
        self._share = share
        self._actors = list(actors)
        self._reconnect = reconnect
        self._reconnect_at_s = -math.inf
        self._alive = list(range(len(actors)))
        self._source = (
            _ClosedLoop(share, share.source)
            if isinstance(share.source, Users)
            else _OpenLoop(scheduled(share, share.source))
        )
        self._flights: OrderedDict[int, _Flight] = OrderedDict()
        self._ended: list[RequestRow] = []
        self._last_step_s = self._no_expiry_until_s = 0.0

    @property
    def finished(self) -> bool:
        return self._source.next_due_s == math.inf and not self._flights

    @property
    def next_step_at(self) -> float:
        """In a closed loop this is at once, because any reply may make a request due."""
        awaited = self._flights and isinstance(self._share.source, Users)
        return 0.0 if awaited else self.origin_at + self._source.next_due_s

    def step(self, now: float) -> list[RequestRow]:
        """Send what is due, and return the requests that have ended since the last step."""
        now_s = now - self.origin_at
        self._receive()
        self._find_replacements(now_s)
        # If this process stalled, replies that were sent in time may not have been read yet.
        if now_s - self._last_step_s > _STALL_S:
            self._no_expiry_until_s = now_s + REPLY_GRACE_S
        if now_s >= self._no_expiry_until_s:
            self._expire(now_s - REPLY_GRACE_S)
        self._last_step_s = now_s
        self._source.ended(self._ended, now_s)
        settled = len(self._ended)
        self._send(now_s)
        self._source.ended(self._ended[settled:], now_s)
        ended, self._ended = self._ended, []
        return ended

    def cut_short(self) -> list[RequestRow]:
        """Abandon the requests in flight. The coordinator accounts for those never sent."""
        self._receive()
        for request in list(self._flights):
            self._abandon(request, Kind.CUT_SHORT)
        self._source.next_due_s = math.inf
        return self._ended

    def _send(self, now_s: float) -> None:
        batches: dict[int, list[Request]] = {}
        for _ in range(_MAX_PER_STEP):
            if self._source.next_due_s > now_s:
                break
            request, case, due_s, metadata = self._source.take()
            if now_s - due_s > self._share.timeout_s:
                self._ended.append(abandoned(request, case, due_s, Kind.TOO_LATE, sent=False))
                continue
            self.sent += 1
            if not self._alive:
                self._ended.append(abandoned(request, case, due_s, Kind.ACTOR_DIED, sent=True))
                continue
            actor = self._alive[(self.sent - 1 + self._share.turns[0]) % len(self._alive)]
            self._flights[request] = _Flight(case, due_s, now_s, actor)
            batches.setdefault(actor, []).append(
                Request(request, case, self.origin_at + due_s, metadata, due_s)
            )
        for actor, batch in batches.items():
            self._actors[actor].send(batch)

    def _receive(self) -> None:
        for actor in list(self._alive):
            channel = self._actors[actor]
            channel.flush()
            for reply in channel.receive():
                if flight := self._flights.pop(reply.id, None):
                    self._ended.append(self._answered(flight, reply))
            if channel.closed:
                channel.socket.close()
                self._alive.remove(actor)
                for request in [r for r, flight in self._flights.items() if flight.actor == actor]:
                    self._abandon(request, Kind.ACTOR_DIED)

    def _find_replacements(self, now_s: float) -> None:
        if len(self._alive) < len(self._actors) and now_s >= self._reconnect_at_s:
            self._reconnect_at_s = now_s + _RECONNECT_EVERY_S
            for actor in set(range(len(self._actors))).difference(self._alive):
                if channel := self._reconnect(actor):
                    self._actors[actor] = channel
                    self._alive.append(actor)

    def _expire(self, by_s: float) -> None:
        while self._flights:
            request, flight = next(iter(self._flights.items()))
            if flight.due_s + self._share.timeout_s > by_s:
                break
            row = RequestRow(request, flight.case, flight.due_s, Outcome.TIMEOUT)
            self._end(row._replace(latency_ms=self._share.timeout_s * 1000, detail=_ACTOR_BLOCKED))

    def _answered(self, flight: _Flight, reply: Reply) -> RequestRow:
        started_s, ended_s = reply.started_at - self.origin_at, reply.ended_at - self.origin_at
        timed_out = reply.outcome is Outcome.TIMEOUT
        return RequestRow(
            reply.id,
            flight.case,
            flight.due_s,
            reply.outcome,
            self._share.first_actor + flight.actor,
            (self._share.timeout_s if timed_out else ended_s - flight.due_s) * 1000,
            (flight.sent_s - flight.due_s) * 1000,
            (started_s - flight.sent_s) * 1000,
            None if timed_out else (ended_s - started_s) * 1000,
            min(reply.check_delay_s, max(0.0, ended_s - flight.sent_s)) * 1000,
            reply.checked,
            reply.detail,
            reply.exchange,
        )

    def _abandon(self, request: int, cause: Kind) -> None:
        flight = self._flights[request]
        self._end(abandoned(request, flight.case, flight.due_s, cause, sent=True))

    def _end(self, row: RequestRow) -> None:
        """Ends a request that is in flight and got no reply."""
        flight = self._flights.pop(row.id)
        actor, lag_ms = self._share.first_actor + flight.actor, (flight.sent_s - row.due_s) * 1000
        self._ended.append(row._replace(actor=actor, send_lag_ms=lag_ms))


class Arrival(NamedTuple):
    id: int
    case: int
    due_s: float
    metadata: dict[str, int] | None = None


def scheduled(share: LoadShare, schedule: Schedule) -> Iterator[Arrival]:
    for chunk in schedule.chunks(share.case_order, share.seed):
        mine = np.isin(chunk.id % share.period, share.turns)
        columns = [column[mine].tolist() for column in (chunk.id, chunk.case, chunk.due_s)]
        if schedule.replay and schedule.replay.tokens:
            columns.append(schedule.replay.metadata(chunk.id[mine]))
        yield from map(Arrival, *columns)


class _OpenLoop:
    """Follows a schedule. As in `_ClosedLoop`, `next_due_s` is infinite if no request is coming."""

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
    """Users who wait for each answer. A user is stored as the time of its next request."""

    def __init__(self, share: LoadShare, users: Users) -> None:
        self._users = users
        # Spread over one think time, so that the users do not all send together.
        spread_s = min(users.think_s, users.duration_s)
        self._due_s = [spread_s * user / users.count for user in range(users.count)]
        pick = share.case_order.picker(share.seed)
        blocks = (pick(1024).tolist() for _ in itertools.count())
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
