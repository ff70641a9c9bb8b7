"""Measures the CPU time and the allocations of a stage, whatever stage it is.

A stage's recorded time is wall time, which grows when the machine is busy. These figures barely do.
"""

import gc
import time
import tracemalloc
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from stageflow import StageContext, StageOutput

Execute = Callable[[StageContext], Coroutine[Any, Any, StageOutput]]

_CPU_TRIES = 3
"""The quickest counts, as with `timeit`: a neighbour on the same core slows even CPU time."""


def metered(execute: Execute) -> Callable[[StageContext], Awaitable[StageOutput]]:
    """Adds `reading` to the stage's output, if the run's metadata has `meter: cpu` or `memory`."""

    async def run(ctx: StageContext) -> StageOutput:
        if not (meter := ctx.snapshot.metadata.get("meter")):
            return await execute(ctx)
        measure, tries = (_cpu_time, _CPU_TRIES) if meter == "cpu" else (_allocations, 1)
        readings = []
        for _ in range(tries):
            with measure() as reading:
                output = _alone(execute(ctx))
            readings.append(reading)
        least = {name: min(reading[name] for reading in readings) for name in reading}
        return replace(output, data={**output.data, "reading": least})

    return run


def _alone(call: Coroutine[Any, Any, StageOutput]) -> StageOutput:
    """Runs it to its end without the event loop, so that no other request's work is counted."""
    try:
        while call.send(None) is None:
            pass
    except StopIteration as done:
        output: StageOutput = done.value
        return output
    call.close()
    raise RuntimeError("A metered stage may yield to the event loop, but not wait for anything.")


@contextmanager
def _cpu_time() -> Iterator[dict[str, float]]:
    # A full collection costs by the size of the actor's heap, and falls on whoever is running.
    reading: dict[str, float] = {}
    collects = gc.isenabled()
    gc.disable()
    started_s = time.thread_time()
    try:
        yield reading
    finally:
        reading["cpu_s"] = time.thread_time() - started_s
        if collects:
            gc.enable()


@contextmanager
def _allocations() -> Iterator[dict[str, float]]:
    reading: dict[str, float] = {}
    tracemalloc.start()
    try:
        yield reading
    finally:
        reading["kept_bytes"], reading["peak_bytes"] = tracemalloc.get_traced_memory()
        tracemalloc.stop()
