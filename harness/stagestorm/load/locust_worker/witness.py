"""Gives each request of a locustfile's users one outcome."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from http.client import HTTPException
from typing import Any, NamedTuple

import gevent
import urllib3
from locust.env import Environment
from locust.exception import CatchResponseError, RescheduleTask

from stagestorm.load.locust_worker.calls import Call, Calls
from stagestorm.load.locust_worker.entries import Entries
from stagestorm.load.locust_worker.tasks import CONTROL_FLOW, Task, Tasks, task_of
from stagestorm.load.orders import Script
from stagestorm.load.sender import CUT_SHORT
from stagestorm.masking import Secrets
from stagestorm.outcomes import Kind, Outcome
from stagestorm.record.rows import Detail, RequestRow
from stagestorm.targets.references import describe
from stagestorm.wire import Progress

_TIMED_OUT = Detail(Kind.DEADLINE.value, message="no answer by the deadline")
_HELD_S = 1.0
_BLAME = "_stagestorm_blame"
_HELD_AS = "_stagestorm_held_as"
_BROKEN_LINK = (OSError, HTTPException, urllib3.exceptions.HTTPError)


class _Held(NamedTuple):
    """A user's latest row, kept back a moment, as its task may yet raise over the reply."""

    row: RequestRow
    since_at: float
    """When its request ended."""


class _Blame(NamedTuple):
    """Kept on an exception: the request that it is about, wherever its task lets it out."""

    task: Task | None
    row: RequestRow | None
    """None if that request is recorded already."""


class Witness:
    def __init__(self, environment: Environment, script: Script, origin_at: float) -> None:
        self.raised_outside_a_task = False
        self._timeout_ms = script.timeout_s * 1000
        self._entries = Entries(Secrets(script.secrets), origin_at)
        self._calls = Calls(
            self._on_cut_off, self._on_leaving, self._on_unreported, self._on_handling
        )
        self._held: dict[object, _Held] = {}
        self._slowest_ms = 0.0
        self._closed = False
        self.tasks = Tasks(environment, self._between_tasks, self._on_raised, self._on_stray)
        # First, as a listener of the locustfile's may raise to keep the event from later ones.
        environment.events.request._handlers.insert(0, self._on_request)

    def progress(self) -> Progress:
        stale_at = time.monotonic() - _HELD_S
        for user in [user for user, held in self._held.items() if held.since_at < stale_at]:
            self._release(user)
        return self._entries.progress()

    def end_the_load(self, at_s: float) -> float:
        return self._entries.end_the_load(at_s)

    @property
    def awaits_a_reply(self) -> bool:
        return any(self._entries.counts(call.started_at) for call in self._calls.in_flight)

    @property
    def calling(self) -> set[object]:
        """The greenlets that are in a call which we follow."""
        return {call.user for call in self._calls.in_flight}

    def close(self) -> None:
        self._record_blockless(everyones=True)
        for user in list(self._held):
            self._release(user)
        for call in list(self._calls.in_flight):
            self._give_up(call)
        self._closed = True

    def _between_tasks(self) -> None:
        self._record_blockless()
        self._release(gevent.getcurrent())

    def _record_blockless(self, everyones: bool = False, since_at: float = 0.0) -> None:
        for call, event in self._calls.take_blockless(everyones, since_at):
            failure: BaseException | None = call.failure
            try:
                event["response"].raise_for_status()
            except Exception as error:
                failure = failure or error
            row = self._row(replace(call, checked=False), {**event, "exception": failure})
            latest = self._held.get(gevent.getcurrent())
            if latest and latest.since_at > call.started_at:
                self._add(row)
            else:
                self._hold(row, call.started_at + (event.get("response_time") or 0) / 1000)

    def _on_handling(self, error: BaseException) -> None:
        """A request that tidies up must not take the blame for what was raised before it."""
        if _HELD_AS not in vars(error):
            self._record_blockless()
            vars(error)[_HELD_AS] = key = object()
            if held := self._held.pop(gevent.getcurrent(), None):
                self._held[key] = held

    def _on_cut_off(self, call: Call, cut: BaseException) -> None:
        age_ms = _age_ms(call)
        if isinstance(cut, gevent.Timeout):
            event = {"name": call.name, "response_time": age_ms, "exception": cut}
            self._hold(self._row(call, event))
            _blame(cut, None)
        # A shape has stopped its user. That is no fault, unless the request was hanging.
        elif age_ms >= min(2 * self._slowest_ms + 100, self._timeout_ms):
            self._give_up(call)

    def _give_up(self, call: Call) -> None:
        draft, name, started_at = self._entries.draft, call.name, call.started_at
        if _age_ms(call) >= self._timeout_ms:
            self._add(draft(name, started_at, Outcome.TIMEOUT, self._timeout_ms, _TIMED_OUT))
        else:
            self._add(draft(name, started_at, Outcome.LOST, None, CUT_SHORT))

    def _on_request(self, **event: Any) -> None:
        # A listener of the locustfile's may fire an event of its own in the midst of a call's.
        call = self._calls.being_reported if event.get("response") is not None else None
        if call:
            call.reported = True
        self._hold(self._row(call, event))

    def _on_leaving(self, call: Call, error: BaseException) -> None:
        """It is about this block's request, unless the latest one made inside the block failed."""
        # One made before the block may yet get a block of its own.
        self._record_blockless(since_at=call.entered_at)
        latest = self._held.get(_held_as(error))
        vars(error).pop(_HELD_AS, None)
        inner = latest.row if latest and latest.since_at > call.started_at else None
        if _failed(inner) and not _blame_of(error):
            _blame(error, None)

    def _on_unreported(self, call: Call, event: Mapping[str, Any], error: BaseException) -> None:
        if isinstance(error, RescheduleTask):
            return  # Locust's documented way to leave a request out.
        status = _status(event)
        failure = call.failure or (error if status is None or status >= 400 else None)
        row = self._row(call, {**event, "exception": failure})
        if _blame_of(error):
            self._hold(row)  # It is about a request within this block.
        elif isinstance(error, CONTROL_FLOW) or _failed(row):
            self._hold(row)
            _blame(error, None)
        else:
            # It looked fine. If the task catches the exception it has no outcome, as in Locust.
            self._release(gevent.getcurrent())
            _blame(error, row)

    def _row(self, call: Call | None, event: Mapping[str, Any]) -> RequestRow:
        name, exception, status = str(event.get("name", "")), event.get("exception"), _status(event)
        objected = status and status < 300 and _is_objection(exception, call)
        if objected and call and call.failure:
            objected, exception = False, call.failure
        latency_ms = float(event.get("response_time") or 0)
        started_at = call.started_at if call else time.monotonic() - latency_ms / 1000
        read_for_ms = _age_ms(call) if call and call.checked and call.streamed else 0.0
        outcome, detail = Outcome.OK, None
        if max(latency_ms, read_for_ms) > self._timeout_ms:
            outcome, detail, latency_ms = Outcome.TIMEOUT, _TIMED_OUT, self._timeout_ms
        elif objected:
            # The server said that all was well, and the locustfile's own check found otherwise.
            outcome, expected = Outcome.WRONG, f"the locustfile's check to hold: {exception}"
            detail = Detail("locustfile_check", input=name, expected=expected, got="")
            # What is left of a stream may never come.
            if not (call and call.streamed):
                with suppress(Exception):
                    detail = detail._replace(got=event["response"].text)
        elif exception not in (None, "", False):
            kind = f"http_{status}" if status and status >= 300 else type(exception).__name__
            outcome, detail = Outcome.ERROR, Detail(kind, message=str(exception), input=name)
        if outcome is not Outcome.TIMEOUT:
            self._slowest_ms = max(self._slowest_ms, latency_ms, read_for_ms)
        checked = bool(call and call.checked)
        return self._entries.draft(name, started_at, outcome, latency_ms, detail, status, checked)

    def _on_raised(self, error: BaseException) -> None:
        """A task that raises fails its latest request, however fine that looked."""
        self._record_blockless()
        task = task_of(gevent.getcurrent())
        outcome, said = Outcome.ERROR, describe(error)
        detail = Detail(type(error).__name__, message=said)
        if blame := _blame_of(error):
            row = blame.row
        elif held := self._held.pop(_held_as(error), None):
            row = held.row
        else:
            row = self._entries.draft("(task failed)", time.monotonic(), Outcome.OK, 0.0, None)
            # With no request to lay it on, an assert may only be about one that failed openly.
            if task and task.had_a_failure:
                row = row._replace(outcome=outcome, detail=detail)
        if isinstance(error, AssertionError):
            outcome = Outcome.WRONG
            detail = detail._replace(expected="the locustfile's assert to hold", got=said)
        if row and row.outcome is Outcome.OK:
            row = row._replace(outcome=outcome, detail=detail)
        self._add(row)
        # A pool raises again, in the task, what ended one of its greenlets.
        _blame(error, None)

    def _on_stray(self) -> None:
        """After the end it is no matter: a reader may well raise when on_stop closes its socket."""
        self.raised_outside_a_task |= self._entries.counts(time.monotonic())

    def _hold(self, row: RequestRow, ended_at: float | None = None) -> None:
        self._release(user := gevent.getcurrent())
        now = time.monotonic()
        self._held[user] = _Held(row, ended_at or now)
        if task := task_of(user):
            task.heard_at = now
            task.had_a_failure |= _failed(row)

    def _release(self, user: object) -> None:
        if held := self._held.pop(user, None):
            self._add(held.row)

    def _add(self, row: RequestRow | None) -> None:
        if not self._closed:
            self._entries.add(row)


def _blame(error: BaseException, row: RequestRow | None) -> None:
    vars(error)[_BLAME] = _Blame(task_of(gevent.getcurrent()), row)


def _blame_of(error: BaseException) -> _Blame | None:
    blame: _Blame | None = vars(error).get(_BLAME)
    return blame if blame and blame.task is task_of(gevent.getcurrent()) else None


def _held_as(error: BaseException) -> object:
    """The key of the row that was its user's latest when it was raised."""
    return vars(error).get(_HELD_AS) or gevent.getcurrent()


def _failed(row: RequestRow | None) -> bool:
    return bool(row and row.outcome is not Outcome.OK)


def _is_objection(exception: object, call: Call | None) -> bool:
    """`failure()` wraps a text in a CatchResponseError, but passes an exception on as it is."""
    if not (call and call.checked):
        return isinstance(exception, CatchResponseError)
    # The error of `requests` for a body that is not JSON is an OSError too.
    is_broken = isinstance(exception, _BROKEN_LINK) and not isinstance(exception, ValueError)
    return isinstance(exception, Exception) and not (call.streamed and is_broken)


def _age_ms(call: Call) -> float:
    return (time.monotonic() - call.started_at) * 1000


def _status(event: Mapping[str, Any]) -> int | None:
    code = getattr(event.get("response"), "status_code", None)
    return code if isinstance(code, int) and 0 < code < 1000 else None
