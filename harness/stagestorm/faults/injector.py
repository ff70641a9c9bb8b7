"""The one interface that every family of faults is behind."""

from collections.abc import Sequence
from typing import Any, Protocol

from stagestorm.record.problems import Reason


class FaultError(Exception):
    """A fault could not be injected or lifted."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason = reason


class Injector(Protocol):
    """Each call is bounded in time, and returns once its effect has been confirmed."""

    async def inject(self, fault: Any) -> None:
        """Raises FaultError. A fault that flaps is injected and lifted many times."""

    async def lift(self, fault: Any) -> None:
        """Raises FaultError. It does nothing if the fault is not injected."""

    async def doubts(self, faults: Sequence[Any]) -> Sequence[Reason]:
        """Once the target has stopped: a reason for each of these that tested nothing."""
