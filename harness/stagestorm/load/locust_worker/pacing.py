"""The Locust user that sends a plan's own load.

Locust's users each wait for their answer, so a slow target would slow the load. Here a single user
keeps to the schedule, and its task never waits for an answer. It fires no request event, as
nothing reads Locust's own statistics, which round latencies.
"""

import gc
import time

import locust
from gevent import monkey
from locust.env import Environment
from locust.exception import StopUser

from stagestorm.load.locust_worker.control import Coordinator
from stagestorm.load.orders import Share
from stagestorm.load.sender import Sender
from stagestorm.processes.wire import REPORT_EVERY_S, Channel, Done, Progress, Reply, connect
from stagestorm.record.rows import RequestRow

# Requests due within one tick go in one write, so the cost of a request falls as the rate rises.
_TICK_S = 0.001
_MAX_SLEEP_S = 0.02
# gevent's sleep costs as much as the step between two. Nothing else here needs a turn that often.
_sleep = monkey.get_original("time", "sleep")


class PacingUser(locust.User):
    def __init__(self, environment: Environment, sender: Sender, coordinator: Coordinator) -> None:
        super().__init__(environment)
        self._sender = sender
        self._coordinator = coordinator

    @locust.task
    def keep_to_the_schedule(self) -> None:
        """Until it is time for the next word to the coordinator."""
        sender, channel = self._sender, self._coordinator.channel
        ended: list[RequestRow] = []
        now = time.monotonic()
        report_at = now + REPORT_EVERY_S
        while now < report_at and not sender.finished:
            _sleep(min(_MAX_SLEEP_S, max(_TICK_S, sender.next_step_at - time.monotonic())))
            ended += sender.step(now := time.monotonic())
            channel.flush()
        if self._coordinator.says_stop():
            ended += sender.cut_short()
        channel.send(Progress(ended, sender.sent))
        if sender.finished:
            channel.send(Done())
            raise StopUser


def run_share(share: Share, coordinator: Coordinator) -> None:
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
    if (origin_at := coordinator.ready()) is not None:
        sender.origin_at = origin_at
        PacingUser(environment, sender, coordinator).start(runner.user_greenlets)
        runner.user_greenlets.join(raise_error=True)
