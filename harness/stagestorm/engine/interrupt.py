"""SIGINT, SIGTERM and SIGHUP, turned into an orderly end."""

import asyncio
import signal
import threading
from collections.abc import Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")


class Interrupted(BaseException):
    """A signal came before any load, so there is nothing to report."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


class Interrupt:
    """Only the first signal counts. Clean-up is bounded, and a second must not cut it short."""

    def __init__(self) -> None:
        self.number: int | None = None
        self.stop = asyncio.Event()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._cancellable: asyncio.Task[object] | None = None

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run `work` on an event loop of its own, with signals caught meanwhile."""

        async def with_loop_noted() -> T:
            self._loop = asyncio.get_running_loop()
            return await work

        # A thread, because the caller's own may be running a loop already, as a notebook's is.
        with self.catching(), ThreadPoolExecutor(1) as thread:
            ended = thread.submit(asyncio.run, with_loop_noted())
            # Python runs a handler only when the main thread wakes, whichever thread was signalled.
            try:
                while not wait([ended], timeout=0.1).done:
                    pass
            except BaseException:
                # From the caller's own handler, such as a test's timeout. The thread is waited for.
                self._on_signal(signal.SIGINT)
                raise
            return ended.result()

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Python delivers signals only to the main thread; elsewhere this does nothing."""
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # As it is under nohup.
            numbers.append(signal.SIGHUP)
        if threading.current_thread() is not threading.main_thread():
            numbers = []
        previous = {n: signal.signal(n, lambda number, _: self._on_signal(number)) for n in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)

    @contextmanager
    def cancelling(self) -> Iterator[None]:
        """Inside this, a signal abandons what the current task awaits, and raises Interrupted."""
        if self.number is not None:
            raise Interrupted(self.number)
        self._cancellable = asyncio.current_task()
        try:
            yield
        except asyncio.CancelledError:
            if self.number is None or self._cancellable is None:
                raise
            self._cancellable.uncancel()
        finally:
            self._cancellable = None
        if self.number is not None:
            raise Interrupted(self.number)

    def _on_signal(self, number: int) -> None:
        if self.number is None:
            self.number = number
            if self._loop is not None and not self._loop.is_closed():
                self._loop.call_soon_threadsafe(self._on_loop)

    def _on_loop(self) -> None:
        self.stop.set()
        if self._cancellable is not None:
            self._cancellable.cancel()
