"""Notices the target's code holding the event loop, and names the stage that did.

A late heartbeat would not do: a queue of short callbacks, a pause and a busy machine all make one.
So each step of each task, from one `await` to the next, is timed. A long one is charged only with
the CPU time that it used and the time that it was seen in a blocking call.
"""

import asyncio
import gc
import threading
from collections.abc import Coroutine, Generator, Iterator
from contextlib import contextmanager, nullcontext
from time import monotonic, thread_time
from types import CoroutineType
from typing import Any

from stagestorm.record.events import LOOP_BLOCKED
from stagestorm.targets.base import CURRENT, HARNESS, OWNER
from stagestorm.targets.observer import Observer
from stagestorm.targets.watch.sampler import EVERY_S, Sampler, Sightings

MAX_STEP_S = 0.1
_CPU_READING_KEEPS_S = 0.002
"""The CPU clock is a system call, too costly for every step. So a charge is only this exact."""


class LoopWatch:
    def __init__(self, observer: Observer, target: str) -> None:
        self.began_at: float | None = None
        """Of the step that is running."""
        self._recording = False
        """Off while the target is built, when it may take its time."""
        self._factory: object = None
        self._observer = observer
        self._target = target
        self._thread = threading.get_ident()
        self._cpu_s = self._cpu_stale_at = self._collecting_from_s = 0.0
        self._sampler = Sampler(lambda: self.began_at)

    @contextmanager
    def timing_tasks(self) -> Iterator[None]:
        """Those made from now on. A task factory that is already set is still used."""
        loop = asyncio.get_running_loop()
        earlier: Any = loop.get_task_factory()

        def make_task(loop: Any, work: Any, **options: Any) -> Any:
            kind = type(work)
            if kind is CoroutineType or (kind is not _Stepped and asyncio.iscoroutine(work)):
                work = _Stepped(work, self)
            if earlier:
                return earlier(loop, work, **options)
            return asyncio.Task(work, loop=loop, **options)

        self._factory = make_task
        loop.set_task_factory(make_task)
        try:
            yield
        finally:
            loop.set_task_factory(earlier)

    @contextmanager
    def watching(self) -> Iterator[None]:
        global _watch
        _watch, self._recording = self, True
        self._observer.hand_over = hand_over
        # The target may have set a task factory of its own while it was built.
        displaced = asyncio.get_running_loop().get_task_factory() is not self._factory
        gc.callbacks.append(self._excuse_collection)
        try:
            with self._sampler.running(), self.timing_tasks() if displaced else nullcontext():
                yield
        finally:
            gc.callbacks.remove(self._excuse_collection)
            _watch, self._recording = None, False

    def begin(self) -> None:
        self.began_at = now = monotonic()
        if now > self._cpu_stale_at:
            self._cpu_s, self._cpu_stale_at = thread_time(), now + _CPU_READING_KEEPS_S

    def end(self) -> None:
        began_at, self.began_at = self.began_at, None
        if began_at is not None and monotonic() - began_at > MAX_STEP_S:
            self._charge(began_at)

    def _charge(self, began_at: float) -> None:
        owner, trace, seen = OWNER.get(), CURRENT.get(), self._sampler.latest
        if not self._recording or owner == HARNESS or (trace and not trace.recorded):
            return
        if seen is None or seen.began_at != began_at:
            seen = Sightings(began_at)
        held_s = thread_time() - self._cpu_s + seen.blocked_s
        if held_s <= MAX_STEP_S:
            return
        # The samples miss the end of a blocking call, by up to the time between two.
        held_s = min(held_s + (EVERY_S if seen.blocked_s else 0), monotonic() - began_at)
        places = seen.places.copy().most_common(1)
        data = dict(zip(("file", "line"), places[0][0], strict=True)) if places else {}
        request = trace.request if trace else None
        self._observer.lasted(LOOP_BLOCKED, owner or self._target, began_at, held_s, request, data)

    def _excuse_collection(self, phase: str, info: dict[str, int]) -> None:
        """A full collection falls on whichever code is running, and is no more its doing."""
        if info["generation"] == 2 and threading.get_ident() == self._thread:
            if phase == "start":
                self._collecting_from_s = thread_time()
            else:
                self._cpu_s += thread_time() - self._collecting_from_s


_watch: LoopWatch | None = None


def hand_over(owner: str) -> None:
    """From here on, this task runs `owner`'s code. What came before in this step was another's."""
    if _watch and _watch.began_at and monotonic() - _watch.began_at > _CPU_READING_KEEPS_S:
        _watch.end()
        _watch.begin()
    OWNER.set(owner)


class _Stepped(Coroutine[Any, Any, Any]):
    """Stands in for a task's coroutine, and looks like it to code that inspects tasks."""

    __slots__ = ("_watch", "_work")

    def __init__(self, work: Any, watch: LoopWatch) -> None:
        self._work = work
        self._watch = watch

    def send(self, value: Any = None) -> Any:
        watch = self._watch
        watch.begin()
        try:
            return self._work.send(value)
        finally:
            watch.end()

    __next__ = send  # A task finds this one far faster.

    def throw(self, *error: Any) -> Any:
        self._watch.begin()
        try:
            return self._work.throw(*error)
        finally:
            self._watch.end()

    def close(self) -> None:
        self._work.close()

    def __await__(self) -> Generator[Any, Any, Any]:
        return self._work.__await__()  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)
