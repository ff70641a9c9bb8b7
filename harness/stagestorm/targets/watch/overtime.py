"""Notices a function target's call going on after its deadline, in its task or in a thread."""

import asyncio
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache, partial, wraps
from typing import Any

from stagestorm.record.events import WORK_LEFT
from stagestorm.targets.base import CURRENT, CallResult, OpenTarget, TargetCall
from stagestorm.targets.observer import Observer

# The 50 ms of grace come in several turns of the loop. One timer could fire before a cancelled
# call had had its turn to end, if the loop was held or the actor paused.
_GRACE_TURNS, _TURN_S = 5, 0.01


class OvertimeWatch(OpenTarget):
    """Wraps the target."""

    def __init__(self, target: OpenTarget, name: str, observer: Observer) -> None:
        self._target = target
        self._name = name
        self._observer = observer
        self._late: dict[_Work, float] = {}
        self._lock = threading.RLock()
        observer.at_end.append(self._end_all)
        _watch_thread_pools()

    async def call(self, call: TargetCall) -> CallResult:
        trace, work = CURRENT.get(), _Work(self, call.request)
        assert trace is not None
        if trace.recorded:
            trace.at_deadline = partial(self._follow, work, _GRACE_TURNS)
        _WORK.set(work)
        work.running.add(call.request)
        try:
            return await self._target.call(call)
        finally:
            self.ended(work, call.request)

    def ended(self, work: "_Work", piece: object) -> None:
        with self._lock:
            work.running.discard(piece)
            if not work.running and work in self._late:
                self._record(work, finished=True)

    def _follow(self, work: "_Work", turns_left: int, deadline_at: float) -> None:
        with self._lock:
            if work.running and turns_left:
                again = partial(self._follow, work, turns_left - 1, deadline_at)
                asyncio.get_running_loop().call_later(_TURN_S, again)
            elif work.running:
                self._late[work] = deadline_at

    def _end_all(self) -> None:
        with self._lock:
            for work in list(self._late):
                self._record(work, finished=False)

    def _record(self, work: "_Work", *, finished: bool) -> None:
        deadline_at = self._late.pop(work)
        over_s, data = time.monotonic() - deadline_at, {"finished": finished}
        self._observer.lasted(WORK_LEFT, self._name, deadline_at, over_s, work.request, data)


class _Work:
    """One call, and the jobs that it has given to thread pools."""

    __slots__ = ("request", "running", "watch")

    def __init__(self, watch: OvertimeWatch, request: int) -> None:
        self.watch = watch
        self.request = request
        self.running: set[object] = set()
        """The jobs, and the request's number for as long as the call has not returned."""


_WORK: ContextVar[_Work | None] = ContextVar("stagestorm_work", default=None)


@cache
def _watch_thread_pools() -> None:
    """The class, so as to see `asyncio.to_thread` and the target's own pools as well as ours."""
    submit: Any = ThreadPoolExecutor.submit

    @wraps(submit)
    def watched(*args: Any, **kwargs: Any) -> Future[Any]:
        job: Future[Any] = submit(*args, **kwargs)
        # A worker task that the call once started inherits it, but serves other calls by now.
        if (work := _WORK.get()) and work.request in work.running:
            work.running.add(job)
            job.add_done_callback(partial(work.watch.ended, work))
        return job

    ThreadPoolExecutor.submit = watched  # type: ignore[method-assign]
