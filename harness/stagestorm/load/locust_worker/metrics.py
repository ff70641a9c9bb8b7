"""Tells a custom client's requests from custom metrics. Both are fired as request events.

A user waits for a request, and never for a metric. So each wait belongs to one request, and of the
events that lay claim to it, the one with the best `Evidence` is that request.
"""

import resource
import time
from bisect import bisect_right
from collections import deque
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import gevent
import greenlet  # type: ignore[import-untyped]

_WAITS = "_stagestorm_waits"
_MAX_WAITS = 10_000
# A response time is often rounded to whole milliseconds.
_SLACK_S = 0.002


class Evidence(IntEnum):
    """That an event is a request."""

    IMPOSSIBLE = 0
    """Its response time is longer than the run has been, or it came while a stream was read."""
    NONE = 1
    """It counts only in a file that has shown no request with better evidence."""
    WAITED = 2
    """Its user has just waited on something other than `sleep`."""
    TIMED = 3
    """Its response time reaches back to a moment when its user was running, to read a clock."""


@dataclass(eq=False)
class Claim:
    name: str
    evidence: Evidence
    failed: bool
    duration_s: float
    ended_at: float
    beaten: bool = False

    @property
    def rank(self) -> tuple[Evidence, bool, float]:
        return self.evidence, self.failed, self.duration_s


class _Run(NamedTuple):
    """A stretch in which a greenlet ran without waiting."""

    from_at: float
    until_at: float


def _times_blocked() -> int:
    """How often the process has given up its core to wait. A busy machine does not add to it."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw


@dataclass
class _Waits:
    """One greenlet's, since its task began or Locust's own client last accounted for its time."""

    resumed_at: float = field(default_factory=time.monotonic)
    times_blocked: int = field(default_factory=_times_blocked)
    """As of then."""
    streaming: bool = False
    runs: deque[_Run] = field(default_factory=lambda: deque(maxlen=_MAX_WAITS))
    claims: deque[Claim] = field(default_factory=lambda: deque(maxlen=_MAX_WAITS))
    waited_at: float | None = None
    """When it began to wait for what the next events may be about."""
    has_fired: bool = False
    """Since its last wait."""

    def resume(self) -> None:
        self.resumed_at, self.times_blocked = time.monotonic(), _times_blocked()

    def pause(self, asleep: bool) -> None:
        self.runs.append(_Run(self.resumed_at, now := time.monotonic()))
        if self.has_fired:
            self.waited_at, self.has_fired = None, False
        if not asleep:
            self.waited_at = self.waited_at or now

    def evidence(self, duration_s: float, now: float) -> tuple[Evidence, float]:
        """And the start of the time that it lays claim to."""
        if duration_s <= now - self.resumed_at:
            # A client written in C blocks the whole process, so its wait looks like running.
            free_at = max(self.resumed_at, self.claims[-1].ended_at if self.claims else 0.0)
            if duration_s >= (now - free_at) / 2 and _times_blocked() > self.times_blocked:
                return Evidence.TIMED, now - duration_s
        # The clock was read for the second time at some moment since the greenlet resumed.
        elif index := bisect_right(self.runs, (now - duration_s + _SLACK_S,)):
            until_at = self.runs[index - 1].until_at
            if until_at >= self.resumed_at - duration_s - _SLACK_S:
                return Evidence.TIMED, until_at
        return (Evidence.WAITED, self.waited_at) if self.waited_at else (Evidence.NONE, now)


class Metrics:
    def __init__(self) -> None:
        self._began_at = time.monotonic()
        self.has_real_requests = False
        """Those of Locust's own clients, or others that a user waited for."""
        self._hub = gevent.get_hub()
        self._earlier_trace = greenlet.settrace(self._on_switch)

    def begin_task(self) -> None:
        setattr(gevent.getcurrent(), _WAITS, _Waits())

    def account_for(self, user: object, streaming: bool = False) -> None:
        """Its time so far was an HTTP request's. While a stream is read, what follows is too."""
        setattr(user, _WAITS, _Waits(streaming=streaming))

    def claim(self, name: str, duration_s: float, failed: bool) -> Claim:
        """For an event that is being fired now. A later one may yet beat it."""
        waits, now = _waits_of(gevent.getcurrent()), time.monotonic()
        evidence, from_at = waits.evidence(duration_s, now)
        if waits.streaming or not 0 <= duration_s <= now - self._began_at + _SLACK_S:
            evidence = Evidence.IMPOSSIBLE
        waits.has_fired = True
        claim = Claim(name, evidence, failed, duration_s, now)
        if evidence < Evidence.WAITED:
            return claim
        self.has_real_requests |= not failed
        rivals = []
        for earlier in reversed(waits.claims):
            if earlier.ended_at <= from_at:
                break
            # Replies to several requests of one name may come together.
            if earlier.name != name and not earlier.beaten:
                rivals.append(earlier)
        claim.beaten = any(rival.rank >= claim.rank for rival in rivals)
        if not claim.beaten:
            for rival in rivals:
                rival.beaten = True
            waits.claims.append(claim)
        return claim

    def is_metric(self, claim: Claim) -> bool:
        needed = Evidence.WAITED if self.has_real_requests else Evidence.NONE
        return not claim.failed and (claim.beaten or claim.evidence < needed)

    def _on_switch(self, event: str, greenlets: Any) -> None:
        origin, target = greenlets
        if origin is not self._hub and (frame := origin.gr_frame):
            _waits_of(origin).pause(asleep=frame.f_code is gevent.sleep.__code__)
        if target is not self._hub:
            _waits_of(target).resume()
        if self._earlier_trace:
            self._earlier_trace(event, greenlets)


def _waits_of(user: object) -> _Waits:
    if (waits := getattr(user, _WAITS, None)) is None:
        setattr(user, _WAITS, waits := _Waits())
    return waits
