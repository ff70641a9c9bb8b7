"""Ray and Locust, kept running between runs, so that each starts in a fraction of a second.

Each run still gets processes of its own, forked from those kept here. Calling the target's factory
again in an old process would not do: module-level breakers, caches and stray threads would carry
one run's damage into the next.
"""

import os
import re
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Self

from stagestorm.fleet.hosts import ray_command
from stagestorm.judge.grammar import parse_clause
from stagestorm.plan.model import Plan
from stagestorm.processes.fork_server import Nursery
from stagestorm.processes.supervisor import Supervisor, python_module

_START_TIMEOUT_S = 180.0
# A fork is given the whole environment, but these have been read by then: by Python, by the
# C library, or by a library that was imported ahead of it.
_READ_AT_START = re.compile(
    r"(PYTHON|LD_|LC_|MALLOC_|GLIBC_|SSL_|OPENSSL_|AIOHTTP_|OMP_|OPENBLAS_|MKL_).*|TZ|LANG"
)


@dataclass(frozen=True)
class Nurseries:
    workers: Nursery
    actors: Sequence[Nursery]
    """One each: forks of one process would share a hash seed, as no two real replicas do."""


class Warm:
    """Starts nothing until it is first asked. Its runs come one at a time, on any event loop."""

    def __init__(self) -> None:
        self._held = ExitStack()
        self._kept: Nurseries | None = None
        self._started_with: dict[str, str] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._let_go()

    async def nurseries_for(self, plan: Plan) -> Nurseries | None:
        """None for a plan that must start cold. Raises SetupError."""
        if not can_be_forked(plan):
            return None
        settings = {name: os.environ[name] for name in filter(_READ_AT_START.fullmatch, os.environ)}
        kept = self._kept if settings == self._started_with else None
        if kept and len(kept.actors) >= plan.target.actors and await _all_open(kept):
            return kept
        self._let_go()
        self._kept, self._started_with = await self._start(plan.target.actors), settings
        return self._kept

    async def _start(self, actors: int) -> Nurseries:
        supervisor = self._held.enter_context(Supervisor())
        workers, *seats = (
            self._held.enter_context(closing(Nursery(supervisor.scratch / f"{n}.nursery")))
            for n in ("locust", *range(actors))
        )
        command = ray_command(supervisor, [seat.address for seat in seats])
        ray = supervisor.keep("ray", command)
        command = python_module("stagestorm.load.worker", "--nursery", str(workers.address))
        await supervisor.keep("locust", command).until_ready(workers.is_open, _START_TIMEOUT_S)
        for seat in seats:
            await ray.until_ready(seat.is_open, _START_TIMEOUT_S)
        return Nurseries(workers, seats)

    def _let_go(self) -> None:
        self._kept = None
        self._held.close()


def can_be_forked(plan: Plan) -> bool:
    """A fork weighs less than a new process, so it could pass a bound that the real one breaks.

    On macOS, system libraries do not survive a fork. A locustfile's run has no actors.
    """
    bounds = map(parse_clause, (*plan.expect, *plan.steady, *plan.abort))
    weighs = plan.target.memory_limit or any("memory" in bound.metric for bound in bounds)
    return sys.platform == "linux" and not (weighs or plan.load.locustfile)


async def _all_open(nurseries: Nurseries) -> bool:
    return all([await nursery.is_open() for nursery in (nurseries.workers, *nurseries.actors)])
