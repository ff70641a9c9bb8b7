"""Gives each request of a locustfile's users one outcome.

A failed assert is a wrong answer. The one exception is an assert on responses that had failed
openly, which count as errors already.
"""

import math
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from http.client import HTTPException
from itertools import islice
from typing import Any

import gevent
import urllib3
from locust.env import Environment
from locust.exception import CatchResponseError, RescheduleTask

from stagestorm.load.locust_worker.calls import Calls, Request
from stagestorm.load.locust_worker.entries import Entries
from stagestorm.load.locust_worker.metrics import Metrics
from stagestorm.load.locust_worker.reads import Read, responses_read
from stagestorm.load.locust_worker.tasks import CONTROL_FLOW, Tasks, failed_asserts, task_of
from stagestorm.load.orders import Script
from stagestorm.load.sender import CUT_SHORT
from stagestorm.masking import Secrets
from stagestorm.outcomes import Outcome
from stagestorm.processes.wire import Progress
from stagestorm.record.rows import TIMED_OUT, Detail
from stagestorm.targets.references import describe

_TASK_FAILED = "(task failed)"
_HELD_S = 1.0
_COUNTED_IN = "_stagestorm_counted_in"
_BROKEN_LINK = (OSError, HTTPException, urllib3.exceptions.HTTPError)


class Recorder:
    def __init__(self, environment: Environment, script: Script, origin_at: float) -> None:
        self.raised_outside_a_task = False
        self._timeout_s = script.timeout_s
        self._entries = Entries(Secrets.of_run(script.secrets), origin_at)
        self.left_out = self._entries.left_out
        self._metrics = Metrics()
        self._calls = Calls(self)
        self._held: dict[Request, float] = {}
        """Rows that may yet change, and when each is written if its task has not ended by then."""
        self._slowest_s = 0.0
        self.tasks = Tasks(
            environment, self._metrics.begin_task, self._end_task, self._charge, self._on_stray
        )
        # First, as a listener of the locustfile's may raise to keep the event from later ones.
        environment.events.request._handlers.insert(0, self._on_event)

    def progress(self) -> Progress:
        now = time.monotonic()
        due = [request for request, until_at in self._held.items() if until_at < now]
        # A task that waits for a reply may go on to assert on the few before it.
        tasks = filter(None, map(task_of, self.calling))
        recent = {request for task in tasks for request in islice(reversed(task.requests), 4)}
        for request in due:
            if request not in recent:
                self._write(request)
        return self._entries.progress()

    def end_the_load(self, at_s: float) -> float:
        return self._entries.end_the_load(at_s)

    @property
    def awaits_a_reply(self) -> bool:
        return any(self._entries.counts(request.started_at) for request in self._calls.in_flight)

    @property
    def calling(self) -> set[object]:
        """The greenlets that are in a call which we follow."""
        return {request.user for request in self._calls.in_flight}

    def close(self) -> None:
        """Gives up what is in flight, and writes every row."""
        for request in self._calls.in_flight:
            self._give_up(request)
        for request in list(self._held):
            self._write(request)

    def on_sent(self, request: Request) -> None:
        self._metrics.has_real_requests = True
        if task := task_of(request.user):
            task.requests.append(request)

    def on_unreported(self, request: Request, event: Mapping[str, Any]) -> None:
        failure = request.failure
        try:
            event["response"].raise_for_status()
        except Exception as error:
            failure = failure or error
        self._account_for(request, request.streamed)
        self._end(request, {**event, "exception": failure}, held_s=self._timeout_s)

    def on_entered(self, request: Request) -> None:
        self._hold(request, math.inf)

    def on_left(self, request: Request, error: BaseException | None) -> None:
        self._hold(request)
        if request.streamed:
            self._account_for(request, streaming=False)
        if not error:
            return
        if not request.reported and isinstance(error, RescheduleTask):
            request.row = None  # Locust's documented way to leave a request out.
        elif not request.reported and request.streamed and _age_s(request) > self._timeout_s:
            self._give_up(request)
        if isinstance(error, Exception) and not isinstance(error, CONTROL_FLOW):
            self._charge(error)

    def on_cut_off(self, request: Request, cut: BaseException) -> None:
        age_s, request.row = _age_s(request), None
        if isinstance(cut, gevent.Timeout):
            self._end(request, {"response_time": age_s * 1000, "exception": cut})
        # A shape has stopped its user. That is no fault, unless the request was hanging.
        elif age_s >= min(2 * self._slowest_s + 0.1, self._timeout_s):
            self._give_up(request)

    def _give_up(self, request: Request) -> None:
        draft, started_at = self._entries.draft, request.started_at
        if _age_s(request) >= self._timeout_s:
            request.row = draft(started_at, Outcome.TIMEOUT, self._timeout_s * 1000, TIMED_OUT)
        else:
            request.row = draft(started_at, Outcome.LOST, None, CUT_SHORT)
        self._hold(request)

    def _account_for(self, request: Request, streaming: bool) -> None:
        if (task := task_of(request.user)) and task.user is not request.user:
            self._metrics.account_for(task.user)
        self._metrics.account_for(request.user, streaming)

    def _on_event(self, **event: Any) -> None:
        error = event.get("exception")
        if event.get("response") is not None and (request := self._calls.take_reported()):
            if not request.checked:
                self._account_for(request, request.streamed)
            self._end(request, event)
            error = request.caught or error
        else:
            # Many files hand on only the text of what they caught, and a bare assert has none.
            if error is not None and isinstance(caught := sys.exception(), AssertionError):
                error = event["exception"] = caught
            name, duration_s = str(event.get("name", "")), _latency_ms(event) / 1000
            claim = self._metrics.claim(name, duration_s, _is_failure(error))
            request = Request(name, claim.ended_at - duration_s, claim=claim)
            if task := task_of(request.user):
                latest = next((r for r in reversed(task.requests) if not r.claim), None)
                if latest and latest.streamed:
                    _time_stream(latest, duration_s)
                task.requests.append(request)
            # A time to the first token is known for what it is once the whole request is fired.
            self._end(request, event, held_s=self._timeout_s if task else _HELD_S)
        if isinstance(error, AssertionError):
            self._charge(error, request)

    def _end(self, request: Request, event: Mapping[str, Any], held_s: float = _HELD_S) -> None:
        name = request.name = str(event.get("name", request.name))
        exception, status, latency_ms = event.get("exception"), _status(event), _latency_ms(event)
        latency_ms = max(latency_ms, request.timed_ms)
        objected = status and status < 300 and _is_objection(exception, request)
        if objected and request.failure:
            objected, exception = False, request.failure
        read_for_s = _age_s(request) if request.checked and request.streamed else 0.0
        outcome, detail = Outcome.OK, None
        if (took_s := max(latency_ms / 1000, read_for_s)) > self._timeout_s:
            outcome, detail, latency_ms = Outcome.TIMEOUT, TIMED_OUT, self._timeout_s * 1000
        elif objected:
            # The server said that all was well, and the locustfile's own check found otherwise.
            outcome, expected = Outcome.WRONG, f"the locustfile's check to hold: {exception}"
            detail = Detail("locustfile_check", input=name, expected=expected, got="")
            # What is left of a stream may never come.
            if not request.streamed:
                with suppress(Exception):
                    detail = detail._replace(got=event["response"].text)
        elif _is_failure(exception):
            kind = f"http_{status}" if status and status >= 300 else type(exception).__name__
            outcome, detail = Outcome.ERROR, Detail(kind, message=str(exception), input=name)
        if outcome is not Outcome.TIMEOUT and not request.claim:
            self._slowest_s = max(self._slowest_s, took_s)
        if request.written and outcome is not Outcome.OK and _is_ok(request):
            request.written = False  # Its block came after its task, and the failure must count.
        # An exception that left a block within its own may have failed it already.
        if outcome is Outcome.WRONG or not request.blamed:
            request.row = self._entries.draft(
                request.started_at, outcome, latency_ms, detail, status
            )
        self._hold(request, held_s)

    def _charge(self, error: BaseException, reported: Request | None = None) -> None:
        """Counts an exception once. `reported` is the request whose event tells of it."""
        task = task_of(gevent.getcurrent())
        requests = [r for r in (task.requests if task else ()) if r.row and not self._is_metric(r)]
        # What a `finally` raises must not hide the assert that it followed.
        for each in list(failed_asserts(error)) or [error]:
            if vars(each).get(_COUNTED_IN, each) is not task:
                vars(each)[_COUNTED_IN] = task
                self._fail(each, responses_read(each, requests), requests, reported)

    def _fail(
        self,
        error: BaseException,
        reads: list[Read],
        requests: list[Request],
        reported: Request | None,
    ) -> None:
        is_wrong = isinstance(error, AssertionError) and not all(map(_failed_openly, reads))
        outcome, said = Outcome.WRONG if is_wrong else Outcome.ERROR, describe(error)
        detail = Detail(type(error).__name__, message=said)
        about = [read for read in reads if isinstance(read, Request)]
        if is_wrong:
            detail = detail._replace(expected="the locustfile's assert to hold", got=said)
            if reported and reported.row and reported.claim:
                reported.row = reported.row._replace(outcome=outcome, detail=detail)
            about = about or requests
            if any(r and r.row and r.row.outcome is outcome for r in [*about[-1:], reported]):
                return
        else:
            about = about or [r for r in requests if r.claim or r.handling is not error][-1:]
            if about and not any(map(_is_ok, about)):
                return
        # The verdict does not hang on which row carries it.
        for request in reversed(about):
            if request.row and _is_ok(request) and not request.written:
                request.row = request.row._replace(outcome=outcome, detail=detail)
                request.blamed = True
                return
        self._entries.add(_TASK_FAILED, self._entries.draft(time.monotonic(), outcome, 0.0, detail))

    def _on_stray(self, error: BaseException) -> None:
        """After the end it is no matter: a reader may well raise when on_stop closes its socket."""
        in_time = self._entries.counts(time.monotonic())
        self.raised_outside_a_task |= in_time or isinstance(error, AssertionError)

    def _hold(self, request: Request, held_s: float = _HELD_S) -> None:
        now = time.monotonic()
        self._held[request] = now + held_s
        if task := task_of(request.user):
            task.heard_at = now

    def _end_task(self) -> None:
        if task := task_of(gevent.getcurrent()):
            for request in task.requests:
                if self._held.get(request, math.inf) < math.inf:
                    self._write(request)

    def _is_metric(self, request: Request) -> bool:
        return bool(request.claim and not request.blamed and self._metrics.is_metric(request.claim))

    def _write(self, request: Request) -> None:
        del self._held[request]
        if self._is_metric(request):
            self._entries.leave_out(request.name)
        elif request.row and not request.written:
            self._entries.add(request.name, request.row, request.checked)
        request.written = True


def _time_stream(stream: Request, duration_s: float) -> None:
    """Locust times a stream to its headers. A metric that spans it so far is the truer latency."""
    if stream.row and math.isclose(duration_s, _age_s(stream), rel_tol=0.1):
        stream.timed_ms = max(duration_s * 1000, stream.row.latency_ms or 0)
        stream.row = stream.row._replace(latency_ms=stream.timed_ms)


def _is_ok(request: Request) -> bool:
    return bool(request.row and request.row.outcome is Outcome.OK)


def _failed_openly(read: Read) -> bool:
    if isinstance(read, Request):
        return bool(read.row and read.row.outcome not in (Outcome.OK, Outcome.WRONG))
    return read is not None and read >= 400


def _is_failure(exception: object) -> bool:
    return exception not in (None, "", False)


def _is_objection(exception: object, request: Request) -> bool:
    """`failure()` wraps a text in a CatchResponseError, but passes an exception on as it is."""
    if not request.checked:
        return isinstance(exception, CatchResponseError)
    # The error of `requests` for a body that is not JSON is an OSError too.
    is_broken = isinstance(exception, _BROKEN_LINK) and not isinstance(exception, ValueError)
    return isinstance(exception, Exception) and not (request.streamed and is_broken)


def _age_s(request: Request) -> float:
    return time.monotonic() - request.started_at


def _latency_ms(event: Mapping[str, Any]) -> float:
    return float(event.get("response_time") or 0)


def _status(event: Mapping[str, Any]) -> int | None:
    code = getattr(event.get("response"), "status_code", None)
    return code if isinstance(code, int) and 0 < code < 1000 else None
