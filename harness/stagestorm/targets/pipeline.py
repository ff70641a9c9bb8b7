"""A Stageflow pipeline or built graph as a target.

Each stage's runner is wrapped to time it. An interceptor could not do that job: it is told
nothing of a cancelled stage, and sees `retry()` and `cancel()` as plain completions.
"""

import asyncio
import copy
from collections.abc import Collection, Mapping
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
from stageflow.pipeline.dag import UnifiedPipelineCancelled

from stagestorm.outcomes import Kind
from stagestorm.plan.target import StreamKeys
from stagestorm.record.rows import StageStatus
from stagestorm.targets.base import Blocked, Call, Failure, Result
from stagestorm.targets.parts import Places, Runner
from stagestorm.targets.returned import ReturnReader
from stagestorm.targets.trace import CURRENT, Observer, Trace
from stagestorm.targets.watch.loop import hand_over
from stagestorm.targets.watch.parts import record_parts

Graph = UnifiedStageGraph | StageGraph

_STATUSES = {str(status): status for status in StageStatus} | {"failed": StageStatus.FAIL}
# Looking up a member of an enum is slow, and these are needed for every run of every stage.
_OK, _FAIL = StageStatus.OK, StageStatus.FAIL


class PipelineTarget:
    """Runs a Pipeline through `Pipeline.run`, and a built graph as the one shared object it is."""

    def __init__(
        self,
        built: Pipeline | Graph,
        observer: Observer,
        keys: StreamKeys,
        interceptors: list[BaseInterceptor] | None = None,
    ) -> None:
        self._observer = observer
        self._reader = ReturnReader(keys)
        self._options: dict[str, Any] = {}
        specs: list[Any] = (built.build() if isinstance(built, Pipeline) else built).stage_specs
        self.places = Places({spec.name: spec.runner for spec in specs})
        witness = _BypassWitness(observer)
        if isinstance(built, Pipeline):
            self._built: Pipeline | Graph = copy.copy(built)
            self._built.stages = {
                spec.name: replace(built.stages[spec.name], runner=self._timed(spec), config={})
                for spec in specs
            }
            # Without a list, each run gets new default interceptors, whose breaker never opens.
            if interceptors:
                self._options["interceptors"] = [*interceptors, witness]
        else:
            self._built = built
            for spec in specs:
                spec.runner = self._timed(spec)
            built._interceptors = [*built._interceptors, witness]
        self._specs = specs
        self._kinds = {spec.name: getattr(spec, "kind", None) for spec in specs}

    @property
    def stages(self) -> Collection[str]:
        return self._kinds.keys()

    def record_parts(self) -> None:
        """Call it before the faults are installed."""
        record_parts(self._specs, self.places, self._observer)

    async def call(self, call: Call) -> Result:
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
            said = [Message(message["role"], message["content"]) for message in call.messages]
            context["conversation"] = Conversation(said)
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

    def _cancelled(self, trace: Trace, cancelled: UnifiedPipelineCancelled) -> Result:
        stage, reason = cancelled.stage, str(cancelled.reason)
        # A shared graph cancels innocent runs in the name of whichever stage was next, which may
        # be a guard. Only a guard whose own code said so has blocked anything.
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

    def _timed(self, spec: Any) -> Runner:
        name, runner, observer, places = spec.name, spec.runner, self._observer, self.places
        is_class = isinstance(runner, type)

        async def timed(ctx: Any) -> Any:
            call = places.around(name, runner().execute if is_class else runner)
            if (trace := CURRENT.get()) is None:
                return await call(ctx)
            hand_over(name)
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


class _BypassWitness(BaseInterceptor):
    """Sees a stage that another interceptor kept from running. The run's results do not show it."""

    name = "stagestorm_witness"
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
