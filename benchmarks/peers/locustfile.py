"""A stock FastHttpUser. It prints its counts when it has warmed up, and again at the end."""

import itertools
import json
import os
from typing import Any

import gevent
from locust import FastHttpUser, constant, constant_throughput, events, task

_HOSTS = itertools.cycle(os.environ["BENCH_URLS"].split())
_PER_USER_PER_S = float(os.environ["BENCH_PER_USER_PER_S"])
_WARMUP_S = 1.5


class Asker(FastHttpUser):
    wait_time = constant_throughput(_PER_USER_PER_S) if _PER_USER_PER_S else constant(0)
    host = next(_HOSTS)

    def __init__(self, environment: Any) -> None:
        self.host = next(_HOSTS)
        super().__init__(environment)

    @task
    def ask(self) -> None:
        self.client.post("/", json={"question": "ping"})


def _count(environment: Any) -> None:
    for wait_s in (_WARMUP_S, float(os.environ["BENCH_SECONDS"])):
        gevent.sleep(wait_s)
        total = environment.stats.total
        print(json.dumps({"done": total.num_requests, "failed": total.num_failures}), flush=True)


events.test_start.add_listener(lambda environment: gevent.spawn(_count, environment))
