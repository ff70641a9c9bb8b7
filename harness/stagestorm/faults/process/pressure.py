"""Memory and CPU pressure inside an actor. `hits` counts the intervals in which it took hold."""

import asyncio
import ctypes
import mmap
import os
import threading
import time

_CHUNK_BYTES = 2**20
_CYCLE_S = 0.01
_MAX_BURN_S = 0.04


class Ballast:
    """A thread fills the memory without holding the GIL, so that the target is not slowed."""

    def __init__(self, size_bytes: int) -> None:
        self.hits = 0
        self._size_bytes = size_bytes
        self._released = threading.Event()

    def start(self) -> None:
        self.stop()
        self._released = threading.Event()
        threading.Thread(target=self._hold, args=[self._released], daemon=True).start()

    def stop(self) -> None:
        self._released.set()

    def _hold(self, released: threading.Event) -> None:
        # A page is resident only once it is written, and macOS would compress a page of zeros.
        noise = os.urandom(_CHUNK_BYTES)
        with mmap.mmap(-1, self._size_bytes, mmap.MAP_PRIVATE) as memory:
            address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
            for offset in range(0, self._size_bytes, _CHUNK_BYTES):
                if released.is_set():
                    return
                ctypes.memmove(address + offset, noise, min(len(noise), len(memory) - offset))
            self.hits += 1
            released.wait()


class Burner:
    """Spins on the event loop itself, in short turns.

    Spinning in other processes would do nothing on a machine with cores to spare, and on a small
    one would starve the load generator as much as the target.
    """

    def __init__(self, share: float, longest_s: float) -> None:
        self.hits = 0
        self._share = share
        self._longest_s = longest_s
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        self.stop()
        self.hits += 1
        self._rest(time.monotonic() + self._longest_s)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _rest(self, last_at: float) -> None:
        rest_s = max(0.001, _CYCLE_S * (1 - self._share))
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(rest_s, self._burn, time.monotonic(), last_at)

    def _burn(self, rested_from: float, last_at: float) -> None:
        if (now := time.monotonic()) < last_at:
            # A busy loop comes back late, so the turn is in proportion to the rest that it had.
            owed_s = (now - rested_from) * self._share / (1 - self._share)
            until_at = now + min(owed_s, _MAX_BURN_S)
            while time.monotonic() < until_at:
                pass
            self._rest(last_at)
