"""Tracks the calls of Locust's two HTTP clients, which Locust reports only once they end."""

import inspect
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import wraps
from types import CodeType, FrameType
from typing import Any, Protocol

import gevent
from locust import clients
from locust.contrib import fasthttp

from stagestorm.load.locustfile.custom_metrics import FiredEvent
from stagestorm.load.locustfile.tasks import task_of
from stagestorm.record.rows import RequestRow

_REQUEST = "_stagestorm_request"
_INTERRUPTIONS = (gevent.GreenletExit, gevent.Timeout)


def _stack() -> list[tuple[CodeType, int]]:
    user, frames, stack = gevent.getcurrent(), [inspect.currentframe()], []
    if (task := task_of(user)) and task.user is not user:
        frames.append(task.user.gr_frame)
    frame: FrameType | None
    for frame in frames:
        while frame:
            stack.append((frame.f_code, frame.f_lasti))
            frame = frame.f_back
    return stack


@dataclass(eq=False, slots=True)
class TrackedRequest:
    name: str
    started_at: float
    streamed: bool = False
    fired: FiredEvent | None = None
    """Set if the locustfile fired the event itself, in which case it may be a metric."""
    user: object = field(default_factory=gevent.getcurrent)
    stack: list[tuple[CodeType, int]] = field(default_factory=_stack)
    """The call stack that made the request, in its own greenlet and in its task's."""
    handling: BaseException | None = field(default_factory=sys.exception)
    """The exception being handled, if the request was made in an `except` or `finally`."""
    checked: bool = False
    """The response is used in a `with` block, so Locust reports it at the block's end."""
    failure: BaseException | None = None
    """The error that the client found. Locust replaces it with the `with` block's verdict."""
    caught: BaseException | None = None
    """The exception being handled when the block called `failure()`."""
    timed_ms: float = 0.0
    """For a stream: its duration as the locustfile measured it."""
    reported: bool = False
    row: RequestRow | None = None
    """None while it is in flight, and if it is left out."""
    blamed: bool = False
    """An exception gave its row its outcome."""
    written: bool = False


def request_of(response: object) -> TrackedRequest | None:
    request: TrackedRequest | None = inspect.getattr_static(response, _REQUEST, None)
    return request


class CallListener(Protocol):
    def on_sent(self, request: TrackedRequest) -> None: ...

    def on_unreported(self, request: TrackedRequest, event: Mapping[str, Any]) -> None:
        """The call returned without an event. Its `with` block may never run or be reported."""

    def on_entered(self, request: TrackedRequest) -> None: ...

    def on_left(self, request: TrackedRequest, error: BaseException | None) -> None: ...

    def on_cut_off(self, request: TrackedRequest, cut: BaseException) -> None:
        """Its user was stopped, or a gevent.Timeout ran out."""


class CallTracker:
    def __init__(self, listener: CallListener) -> None:
        self.in_flight: set[TrackedRequest] = set()
        self._listener = listener
        self._reporting: dict[object, TrackedRequest] = {}
        sessions: list[Any] = [clients.HttpSession, fasthttp.FastHttpSession]
        blocks: list[Any] = [clients.ResponseContextManager, fasthttp.ResponseContextManager]
        for session in sessions:
            session.request = self._wrap_request(session.request)
        for block in blocks:
            block.__enter__ = self._wrap_enter(block.__enter__)
            block.__exit__ = self._wrap_exit(block.__exit__)
            block.failure = _wrap_failure(block.failure)

    def take_reported(self) -> TrackedRequest | None:
        """The call that the current request event reports. None for a listener's extra event."""
        if request := self._reporting.pop(gevent.getcurrent(), None):
            request.reported = True
        return request

    @contextmanager
    def _may_report(self, request: TrackedRequest) -> Iterator[None]:
        self._reporting[user := gevent.getcurrent()] = request
        try:
            yield
        finally:
            self._reporting.pop(user, None)
            self.in_flight.discard(request)

    def _wrap_request(self, call: Callable[..., Any]) -> Any:
        @wraps(call)
        def send(session: Any, method: Any, url: Any, *args: Any, **kwargs: Any) -> Any:
            name = kwargs.get("name") or (args[0] if args else None)
            name = name or getattr(session, "request_name", None) or url
            request = TrackedRequest(str(name), time.monotonic(), bool(kwargs.get("stream")))
            self.in_flight.add(request)
            self._listener.on_sent(request)
            try:
                with self._may_report(request):
                    response = call(session, method, url, *args, **kwargs)
            except _INTERRUPTIONS as cut:
                if not request.reported:
                    self._listener.on_cut_off(request, cut)
                raise
            setattr(response, _REQUEST, request)
            if not request.reported:
                request.failure = response.request_meta.get("exception")
                self._listener.on_unreported(request, response.request_meta)
            return response

        return send

    def _wrap_enter(self, enter: Callable[[Any], Any]) -> Any:
        @wraps(enter)
        def entered(response: Any) -> Any:
            result = enter(response)
            if request := getattr(response, _REQUEST, None):
                request.checked = True
                # A stream is read inside its block, so it may yet hang.
                if request.streamed:
                    self.in_flight.add(request)
                self._listener.on_entered(request)
            return result

        return entered

    def _wrap_exit(self, leave: Callable[..., Any]) -> Any:
        @wraps(leave)
        def left(response: Any, kind: Any, error: BaseException | None, traceback: Any) -> Any:
            if (request := getattr(response, _REQUEST, None)) is None:
                return leave(response, kind, error, traceback)
            try:
                with self._may_report(request):
                    if handled := leave(response, kind, error, traceback):
                        error = None
                    return handled
            finally:
                if request.streamed and not request.reported and isinstance(error, _INTERRUPTIONS):
                    self._listener.on_cut_off(request, error)
                self._listener.on_left(request, error)

        return left


def _wrap_failure(failure: Callable[[Any, Any], None]) -> Any:
    """`rest()`, like many files, catches a failed assert and hands on only its text."""

    @wraps(failure)
    def failed(response: Any, exc: Any) -> None:
        if request := getattr(response, _REQUEST, None):
            request.caught = sys.exception()
        failure(response, exc)

    return failed
