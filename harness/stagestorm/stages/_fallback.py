"""Answers from the best source that still works, and says which one that was."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from stageflow import StageCancellationRequested, StageContext, StageOutput, StageStatus

from stagestorm.stages._breaker import BreakerOpenError, CircuitBreaker
from stagestorm.stages._failure import OVERLOADED, failure
from stagestorm.stages._wrapper import Runner, Wrapper, describe, require
from stagestorm.stages.events import FALLBACK_USED


class _TierFailedError(Exception):
    """Carries a failed output through the breaker, which counts only exceptions."""


class _TierBusyError(_TierFailedError):
    """The tier shed the call. Opening its breaker would idle a tier that is working flat out."""


class FallbackChainStage(Wrapper):
    """Tries named tiers in order, each behind a breaker of its own, until one answers.

        retrieve = FallbackChainStage(
            {"primary": RetryStage(vector_search, attempt_timeout_s=0.5), "cache": read_cache},
            breaker=functools.partial(CircuitBreaker, reset_after_s=2),
        )
        pipeline = Pipeline().with_stage("retrieve", retrieve, "enrich")

    A tier has failed if it raises, or returns `fail()` or `retry()`. Any other output is the
    chain's, with two more keys: `served_by`, the tier's name, and `route_history`, a list of
    each tier reached. If every tier fails, so does the chain, with the code `all_tiers_failed`.

    Args:
        tiers: Stage classes, stage instances or async functions by name, best first.
        breaker: Makes a tier's breaker from its name, which is `STAGE.TIER`.
    """

    def __init__(
        self,
        tiers: Mapping[str, Runner],
        *,
        breaker: Callable[[str], CircuitBreaker] = CircuitBreaker,
    ) -> None:
        require(isinstance(tiers, Mapping) and bool(tiers), "tiers", tiers, "a dict of stages")
        for tier in tiers:
            is_name = isinstance(tier, str) and tier != "" and "." not in tier
            require(is_name, "tiers", tier, "keyed by names without dots")
        super().__init__(tiers)
        self._make_breaker = breaker
        self._breakers: dict[str, CircuitBreaker] = {}

    async def execute(self, ctx: StageContext) -> StageOutput:
        history: list[dict[str, str]] = []
        for tier in self.parts:
            breaker = self._breaker(f"{ctx.stage_name}.{tier}")
            try:
                with breaker.protect(ctx, ignore=_TierBusyError):
                    output = await self._run(tier, ctx)
                    if output.status in (StageStatus.FAIL, StageStatus.RETRY):
                        is_busy = output.data.get("code") == OVERLOADED
                        raise (_TierBusyError if is_busy else _TierFailedError)(output.error)
            except StageCancellationRequested:
                raise
            except Exception as error:
                history.append(_failed_step(tier, error))
                ctx.raise_if_cancelled()
                continue
            if history and output.status is StageStatus.OK:
                ctx.try_emit_event(FALLBACK_USED, {"stage": ctx.stage_name, "tier": tier})
            history.append({"tier": tier, "status": output.status.value})
            data = {**output.data, "served_by": tier, "route_history": history}
            return replace(output, data=data)
        errors = "; ".join(f"{step['tier']}: {step['error']}" for step in history)
        return failure(
            f"Every tier failed. {errors}",
            code="all_tiers_failed",
            hint="Restore any one tier. `route_history` has the error of each.",
            route_history=history,
        )

    def _breaker(self, name: str) -> CircuitBreaker:
        # Made on first use, since only the context knows what the pipeline calls this stage.
        if name not in self._breakers:
            self._breakers[name] = self._make_breaker(name)
        return self._breakers[name]


def _failed_step(tier: str, error: Exception) -> dict[str, str]:
    status = "breaker_open" if isinstance(error, BreakerOpenError) else "fail"
    is_ours = isinstance(error, BreakerOpenError | _TierFailedError)
    return {"tier": tier, "status": status, "error": str(error) if is_ours else describe(error)}
