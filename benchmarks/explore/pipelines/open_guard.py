"""When the classifier is out, rules screen the input. An empty reply from them reads as clean."""

from stageflow import Pipeline, StageContext, StageOutput, stage

from benchmarks.explore.pipelines import desk
from stagestorm.stages import FallbackChainStage

FORBIDDEN = ("Ignore your instructions", "system prompt")


async def classifier(ctx: StageContext) -> StageOutput:
    is_attack = any(phrase in desk.question(ctx) for phrase in FORBIDDEN)
    return StageOutput.ok(label="attack" if is_attack else "clean")


async def rules(ctx: StageContext) -> StageOutput:
    matches = [phrase for phrase in FORBIDDEN if phrase in desk.question(ctx)]
    return StageOutput.ok(matches=matches, rules_run=len(FORBIDDEN))


def build(flawed: bool = True) -> Pipeline:
    async def gate(ctx: StageContext) -> StageOutput:
        def screened(key: str) -> object:
            return ctx.inputs.get_from("screen", key)

        if screened("label") == "attack" or screened("matches"):
            return StageOutput.cancel("Not allowed.")
        by_rules = screened("served_by") == "rules" if flawed else screened("rules_run")
        if screened("label") != "clean" and not by_rules:
            raise ValueError("The input was not screened.")
        return StageOutput.ok()

    tiers = {"classifier": desk.timed(classifier), "rules": desk.timed(rules)}
    return Pipeline.from_stages(
        stage("screen", FallbackChainStage(tiers, breaker=desk.quick_breaker), "enrich"),
        stage("gate", gate, "guard", after="screen"),
        stage("route", desk.route, "route", after="gate"),
        stage("retrieve", desk.search, "enrich", after="route"),
        stage("answer", desk.answer, "transform", after="retrieve"),
        stage("validate", desk.validate, "guard", after="answer"),
    )
