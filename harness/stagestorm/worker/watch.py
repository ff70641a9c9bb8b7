"""Watches how the target's code uses its actor: a blocked event loop, and work left running."""

import asyncio
import gc
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Coroutine, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial, wraps
from pathlib import Path
from time import monotonic, thread_time
from types import CoroutineType
from typing import Any

from stagestorm.record.events import LOOP_BLOCKED, WORK_LEFT
from stagestorm.targets.base import CURRENT, HARNESS, OWNER, CallResult, OpenTarget, TargetCall
from stagestorm.targets.observer import Observer
from stagestorm.targets.references import HARNESS_FILES, LIBRARY_FILES

MAX_STEP_S = 0.1
_CPU_READING_MAX_AGE_S = 0.002
"""Reading the CPU clock is too costly for every step, so CPU times are only this exact."""
_SAMPLE_EVERY_S = 0.02
_LATE_S = 3 * _SAMPLE_EVERY_S
_IDLE_SHARE = 0.2
_OURS = (*HARNESS_FILES, str(Path(__file__).resolve().parents[1] / "stages"))
# A late call gets 50 ms to end, spread over several turns of the loop. After a blocked loop or a
# pause, a single timer could fire before the cancelled call had run at all.
_GRACE_TURNS, _TURN_S = 5, 0.01


class LoopWatch:
    """Notices when the target's code blocks the event loop, and names the stage that did.

    A heartbeat cannot tell: many short callbacks, a pause or a busy machine also make it late. So
    each step of each task, from one `await` to the next, is timed. A long step is charged only with
    the CPU time that it used and the time that it was seen in a blocking call.
    """

    def __init__(self, observer: Observer, target: str) -> None:
        self.began_at: float | None = None
        """When the running step began. None between steps."""
        self._factory: object = None
        self._observer = observer
        self._target = target
        self._thread = threading.get_ident()
        self._cpu_s = self._cpu_stale_at = self._collecting_from_s = 0.0
        self._sampler = _StackSampler(lambda: self.began_at)

    @contextmanager
    def timing_tasks(self) -> Iterator[None]:
        """Times the tasks created inside. A task factory that is already set is still used."""
        loop = asyncio.get_running_loop()
        earlier: Any = loop.get_task_factory()

        def make_task(loop: Any, work: Any, **options: Any) -> Any:
            kind = type(work)
            if kind is CoroutineType or (kind is not _TimedCoroutine and asyncio.iscoroutine(work)):
                work = _TimedCoroutine(work, self)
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
        _watch = self
        self._observer.hand_over = hand_over
        # The target may have set a task factory of its own while it was built.
        displaced = asyncio.get_running_loop().get_task_factory() is not self._factory
        gc.callbacks.append(self._exclude_collection)
        try:
            with self._sampler.running(), self.timing_tasks() if displaced else nullcontext():
                yield
        finally:
            gc.callbacks.remove(self._exclude_collection)
            _watch = None

    def begin(self) -> None:
        self.began_at = now = monotonic()
        if now > self._cpu_stale_at:
            self._cpu_s, self._cpu_stale_at = thread_time(), now + _CPU_READING_MAX_AGE_S

    def end(self) -> None:
        began_at, self.began_at = self.began_at, None
        if began_at is not None and monotonic() - began_at > MAX_STEP_S:
            self._charge(began_at)

    def _charge(self, began_at: float) -> None:
        owner, trace, seen = OWNER.get(), CURRENT.get(), self._sampler.latest
        if _watch is not self or owner == HARNESS or (trace and not trace.recorded):
            return
        if seen is None or seen.began_at != began_at:
            seen = _StepSamples(began_at)
        blocking_s = thread_time() - self._cpu_s + seen.blocked_s
        if blocking_s <= MAX_STEP_S:
            return
        # The samples miss the end of a blocking call, by up to the time between two.
        blocking_s = min(
            blocking_s + (_SAMPLE_EVERY_S if seen.blocked_s else 0), monotonic() - began_at
        )
        places = seen.places.copy().most_common(1)
        data = dict(zip(("file", "line"), places[0][0], strict=True)) if places else {}
        request = trace.request if trace else None
        self._observer.lasted(
            LOOP_BLOCKED, owner or self._target, began_at, blocking_s, request, data
        )

    def _exclude_collection(self, phase: str, info: dict[str, int]) -> None:
        """A full garbage collection interrupts whichever code is running, so it is not charged."""
        if info["generation"] == 2 and threading.get_ident() == self._thread:
            if phase == "start":
                self._collecting_from_s = thread_time()
            else:
                self._cpu_s += thread_time() - self._collecting_from_s


_watch: LoopWatch | None = None
"""None while the target is built, when blocking is allowed."""


def hand_over(owner: str) -> None:
    """Marks where `owner`'s code starts in this task. Earlier time goes to the previous owner."""
    if _watch and _watch.began_at and monotonic() - _watch.began_at > _CPU_READING_MAX_AGE_S:
        _watch.end()
        _watch.begin()
    OWNER.set(owner)


class _TimedCoroutine(Coroutine[Any, Any, Any]):
    """Wraps a task's coroutine, and looks like it to code that inspects tasks."""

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

    __next__ = send  # A task looks this method up much faster than `send`.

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


@dataclass
class _StepSamples:
    began_at: float
    """When the step began, which identifies it."""
    blocked_s: float = 0.0
    places: Counter[tuple[str, int]] = field(default_factory=Counter)


class _StackSampler:
    """Samples the event loop's thread from another thread. Create it on the loop's thread.

    A long step that uses no CPU is either in a blocking call, which is its fault, or is waiting for
    a busy machine, a pause or other threads, which is not. Only another thread can tell which.
    """

    def __init__(self, step_began_at: Callable[[], float | None]) -> None:
        self.latest: _StepSamples | None = None
        self._step_began_at = step_began_at
        self._thread = threading.get_ident()
        self._stat = Path(f"/proc/self/task/{threading.get_native_id()}/stat")
        self._clock = time.pthread_getcpuclockid(self._thread) if sys.platform == "linux" else None

    @contextmanager
    def running(self) -> Iterator[None]:
        stop = threading.Event()
        thread = threading.Thread(target=self._run, args=(stop,), name="stagestorm", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def _run(self, stop: threading.Event) -> None:
        before = self._clocks()
        while not stop.wait(_SAMPLE_EVERY_S):
            now = self._clocks()
            wall_s, own_s, all_s = (new - old for new, old in zip(now, before, strict=True))
            before = now
            if (began_at := self._step_began_at()) is None:
                continue
            if self.latest is None or self.latest.began_at != began_at:
                self.latest = _StepSamples(began_at)
            seen, age_s = self.latest, now[0] - began_at
            if age_s < _SAMPLE_EVERY_S / 4:
                continue
            if place := self._place():
                seen.places[place] += 1
            # A thread that waits for the interpreter's lock wakes to ask for it, and so uses CPU.
            never_woke = self._clock is not None and own_s == 0
            others_idle = all_s - own_s < _IDLE_SHARE * wall_s
            if wall_s < _LATE_S and (never_woke or others_idle) and not self._wants_cpu():
                seen.blocked_s += min(wall_s - own_s, age_s)

    def _clocks(self) -> tuple[float, float, float]:
        own_s = 0.0 if self._clock is None else time.clock_gettime(self._clock)
        return time.monotonic(), own_s, time.process_time()

    def _wants_cpu(self) -> bool:
        with suppress(OSError):
            return self._stat.read_bytes().rpartition(b") ")[2].startswith(b"R")
        return False

    def _place(self) -> tuple[str, int] | None:
        """The innermost line of the user's own code, or failing that, of a library."""
        in_library = None
        for frame, line in traceback.walk_stack(sys._current_frames()[self._thread]):
            file = frame.f_code.co_filename
            if file == __file__:
                break
            if not file.startswith((*_OURS, *LIBRARY_FILES)):
                return file, line
            if not file.startswith(_OURS):
                in_library = in_library or (file, line)
        return in_library


class OvertimeWatch(OpenTarget):
    """Wraps a target, and notices a call that runs past its deadline, in its task or a thread."""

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
        over_s, data = monotonic() - deadline_at, {"finished": finished}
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
    """Patches the class, to see `asyncio.to_thread` and the target's own pools as well as ours."""
    submit: Any = ThreadPoolExecutor.submit

    @wraps(submit)
    def watched(*args: Any, **kwargs: Any) -> Future[Any]:
        job: Future[Any] = submit(*args, **kwargs)
        # A long-lived task inherits the call that started it, but goes on to serve other calls.
        if (work := _WORK.get()) and work.request in work.running:
            work.running.add(job)
            job.add_done_callback(partial(work.watch.ended, work))
        return job

    ThreadPoolExecutor.submit = watched  # type: ignore[method-assign]
