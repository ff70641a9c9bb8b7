"""Behind the database and its replica is a snapshot, which was never refreshed."""

from stageflow import Pipeline, StageContext, StageOutput

from benchmarks.explore.pipelines import desk
from stagestorm.stages import FallbackChainStage

LAST_YEAR = {
    **desk.POLICIES,
    "refund": "A refund is paid within 30 days.",
    "delivery": "Standard delivery costs 2 euros.",
}


def build(flawed: bool = True) -> Pipeline:
    policies = LAST_YEAR if flawed else desk.POLICIES

    async def snapshot(ctx: StageContext) -> StageOutput:
        return StageOutput.ok(documents=desk.look_up(desk.question(ctx), policies))

    tiers = {
        "database": desk.timed(desk.search),
        "replica": desk.timed(desk.search),
        "snapshot": desk.timed(snapshot),
    }
    return desk.pipeline(FallbackChainStage(tiers, breaker=desk.quick_breaker))
