"""Finds users who may be in a request that shows only once it ends, if at all."""

import time
from collections.abc import Callable
from functools import wraps
from typing import Any

import gevent
from locust import User
from locust.user.task import LOCUST_STATE_WAITING

from stagestorm.load.locust_worker.loading import HTTP_USERS
from stagestorm.load.locust_worker.tasks import task_of


class Unseen:
    """`calling` gives the greenlets that are in a call which we do follow."""

    def __init__(self, calling: Callable[[], set[object]], timeout_s: float) -> None:
        self.stopped = 0
        """Users whom a shape killed when they had been waiting for a whole timeout."""
        self._calling = calling
        self._timeout_s = timeout_s
        User.stop = self._stopping(User.stop)  # type: ignore[method-assign]

    def among(self, greenlets: set[object]) -> int:
        return sum(map(_may_be_waiting, greenlets - self._calling()))

    def _stopping(self, stop: Callable[..., bool]) -> Any:
        @wraps(stop)
        def stopped(user: User, force: bool = False) -> bool:
            task = task_of(user.greenlet)
            if force and task and time.monotonic() - task.heard_at >= self._timeout_s:
                self.stopped += self.among({user.greenlet})
            return stop(user, force)

        return stopped


def _may_be_waiting(greenlet: Any) -> bool:
    """An HTTP user may use another client too, or read a stream that Locust has done with.

    Any other user who sleeps in a task may be polling for a reply.
    """
    # A greenlet that has been killed has no arguments left.
    if not greenlet.args or (user := greenlet.args[0])._state == LOCUST_STATE_WAITING:
        return False
    is_asleep = not greenlet.gr_frame or greenlet.gr_frame.f_code is gevent.sleep.__code__
    return not (isinstance(user, HTTP_USERS) and is_asleep)
