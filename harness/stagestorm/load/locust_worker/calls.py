"""Follows the calls of Locust's two HTTP clients. Locust tells of one only once it has ended."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any, NamedTuple

import gevent
from locust import clients
from locust.contrib import fasthttp

from stagestorm.load.locust_worker.tasks import task_of

_CALL = "_stagestorm_call"
_CUTS = (gevent.GreenletExit, gevent.Timeout)


@dataclass(eq=False)
class Call:
    name: str
    started_at: float
    user: object
    """Its greenlet."""
    checked: bool
    """It is for a `with` block, which Locust reports at the block's end."""
    streamed: bool
    entered_at: float = 0.0
    """When its `with` block began."""
    reported: bool = False
    failure: BaseException | None = None
    """What the client found before the `with` block, whose own verdict takes its place."""


class _Blockless(NamedTuple):
    owner: object
    """Its task, or outside one its greenlet."""
    event: Mapping[str, Any]


class Calls:
    """`cut_off` hears of a call in flight whose user was stopped, or whose gevent.Timeout ran out.

    `leaving` hears of an exception that leaves a `with` block, before Locust reports the block.
    `unreported` hears of it afterwards if Locust did not, and of what Locust would have said.
    `handling` hears of the exception, if a call is made in an `except` or a `finally`.
    """

    def __init__(
        self,
        cut_off: Callable[[Call, BaseException], None],
        leaving: Callable[[Call, BaseException], None],
        unreported: Callable[[Call, Mapping[str, Any], BaseException], None],
        handling: Callable[[BaseException], None],
    ) -> None:
        self.in_flight: set[Call] = set()
        self._cut_off = cut_off
        self._leaving = leaving
        self._unreported = unreported
        self._handling = handling
        self._blockless: dict[Call, _Blockless] = {}
        self._reporting: dict[object, Call] = {}
        sessions: list[Any] = [clients.HttpSession, fasthttp.FastHttpSession]
        blocks: list[Any] = [clients.ResponseContextManager, fasthttp.ResponseContextManager]
        for session in sessions:
            session.request = self._sending(session.request)
        for block in blocks:
            block.__enter__ = self._entering(block.__enter__)
            block.__exit__ = self._exiting(block.__exit__)

    @property
    def being_reported(self) -> Call | None:
        """The call that a request event, if it is fired now, is about."""
        return self._reporting.get(gevent.getcurrent())

    def take_blockless(
        self, everyones: bool, since_at: float
    ) -> list[tuple[Call, Mapping[str, Any]]]:
        """The calls for a `with` block that never came. Locust says nothing of them."""
        mine = _owner()
        calls = [c for c, found in self._blockless.items() if everyones or found.owner is mine]
        return [
            (call, self._blockless.pop(call).event) for call in calls if call.started_at >= since_at
        ]

    @contextmanager
    def _may_report(self, call: Call) -> Iterator[None]:
        self._reporting[user := gevent.getcurrent()] = call
        try:
            yield
        finally:
            self._reporting.pop(user, None)
            self.in_flight.discard(call)

    def _sending(self, request: Callable[..., Any]) -> Any:
        @wraps(request)
        def send(session: Any, method: Any, url: Any, *args: Any, **kwargs: Any) -> Any:
            name = kwargs.get("name") or (args[0] if args else None)
            name = name or getattr(session, "request_name", None) or url
            checked, streamed = bool(kwargs.get("catch_response")), bool(kwargs.get("stream"))
            call = Call(str(name), time.monotonic(), gevent.getcurrent(), checked, streamed)
            if (error := sys.exception()) is not None:
                self._handling(error)
            self.in_flight.add(call)
            try:
                with self._may_report(call):
                    response = request(session, method, url, *args, **kwargs)
            except _CUTS as cut:
                if not call.reported:
                    self._cut_off(call, cut)
                raise
            if checked:
                call.failure = response.request_meta.get("exception")
                setattr(response, _CALL, call)
                self._blockless[call] = _Blockless(_owner(), response.request_meta)
            return response

        return send

    def _entering(self, enter: Callable[[Any], Any]) -> Any:
        @wraps(enter)
        def entered(response: Any) -> Any:
            if call := getattr(response, _CALL, None):
                self._blockless.pop(call, None)
                call.entered_at = time.monotonic()
                # A stream is read inside its block, so it may yet hang.
                if call.streamed:
                    self.in_flight.add(call)
            return enter(response)

        return entered

    def _exiting(self, leave: Callable[..., Any]) -> Any:
        @wraps(leave)
        def left(response: Any, kind: Any, error: BaseException | None, traceback: Any) -> Any:
            if (call := getattr(response, _CALL, None)) is None:
                return leave(response, kind, error, traceback)
            if error:
                self._leaving(call, error)
            with self._may_report(call):
                handled = leave(response, kind, error, traceback)
            if error and not call.reported:
                if call.streamed and isinstance(error, _CUTS):
                    self._cut_off(call, error)
                else:
                    self._unreported(call, response.request_meta, error)
            return handled

        return left


def _owner() -> object:
    return task_of(greenlet := gevent.getcurrent()) or greenlet
