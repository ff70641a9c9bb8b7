"""Tells a custom client's requests from custom metrics. Both are fired as request events.

A user waits for a request, but never for a metric. So each wait belongs to one request. If several
events cover the same wait, the one with the best `Evidence` is the request.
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
    """How strongly an event's timing suggests that it is a request."""

    IMPOSSIBLE = 0
    """Its response time is longer than the run has been, or it came while a stream was read."""
    NONE = 1
    """It counts only in a file that has shown no request with better evidence."""
    WAITED = 2
    """Its user has just waited on something other than `sleep`."""
    TIMED = 3
    """Its response time starts at a moment when its user was running and could read a clock."""


@dataclass(eq=False)
class FiredEvent:
    """A request event that the locustfile fired itself."""

    name: str
    evidence: Evidence
    failed: bool
    duration_s: float
    ended_at: float
    outranked: bool = False
    """Another event with a higher rank covers the same wait."""

    @property
    def rank(self) -> tuple[Evidence, bool, float]:
        return self.evidence, self.failed, self.duration_s


class _RunningInterval(NamedTuple):
    """A stretch in which a greenlet ran without waiting."""

    from_at: float
    until_at: float


def _times_blocked() -> int:
    """How often the process has given up its core to wait. A busy machine does not add to it."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw


@dataclass
class _Waits:
    """One greenlet's waits since its task began, or since its last tracked HTTP request."""

    resumed_at: float = field(default_factory=time.monotonic)
    times_blocked: int = field(default_factory=_times_blocked)
    """The count at `resumed_at`."""
    streaming: bool = False
    runs: deque[_RunningInterval] = field(default_factory=lambda: deque(maxlen=_MAX_WAITS))
    events: deque[FiredEvent] = field(default_factory=lambda: deque(maxlen=_MAX_WAITS))
    waited_at: float | None = None
    """The start of the wait that the next events may report."""
    has_fired: bool = False
    """Whether it has fired an event since its last wait."""

    def resume(self) -> None:
        self.resumed_at, self.times_blocked = time.monotonic(), _times_blocked()

    def pause(self, asleep: bool) -> None:
        self.runs.append(_RunningInterval(self.resumed_at, now := time.monotonic()))
        if self.has_fired:
            self.waited_at, self.has_fired = None, False
        if not asleep:
            self.waited_at = self.waited_at or now

    def evidence(self, duration_s: float, now: float) -> tuple[Evidence, float]:
        """Returns the evidence for an event, and the start of the time that the event covers."""
        if duration_s <= now - self.resumed_at:
            # A client written in C blocks the whole process, so its wait looks like running.
            free_at = max(self.resumed_at, self.events[-1].ended_at if self.events else 0.0)
            if duration_s >= (now - free_at) / 2 and _times_blocked() > self.times_blocked:
                return Evidence.TIMED, now - duration_s
        # The clock was read for the second time at some moment since the greenlet resumed.
        elif index := bisect_right(self.runs, (now - duration_s + _SLACK_S,)):
            until_at = self.runs[index - 1].until_at
            if until_at >= self.resumed_at - duration_s - _SLACK_S:
                return Evidence.TIMED, until_at
        return (Evidence.WAITED, self.waited_at) if self.waited_at else (Evidence.NONE, now)


class EventClassifier:
    def __init__(self) -> None:
        self._began_at = time.monotonic()
        self.has_real_requests = False
        """Whether Locust's own clients were used, or a user waited for a fired request."""
        self._hub = gevent.get_hub()
        self._earlier_trace = greenlet.settrace(self._on_switch)

    def begin_task(self) -> None:
        setattr(gevent.getcurrent(), _WAITS, _Waits())

    def reset(self, user: object, streaming: bool = False) -> None:
        """Forgets the user's waits, which belong to an HTTP request. So do a stream's reads."""
        setattr(user, _WAITS, _Waits(streaming=streaming))

    def observe(self, name: str, duration_s: float, failed: bool) -> FiredEvent:
        """Ranks an event that is being fired. A later event may still outrank it."""
        waits, now = _waits_of(gevent.getcurrent()), time.monotonic()
        evidence, from_at = waits.evidence(duration_s, now)
        if waits.streaming or not 0 <= duration_s <= now - self._began_at + _SLACK_S:
            evidence = Evidence.IMPOSSIBLE
        waits.has_fired = True
        fired = FiredEvent(name, evidence, failed, duration_s, now)
        if evidence < Evidence.WAITED:
            return fired
        self.has_real_requests |= not failed
        rivals = []
        for earlier in reversed(waits.events):
            if earlier.ended_at <= from_at:
                break
            # Replies to several requests of one name may come together.
            if earlier.name != name and not earlier.outranked:
                rivals.append(earlier)
        fired.outranked = any(rival.rank >= fired.rank for rival in rivals)
        if not fired.outranked:
            for rival in rivals:
                rival.outranked = True
            waits.events.append(fired)
        return fired

    def is_metric(self, fired: FiredEvent) -> bool:
        needed = Evidence.WAITED if self.has_real_requests else Evidence.NONE
        return not fired.failed and (fired.outranked or fired.evidence < needed)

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
