"""Builds and calls a `function` target."""

import asyncio
import inspect
import traceback
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator
from concurrent.futures import Future
from contextlib import AsyncExitStack, asynccontextmanager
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

from stagestorm.errors import Problem
from stagestorm.plan.cases import Case
from stagestorm.plan.model import Plan
from stagestorm.plan.plain_data import is_stream
from stagestorm.plan.target import StreamKeys
from stagestorm.targets.base import (
    Answer,
    Blocked,
    CallResult,
    Failure,
    OpenTarget,
    TargetCall,
    TargetContext,
)
from stagestorm.targets.calling import Factories, as_async, mismatch, parameters_of
from stagestorm.targets.references import BadCode
from stagestorm.targets.returned import ReturnReader

PIPELINE_TYPES = (Pipeline, UnifiedStageGraph, StageGraph, PipelineBuilder)

_KEY = ("target", "function")
_PLAIN = {str, dict, list, int, float, bool, type(None)}
# The reasons that Stageflow puts on a graph's cancel token, which concurrent runs share.
_TOKEN_REASONS = ("Cancelled by stage ", "Stage failed")

_EXTRAS: dict[str, Callable[[TargetCall], Any]] = {
    "metadata": lambda call: call.metadata,
    "messages": lambda call: call.messages,
    "extensions": lambda call: call.extensions or {},
    "session_id": lambda call: str(call.session_id or uuid4()),
}


@asynccontextmanager
async def open_function(context: TargetContext) -> AsyncIterator[OpenTarget]:
    settings = context.plan.target
    async with AsyncExitStack() as stack:
        factories = Factories(context.code, stack)
        function, args = await _function(context.code[_KEY], settings.args, factories)
        yield FunctionTarget(function, args, settings.stream)


async def _function(
    named: Any, args: dict[str, Any], factories: Factories
) -> tuple[Callable[..., Any], dict[str, Any]]:
    """A callable that takes an input is the target, and gets `args`. Any other is a factory."""
    if isinstance(named, PIPELINE_TYPES):
        raise BadCode("it is a pipeline. Name it under target.pipeline.")
    if not callable(named):
        raise BadCode(f"it is a {type(named).__name__}, not a function.")
    if not (reason := cannot_serve(named, args)):
        return named, await factories.arguments(args)
    if not mismatch(named, **args):
        made = await factories.call(named, args)
        if isinstance(made, PIPELINE_TYPES):
            raise BadCode("it builds a pipeline. Name it under target.pipeline.")
        if callable(made) and not (reason := cannot_serve(made, {})):
            return made, {}
    raise BadCode(f"it must take the case's input as its first argument, but: {reason}.")


def cannot_serve(function: Callable[..., Any], args: dict[str, Any]) -> str | None:
    return mismatch(function, "input", **args, **dict.fromkeys(extras_for(function, args)))


def extras_for(function: Callable[..., Any], args: Collection[str]) -> list[str]:
    """The extras that it has parameters for. The first parameter is always the input."""
    return [name for name in parameters_of(function)[1:] if name in _EXTRAS and name not in args]


class FunctionTarget(OpenTarget):
    def __init__(
        self, function: Callable[..., Any], args: dict[str, Any], keys: StreamKeys
    ) -> None:
        self._reader = ReturnReader(keys)
        self._function = as_async(function)
        self._args = args
        self._extras = extras_for(function, args)

    def problems(self, plan: Plan, cases: Iterable[tuple[int, Case]]) -> Iterator[Problem]:
        """Unused metadata is no problem: it may be for the check, or a column for people."""
        dropped = {"messages", "extensions"}.difference(self._extras)
        for index, case in cases if dropped else ():
            for name in sorted(name for name in dropped if getattr(case, name)):
                dropped.remove(name)
                message = (
                    f"would never reach the target, whose function has no parameter named {name}. "
                    f"Add one after the input, or take {name} out of the cases."
                )
                yield Problem(message, ("cases", index, name))

    async def call(self, call: TargetCall) -> CallResult:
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

    async def _finished(self, value: Any, call: TargetCall) -> CallResult:
        """Awaits a future or a stream. Otherwise the target would pass without doing its work."""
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


def _cancelled(cancelled: UnifiedPipelineCancelled) -> CallResult:
    """A pipeline that the function ran was cancelled. Only its graph tells if a guard did it."""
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
