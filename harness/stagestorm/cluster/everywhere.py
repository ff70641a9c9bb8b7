"""Injects each fault on all the nodes at once, and among the coordinator's services."""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import Any

from stagestorm.cluster.messages import Doubt
from stagestorm.cluster.node import NodeLost, RemoteNode
from stagestorm.errors import SetupError
from stagestorm.faults.injector import FaultError, Injector, combine_effects
from stagestorm.plan.fault import Fault
from stagestorm.record.manifest import AnyReason
from stagestorm.record.problems import Opaque, Reason


class Everywhere:
    def __init__(self, here: Injector | None, nodes: Sequence[RemoteNode]) -> None:
        self._here = [here] if here else []
        self._nodes = nodes

    async def inject(self, fault: Fault) -> None:
        there = (node.change(fault.name, True) for node in self._nodes)
        await _together(*there, *(injector.inject(fault) for injector in self._here))

    async def lift(self, fault: Fault) -> None:
        there = (node.change(fault.name, False) for node in self._nodes)
        await _together(*there, *(injector.lift(fault) for injector in self._here))

    async def check_effect(self, faults: Sequence[Fault]) -> list[Reason]:
        """A fault has tested something if it did so anywhere."""
        doubts = []
        for fault in faults:
            there = (node.ask(Doubt(fault.name), list[AnyReason]) for node in self._nodes)
            found = await _together(
                *there, *(injector.check_effect([fault]) for injector in self._here)
            )
            doubts += combine_effects(found)
        return list(dict.fromkeys([*doubts, *(node.lost for node in self._nodes if node.lost)]))


async def _together(*steps: Awaitable[Any]) -> list[Any]:
    """A lost node is passed over: that is reported when the run ends."""
    results = await asyncio.gather(*steps, return_exceptions=True)
    for result in results:
        if isinstance(result, SetupError):
            raise FaultError(Opaque(str(result)))
        if isinstance(result, BaseException) and not isinstance(result, NodeLost):
            raise result
    return [result for result in results if not isinstance(result, NodeLost)]
