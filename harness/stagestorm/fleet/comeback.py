"""Tells a process that is still starting again from one that is not going to."""

import time
from collections.abc import Callable
from pathlib import Path

from stagestorm.errors import SetupError

_LEEWAY_S = 10.0
_SLOWER_UNDER_LOAD = 3


class Comeback:
    def __init__(self, name: str, log: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self.usual_s = 0.0
        """How long its first start took."""
        self.failures = 0
        """Since it was last up."""
        self._name = name
        self._log = log
        self._clock = clock
        self._began_at: float | None = None
        self._reason = ""

    def begin(self) -> None:
        self._began_at = self._clock()

    def fail(self, error: SetupError) -> None:
        self.failures += 1
        self._reason = error.problems[0].message.partition("\n")[0].rstrip(".:")

    def succeed(self) -> None:
        self.failures, self._began_at = 0, None

    @property
    def doubts(self) -> list[str]:
        waited_s = 0.0 if self._began_at is None else self._clock() - self._began_at
        if self.failures:
            why = self._reason
        elif waited_s > _LEEWAY_S + _SLOWER_UNDER_LOAD * self.usual_s:
            why = f"it was still starting after {waited_s:.0f}s"
        else:
            return []
        return [f"{self._name} never came back: {why}. See logs/{self._log.name}."]
