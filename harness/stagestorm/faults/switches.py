"""Faults that act inside an actor, which the coordinator turns on and off by name."""

from collections import Counter
from collections.abc import Mapping
from typing import Protocol


class Switchable(Protocol):
    hits: int
    """How many calls it has met so far."""

    def start(self) -> None: ...

    def stop(self) -> None: ...


class Switchboard:
    """One actor's faults. Each is started only while off, and stopped only while on."""

    def __init__(self, faults: Mapping[str, Switchable]) -> None:
        self._faults = faults
        self._active: set[str] = set()
        self._reported: Counter[str] = Counter()

    def switch(self, name: str, on: bool) -> None:
        if name not in self._faults or on == (name in self._active):
            return
        self._active ^= {name}
        if on:
            self._faults[name].start()
        else:
            self._faults[name].stop()

    def all_off(self) -> None:
        for name in list(self._active):
            self.switch(name, on=False)

    def new_hits(self) -> dict[str, int]:
        """Since it was last asked."""
        totals = Counter({name: fault.hits for name, fault in self._faults.items()})
        new, self._reported = totals - self._reported, totals
        return dict(new)
