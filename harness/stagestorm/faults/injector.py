"""The interfaces between faults and the engine: what injects a fault, and what it acts on."""

from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from typing import Any, Protocol, runtime_checkable

from stagestorm.record.fault_problems import CallsUnseen, DependencyUnused
from stagestorm.record.problems import Opaque, Reason
from stagestorm.targets.references import describe


class FaultError(Exception):
    """A fault could not be injected, lifted or checked."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason = reason


class FaultBugs:
    """The first exception that each fault's own code raised on a call.

    That call goes on without the fault, since the target would be blamed for its failure.
    """

    def __init__(self) -> None:
        self._first: dict[str, Reason] = {}

    @property
    def problems(self) -> list[Reason]:
        return list(self._first.values())

    def note(self, fault: str, error: Exception) -> None:
        if fault not in self._first:
            text = f"The fault {fault} has a bug, so calls went on without it: {describe(error)}."
            self._first[fault] = Opaque(text)


class Injector(Protocol):
    """Each method ends in bounded time, and raises FaultError if it cannot confirm its work."""

    async def inject(self, fault: Any) -> None:
        """A fault that repeats is injected and lifted many times."""

    async def lift(self, fault: Any) -> None:
        """Does nothing if the fault is not injected."""

    async def check_effect(self, fault: Any) -> list[Reason]:
        """Once the target has stopped: the reasons to think that the fault tested nothing."""


@runtime_checkable
class Switchable(Protocol):
    """A fault's part inside an actor. It is started only while off, and stopped only while on."""

    hits: int
    """How often it has had an effect so far."""

    def start(self) -> None: ...

    def stop(self) -> None: ...


class Slot(Protocol):
    """Runs one actor, and restarts it if it dies. Each method takes a fault's name."""

    index: int
    met: set[str]
    """The faults that found a live actor here."""

    def kill(self, fault: str) -> None: ...

    def pause(self, fault: str) -> None: ...

    def release(self, fault: str) -> None:
        """Ends a kill or a pause."""


class Actors(Protocol):
    """The actors of one node."""

    @property
    def slots(self) -> Sequence[Slot]: ...

    @property
    def hits(self) -> Mapping[str, int]:
        """By fault, the sum of its `Switchable.hits` in all these actors."""

    @property
    def fault_problems(self) -> Collection[Reason]:
        """What their `FaultBugs` have found."""

    async def switch(self, fault: str, on: bool, slots: Sequence[Any]) -> None:
        """Switches a fault in these slots' actors, and in any that replaces one of them."""


def combine_effects(answers: Sequence[Sequence[Reason]]) -> list[Reason]:
    """Combines each node's `check_effect` of one fault. It is tested if any node tested it."""
    return [max(chain(*answers), key=_nearness_to_a_call)] if answers and all(answers) else []


def _nearness_to_a_call(reason: Reason) -> int:
    """A node that may have had a call outranks one that had none, or no traffic at all."""
    return 2 if isinstance(reason, CallsUnseen) else int(not isinstance(reason, DependencyUnused))
