"""Gives each request of a locustfile's users one outcome.

A failed assert is a wrong answer, unless it only read responses that had visibly failed. Those
already count as errors.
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

from stagestorm.load.control import LocustfileJob
from stagestorm.load.locustfile.calls import CallTracker, TrackedRequest
from stagestorm.load.locustfile.custom_metrics import EventClassifier
from stagestorm.load.locustfile.reads import ResponseRead, responses_read
from stagestorm.load.locustfile.rows import RowBuffer
from stagestorm.load.locustfile.tasks import CONTROL_FLOW, TaskTracker, failed_asserts, task_of
from stagestorm.masking import Secrets
from stagestorm.outcomes import Outcome
from stagestorm.processes.wire import LoadProgress
from stagestorm.record.rows import TIMED_OUT, Detail
from stagestorm.targets.references import describe

_TASK_FAILED = "(task failed)"
_HELD_S = 1.0
_COUNTED_IN = "_stagestorm_counted_in"
_EMPTY_JSON = ('""', "[]", "{}", "null")
_CONNECTION_ERRORS = (OSError, HTTPException, urllib3.exceptions.HTTPError)


class OutcomeRecorder:
    def __init__(self, environment: Environment, job: LocustfileJob, origin_at: float) -> None:
        self.raised_outside_a_task = False
        self._timeout_s = job.timeout_s
        self.rows = RowBuffer(Secrets.of_run(job.secrets), origin_at)
        self._classifier = EventClassifier()
        self._calls = CallTracker(self)
        self._held: dict[TrackedRequest, float] = {}
        """Requests whose rows may still change, with the latest time at which to write each."""
        self._slowest_s = 0.0
        self.tasks = TaskTracker(
            environment,
            self._classifier.begin_task,
            self._end_task,
            self._count_exception,
            self._on_stray,
        )
        # It goes first, because a listener in the locustfile may raise and so skip later ones.
        environment.events.request._handlers.insert(0, self._on_event)

    def progress(self) -> LoadProgress:
        now = time.monotonic()
        due = [request for request, until_at in self._held.items() if until_at < now]
        # A task that waits for a reply may go on to assert on the few before it.
        tasks = filter(None, map(task_of, self.calling))
        recent = {request for task in tasks for request in islice(reversed(task.requests), 4)}
        for request in due:
            if request not in recent:
                self._write(request)
        return self.rows.progress()

    @property
    def awaits_a_reply(self) -> bool:
        return any(
            self.rows.is_during_load(request.started_at) for request in self._calls.in_flight
        )

    @property
    def calling(self) -> set[object]:
        """The greenlets that are in a tracked call."""
        return {request.user for request in self._calls.in_flight}

    def close(self) -> None:
        """Gives up on the requests in flight, and writes every row."""
        for request in self._calls.in_flight:
            self._give_up(request)
        for request in list(self._held):
            self._write(request)

    def on_sent(self, request: TrackedRequest) -> None:
        self._classifier.has_real_requests = True
        if task := task_of(request.user):
            task.requests.append(request)

    def on_unreported(self, request: TrackedRequest, event: Mapping[str, Any]) -> None:
        failure = request.failure
        try:
            event["response"].raise_for_status()
        except Exception as error:
            failure = failure or error
        self._reset_waits(request, request.streamed)
        self._end(request, {**event, "exception": failure}, held_s=self._timeout_s)

    def on_entered(self, request: TrackedRequest) -> None:
        self._hold(request, math.inf)

    def on_left(self, request: TrackedRequest, error: BaseException | None) -> None:
        self._hold(request)
        if request.streamed:
            self._reset_waits(request, streaming=False)
        if not error:
            return
        if not request.reported and isinstance(error, RescheduleTask):
            request.row = None  # Locust's documented way to leave a request out.
        elif not request.reported and request.streamed and _age_s(request) > self._timeout_s:
            self._give_up(request)
        if isinstance(error, Exception) and not isinstance(error, CONTROL_FLOW):
            self._count_exception(error)

    def on_cut_off(self, request: TrackedRequest, cut: BaseException) -> None:
        age_s, request.row = _age_s(request), None
        if isinstance(cut, gevent.Timeout):
            self._end(request, {"response_time": age_s * 1000, "exception": cut})
        # A shape has stopped its user. The request is dropped, unless it was hanging.
        elif age_s >= min(2 * self._slowest_s + 0.1, self._timeout_s):
            self._give_up(request)

    def _give_up(self, request: TrackedRequest) -> None:
        draft, started_at = self.rows.draft, request.started_at
        if _age_s(request) >= self._timeout_s:
            request.row = draft(started_at, Outcome.TIMEOUT, self._timeout_s * 1000, TIMED_OUT)
        else:
            request.row = self.rows.draft_cut_short(started_at)
        self._hold(request)

    def _reset_waits(self, request: TrackedRequest, streaming: bool) -> None:
        if (task := task_of(request.user)) and task.user is not request.user:
            self._classifier.reset(task.user)
        self._classifier.reset(request.user, streaming)

    def _on_event(self, **event: Any) -> None:
        error = event.get("exception")
        if event.get("response") is not None and (request := self._calls.take_reported()):
            if not request.checked:
                self._reset_waits(request, request.streamed)
            self._end(request, event)
            error = request.caught or error
        else:
            # Many files hand on only the text of what they caught, and a bare assert has none.
            if error is not None and isinstance(caught := sys.exception(), AssertionError):
                error = event["exception"] = caught
            name, duration_s = str(event.get("name", "")), _latency_ms(event) / 1000
            fired = self._classifier.observe(name, duration_s, _is_failure(error))
            request = TrackedRequest(name, fired.ended_at - duration_s, fired=fired)
            if task := task_of(request.user):
                latest = next((r for r in reversed(task.requests) if not r.fired), None)
                if latest and latest.streamed:
                    _time_stream(latest, duration_s)
                task.requests.append(request)
            # A time to first token is recognised as a metric only when its request's event follows.
            self._end(request, event, held_s=self._timeout_s if task else _HELD_S)
        if isinstance(error, AssertionError):
            self._count_exception(error, request)

    def _end(
        self, request: TrackedRequest, event: Mapping[str, Any], held_s: float = _HELD_S
    ) -> None:
        name = request.name = str(event.get("name", request.name))
        exception, status, latency_ms = event.get("exception"), _status(event), _latency_ms(event)
        latency_ms = max(latency_ms, request.timed_ms)
        check_failed = status and status < 300 and _is_failed_check(exception, request)
        if check_failed and request.failure:
            check_failed, exception = False, request.failure
        read_for_s = _age_s(request) if request.checked and request.streamed else 0.0
        outcome, detail = Outcome.OK, None
        if (took_s := max(latency_ms / 1000, read_for_s)) > self._timeout_s:
            outcome, detail, latency_ms = Outcome.TIMEOUT, TIMED_OUT, self._timeout_s * 1000
        elif check_failed:
            # The server reported success, but the locustfile's own check failed.
            outcome, expected = Outcome.WRONG, f"the locustfile's check to hold: {exception}"
            detail = Detail("locustfile_check", input=name, expected=expected, got="")
            # Reading the rest of a stream could hang.
            if not request.streamed:
                with suppress(Exception):
                    body = event["response"].text
                    detail = detail._replace(got=body, got_empty=body in _EMPTY_JSON)
        elif _is_failure(exception):
            kind = f"http_{status}" if status and status >= 300 else type(exception).__name__
            outcome, detail = Outcome.ERROR, Detail(kind, message=str(exception), input=name)
        if outcome is not Outcome.TIMEOUT and not request.fired:
            self._slowest_s = max(self._slowest_s, took_s)
        if request.written and outcome is not Outcome.OK and _is_ok(request):
            request.written = False  # Its block came after its task, and the failure must count.
        # An exception from a nested `with` block may already have failed this request.
        if outcome is Outcome.WRONG or not request.blamed:
            request.row = self.rows.draft(request.started_at, outcome, latency_ms, detail, status)
        self._hold(request, held_s)

    def _count_exception(
        self, error: BaseException, reported: TrackedRequest | None = None
    ) -> None:
        """Counts an exception once. `reported` is the request whose event carried it."""
        task = task_of(gevent.getcurrent())
        requests = [r for r in (task.requests if task else ()) if r.row and not self._is_metric(r)]
        # What a `finally` raises must not hide the assert that it followed.
        for each in list(failed_asserts(error)) or [error]:
            if vars(each).get(_COUNTED_IN, each) is not task:
                vars(each)[_COUNTED_IN] = task
                self._blame(each, responses_read(each, requests), requests, reported)

    def _blame(
        self,
        error: BaseException,
        reads: list[ResponseRead],
        requests: list[TrackedRequest],
        reported: TrackedRequest | None,
    ) -> None:
        is_wrong = isinstance(error, AssertionError) and not all(map(_failed_visibly, reads))
        outcome, text = Outcome.WRONG if is_wrong else Outcome.ERROR, describe(error)
        detail = Detail(type(error).__name__, message=text)
        suspects = [read for read in reads if isinstance(read, TrackedRequest)]
        if is_wrong:
            detail = detail._replace(expected="the locustfile's assert to hold", got=text)
            if reported and reported.row and reported.fired:
                reported.row = reported.row._replace(outcome=outcome, detail=detail)
            suspects = suspects or requests
            if any(r and r.row and r.row.outcome is outcome for r in [*suspects[-1:], reported]):
                return
        else:
            suspects = suspects or [r for r in requests if r.fired or r.handling is not error][-1:]
            if suspects and not any(map(_is_ok, suspects)):
                return
        # The verdict is the same whichever row carries the failure.
        for request in reversed(suspects):
            if request.row and _is_ok(request) and not request.written:
                request.row = request.row._replace(outcome=outcome, detail=detail)
                request.blamed = True
                return
        self.rows.add(_TASK_FAILED, self.rows.draft(time.monotonic(), outcome, 0.0, detail))

    def _on_stray(self, error: BaseException) -> None:
        """After the load only asserts count: a reader may raise when on_stop closes its socket."""
        in_time = self.rows.is_during_load(time.monotonic())
        self.raised_outside_a_task |= in_time or isinstance(error, AssertionError)

    def _hold(self, request: TrackedRequest, held_s: float = _HELD_S) -> None:
        now = time.monotonic()
        self._held[request] = now + held_s
        if task := task_of(request.user):
            task.active_at = now

    def _end_task(self) -> None:
        if task := task_of(gevent.getcurrent()):
            for request in task.requests:
                if self._held.get(request, math.inf) < math.inf:
                    self._write(request)

    def _is_metric(self, request: TrackedRequest) -> bool:
        return bool(
            request.fired and not request.blamed and self._classifier.is_metric(request.fired)
        )

    def _write(self, request: TrackedRequest) -> None:
        del self._held[request]
        if self._is_metric(request):
            self.rows.leave_out(request.name)
        elif request.row and not request.written:
            self.rows.add(request.name, request.row, request.checked)
        request.written = True


def _time_stream(stream: TrackedRequest, duration_s: float) -> None:
    """Locust times a stream to its headers. A metric that covers the whole stream is closer."""
    if stream.row and math.isclose(duration_s, _age_s(stream), rel_tol=0.1):
        stream.timed_ms = max(duration_s * 1000, stream.row.latency_ms or 0)
        stream.row = stream.row._replace(latency_ms=stream.timed_ms)


def _is_ok(request: TrackedRequest) -> bool:
    return bool(request.row and request.row.outcome is Outcome.OK)


def _failed_visibly(read: ResponseRead) -> bool:
    if isinstance(read, TrackedRequest):
        return bool(read.row and read.row.outcome not in (Outcome.OK, Outcome.WRONG))
    return read is not None and read >= 400


def _is_failure(exception: object) -> bool:
    return exception not in (None, "", False)


def _is_failed_check(exception: object, request: TrackedRequest) -> bool:
    """`failure()` wraps a text in a CatchResponseError, but passes an exception on as it is."""
    if not request.checked:
        return isinstance(exception, CatchResponseError)
    # The error of `requests` for a body that is not JSON is an OSError too.
    is_broken = isinstance(exception, _CONNECTION_ERRORS) and not isinstance(exception, ValueError)
    return isinstance(exception, Exception) and not (request.streamed and is_broken)


def _age_s(request: TrackedRequest) -> float:
    return time.monotonic() - request.started_at


def _latency_ms(event: Mapping[str, Any]) -> float:
    return float(event.get("response_time") or 0)


def _status(event: Mapping[str, Any]) -> int | None:
    code = getattr(event.get("response"), "status_code", None)
    return code if isinstance(code, int) and 0 < code < 1000 else None
