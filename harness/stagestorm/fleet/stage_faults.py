"""The coordinator's side of stage faults, which act inside the actors."""

from collections.abc import Sequence

from stagestorm.fleet.fleet import Fleet
from stagestorm.plan.faults.stage import StageFault


class StageFaults:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    async def inject(self, fault: StageFault) -> None:
        if fault.share:
            await self._fleet.switch(fault.name, True)

    async def lift(self, fault: StageFault) -> None:
        if fault.share:
            await self._fleet.switch(fault.name, False)

    async def doubts(self, faults: Sequence[StageFault]) -> list[str]:
        return [_met_nothing(f) for f in faults if f.share and not self._fleet.hits[f.name]]


def _met_nothing(fault: StageFault) -> str:
    hint = "Check that requests reach it while the fault lasts"
    if fault.share < 1:
        hint += f", and often enough for a share of {fault.share * 100:g}%"
    return f"The fault {fault.name} met no call to {fault.aim}, so it tested nothing. {hint}."
