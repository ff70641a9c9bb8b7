"""The faults that act inside an actor, which its node switches on and off by name."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from stagestorm.errors import KeyPath, Problem, SetupError
from stagestorm.faults.injector import FaultBugs, Switchable
from stagestorm.faults.process import PressureFault
from stagestorm.faults.stage.effects import arm_stage_faults
from stagestorm.plan.model import Plan
from stagestorm.targets.parts import Places
from stagestorm.targets.references import describe


class Switchboard:
    """One actor's faults."""

    def __init__(self, faults: Mapping[str, Switchable], bugs: FaultBugs) -> None:
        self.bugs = bugs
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
    pressures = {
        fault.name: _switchable(fault, ("faults", index))
        for index, fault in enumerate(plan.faults)
        if isinstance(fault, PressureFault)
    }
    with arm_stage_faults(plan, code, places, bugs := FaultBugs()) as effects:
        yield Switchboard({**effects, **pressures}, bugs)


def _switchable(fault: PressureFault, key: KeyPath) -> Switchable:
    try:
        if not isinstance(switchable := fault.switchable(), Switchable):
            raise TypeError("it must return an object with start(), stop() and hits")
    except Exception as error:
        raise SetupError(Problem(f"its switchable() failed: {describe(error)}.", key)) from None
    return switchable
