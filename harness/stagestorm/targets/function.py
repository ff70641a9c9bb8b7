"""A Python callable as a target."""

import asyncio
import inspect
import threading
import traceback
from collections.abc import AsyncIterable, Callable, Collection, Generator, Iterator
from concurrent.futures import Future
from itertools import takewhile
from typing import Any
from uuid import uuid4

from stageflow import (
    Pipeline,
    StageGraph,
    StageKind,
    StageStatus,
    UnifiedStageExecutionError,
    UnifiedStageGraph,
)
from stageflow.pipeline.builder import PipelineBuilder
from stageflow.pipeline.dag import UnifiedPipelineCancelled
from stageflow.pipeline.results import PipelineResults

from stagestorm.targets.base import Answer, Blocked, Call, Failure, Result
from stagestorm.targets.calling import as_async, in_thread, parameters_of

PIPELINE_TYPES = (Pipeline, UnifiedStageGraph, StageGraph, PipelineBuilder)

_PLAIN = {str, dict, list, int, float, bool, type(None)}
# The reasons that Stageflow puts on a graph's cancel token, which concurrent runs share.
_TOKEN_REASONS = ("Cancelled by stage ", "Stage failed")

_EXTRAS: dict[str, Callable[[Call], Any]] = {
    "metadata": lambda call: call.metadata,
    "messages": lambda call: call.messages,
    "extensions": lambda call: call.extensions or {},
    "session_id": lambda call: str(call.session_id or uuid4()),
}


def extras_for(function: Callable[..., Any], args: Collection[str]) -> list[str]:
    """What it asks for by name. Its first parameter is the input, whatever that is called."""
    return [name for name in parameters_of(function)[1:] if name in _EXTRAS and name not in args]


class FunctionTarget:
    stages: Collection[str] = ()

    def __init__(self, function: Callable[..., Any], args: dict[str, Any]) -> None:
        self._function = as_async(function)
        self._args = args
        self._extras = extras_for(function, args)

    async def call(self, call: Call) -> Result:
        args = self._args
        if self._extras:
            args = args | {name: _EXTRAS[name](call) for name in self._extras}
        try:
            value = await self._function(call.input, **args)
            return Answer(value) if type(value) in _PLAIN else await _finished(value)
        except UnifiedPipelineCancelled as cancelled:
            return _cancelled(cancelled)
        except UnifiedStageExecutionError as error:
            return Failure.of(error.original, error.stage)


def _cancelled(cancelled: UnifiedPipelineCancelled) -> Result:
    """A pipeline that the function ran was cancelled. Only the graph knows if by a guard."""
    stage, reason = cancelled.stage, str(cancelled.reason)
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(cancelled.__traceback__))
    kinds = {
        spec.name: spec.kind
        for owner in owners
        if isinstance(owner, UnifiedStageGraph)
        for spec in owner.stage_specs
    }
    if kinds.get(stage) is not StageKind.GUARD or reason.startswith(_TOKEN_REASONS):
        return Failure("cancelled", reason, stage if stage in kinds else None)
    return Blocked(stage, reason, {name: result.data for name, result in cancelled.results.items()})


async def _finished(value: Any) -> Result:
    """Work that was only set up must be done, or the target would pass without being run."""
    if isinstance(value, Future):
        value = asyncio.wrap_future(value)
    if inspect.isawaitable(value):
        return await _finished(await value)
    if isinstance(value, AsyncIterable):
        return Answer(_joined([chunk async for chunk in value]))
    if isinstance(value, Iterator):
        return Answer(_joined(await _drained(value)))
    if isinstance(value, PIPELINE_TYPES):
        return Failure("not_an_answer", "it returned a pipeline. Name it under target.pipeline.")
    # What a @contextmanager or @asynccontextmanager function returns is callable too.
    if callable(value):
        message = "it was given the case's input, and returned what a factory returns."
        return Failure("not_an_answer", message)
    if isinstance(value, PipelineResults):
        for stage, result in value.items():
            if result.status is StageStatus.RETRY:
                return Failure.not_retried(stage, result.error)
    return Answer(value)


async def _drained(chunks: Iterator[Any]) -> Any:
    """A thread cannot be cancelled, so it is told to stop reading, as a client that left would."""
    left = threading.Event()

    def read() -> list[Any]:
        try:
            return list(takewhile(lambda _: not left.is_set(), chunks))
        finally:
            # Or it would hold what it has opened until it is collected.
            if isinstance(chunks, Generator):
                chunks.close()

    try:
        return await in_thread(read)
    finally:
        left.set()


def _joined(chunks: list[Any]) -> Any:
    if all(isinstance(chunk, str) for chunk in chunks):
        return "".join(chunks)
    return b"".join(chunks) if all(isinstance(chunk, bytes) for chunk in chunks) else chunks
