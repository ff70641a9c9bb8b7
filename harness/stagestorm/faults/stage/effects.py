"""Applies stage faults to calls, inside an actor. All are installed before the load, and off."""

import asyncio
import hashlib
import math
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from types import FunctionType
from typing import Any

from stageflow import StageOutput, StageResult

from stagestorm.errors import KeyPath, Problem, SetupError
from stagestorm.faults.injector import FaultBugs
from stagestorm.faults.stage import StageFault
from stagestorm.faults.stage.calls import intercepted
from stagestorm.plan.model import Plan
from stagestorm.targets.base import CURRENT, HARNESS, OWNER
from stagestorm.targets.parts import Places
from stagestorm.targets.references import BadCode

_SUCCEEDED = ("ok", "completed")


class Effect:
    """One fault in one actor. It is made and switched on the event loop's thread."""

    def __init__(
        self, fault: StageFault, seed: int, code: Mapping[str, Any], bugs: FaultBugs
    ) -> None:
        self.fault = fault
        self.code = code
        self.hits = 0
        self._seed = seed
        self._bugs = bugs
        self._loop_thread = threading.get_ident()
        self._lifted: futures.Future[None] = futures.Future()
        self._lifted.set_result(None)
        self._ends_at = -math.inf
        self._draws: dict[str, int] = {}

    def start(self) -> None:
        self._lifted = futures.Future()
        # Otherwise one cancelled call would cancel it for all that wait.
        self._lifted.set_running_or_notify_cancel()
        self._ends_at = time.monotonic() + self.fault.duration_s

    def stop(self) -> None:
        self._lifted.set_result(None)

    def meets_call(self, *, blocking: bool) -> bool:
        if self._lifted.done() or OWNER.get() == HARNESS:
            return False
        if blocking and self._max_block_s() == 0:
            return False
        return self.fault.share == 1 or self._draw() < self.fault.share

    def _draw(self) -> float:
        """A number from 0 to 1. It depends on the request and the call's number, not on timing."""
        trace, name = CURRENT.get(), self.fault.name
        draws = trace.draws if trace else self._draws
        draws[name] = draws.get(name, 0) + 1
        key = f"{self._seed} {name} {trace and trace.request} {draws[name]}"
        return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=6).digest()) / 2**48

    def _max_block_s(self) -> float | None:
        """A call that blocks the event loop also blocks `stop`, so it ends at the planned time."""
        on_loop = threading.get_ident() == self._loop_thread
        return max(0.0, self._ends_at - time.monotonic()) if on_loop else None

    async def wait(self) -> None:
        if (hold_s := self._hold_s()) == math.inf:
            await asyncio.wrap_future(self._lifted)
        elif hold_s:
            await asyncio.sleep(hold_s)

    def block(self) -> None:
        if (hold_s := self._hold_s()) == math.inf:
            futures.wait([self._lifted], self._max_block_s())
        elif hold_s:
            time.sleep(hold_s)

    def _hold_s(self) -> float:
        try:
            if (hold_s := self.fault.hold_s() or 0) > 0:
                self.hits += 1
                return hold_s
        except Exception as error:
            self._note_bug(error)
        return 0.0

    def failure(self) -> Exception | StageOutput | None:
        try:
            if (failure := self.fault.failure(self.code)) is not None:
                if not isinstance(failure, Exception | StageOutput):
                    raise TypeError(f"failure() must return an exception, not {failure!r}")
                self.hits += 1
                return failure
        except Exception as error:
            self._note_bug(error)
        return None

    def changed(self, value: Any) -> Any:
        try:
            if change := self.fault.changer():
                is_output = isinstance(value, StageOutput | StageResult)
                # Turning a failure or a guard's refusal into a success would be a different fault.
                if not is_output or value.status in _SUCCEEDED:
                    self.hits += 1
                    return replace(value, data=change(value.data)) if is_output else change(value)
        except Exception as error:
            self._note_bug(error)
        return value

    def _note_bug(self, error: Exception) -> None:
        """It counts as a hit, or the run would also say that the fault met no call."""
        self.hits += 1
        self._bugs.note(self.fault.name, error)


@contextmanager
def arm_stage_faults(
    plan: Plan, code: Mapping[KeyPath, Any], places: Places, bugs: FaultBugs
) -> Iterator[dict[str, Effect]]:
    """Yields the effects by name. Raises SetupError."""
    effects, problems = [], []
    for index, fault in enumerate(plan.faults):
        if isinstance(fault, StageFault):
            own = {key: code["faults", index, key] for key in fault.references}
            # A share of 0% is checked like any other, but nothing is installed for it.
            found = _problems(fault, own, places)
            problems += [replace(each, key=("faults", index, *each.key)) for each in found]
            if not fault.inert:
                effects.append(Effect(fault, plan.seed, own, bugs))
    if problems:
        raise SetupError(*problems)
    at_places: dict[Any, list[Effect]] = {}
    in_functions: dict[FunctionType, list[Effect]] = {}
    for effect in effects:
        if effect.fault.stage is not None:
            at_places.setdefault(places.at(effect.fault.stage), []).append(effect)
        else:
            in_functions.setdefault(effect.code["call"].function, []).append(effect)
    for place, there in at_places.items():
        place.faults = partial(faulted, there)
    with ExitStack() as stack:
        stack.enter_context(places.installed())
        for function, there in in_functions.items():
            hooks = (partial(_in_function, run, there) for run in (faulted, faulted_blocking))
            stack.enter_context(intercepted(function, *hooks))
        yield {effect.fault.name: effect for effect in effects}


def _problems(fault: StageFault, code: Mapping[str, Any], places: Places) -> Iterator[Problem]:
    yield from fault.check_code(code)
    if fault.stage is not None:
        try:
            places.check(fault.stage)
        except BadCode as error:
            yield Problem(str(error), ("stage",))


def _in_function(
    run: Callable[..., Any], effects: Sequence[Effect], first: Any, call: Callable[[], Any]
) -> Any:
    return run([effect for effect in effects if effect.code["call"].applies_to(first)], call)


async def faulted(effects: Sequence[Effect], call: Callable[[], Awaitable[Any]]) -> Any:
    """If faults overlap, all their waits come first. Then a failure wins over a changed result."""
    met = [effect for effect in effects if effect.meets_call(blocking=False)]
    for effect in met:
        await effect.wait()
    return _failed(met) or _changed(met, await call())


def faulted_blocking(effects: Sequence[Effect], call: Callable[[], Any]) -> Any:
    met = [effect for effect in effects if effect.meets_call(blocking=True)]
    for effect in met:
        effect.block()
    return _failed(met) or _changed(met, call())


def _failed(met: Sequence[Effect]) -> StageOutput | None:
    for effect in met:
        if isinstance(failure := effect.failure(), Exception):
            raise failure
        if failure is not None:
            return failure
    return None


def _changed(met: Sequence[Effect], value: Any) -> Any:
    for effect in met:
        value = effect.changed(value)
    return value
