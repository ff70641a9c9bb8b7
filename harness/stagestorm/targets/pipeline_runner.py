"""Builds and runs a `pipeline` target.

Each stage's runner is wrapped to time it. An interceptor could not do that job: it is told
nothing of a cancelled stage, and sees `retry()` and `cancel()` as plain completions.
"""

import asyncio
import copy
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from typing import Any

from stageflow import (
    BaseInterceptor,
    Pipeline,
    PipelineContext,
    StageCancellationRequested,
    StageExecutionError,
    StageGraph,
    StageKind,
    StageResult,
    UnifiedStageExecutionError,
    UnifiedStageGraph,
)
from stageflow.context import Conversation, Message
from stageflow.pipeline.builder import PipelineBuilder
from stageflow.pipeline.dag import UnifiedPipelineCancelled

from stagestorm.errors import KeyPath, Problem, suggest
from stagestorm.outcomes import Kind
from stagestorm.plan.cases import Case
from stagestorm.plan.model import Plan
from stagestorm.plan.plain_data import path_parts
from stagestorm.plan.target import Target
from stagestorm.record.rows import StageStatus
from stagestorm.targets.base import (
    CURRENT,
    Blocked,
    CallResult,
    Failure,
    OpenTarget,
    TargetCall,
    TargetContext,
    Trace,
)
from stagestorm.targets.calling import Factories, blame
from stagestorm.targets.function_runner import PIPELINE_TYPES
from stagestorm.targets.observer import Observer
from stagestorm.targets.parts import Places, StageFunction
from stagestorm.targets.references import BadCode
from stagestorm.targets.returned import ReturnReader

Graph = UnifiedStageGraph | StageGraph

_KEY, _INTERCEPTORS = ("target", "pipeline"), ("target", "interceptors")
_STATUSES = {str(status): status for status in StageStatus} | {"failed": StageStatus.FAIL}
# Looking up a member of an enum is slow, and these are needed for every run of every stage.
_OK, _FAIL = StageStatus.OK, StageStatus.FAIL


@asynccontextmanager
async def open_pipeline(context: TargetContext) -> AsyncIterator[OpenTarget]:
    settings, code = context.plan.target, context.code
    async with AsyncExitStack() as stack:
        factories, interceptors = Factories(code, stack), []
        built = await _pipeline(code[_KEY], settings.args, factories)
        if _INTERCEPTORS in code:
            with blame(_INTERCEPTORS):
                interceptors = await _interceptors(code[_INTERCEPTORS], built, factories)
        yield PipelineTarget(built, context.observer, settings, interceptors)


async def _pipeline(named: Any, args: dict[str, Any], factories: Factories) -> Pipeline | Graph:
    if isinstance(named, PIPELINE_TYPES):
        if args:
            raise BadCode("it is already built, so it cannot take target.args. Name a factory.")
    elif callable(named):
        named = await factories.call(named, args)
    if not isinstance(named, PIPELINE_TYPES):
        raise BadCode(
            f"it gives a {type(named).__name__}, not a Stageflow Pipeline or built graph. "
            "For a function that answers requests, use target.function."
        )
    return named.build() if isinstance(named, PipelineBuilder) else named


async def _interceptors(named: Any, built: Any, factories: Factories) -> list[BaseInterceptor]:
    if not isinstance(built, Pipeline):
        raise BadCode("a built graph has its own interceptors. Pass these to its build().")
    listed = await factories.call(named, {}) if callable(named) else named
    if not isinstance(listed, list | tuple):
        raise BadCode(f"it gives a {type(listed).__name__}, not a list of interceptors.")
    for item in listed:
        if isinstance(item, type) or not hasattr(item, "before"):
            raise BadCode(f"it lists {item!r}, which is not an instance of an interceptor.")
    return list(listed)


class PipelineTarget(OpenTarget):
    """Runs a Pipeline with `Pipeline.run`. All requests share a built graph, as in production."""

    def __init__(
        self,
        built: Pipeline | Graph,
        observer: Observer,
        settings: Target,
        interceptors: list[BaseInterceptor],
    ) -> None:
        self._observer = observer
        self._reader = ReturnReader(settings.stream)
        self._options: dict[str, Any] = {}
        specs: list[Any] = (built.build() if isinstance(built, Pipeline) else built).stage_specs
        self.places: Places = Places({spec.name: spec.runner for spec in specs})
        detector = _BypassDetector(observer)
        if isinstance(built, Pipeline):
            self._built: Pipeline | Graph = copy.copy(built)
            self._built.stages = {
                spec.name: replace(built.stages[spec.name], runner=self._timed(spec), config={})
                for spec in specs
            }
            # Without a list, each run gets new default interceptors, whose breaker never opens.
            if interceptors:
                self._options["interceptors"] = [*interceptors, detector]
        else:
            self._built = built
            for spec in specs:
                spec.runner = self._timed(spec)
            built._interceptors = [*built._interceptors, detector]
        if settings.record_parts:
            self.places.record(specs, observer)
        self._kinds = {spec.name: getattr(spec, "kind", None) for spec in specs}
        self.stages = self._kinds.keys()

    def problems(self, plan: Plan, cases: Iterable[tuple[int, Case]]) -> Iterator[Problem]:
        """Finds unknown stages. One that is named only in a later case still fails its check."""
        for index, clause in enumerate(plan.expectations):
            stage = clause.qualifiers.get("stage")
            if stage and stage not in self.stages:
                yield self._no_such_stage(stage, ("expect", index))
        seen = set()
        for key, path in _answer_paths(plan, cases):
            parts = path_parts(path)
            if not parts or parts[0] in seen:
                continue
            if not any(f"{'.'.join(parts)}.".startswith(f"{s}.") for s in self.stages):
                seen.add(parts[0])
                yield self._no_such_stage(parts[0], key)

    def _no_such_stage(self, name: str, key: KeyPath) -> Problem:
        return Problem(f"the pipeline has no stage '{name}'. {suggest(name, self.stages)}", key)

    async def call(self, call: TargetCall) -> CallResult:
        trace = CURRENT.get()
        assert trace is not None
        context: dict[str, Any] = {
            "input_text": None if call.input is None else str(call.input),
            "metadata": call.metadata,
            "event_sink": self._observer,
            "extensions": call.extensions,
            "session_id": call.session_id,
        }
        if call.messages or call.session_id:
            earlier = [Message(one["role"], one["content"]) for one in call.messages]
            context["conversation"] = Conversation(earlier)
        try:
            if isinstance(self._built, Pipeline):
                results: Mapping[str, Any] = await self._built.run(**self._options, **context)
            else:
                results = await self._built.run(PipelineContext.create(**context))
        except UnifiedPipelineCancelled as cancelled:
            return self._cancelled(trace, cancelled)
        except (UnifiedStageExecutionError, StageExecutionError) as error:
            return _failure(trace, error.stage, error.original)
        hidden = self._hidden_failure(trace, results)
        return hidden or await self._reader.with_streams_read(_output(results), call)

    def _cancelled(self, trace: Trace, cancelled: UnifiedPipelineCancelled) -> CallResult:
        stage, reason = cancelled.stage, str(cancelled.reason)
        # A shared graph also cancels unrelated runs, and names whichever stage was next, which may
        # be a guard. So a request is blocked only if the guard's own code cancelled it.
        by_guard = self._kinds.get(stage) is StageKind.GUARD
        if not (by_guard and trace.statuses.get(stage) is StageStatus.CANCEL):
            return Failure("cancelled", reason, stage if stage in self._kinds else None)
        hidden = self._hidden_failure(trace, cancelled.results)
        return hidden or Blocked(stage, reason, _output(cancelled.results))

    def _hidden_failure(self, trace: Trace, results: Mapping[str, Any]) -> Failure | None:
        """A failure that Stageflow let pass without raising."""
        hidden = None
        for stage, result in results.items():
            reported = _STATUSES.get(result.status)
            if reported is _OK and trace.statuses.get(stage) is _OK:
                continue
            if stage not in trace.statuses:
                why = StageStatus.BYPASSED if stage in trace.bypass_errors else StageStatus.SKIP
                self._observer.did_not_run(trace, stage, why)
            status = trace.statuses[stage]
            if status is StageStatus.RETRY:
                return Failure.not_retried(stage, result.error)
            if reported is StageStatus.FAIL:
                return Failure("stage_failed", str(result.error), stage)
            if status is StageStatus.BYPASSED and hidden is None:
                hidden = Failure.bypassed(stage, trace.bypass_errors[stage])
        return hidden

    def _timed(self, spec: Any) -> StageFunction:
        name, runner, observer, places = spec.name, spec.runner, self._observer, self.places
        is_class = isinstance(runner, type)

        async def timed(ctx: Any) -> Any:
            call = places.around(name, runner().execute if is_class else runner)
            if (trace := CURRENT.get()) is None:
                return await call(ctx)
            observer.hand_over(name)
            span, status = observer.begin(trace, name), _FAIL
            try:
                output = await call(ctx)
                status = _STATUSES.get(getattr(output, "status", ""), _OK)
                return output
            except StageCancellationRequested:
                status = StageStatus.INTERRUPTED if ctx.is_cancelled else StageStatus.CANCEL
                raise
            except asyncio.CancelledError:
                status = StageStatus.INTERRUPTED
                raise
            except SystemExit as error:
                raise _StageExited(str(error)) from error
            finally:
                observer.end(span, status)

        return timed


class _StageExited(Exception):
    """Carries a SystemExit, which in a stage's own task would stop the whole event loop."""


class _BypassDetector(BaseInterceptor):
    """Sees a stage that another interceptor kept from running. The run's results do not show it."""

    name = "stagestorm_bypass_detector"
    priority = 1_000_000

    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    async def before(self, stage_name: str, ctx: PipelineContext) -> None:
        # Being last, this is reached only if no other interceptor has stopped the stage.
        if (trace := CURRENT.get()) is not None:
            trace.admitted.add(stage_name)

    async def after(self, stage: str, result: StageResult, ctx: PipelineContext, /) -> None:
        if (trace := CURRENT.get()) is None:
            return
        if stage in trace.admitted:
            trace.admitted.remove(stage)
        elif result.error:
            trace.bypass_errors[stage] = result.error
            self._observer.did_not_run(trace, stage, StageStatus.BYPASSED)


def _failure(trace: Trace, stage: str, original: Exception) -> Failure:
    if isinstance(original, _StageExited):
        return Failure(SystemExit.__name__, str(original), stage)
    failure = Failure.of(original, stage)
    # Stageflow reports its own stage timeout and `fail()` as a RuntimeError that was never raised.
    if type(original) is RuntimeError and original.__traceback__ is None:
        timed_out = trace.statuses.get(stage) is StageStatus.INTERRUPTED
        return replace(failure, kind=Kind.STAGE_TIMEOUT.value if timed_out else "stage_failed")
    return failure


def _output(results: Mapping[str, Any]) -> dict[str, Any]:
    return {stage: result.data for stage, result in results.items()}


def _answer_paths(plan: Plan, cases: Iterable[tuple[int, Case]]) -> Iterator[tuple[KeyPath, str]]:
    yield from ((("target", "degraded_when", path), path) for path in plan.target.degraded_when)
    if plan.target.reply:
        yield ("target", "reply"), plan.target.reply
    for index, case in cases:
        turns = ((("cases", index, "turns", n), turn) for n, turn in enumerate(case.turns))
        for key, turn in ((("cases", index), case), *turns):
            yield from (((*key, "expect", path), path) for path in turn.expect)
            yield from (((*key, "expect_degraded", p), p) for p in turn.expect_degraded or ())
