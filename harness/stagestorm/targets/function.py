"""A Python callable as a target."""

import asyncio
import inspect
import traceback
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any
from uuid import uuid4

from stageflow import (
    Pipeline,
    StageGraph,
    StageKind,
    UnifiedStageExecutionError,
    UnifiedStageGraph,
)
from stageflow.pipeline.builder import PipelineBuilder
from stageflow.pipeline.dag import UnifiedPipelineCancelled

from stagestorm.plan.plain_data import is_stream
from stagestorm.plan.target import StreamKeys
from stagestorm.targets.base import Answer, Blocked, Call, Failure, Result
from stagestorm.targets.calling import as_async, parameters_of
from stagestorm.targets.returned import ReturnReader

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

    def __init__(
        self, function: Callable[..., Any], args: dict[str, Any], keys: StreamKeys
    ) -> None:
        self._reader = ReturnReader(keys)
        self._function = as_async(function)
        self._args = args
        self._extras = extras_for(function, args)

    async def call(self, call: Call) -> Result:
        args = self._args
        if self._extras:
            args = args | {name: _EXTRAS[name](call) for name in self._extras}
        try:
            value = await self._function(call.input, **args)
            return Answer(value) if type(value) is str else await self._finished(value, call)
        except UnifiedPipelineCancelled as cancelled:
            return _cancelled(cancelled)
        except UnifiedStageExecutionError as error:
            return Failure.of(error.original, error.stage)

    async def _finished(self, value: Any, call: Call) -> Result:
        """Work that was only set up must be done, or the target would pass without being run."""
        if type(value) in _PLAIN:
            return await self._reader.result(value, call)
        if isinstance(value, Future):
            value = asyncio.wrap_future(value)
        if inspect.isawaitable(value):
            return await self._finished(await value, call)
        if isinstance(value, PIPELINE_TYPES):
            message = "it returned a pipeline. Name it under target.pipeline."
            return Failure("not_an_answer", message)
        # What a @contextmanager function returns is callable too, and so is an ASGI response.
        if callable(value) and not (is_stream(value) or hasattr(value, "status_code")):
            message = "it was given the case's input, and returned what a factory returns."
            return Failure("not_an_answer", message)
        return await self._reader.result(value, call)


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
