"""Collects one actor's stage timings and events."""

import json
from collections.abc import Callable
from functools import cache
from time import monotonic
from typing import Any

import msgspec
from stageflow import CircuitBreakerInterceptor, EventSink, InterceptorResult, PipelineContext

from stagestorm.masking import Secrets
from stagestorm.record import events
from stagestorm.record.rows import EventRow, StageRow, StageStatus
from stagestorm.targets.base import CURRENT, OWNER, Trace

# For each event that is recorded, the keys of its subject and of its value.
_RECORDED = {
    events.ROUTE_DECIDED: ("stage", "route"),
    events.FALLBACK_USED: ("stage", "tier"),
    events.RETRY_SCHEDULED: ("stage", "attempt"),
    events.RETRY_EXHAUSTED: ("stage", "attempts"),
    events.BREAKER_CHANGED: ("breaker", "state"),
}
_ADDED_BY_STAGEFLOW = ("pipeline_run_id", "request_id", "execution_mode", "topology", "service")


class StageSpan(msgspec.Struct, eq=False, gc=False):
    trace: Trace
    stage: str
    started_at: float


class Observer:
    """It is also a Stageflow event sink."""

    def __init__(self, actor: int, secrets: Secrets) -> None:
        self.downstream: EventSink | None = None
        """The sink that the target set up for itself, which still gets every event."""
        self.at_end: list[Callable[[], None]] = []
        """Called when the run ends, to record what is unfinished."""
        self.hand_over: Callable[[str], object] = OWNER.set
        """Says whose code runs next. The loop watch replaces it, to charge each its own time."""
        self._actor = actor
        self._secrets = secrets
        self._running: set[StageSpan] = set()
        self._stages: list[StageRow] = []
        self._events: list[EventRow] = []

    def begin(self, trace: Trace, stage: str) -> StageSpan:
        span = StageSpan(trace, stage, monotonic())
        self._running.add(span)
        return span

    def end(self, span: StageSpan, status: StageStatus) -> None:
        if span not in self._running:
            return
        self._running.remove(span)
        trace, duration_ms = span.trace, (monotonic() - span.started_at) * 1000
        trace.statuses[span.stage] = status
        if trace.recorded:
            self._stages.append(
                StageRow(
                    trace.request, span.stage, span.started_at, duration_ms, status, trace.ended
                )
            )

    def did_not_run(self, trace: Trace, stage: str, status: StageStatus) -> None:
        trace.statuses[stage] = status
        if trace.recorded:
            self._stages.append(StageRow(trace.request, stage, monotonic(), None, status))

    def end_all(self) -> None:
        for span in list(self._running):
            self.end(span, StageStatus.UNFINISHED)
        for finish in self.at_end:
            finish()

    def lasted(
        self,
        event: str,
        subject: str,
        began_at: float,
        duration_s: float,
        request: int | None,
        data: dict[str, Any],
    ) -> None:
        """Record an event whose value is a duration."""
        value_ms = f"{duration_s * 1000:.0f}"
        self._events.append(
            EventRow(began_at, event, subject, value_ms, self._actor, request, self._json(data))
        )

    def drain(self) -> tuple[list[StageRow], list[EventRow]]:
        # Copied and cut rather than swapped, as the target's threads may be appending.
        stages, recorded = self._stages[:], self._events[:]
        del self._stages[: len(stages)], self._events[: len(recorded)]
        return stages, recorded

    async def emit(self, *, type: str, data: dict[str, Any] | None) -> None:
        self._record(type, data)
        if self.downstream is not None:
            await self.downstream.emit(type=type, data=data)

    def try_emit(self, *, type: str, data: dict[str, Any] | None) -> None:
        self._record(type, data)
        if self.downstream is not None:
            self.downstream.try_emit(type=type, data=data)

    def _record(self, name: str, data: dict[str, Any] | None) -> None:
        if name not in _RECORDED:
            return
        trace = CURRENT.get()
        if trace is not None and name == events.FALLBACK_USED:
            trace.used_fallback = True
        if trace is not None and not trace.recorded:
            return
        own = {str(k): v for k, v in (data or {}).items() if k not in _ADDED_BY_STAGEFLOW}
        subject, value = (
            self._secrets.name(str(own[key]), 100) if key in own else None
            for key in _RECORDED[name]
        )
        request = trace.request if trace else None
        self._events.append(
            EventRow(monotonic(), name, subject, value, self._actor, request, self._json(own))
        )

    def _json(self, data: dict[str, Any]) -> str:
        """Each value is shortened separately, so that the result is still valid JSON."""
        return json.dumps(
            {
                key: value
                if isinstance(value, int | float | None)
                else self._secrets.excerpt(str(value), 200)
                for key, value in data.items()
            }
        )


@cache
def watch_breakers() -> None:
    """Records it in the trace when Stageflow's breaker skips a stage of any pipeline.

    We cannot reach a pipeline that the target runs itself, so the breaker's class is patched.
    """
    before = CircuitBreakerInterceptor.before

    async def watched(
        self: CircuitBreakerInterceptor, stage: str, ctx: PipelineContext
    ) -> InterceptorResult | None:
        result = await before(self, stage, ctx)
        if result is not None and not result.stage_ran and (trace := CURRENT.get()):
            trace.bypass_errors[stage] = str(result.error)
        return result

    CircuitBreakerInterceptor.before = watched  # type: ignore[method-assign,assignment]
