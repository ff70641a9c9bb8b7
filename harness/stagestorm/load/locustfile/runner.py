"""Drives a loaded locustfile from start to quit, and reports anything that made the run invalid."""

import logging
import time
from collections.abc import Callable
from functools import wraps
from typing import Any

import gevent
import locust.log
from locust import User
from locust.env import Environment
from locust.runners import STATE_STOPPED
from locust.user.task import LOCUST_STATE_WAITING

from stagestorm.errors import SetupError
from stagestorm.load.control import QUIT_TIMEOUT_S, CoordinatorLink, LocustfileJob
from stagestorm.load.locustfile.loading import HTTP_USERS, load_environment
from stagestorm.load.locustfile.recorder import OutcomeRecorder
from stagestorm.load.locustfile.tasks import task_of
from stagestorm.plan.schedule import DEFAULT_DURATION_S, MAX_SHAPE_S
from stagestorm.processes.wire import REPORT_EVERY_S, Done, JobRefused
from stagestorm.record import problems

_LOG = "locust-0.log"
_POLL_S = 0.02
_QUIT_TIMEOUT_AFTER_STOP_S = 1.5


def run_locustfile(job: LocustfileJob, coordinator: CoordinatorLink) -> None:
    try:
        environment = load_environment(job)
    except SetupError as error:
        coordinator.channel.send(JobRefused(list(error.problems)))
        return
    hosts = filter(None, [environment.host, *(user.host for user in environment.user_classes)])
    if (origin_at := coordinator.wait_for_start(hosts)) is not None:
        _LocustfileRun(job, environment, coordinator, origin_at).run()


class _LocustfileRun:
    def __init__(
        self,
        job: LocustfileJob,
        environment: Environment,
        coordinator: CoordinatorLink,
        origin_at: float,
    ) -> None:
        assert environment.runner
        self._job = job
        self._environment = environment
        self._runner = environment.runner
        self._coordinator = coordinator
        self._origin_at = origin_at
        self._recorder = OutcomeRecorder(environment, job, origin_at)
        self._untracked = _UntrackedWaits(lambda: self._recorder.calling, job.timeout_s)
        self._problems: list[problems.Reason] = []
        self._stop_requested = self._shape_is_over = False

    def run(self) -> None:
        gevent.sleep(self._origin_at - time.monotonic())
        duration_s = self._drive()
        self._let_requests_end()
        self._quit()
        self._recorder.close()  # Again, for what the users' `on_stop` found.
        left_out = self._recorder.rows.left_out
        for name, count in left_out.items():
            logging.info("Left out as a custom metric, not a request: %r, %d events", name, count)
        self._coordinator.channel.send(self._recorder.progress())
        self._coordinator.channel.send(Done(duration_s, self._problems, list(left_out)))

    def _drive(self) -> float:
        """Returns how long the load lasted."""
        runner, environment = self._runner, self._environment
        shape, options = environment.shape_class, environment.parsed_options
        assert options
        planned_s = self._job.file.duration_s or (MAX_SHAPE_S if shape else DEFAULT_DURATION_S)
        if shape:
            shape.tick = self._hide_shape_end(shape.tick)  # type: ignore[method-assign]
            runner.start_shape()
        else:
            runner.start(options.num_users, options.spawn_rate)

        def halted() -> bool:
            return runner.state == STATE_STOPPED or bool(shape and not runner.shape_greenlet)

        self._wait(lambda: self._shape_is_over or halted(), self._origin_at + planned_s)
        elapsed_s = time.monotonic() - self._origin_at
        duration_s = self._recorder.rows.end_load(min(planned_s, elapsed_s))
        if halted() and duration_s < planned_s:
            self._problems.append(problems.LocustfileEndedRun(duration_s))
        return duration_s

    def _hide_shape_end(self, tick: Callable[[], Any]) -> Callable[[], Any]:
        """Hides the shape's end from Locust, which would kill the users and their requests."""

        def wrapper() -> Any:
            if (wanted := tick()) is None:
                self._shape_is_over = True
                gevent.sleep(MAX_SHAPE_S)
            return wanted

        return wrapper

    def _let_requests_end(self) -> None:
        """Waits for requests in flight, or a target that never answers would show no timeouts."""
        runner, timeout_s = self._runner, self._job.timeout_s

        def untracked_waits() -> int:
            return self._untracked.count(set(runner.user_greenlets))

        self._environment.stop_timeout = timeout_s + QUIT_TIMEOUT_S
        self._stopping = gevent.spawn(runner.quit)
        until_at = time.monotonic() + timeout_s
        self._wait(lambda: not (self._recorder.awaits_a_reply or untracked_waits()), until_at)
        if (stuck := untracked_waits()) and not self._stop_requested:
            self._problems.append(problems.UsersStuck(stuck))
        if stopped := self._untracked.stopped:
            self._problems.append(problems.UsersStopped(stopped))
        self._recorder.close()

    def _quit(self) -> None:
        environment = self._environment

        def fire_quit_events() -> None:
            self._runner.user_greenlets.kill()
            self._stopping.join()
            environment.events.quitting.fire(environment=environment, reverse=True)
            environment.events.quit.fire(exit_code=environment.process_exit_code or 0)

        timeout_s = _QUIT_TIMEOUT_AFTER_STOP_S if self._stop_requested else QUIT_TIMEOUT_S
        (quitting := gevent.spawn(fire_quit_events)).join(timeout_s)
        never_started, died = self._recorder.tasks.never_started, self._recorder.tasks.died
        code = environment.process_exit_code
        found = {
            problems.LocustfileSlowToQuit(timeout_s, log=_LOG): not quitting.ready(),
            problems.LocustfileExitCode(int(code or 0), log=_LOG): code,
            problems.UsersDied(never_started, in_on_start=True, log=_LOG): never_started,
            problems.UsersDied(died, log=_LOG): died,
            problems.LocustfileRaised(log=_LOG): quitting.exception
            or self._recorder.raised_outside_a_task
            or locust.log.unhandled_greenlet_exception,
        }
        self._problems += (problem for problem, happened in found.items() if happened)

    def _wait(self, done: Callable[[], bool], until_at: float) -> None:
        """Sends progress while it waits. Returns early if the coordinator asks for a stop."""
        report_at = 0.0
        while not (self._stop_requested or done()) and (now := time.monotonic()) < until_at:
            if now >= report_at:
                report_at = now + REPORT_EVERY_S
                self._coordinator.channel.send(self._recorder.progress())
                self._stop_requested = self._coordinator.stop_requested()
            gevent.sleep(min(_POLL_S, until_at - now))


class _UntrackedWaits:
    """Counts users who may be waiting in a request that is not tracked, such as a custom client's.

    `calling` returns the greenlets that are in a tracked call.
    """

    def __init__(self, calling: Callable[[], set[object]], timeout_s: float) -> None:
        self.stopped = 0
        """How many users a shape killed after they had waited for a whole timeout."""
        self._calling = calling
        self._timeout_s = timeout_s
        User.stop = self._stopping(User.stop)  # type: ignore[method-assign]

    def count(self, greenlets: set[object]) -> int:
        return sum(map(_may_be_waiting, greenlets - self._calling()))

    def _stopping(self, stop: Callable[..., bool]) -> Any:
        @wraps(stop)
        def stopped(user: User, force: bool = False) -> bool:
            task = task_of(user.greenlet)
            if force and task and time.monotonic() - task.active_at >= self._timeout_s:
                self.stopped += self.count({user.greenlet})
            return stop(user, force)

        return stopped


def _may_be_waiting(greenlet: Any) -> bool:
    """An HTTP user may use another client too, or read a stream that Locust has reported.

    Any other user who sleeps in a task may be polling for a reply.
    """
    # A greenlet that has been killed has no arguments left.
    if not greenlet.args or (user := greenlet.args[0])._state == LOCUST_STATE_WAITING:
        return False
    is_asleep = not greenlet.gr_frame or greenlet.gr_frame.f_code is gevent.sleep.__code__
    return not (isinstance(user, HTTP_USERS) and is_asleep)
