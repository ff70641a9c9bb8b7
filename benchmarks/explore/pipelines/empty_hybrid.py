"""Two searches run side by side, and either is enough. If both are empty, the answer is a guess.

One empty search changes nothing that can be seen, so nothing points to the pair.
"""

from stageflow import Pipeline, StageContext, StageOutput, stage

from benchmarks.explore.pipelines import desk

SEARCHES = ("vectors", "keywords")


def build(flawed: bool = True) -> Pipeline:
    async def answer(ctx: StageContext) -> StageOutput:
        documents = [each for name in SEARCHES for each in ctx.inputs.get_from(name, "documents")]
        if not documents and not flawed:
            raise LookupError("Nothing was retrieved.")
        return StageOutput.ok(text=documents[0] if documents else "That is usually 90 days.")

    return Pipeline.from_stages(
        stage("guard", desk.guard, "guard"),
        stage("route", desk.route, "route", after="guard"),
        *(stage(name, desk.search, "enrich", after="route") for name in SEARCHES),
        stage("answer", answer, "transform", after=SEARCHES),
        stage("validate", desk.validate, "guard", after="answer"),
    )
