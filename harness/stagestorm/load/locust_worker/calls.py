"""Follows the calls of Locust's two HTTP clients. Locust tells of one only once it has ended."""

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

from stagestorm.load.locust_worker.metrics import Claim
from stagestorm.load.locust_worker.tasks import task_of
from stagestorm.record.rows import RequestRow

_REQUEST = "_stagestorm_request"
_CUTS = (gevent.GreenletExit, gevent.Timeout)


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
class Request:
    name: str
    started_at: float
    streamed: bool = False
    claim: Claim | None = None
    """Only of an event that the locustfile fired itself, which may be a metric."""
    user: object = field(default_factory=gevent.getcurrent)
    stack: list[tuple[CodeType, int]] = field(default_factory=_stack)
    """The instructions that made it, in its greenlet and in its task's."""
    handling: BaseException | None = field(default_factory=sys.exception)
    """The exception whose `except` or `finally` made it."""
    checked: bool = False
    """It has a `with` block, which Locust reports at the block's end."""
    failure: BaseException | None = None
    """What the client found before the `with` block, whose own verdict takes its place."""
    caught: BaseException | None = None
    """What was being handled when the block called `failure()`."""
    timed_ms: float = 0.0
    """Of a stream: how long the locustfile itself found it to take."""
    reported: bool = False
    row: RequestRow | None = None
    """None while it is in flight, and if it is left out."""
    blamed: bool = False
    """An exception gave its row its outcome."""
    written: bool = False


def request_of(response: object) -> Request | None:
    request: Request | None = inspect.getattr_static(response, _REQUEST, None)
    return request


class Listener(Protocol):
    def on_sent(self, request: Request) -> None: ...

    def on_unreported(self, request: Request, event: Mapping[str, Any]) -> None:
        """Its response is for a `with` block, which may never come or never be reported."""

    def on_entered(self, request: Request) -> None: ...

    def on_left(self, request: Request, error: BaseException | None) -> None: ...

    def on_cut_off(self, request: Request, cut: BaseException) -> None:
        """Its user was stopped, or a gevent.Timeout ran out."""


class Calls:
    def __init__(self, listener: Listener) -> None:
        self.in_flight: set[Request] = set()
        self._listener = listener
        self._reporting: dict[object, Request] = {}
        sessions: list[Any] = [clients.HttpSession, fasthttp.FastHttpSession]
        blocks: list[Any] = [clients.ResponseContextManager, fasthttp.ResponseContextManager]
        for session in sessions:
            session.request = self._sending(session.request)
        for block in blocks:
            block.__enter__ = self._entering(block.__enter__)
            block.__exit__ = self._exiting(block.__exit__)
            block.failure = _failing(block.failure)

    def take_reported(self) -> Request | None:
        """The call that a request event is about, unless a listener fires one more."""
        if request := self._reporting.pop(gevent.getcurrent(), None):
            request.reported = True
        return request

    @contextmanager
    def _may_report(self, request: Request) -> Iterator[None]:
        self._reporting[user := gevent.getcurrent()] = request
        try:
            yield
        finally:
            self._reporting.pop(user, None)
            self.in_flight.discard(request)

    def _sending(self, call: Callable[..., Any]) -> Any:
        @wraps(call)
        def send(session: Any, method: Any, url: Any, *args: Any, **kwargs: Any) -> Any:
            name = kwargs.get("name") or (args[0] if args else None)
            name = name or getattr(session, "request_name", None) or url
            request = Request(str(name), time.monotonic(), bool(kwargs.get("stream")))
            self.in_flight.add(request)
            self._listener.on_sent(request)
            try:
                with self._may_report(request):
                    response = call(session, method, url, *args, **kwargs)
            except _CUTS as cut:
                if not request.reported:
                    self._listener.on_cut_off(request, cut)
                raise
            setattr(response, _REQUEST, request)
            if not request.reported:
                request.failure = response.request_meta.get("exception")
                self._listener.on_unreported(request, response.request_meta)
            return response

        return send

    def _entering(self, enter: Callable[[Any], Any]) -> Any:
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

    def _exiting(self, leave: Callable[..., Any]) -> Any:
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
                if request.streamed and not request.reported and isinstance(error, _CUTS):
                    self._listener.on_cut_off(request, error)
                self._listener.on_left(request, error)

        return left


def _failing(failure: Callable[[Any, Any], None]) -> Any:
    """`rest()`, like many files, catches a failed assert and hands on only its text."""

    @wraps(failure)
    def failed(response: Any, exc: Any) -> None:
        if request := getattr(response, _REQUEST, None):
            request.caught = sys.exception()
        failure(response, exc)

    return failed
