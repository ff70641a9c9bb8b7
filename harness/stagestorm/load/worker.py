"""The Locust worker process. It sends a share of the plan's load, or runs a locustfile.

The plan's load does not rely on monkey-patching, so a process may import this module with
LOCUST_SKIP_MONKEY_PATCH=1 and call `main` in a fork. A locustfile does rely on it.
"""

import gc
import os
import sys
import time

import gevent
import locust
import msgspec
from gevent import monkey
from locust.env import Environment
from locust.exception import StopUser

from stagestorm.load.control import CoordinatorLink, LoadShare, LocustfileJob
from stagestorm.load.sender import Sender
from stagestorm.processes.wire import (
    REPORT_EVERY_S,
    Channel,
    Done,
    Hello,
    LoadProgress,
    Reply,
    Setup,
    connect,
)
from stagestorm.record.rows import RequestRow

# Requests due within one tick go in one write, so the cost of a request falls as the rate rises.
_TICK_S = 0.001
_MAX_SLEEP_S = 0.02
# gevent's sleep costs as much as a step of the sender, and no other greenlet must run that often.
_sleep = monkey.get_original("time", "sleep")


def main(control_address: str) -> None:
    gevent.reinit()  # After an unpatched fork, the event loop is still shared with the parent.
    coordinator = CoordinatorLink(control_address)
    coordinator.channel.send(Hello(os.getpid()))
    if isinstance(setup := coordinator.channel.wait(), Setup):
        job = msgspec.json.decode(setup.json, type=LoadShare | LocustfileJob)
        if isinstance(job, LoadShare):
            _send_share(job, coordinator)
        else:
            # Imported here because most runs have no locustfile.
            from stagestorm.load.locustfile.runner import run_locustfile

            run_locustfile(job, coordinator)
    coordinator.flush()


def _send_share(share: LoadShare, coordinator: CoordinatorLink) -> None:
    def reconnect(actor: int) -> Channel[Reply] | None:
        try:
            return Channel(connect(share.actors[actor]), Reply)
        except OSError:
            return None

    actors: list[Channel[Reply]] = [Channel(connect(address), Reply) for address in share.actors]
    sender = Sender(share, actors, reconnect)
    environment = Environment(catch_exceptions=False)
    runner = environment.create_local_runner()
    gc.freeze()
    if (origin_at := coordinator.wait_for_start()) is not None:
        sender.origin_at = origin_at
        PacingUser(environment, sender, coordinator).start(runner.user_greenlets)
        runner.user_greenlets.join(raise_error=True)


class PacingUser(locust.User):
    """A single Locust user that follows the schedule and never waits for an answer.

    Ordinary users wait for each answer, so a slow target would slow the load. This one fires no
    request events, because nothing reads Locust's own statistics, which round latencies.
    """

    def __init__(
        self, environment: Environment, sender: Sender, coordinator: CoordinatorLink
    ) -> None:
        super().__init__(environment)
        self._sender = sender
        self._coordinator = coordinator

    @locust.task
    def send_and_report(self) -> None:
        """Sends for one reporting interval, then reports the requests that ended in it."""
        sender, channel = self._sender, self._coordinator.channel
        ended: list[RequestRow] = []
        now = time.monotonic()
        report_at = now + REPORT_EVERY_S
        while now < report_at and not sender.finished:
            _sleep(min(_MAX_SLEEP_S, max(_TICK_S, sender.next_step_at - time.monotonic())))
            ended += sender.step(now := time.monotonic())
            channel.flush()
        if self._coordinator.stop_requested():
            ended += sender.cut_short()
        channel.send(LoadProgress(ended, sender.sent))
        if sender.finished:
            channel.send(Done())
            raise StopUser


if __name__ == "__main__":
    main(sys.argv[1])
