"""The coordinator's side of stage faults, which act inside the actors."""

from collections.abc import Sequence

from stagestorm.fleet.fleet import Fleet
from stagestorm.plan.faults.stage import StageFault
from stagestorm.record.fault_problems import NoStageCall
from stagestorm.record.problems import Reason


class StageFaults:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    async def inject(self, fault: StageFault) -> None:
        if fault.share:
            await self._fleet.switch(fault.name, True)

    async def lift(self, fault: StageFault) -> None:
        if fault.share:
            await self._fleet.switch(fault.name, False)

    async def doubts(self, faults: Sequence[StageFault]) -> list[Reason]:
        unmet = (fault for fault in faults if fault.share and not self._fleet.hits[fault.name])
        return [NoStageCall(fault.name, fault.aim, fault.share) for fault in unmet]
