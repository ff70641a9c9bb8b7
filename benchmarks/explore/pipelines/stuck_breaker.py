"""A breaker's pause is set in milliseconds where seconds are meant, so it stays open."""

from functools import partial

from stageflow import Pipeline

from benchmarks.explore.pipelines import desk
from stagestorm.stages import CircuitBreaker, FallbackChainStage

RESET_AFTER_MS = 200


def build(flawed: bool = True) -> Pipeline:
    reset_after_s = RESET_AFTER_MS if flawed else RESET_AFTER_MS / 1000
    retrieve = FallbackChainStage(
        {"vectors": desk.timed(desk.search), "keywords": desk.timed(desk.search)},
        breaker=partial(CircuitBreaker, failures=3, reset_after_s=reset_after_s),
    )
    return desk.pipeline(retrieve)
