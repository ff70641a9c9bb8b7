"""Runs a user's locustfile, unmodified, and says when it did not run as it was meant to."""

import logging
import time
from collections.abc import Callable
from typing import Any

import gevent
import locust.log
from locust.env import Environment
from locust.runners import STATE_STOPPED

from stagestorm.errors import SetupError
from stagestorm.load.locust_worker.control import Coordinator
from stagestorm.load.locust_worker.loading import load
from stagestorm.load.locust_worker.recorder import Recorder
from stagestorm.load.locust_worker.unseen import Unseen
from stagestorm.load.orders import LAST_WORDS_S, Script
from stagestorm.plan.traffic import DEFAULT_DURATION_S, MAX_SHAPE_S
from stagestorm.processes.wire import REPORT_EVERY_S, Done, Refused
from stagestorm.record import problems

_LOG = "locust-0.log"
_POLL_S = 0.02
_HURRIED_LAST_WORDS_S = 1.5


def run_locustfile(script: Script, coordinator: Coordinator) -> None:
    try:
        environment = load(script)
    except SetupError as error:
        coordinator.channel.send(Refused(list(error.problems)))
        return
    hosts = filter(None, [environment.host, *(user.host for user in environment.user_classes)])
    if (origin_at := coordinator.ready(hosts)) is not None:
        _Swarm(script, environment, coordinator, origin_at).run()


class _Swarm:
    def __init__(
        self, script: Script, environment: Environment, coordinator: Coordinator, origin_at: float
    ) -> None:
        assert environment.runner
        self._script = script
        self._environment = environment
        self._runner = environment.runner
        self._coordinator = coordinator
        self._origin_at = origin_at
        self._recorder = Recorder(environment, script, origin_at)
        self._unseen = Unseen(lambda: self._recorder.calling, script.timeout_s)
        self._problems: list[problems.Reason] = []
        self._told_to_stop = self._shape_is_over = False

    def run(self) -> None:
        gevent.sleep(self._origin_at - time.monotonic())
        duration_s = self._drive()
        self._let_requests_end()
        self._quit()
        self._recorder.close()  # Again, for what the users' `on_stop` found.
        for name, count in self._recorder.left_out.items():
            logging.info("Left out as a custom metric, not a request: %r, %d events", name, count)
        self._coordinator.channel.send(self._recorder.progress())
        self._coordinator.channel.send(
            Done(duration_s, self._problems, list(self._recorder.left_out))
        )

    def _drive(self) -> float:
        """Returns how long the load lasted."""
        runner, shape, options = (
            self._runner,
            self._environment.shape_class,
            self._environment.parsed_options,
        )
        assert options
        planned_s = self._script.file.duration_s or (MAX_SHAPE_S if shape else DEFAULT_DURATION_S)
        if shape:
            shape.tick = self._held_at_its_end(shape.tick)  # type: ignore[method-assign]
            runner.start_shape()
        else:
            runner.start(options.num_users, options.spawn_rate)

        def halted() -> bool:
            return runner.state == STATE_STOPPED or bool(shape and not runner.shape_greenlet)

        self._wait(lambda: self._shape_is_over or halted(), self._origin_at + planned_s)
        duration_s = self._recorder.end_the_load(min(planned_s, time.monotonic() - self._origin_at))
        if halted() and duration_s < planned_s:
            self._problems.append(problems.LocustfileEndedRun(duration_s))
        return duration_s

    def _held_at_its_end(self, tick: Callable[[], Any]) -> Callable[[], Any]:
        """At a shape's end Locust kills its users, and with them all that is in flight."""

        def held() -> Any:
            if (wanted := tick()) is None:
                self._shape_is_over = True
                gevent.sleep(MAX_SHAPE_S)
            return wanted

        return held

    def _let_requests_end(self) -> None:
        """Else a target that never answers would seem to have had no slow request."""
        runner, timeout_s = self._runner, self._script.timeout_s

        def unseen() -> int:
            return self._unseen.among(set(runner.user_greenlets))

        self._environment.stop_timeout = timeout_s + LAST_WORDS_S
        self._stopping = gevent.spawn(runner.quit)
        until_at = time.monotonic() + timeout_s
        self._wait(lambda: not (self._recorder.awaits_a_reply or unseen()), until_at)
        if (stuck := unseen()) and not self._told_to_stop:
            self._problems.append(problems.UsersStuck(stuck))
        if stopped := self._unseen.stopped:
            self._problems.append(problems.UsersStopped(stopped))
        self._recorder.close()

    def _quit(self) -> None:
        environment = self._environment

        def last_words() -> None:
            self._runner.user_greenlets.kill()
            self._stopping.join()
            environment.events.quitting.fire(environment=environment, reverse=True)
            environment.events.quit.fire(exit_code=environment.process_exit_code or 0)

        patience_s = _HURRIED_LAST_WORDS_S if self._told_to_stop else LAST_WORDS_S
        (quitting := gevent.spawn(last_words)).join(patience_s)
        never_started, died = self._recorder.tasks.never_started, self._recorder.tasks.died
        code = environment.process_exit_code
        found = {
            problems.LocustfileSlowToQuit(patience_s, log=_LOG): not quitting.ready(),
            problems.LocustfileExitCode(int(code or 0), log=_LOG): code,
            problems.UsersDied(never_started, in_on_start=True, log=_LOG): never_started,
            problems.UsersDied(died, log=_LOG): died,
            problems.LocustfileRaised(log=_LOG): quitting.exception
            or self._recorder.raised_outside_a_task
            or locust.log.unhandled_greenlet_exception,
        }
        self._problems += (problem for problem, happened in found.items() if happened)

    def _wait(self, done: Callable[[], bool], until_at: float) -> None:
        """Reports meanwhile. It returns at once if the coordinator has said to stop."""
        report_at = 0.0
        while not (self._told_to_stop or done()) and (now := time.monotonic()) < until_at:
            if now >= report_at:
                report_at = now + REPORT_EVERY_S
                self._coordinator.channel.send(self._recorder.progress())
                self._told_to_stop = self._coordinator.says_stop()
            gevent.sleep(min(_POLL_S, until_at - now))
