"""Tracks the tasks of Locust's users, and the greenlets that they spawn."""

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
"""Exceptions by which Locust controls a user. They are not errors."""

_TASK = "stagestorm_task"
# A task may loop for the whole run.
_MAX_REQUESTS = 200


@dataclass(eq=False)
class RunningTask:
    user: Any = field(default_factory=gevent.getcurrent)
    """Its greenlet."""
    active_at: float = field(default_factory=time.monotonic)
    """When it began, or its latest request ended."""
    requests: deque[Any] = field(default_factory=lambda: deque(maxlen=_MAX_REQUESTS))


def task_of(greenlet: object) -> RunningTask | None:
    """The task that the greenlet runs, or that spawned it."""
    return (getattr(greenlet, "spawn_tree_locals", None) or {}).get(_TASK)


def failed_asserts(error: BaseException | None) -> Iterator[BaseException]:
    """The AssertionErrors among the error, its group members and its chain of contexts."""
    while error is not None:
        if isinstance(error, AssertionError):
            yield error
        elif isinstance(error, BaseExceptionGroup):
            for each in error.exceptions:
                yield from failed_asserts(each)
        error = error.__context__


class TaskTracker:
    """Hooks into Locust and gevent. Each callback runs in the greenlet that it concerns.

    `raised` receives an exception that ended a task, a task's greenlet, an `on_start` or an
    `on_stop`. `stray` receives one that ended any other greenlet, or a thread.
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
        """How many users an exception ended after their on_start."""
        self._users: WeakSet[object] = WeakSet()
        self._failed_to_start: WeakSet[object] = WeakSet()
        self._began = began
        self._ended = ended
        self._raised = raised
        self._stray = stray
        environment.events.user_error.add_listener(self._on_user_error)
        next_task = self._wrap_next_task(TaskSet.execute_next_task)
        TaskSet.execute_next_task = next_task  # type: ignore[method-assign]
        User.run = self._wrap_user_run(User.run)  # type: ignore[method-assign, misc]
        TaskSet.run = self._wrap_task_set_run(TaskSet.run)  # type: ignore[method-assign, misc]
        threading.excepthook = self._wrap_thread_hook(threading.excepthook)
        hub = gevent.get_hub()
        hub.handle_error = self._wrap_hub_handler(hub.handle_error)

    def _wrap_user_run(self, run: Callable[[User], None]) -> Any:
        @wraps(run)
        def wrapper(user: User) -> None:
            self._users.add(gevent.getcurrent())
            user.on_start = self._report_asserts(user.on_start)  # type: ignore[method-assign]
            run(user)

        return wrapper

    def _wrap_next_task(self, next_task: Callable[[Any], None]) -> Any:
        next_task = self._report_asserts(next_task)

        @wraps(next_task)
        def wrapper(tasks: Any) -> None:
            self._ended()
            user = gevent.getcurrent()
            user.spawn_tree_locals = {**(user.spawn_tree_locals or {}), _TASK: RunningTask()}
            self._began()
            next_task(tasks)
            self._ended()

        return wrapper

    def _report_asserts(self, call: Callable[..., None]) -> Any:
        """Locust does not report a failed assert that the file turns into StopUser or the like."""

        @wraps(call)
        def wrapper(*args: Any) -> None:
            try:
                call(*args)
            except CONTROL_FLOW as control_flow:
                for error in failed_asserts(control_flow):
                    self._raised(error)
                raise

        return wrapper

    def _wrap_task_set_run(self, run: Callable[[TaskSet], None]) -> Any:
        """Locust only logs what a task set's `on_stop` raises."""

        @wraps(run)
        def wrapper(tasks: Any) -> None:
            on_stop = tasks.on_stop

            def stop() -> None:
                try:
                    on_stop()
                except CONTROL_FLOW:
                    raise
                except Exception as error:
                    self._raised(error)
                    raise

            tasks.on_start = self._report_asserts(tasks.on_start)
            tasks.on_stop = stop
            run(tasks)

        return wrapper

    def _wrap_thread_hook(self, hook: Callable[[Any], object]) -> Any:
        def wrapper(thread: Any) -> None:
            if isinstance(thread.exc_value, Exception):
                self._stray(thread.exc_value)
            hook(thread)

        return wrapper

    def _on_user_error(self, exception: BaseException, user_instance: Any = None, **_: Any) -> None:
        # Locust names the task set for an error in a task, and the user for one in its on_start.
        if isinstance(user_instance, User):
            self.never_started += 1
            self._failed_to_start.add(gevent.getcurrent())
        self._raised(exception)

    def _wrap_hub_handler(self, handle_error: Callable[..., None]) -> Any:
        """Only gevent reports an exception that ends a greenlet. Locust does not."""

        def wrapper(where: object, kind: Any, error: Any, traceback: Any) -> None:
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

        return wrapper
