"""One worker's share of the schedule: sends each request when due, and sees each one ended.

Deadlines are kept here as well as in the actors, as an actor whose event loop is held can keep
none. Nothing here waits: the caller supplies the time, and sleeps between steps.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from stagestorm.load.arrivals import source_of
from stagestorm.load.orders import Share
from stagestorm.outcomes import Kind, Outcome
from stagestorm.plan.traffic import Users
from stagestorm.processes.wire import REPLY_GRACE_S, Channel, Reply, Request
from stagestorm.record.rows import Detail, RequestRow

_MAX_PER_STEP = 2000
_STALL_S = 0.5
_RECONNECT_EVERY_S = 0.05

_TOO_LATE = Detail(Kind.TOO_LATE.value, message="the generator was more than a timeout behind")
_ACTOR_DIED = Detail(Kind.ACTOR_DIED.value, message="its actor died")
_ACTOR_BLOCKED = Detail(
    Kind.ACTOR_BLOCKED.value, message="no answer by the deadline; its actor's event loop was held"
)
CUT_SHORT = Detail(Kind.CUT_SHORT.value, message="the run was cut short")


class _Flight(NamedTuple):
    case: int
    due_s: float
    sent_s: float
    actor: int


class Sender:
    def __init__(
        self,
        share: Share,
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
        self._source = source_of(share)
        self._flights: OrderedDict[int, _Flight] = OrderedDict()
        self._ended: list[RequestRow] = []
        self._last_step_s = self._patient_until_s = 0.0

    @property
    def finished(self) -> bool:
        return self._source.next_due_s == math.inf and not self._flights

    @property
    def next_step_at(self) -> float:
        """In a closed loop, any reply may make a request due."""
        awaited = self._flights and isinstance(self._share.source, Users)
        return 0.0 if awaited else self.origin_at + self._source.next_due_s

    def step(self, now: float) -> list[RequestRow]:
        """Send what is due, and return the requests that have ended since the last step."""
        now_s = now - self.origin_at
        self._receive()
        self._find_replacements(now_s)
        # After a stall of our own, replies given in time may still be on their way.
        if now_s - self._last_step_s > _STALL_S:
            self._patient_until_s = now_s + REPLY_GRACE_S
        if now_s >= self._patient_until_s:
            self._expire(now_s - REPLY_GRACE_S)
        self._last_step_s = now_s
        self._source.ended(self._ended, now_s)
        settled = len(self._ended)
        self._send(now_s)
        self._source.ended(self._ended[settled:], now_s)
        ended, self._ended = self._ended, []
        return ended

    def cut_short(self) -> list[RequestRow]:
        """End all that is in flight. What was never sent is left to the coordinator."""
        self._receive()
        for request in list(self._flights):
            self._end(request, Outcome.LOST, CUT_SHORT)
        self._source.next_due_s = math.inf
        return self._ended

    def _send(self, now_s: float) -> None:
        batches: dict[int, list[Request]] = {}
        for _ in range(_MAX_PER_STEP):
            if self._source.next_due_s > now_s:
                break
            request, case, due_s, metadata = self._source.take()
            if now_s - due_s > self._share.timeout_s:
                self._ended.append(
                    RequestRow(request, case, due_s, Outcome.UNSENT, detail=_TOO_LATE)
                )
                continue
            self.sent += 1
            if not self._alive:
                self._ended.append(
                    RequestRow(request, case, due_s, Outcome.LOST, detail=_ACTOR_DIED)
                )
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
                    self._end(request, Outcome.LOST, _ACTOR_DIED)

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
            self._end(request, Outcome.TIMEOUT, _ACTOR_BLOCKED)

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

    def _end(self, request: int, outcome: Outcome, detail: Detail) -> None:
        case, due_s, sent_s, actor = self._flights.pop(request)
        latency_ms = self._share.timeout_s * 1000 if outcome is Outcome.TIMEOUT else None
        lag_ms, actor = (sent_s - due_s) * 1000, self._share.first_actor + actor
        self._ended.append(
            RequestRow(request, case, due_s, outcome, actor, latency_ms, lag_ms, detail=detail)
        )
