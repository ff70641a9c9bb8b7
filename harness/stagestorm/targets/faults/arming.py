"""A plan's stage faults in one actor: all in place before the load, and off until switched on."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any

from stagestorm.errors import KeyPath, Problem, SetupError
from stagestorm.plan.faults.stage import StageFault
from stagestorm.plan.model import Plan
from stagestorm.targets.faults.callee import Callee
from stagestorm.targets.faults.calls import faults_in
from stagestorm.targets.faults.effects import Effect
from stagestorm.targets.faults.parts import Places
from stagestorm.targets.references import BadCode


@contextmanager
def arm_stage_faults(
    plan: Plan, code: Mapping[KeyPath, Any], places: Places
) -> Iterator[dict[str, Effect]]:
    """Raises SetupError."""
    effects: dict[str, Effect] = {}
    aimed: dict[FunctionType, list[tuple[Callee, Effect]]] = {}
    problems = []
    for index, fault in enumerate(plan.faults):
        if not isinstance(fault, StageFault):
            continue
        key = "error"
        try:
            effect = Effect(fault, plan.seed, code.get(("faults", index, key)))
            if fault.stage is not None:
                key = "stage"
                places.aim(fault.stage, effect)
        except BadCode as error:
            problems.append(Problem(str(error), ("faults", index, key)))
            continue
        if fault.share:
            effects[fault.name] = effect
            if callee := code.get(("faults", index, "call")):
                aimed.setdefault(callee.function, []).append((callee, effect))
    if problems:
        raise SetupError(*problems)
    with ExitStack() as stack:
        stack.enter_context(places.installed())
        for function, at_it in aimed.items():
            stack.enter_context(faults_in(function, at_it))
        yield effects
