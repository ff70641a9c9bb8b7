"""The one interface that every family of faults is behind."""

from collections.abc import Sequence
from typing import Any, Protocol


class FaultError(Exception):
    """A fault could not be injected or lifted. The message is a plain sentence."""


class Injector(Protocol):
    """Each call is bounded in time, and returns once its effect has been confirmed."""

    async def inject(self, fault: Any) -> None:
        """Raises FaultError. A fault that flaps is injected and lifted many times."""

    async def lift(self, fault: Any) -> None:
        """Raises FaultError. It does nothing if the fault is not injected."""

    async def doubts(self, faults: Sequence[Any]) -> list[str]:
        """Once the target has stopped: a sentence for each of these that tested nothing."""
