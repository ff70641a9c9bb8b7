"""What each stage fault does to a call, and which calls it meets."""

import asyncio
import hashlib
import inspect
import math
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent import futures
from dataclasses import replace
from typing import Any

from stageflow import StageOutput, StageResult

from stagestorm.plan.faults.stage import (
    BUILT_IN_ERRORS,
    FAIL,
    RETRY,
    StageDelay,
    StageEmpty,
    StageError,
    StageFault,
    StageHang,
)
from stagestorm.targets.faults.emptying import emptied
from stagestorm.targets.owner import HARNESS, OWNER
from stagestorm.targets.references import BadCode, describe
from stagestorm.targets.trace import CURRENT


class Effect:
    """One fault in one actor. It is made and switched on the event loop's thread."""

    def __init__(self, fault: StageFault, seed: int, error: Any = None) -> None:
        """`error` is the code that the fault's key of that name refers to. Raises BadCode."""
        self.fault = fault
        self.hits = 0
        self._seed = seed
        self._error = error
        self._loop_thread = threading.get_ident()
        self._lifted: futures.Future[None] = futures.Future()
        self._lifted.set_result(None)
        self._ends_at = -math.inf
        self._draws: dict[str, int] = {}
        if isinstance(fault, StageError):
            self.failure(fault)

    def start(self) -> None:
        self._lifted = futures.Future()
        # Or one cancelled call would cancel it for all that wait.
        self._lifted.set_running_or_notify_cancel()
        self._ends_at = time.monotonic() + self.fault.duration_s

    def stop(self) -> None:
        self._lifted.set_result(None)

    def meets_call(self, *, blocking: bool) -> bool:
        if self._lifted.done() or OWNER.get() == HARNESS:
            return False
        if blocking and self._patience_s() == 0:
            return False
        return self.fault.share == 1 or self._draw() < self.fault.share

    def _draw(self) -> float:
        """From 0 to 1, by the request and its count of calls: the same whatever the timing."""
        trace, name = CURRENT.get(), self.fault.name
        draws = trace.draws if trace else self._draws
        draws[name] = draws.get(name, 0) + 1
        key = f"{self._seed} {name} {trace and trace.request} {draws[name]}"
        return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=6).digest()) / 2**48

    def _patience_s(self) -> float | None:
        """A call that holds the event loop keeps the order to lift out, so it goes by the clock."""
        on_loop = threading.get_ident() == self._loop_thread
        return max(0.0, self._ends_at - time.monotonic()) if on_loop else None

    async def wait(self) -> None:
        if isinstance(self.fault, StageDelay):
            self.hits += 1
            await asyncio.sleep(self.fault.delay_s)
        elif isinstance(self.fault, StageHang):
            self.hits += 1
            await asyncio.wrap_future(self._lifted)

    def block(self) -> None:
        if isinstance(self.fault, StageDelay):
            self.hits += 1
            time.sleep(self.fault.delay_s)
        elif isinstance(self.fault, StageHang):
            self.hits += 1
            futures.wait([self._lifted], self._patience_s())

    def failure(self, fault: StageError) -> StageOutput | Exception:
        message = fault.message or f"injected by the fault {fault.name}"
        if fault.error in (FAIL, RETRY):
            return StageOutput.fail(message) if fault.error == FAIL else StageOutput.retry(message)
        return _exception(BUILT_IN_ERRORS.get(fault.error, self._error), message)


def _exception(source: Any, message: str) -> Exception:
    is_class = isinstance(source, type) and issubclass(source, Exception)
    if not (is_class or inspect.isfunction(source)) or inspect.iscoroutinefunction(source):
        raise BadCode(
            "it is not an exception class, or a plain function that returns an exception."
        )
    try:
        try:
            made = source(message) if is_class else source()
        except TypeError:
            made = source()
    except Exception as error:
        raise BadCode(
            f"it cannot be made: {describe(error)}. "
            "Name a function with no arguments that returns the exception."
        ) from error
    if not isinstance(made, Exception):
        raise BadCode(f"it returns a {type(made).__name__}, not an exception.")
    return made


async def faulted(effects: Sequence[Effect], call: Callable[[], Awaitable[Any]]) -> Any:
    """Where faults overlap, the waits add up and come first, and an error outranks emptying."""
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
        if isinstance(effect.fault, StageError):
            effect.hits += 1
            if isinstance(failure := effect.failure(effect.fault), Exception):
                raise failure
            return failure
    return None


def _changed(met: Sequence[Effect], value: Any) -> Any:
    emptying = [effect for effect in met if isinstance(effect.fault, StageEmpty)]
    is_output = isinstance(value, StageOutput | StageResult)
    # To make OK of a failure, or of a guard's refusal, would be another fault altogether.
    if not emptying or (is_output and value.status not in ("ok", "completed")):
        return value
    for effect in emptying:
        effect.hits += 1
    return replace(value, data=emptied(value.data)) if is_output else emptied(value)
