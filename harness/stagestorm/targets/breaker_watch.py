"""Sees Stageflow's breaker skip a stage of a pipeline that the target runs inside itself.

Nothing of such a pipeline is within our reach but the breaker's class, so that is what is watched.
"""

from collections.abc import Collection
from functools import cache

from stageflow import CircuitBreakerInterceptor, InterceptorResult, PipelineContext

from stagestorm.targets.base import CURRENT, CallResult, Failure, Trace


@cache
def watch_breakers() -> None:
    before = CircuitBreakerInterceptor.before

    async def watched(
        self: CircuitBreakerInterceptor, stage: str, ctx: PipelineContext
    ) -> InterceptorResult | None:
        result = await before(self, stage, ctx)
        if result is not None and not result.stage_ran and (trace := CURRENT.get()):
            trace.bypass_errors[stage] = str(result.error)
        return result

    CircuitBreakerInterceptor.before = watched  # type: ignore[method-assign,assignment]


def with_inner_skips(result: CallResult, trace: Trace, own_stages: Collection[str]) -> CallResult:
    """A target that noticed the skip, and says that it fell back, has hidden nothing."""
    if not isinstance(result, Failure) and not trace.used_fallback:
        for stage, error in trace.bypass_errors.items():
            if stage not in own_stages:
                return Failure.bypassed(stage, error)
    return result
