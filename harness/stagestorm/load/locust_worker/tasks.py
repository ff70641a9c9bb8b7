"""Follows the tasks of Locust's users, and the greenlets that they spawn."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import wraps
from typing import Any
from weakref import WeakSet

import gevent
from locust import TaskSet, User, exception
from locust.env import Environment

CONTROL_FLOW = (
    gevent.GreenletExit,
    exception.InterruptTaskSet,
    exception.RescheduleTask,
    exception.RescheduleTaskImmediately,
    exception.StopTest,
    exception.StopUser,
)
"""What Locust raises to steer a user. None of these says that anything went wrong."""

_TASK = "stagestorm_task"
# A task may loop for the whole run.
_MAX_REQUESTS = 200


@dataclass(eq=False)
class Task:
    user: Any = field(default_factory=gevent.getcurrent)
    """Its greenlet."""
    heard_at: float = field(default_factory=time.monotonic)
    """When it began, or its latest request ended."""
    requests: deque[Any] = field(default_factory=lambda: deque(maxlen=_MAX_REQUESTS))


def task_of(greenlet: object) -> Task | None:
    """The task that it runs, or that spawned it."""
    return (getattr(greenlet, "spawn_tree_locals", None) or {}).get(_TASK)


def failed_asserts(error: BaseException | None) -> Iterator[BaseException]:
    """The error itself, those that it groups, and those that were being handled when it came."""
    while error is not None:
        if isinstance(error, AssertionError):
            yield error
        elif isinstance(error, BaseExceptionGroup):
            for each in error.exceptions:
                yield from failed_asserts(each)
        error = error.__context__


class Tasks:
    """Each callback is called in the greenlet that it is about.

    `raised` hears of an exception that ended a task, a greenlet of a task's, an `on_start` or an
    `on_stop`. `stray` hears of one that ended any other greenlet, or a thread.
    """

    def __init__(
        self,
        environment: Environment,
        began: Callable[[], None],
        ended: Callable[[], None],
        raised: Callable[[BaseException], None],
        stray: Callable[[BaseException], None],
    ) -> None:
        self.never_started = 0
        self.died = 0
        """Users whom an exception ended after their on_start."""
        self._users: WeakSet[object] = WeakSet()
        self._failed_to_start: WeakSet[object] = WeakSet()
        self._began = began
        self._ended = ended
        self._raised = raised
        self._stray = stray
        environment.events.user_error.add_listener(self._on_user_error)
        next_task = self._starting_afresh(TaskSet.execute_next_task)
        TaskSet.execute_next_task = next_task  # type: ignore[method-assign]
        User.run = self._enrolling(User.run)  # type: ignore[method-assign, misc]
        TaskSet.run = self._watching_on_stop(TaskSet.run)  # type: ignore[method-assign, misc]
        threading.excepthook = self._overhearing_threads(threading.excepthook)
        hub = gevent.get_hub()
        hub.handle_error = self._overhearing(hub.handle_error)

    def _enrolling(self, run: Callable[[User], None]) -> Any:
        @wraps(run)
        def enrolled(user: User) -> None:
            self._users.add(gevent.getcurrent())
            user.on_start = self._minding_asserts(user.on_start)  # type: ignore[method-assign]
            run(user)

        return enrolled

    def _starting_afresh(self, next_task: Callable[[Any], None]) -> Any:
        next_task = self._minding_asserts(next_task)

        @wraps(next_task)
        def afresh(tasks: Any) -> None:
            self._ended()
            user = gevent.getcurrent()
            user.spawn_tree_locals = {**(user.spawn_tree_locals or {}), _TASK: Task()}
            self._began()
            next_task(tasks)
            self._ended()

        return afresh

    def _minding_asserts(self, call: Callable[..., None]) -> Any:
        """Locust tells of no failed assert that the file answers with StopUser or the like."""

        @wraps(call)
        def minded(*args: Any) -> None:
            try:
                call(*args)
            except CONTROL_FLOW as steering:
                for error in failed_asserts(steering):
                    self._raised(error)
                raise

        return minded

    def _watching_on_stop(self, run: Callable[[TaskSet], None]) -> Any:
        """Locust only logs what a task set's `on_stop` raises."""

        @wraps(run)
        def watched(tasks: Any) -> None:
            on_stop = tasks.on_stop

            def stop() -> None:
                try:
                    on_stop()
                except CONTROL_FLOW:
                    raise
                except Exception as error:
                    self._raised(error)
                    raise

            tasks.on_start = self._minding_asserts(tasks.on_start)
            tasks.on_stop = stop
            run(tasks)

        return watched

    def _overhearing_threads(self, hook: Callable[[Any], object]) -> Any:
        def overheard(thread: Any) -> None:
            if isinstance(thread.exc_value, Exception):
                self._stray(thread.exc_value)
            hook(thread)

        return overheard

    def _on_user_error(self, exception: BaseException, user_instance: Any = None, **_: Any) -> None:
        # Locust names the task set for an error in a task, and the user for one in its on_start.
        if isinstance(user_instance, User):
            self.never_started += 1
            self._failed_to_start.add(gevent.getcurrent())
        self._raised(exception)

    def _overhearing(self, handle_error: Callable[..., None]) -> Any:
        """Locust tells of no exception that ends a greenlet. Only gevent does."""

        def overheard(where: object, kind: Any, error: Any, traceback: Any) -> None:
            if where is gevent.getcurrent() and not isinstance(error, CONTROL_FLOW):
                if where in self._users:
                    self.died += where not in self._failed_to_start
                    if isinstance(error, AssertionError):
                        self._raised(error)
                elif task_of(where):
                    self._raised(error)
                else:
                    self._stray(error)
            handle_error(where, kind, error, traceback)

        return overheard
