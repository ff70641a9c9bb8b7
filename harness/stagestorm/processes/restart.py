"""Tracks the restart of a process, and reports one that fails or takes too long."""

import time
from collections.abc import Callable
from pathlib import Path

from stagestorm.errors import SetupError
from stagestorm.record.problems import Reason, RestartFailed, RestartHung

_LEEWAY_S = 10.0
_SLOWER_UNDER_LOAD = 3


class RestartTracker:
    def __init__(self, name: str, log: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self.usual_s = 0.0
        """How long its first start took."""
        self.failures = 0
        """Since it was last up."""
        self._name = name
        self._log = log
        self._clock = clock
        self._began_at: float | None = None
        self._error = ""

    def begin(self) -> None:
        self._began_at = self._clock()

    def fail(self, error: SetupError) -> None:
        self.failures += 1
        self._error = error.problems[0].message.partition("\n")[0].rstrip(".:")

    def succeed(self) -> None:
        self.failures, self._began_at = 0, None

    @property
    def problems(self) -> list[Reason]:
        waited_s = 0.0 if self._began_at is None else self._clock() - self._began_at
        if self.failures:
            return [RestartFailed(self._name, self._error, log=self._log.name)]
        if waited_s > _LEEWAY_S + _SLOWER_UNDER_LOAD * self.usual_s:
            return [RestartHung(self._name, waited_s, log=self._log.name)]
        return []
