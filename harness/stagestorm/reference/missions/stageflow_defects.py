"""Small, ordinary pipelines that meet the defects of Stageflow 1.2.0, for chaos/stageflow/."""

import asyncio

from stageflow import (
    BaseInterceptor,
    CircuitBreakerInterceptor,
    Pipeline,
    StageContext,
    StageOutput,
)
from stageflow.advanced import get_default_interceptors
from stageflow.pipeline.pipeline import UnifiedStageGraph

from stagestorm.reference.missions.variant import is_fragile
from stagestorm.stages import RetryStage


async def policy(ctx: StageContext) -> StageOutput:
    await asyncio.sleep(0.005)
    if "forbidden" in (ctx.snapshot.input_text or ""):
        return StageOutput.cancel("The policy forbids it.")
    return StageOutput.ok()


async def fetch(ctx: StageContext) -> StageOutput:
    try:
        await asyncio.sleep(0.02)
    finally:
        await asyncio.sleep(0.01)  # It closes its connection.
    return StageOutput.ok(record=f"the record for {ctx.snapshot.input_text}")


async def answer(ctx: StageContext) -> StageOutput:
    return StageOutput.ok(text=f"Found {ctx.inputs.get_from('fetch', 'record', 'nothing')}")


def build(retried: bool = False) -> Pipeline:
    retry = RetryStage(fetch, attempts=10, backoff_s=0.005, budget=1)
    return (
        Pipeline()
        .with_stage("policy", policy, "guard")
        .with_stage("fetch", retry if retried else fetch, "enrich", dependencies=("policy",))
        .with_stage("answer", answer, "transform", dependencies=("fetch",))
    )


def without_breaker() -> list[BaseInterceptor]:
    """Stageflow's default interceptors, made safe to share between runs."""
    return [i for i in get_default_interceptors() if not isinstance(i, CircuitBreakerInterceptor)]


def built_once(variant: str = "fragile") -> Pipeline | UnifiedStageGraph:
    """The fragile one is a graph for all runs to share. A Pipeline builds one for each run."""
    side_by_side = (
        Pipeline()
        .with_stage("policy", policy, "guard")
        .with_stage("fetch", fetch, "enrich")
        .with_stage("answer", answer, "transform", dependencies=("policy", "fetch"))
    )
    return side_by_side.build() if is_fragile(variant) else side_by_side


def retrying(variant: str = "fragile") -> Pipeline:
    """The fragile one leaves `retry()` to Stageflow."""
    return build(retried=not is_fragile(variant))
