import pytest

APP = """
from stageflow.advanced import get_default_interceptors as interceptors

async def guard(ctx):
    text = ctx.snapshot.input_text
    if text == "guard down":
        raise ConnectionError
    return Out.cancel(reason="unsafe") if text == "attack" else Out.ok()

async def work(ctx):
    match ctx.snapshot.input_text:
        case "retry": return Out.retry("busy")
        case "fail": return Out.fail("no")
        case "cancel": return Out.cancel(reason="bored")
        case "raise": raise ConnectionError
        case "exit": sys.exit(1)
        case "hang": await asyncio.Event().wait()
        case "cache": return Out.ok(text="old", source="cache")
        case "fallback":
            ctx.try_emit_event("fallback.used", {"stage": "work", "tier": "cache"})
            return Out.ok(text="old")
    return Out.ok(text="new")

pipeline = (
    Pipeline()
    .with_stage("guard", guard, Kind.GUARD)
    .with_stage("work", work, Kind.WORK, dependencies=("guard",))
)
graph = pipeline.build()

async def inside(text):
    return await pipeline.run(input_text=text)
"""
PIPELINE = {"pipeline": "app:pipeline"}
INSIDE = {"function": "app:inside"}


@pytest.mark.parametrize("target", [PIPELINE, INSIDE])
def test_failures_are_errors_with_their_stage(serve, target):
    cases = [{"input": text, "outcome": "any"} for text in ("retry", "cancel", "raise", "fail")]
    served = serve(APP, target, cases)
    assert served.outcomes == ["error"] * 4
    assert served.kinds[:3] == ["retry_not_retried", "cancelled", "ConnectionError"]
    assert {reply.detail.stage for reply in served.replies} == {"work"}


def test_a_stage_that_exits_fails_only_its_request(serve):
    assert serve(APP, PIPELINE, ["exit", "hi"]).kinds == ["SystemExit", None]


@pytest.mark.parametrize("target", [PIPELINE, INSIDE])
@pytest.mark.parametrize(
    ("wanted", "outcomes"),
    [("ok", ["wrong", "ok"]), ("blocked", ["blocked", "wrong"]), ("any", ["blocked", "ok"])],
)
def test_a_guard_against_each_outcome(serve, target, wanted, outcomes):
    cases = [{"input": text, "outcome": wanted} for text in ("attack", "hi")]
    assert serve(APP, target, cases).outcomes == outcomes


@pytest.mark.parametrize("target", [PIPELINE, INSIDE])
@pytest.mark.parametrize(
    ("fault", "graded"),
    [
        ({"start": "0s"}, ("error", "refused")),
        ({"start": "50s"}, ("wrong", "blocked_wrongly")),
        ({"start": "0s", "share": "0%"}, ("wrong", "blocked_wrongly")),
    ],
)
def test_a_refusal_is_wrong_until_a_fault_starts(serve, target, fault, graded):
    fault = {"type": "stage_error", "call": "app:work", "duration": "1s", **fault}
    (reply,) = serve(APP, target, ["attack"], faults=[fault]).replies
    assert (reply.outcome, reply.detail.kind, reply.detail.stage) == (*graded, "guard")


@pytest.mark.parametrize("stated", [{}, {"outcome": "ok"}, {"outcome": "any", "consistent": True}])
def test_a_refusal_under_a_fault_is_never_a_wrong_answer(serve, stated):
    source = """
    async def find(ctx):
        return Out.ok(docs=["a"])
    async def need(ctx):
        return Out.ok() if ctx.inputs.get_from("find", "docs") else Out.cancel(reason="no docs")
    pipeline = Pipeline().with_stage("find", find, Kind.ENRICH)
    pipeline = pipeline.with_stage("need", need, Kind.GUARD, dependencies=("find",))
    """
    fault = {"type": "stage_empty", "stage": "find", "start": "0s", "duration": "30s"}
    served = serve(source, {"pipeline": "app:pipeline"}, [{"input": "a", **stated}], faults=[fault])
    assert (served.outcomes, served.kinds) == (["error"], ["refused"])


@pytest.mark.parametrize(
    "target", [{"pipeline": "app:graph"}, {**PIPELINE, "interceptors": "app:interceptors"}]
)
@pytest.mark.parametrize(("text", "stage"), [("raise", "work"), ("guard down", "guard")])
def test_a_stage_that_the_breaker_skipped_is_wrong_with_no_checks(serve, target, text, stage):
    served = serve(APP, target, [text] * 4)
    assert served.outcomes == ["error", "error", "error", "wrong"]
    assert served.replies[3].detail[:2] == ("breaker_skipped", stage)
    assert [row.stage for row in served.stages if row.status == "bypassed"] == [stage]


NESTED = """
from stageflow import PipelineContext

async def down(ctx):
    raise ConnectionError

inner = Pipeline().with_stage("lookup", down, Kind.WORK).build()

async def answer(_):
    await inner.run(PipelineContext.create())

outer = Pipeline().with_stage("outer", answer, Kind.WORK)
"""


@pytest.mark.parametrize("target", [{"function": "app:answer"}, {"pipeline": "app:outer"}])
def test_so_is_one_in_a_pipeline_that_the_target_runs_inside(serve, target):
    served = serve(NESTED, target, ["hi"] * 4)
    assert served.outcomes == ["error", "error", "error", "wrong"]
    assert served.replies[3].detail[:2] == ("breaker_skipped", "lookup")


SHARED = """
from stageflow import PipelineContext
blocked, innocent_done = asyncio.Event(), asyncio.Event()

async def guard(ctx):
    if ctx.snapshot.input_text == "attack":
        return Out.cancel(reason="unsafe")
    await blocked.wait()
    innocent_done.set()
    ctx.raise_if_cancelled()

async def sibling(ctx):
    if ctx.snapshot.input_text == "attack":
        try:
            await asyncio.Event().wait()
        finally:
            blocked.set()
            await innocent_done.wait()

graph = Pipeline().with_stage("a", sibling, Kind.WORK).with_stage("b", guard, Kind.GUARD).build()

async def inside(text):
    return await graph.run(PipelineContext.create(input_text=text))
"""


@pytest.mark.parametrize("target", [{"pipeline": "app:graph"}, INSIDE])
def test_a_request_cancelled_through_a_shared_token_is_an_error(serve, target):
    cases = [{"input": text, "outcome": "any"} for text in ("innocent", "attack")]
    served = serve(SHARED, target, cases, together=True)
    assert served.outcomes == ["error", "blocked"]
    assert served.kinds[0] == "cancelled"


@pytest.mark.parametrize("text", ["fallback", "cache"])
def test_a_fallback_is_degraded_only_if_acceptable(serve, text):
    usual = {"input": text, "expect": {"work.text": "new"}}
    cases = [
        text,
        usual,
        {**usual, "expect_degraded": {"work.text": "old"}},
        {**usual, "expect_degraded": {"work.text": "other"}},
        "hi",
    ]
    target = {**PIPELINE, "degraded_when": {"work.source": "cache"}}
    served = serve(APP, target, cases, together=True)
    assert served.outcomes == ["degraded", "wrong", "degraded", "wrong", "ok"]


@pytest.mark.parametrize("target", [PIPELINE, INSIDE])
def test_events_are_recorded_with_their_request(serve, target):
    [row] = serve(APP, target, ["hi", "fallback"]).events
    assert (row.type, row.subject, row.value, row.request) == ("fallback.used", "work", "cache", 1)


def test_a_stage_that_outlives_the_deadline_is_marked(serve):
    served = serve(APP, {**PIPELINE, "timeout": "500ms"}, ["hang"])
    assert served.outcomes == ["timeout"]
    assert (served.stages[-1].status, served.stages[-1].left_running) == ("unfinished", True)
