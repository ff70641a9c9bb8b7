"""Looks at the event loop's thread from another, to learn where a long step is and what it does.

A step that is long but uses no CPU is either in a blocking call, which is its own doing, or kept
waiting by a busy machine, a pause or other threads, which is not. Only an onlooker can tell.
"""

import sys
import sysconfig
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

EVERY_S = 0.02
_LATE_S = 3 * EVERY_S
_IDLE_SHARE = 0.2
_PACKAGE = Path(__file__).resolve().parents[2]
_OURS = ("<", *(str(_PACKAGE / name) for name in ("targets", "fleet", "stages")))
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


@dataclass
class Sightings:
    began_at: float
    """Of the step that was seen, which tells it from every other."""
    blocked_s: float = 0.0
    places: Counter[tuple[str, int]] = field(default_factory=Counter)


class Sampler:
    """Make it on the loop's thread. `step_began_at` gives None between steps."""

    def __init__(self, step_began_at: Callable[[], float | None]) -> None:
        self.latest: Sightings | None = None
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
        while not stop.wait(EVERY_S):
            now = self._clocks()
            wall_s, own_s, all_s = (new - old for new, old in zip(now, before, strict=True))
            before = now
            if (began_at := self._step_began_at()) is None:
                continue
            if self.latest is None or self.latest.began_at != began_at:
                self.latest = Sightings(began_at)
            seen, age_s = self.latest, now[0] - began_at
            if age_s < EVERY_S / 4:
                continue
            if place := self._place():
                seen.places[place] += 1
            # A thread that waits for the interpreter's lock wakes to ask for it, and so uses CPU.
            never_woke = self._clock is not None and own_s == 0
            no_rivals = all_s - own_s < _IDLE_SHARE * wall_s
            if wall_s < _LATE_S and (never_woke or no_rivals) and not self._wants_cpu():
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
            if file.startswith(str(_PACKAGE / "targets" / "watch")):
                break
            if not file.startswith((*_OURS, *_LIBRARIES)):
                return file, line
            if not file.startswith(_OURS):
                in_library = in_library or (file, line)
        return in_library
