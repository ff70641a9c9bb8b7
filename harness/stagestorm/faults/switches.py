"""The faults that act inside an actor, which its node switches on and off by name."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from stagestorm.errors import KeyPath
from stagestorm.faults.injector import Switchable
from stagestorm.faults.process import PressureFault
from stagestorm.faults.stage.effects import arm_stage_faults
from stagestorm.plan.model import Plan
from stagestorm.targets.parts import Places


class Switchboard:
    """One actor's faults."""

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
        """By fault, the hits since the last call."""
        totals = Counter({name: fault.hits for name, fault in self._faults.items()})
        new, self._reported = totals - self._reported, totals
        return dict(new)


@contextmanager
def arm_faults(plan: Plan, code: Mapping[KeyPath, Any], places: Places) -> Iterator[Switchboard]:
    """Installs the plan's faults in this actor, all switched off. Raises SetupError."""
    pressures = {f.name: f.switchable() for f in plan.faults if isinstance(f, PressureFault)}
    with arm_stage_faults(plan, code, places) as effects:
        yield Switchboard({**effects, **pressures})
