import pytest

from stagestorm.errors import SetupError
from stagestorm.outcomes import Outcome

PIPELINE = {"pipeline": "app:pipeline"}
APP = """
from stagestorm.stages import FallbackChainStage, RetryStage

calls = []

async def search(ctx):
    calls.append(ctx.stage_name)
    return {"documents": ["a"], "best": {"text": "a", "score": 0.9}}

async def cached(ctx):
    return {"documents": ["old"]}

shared = RetryStage(search, attempts=3, attempt_timeout_s=0.05, backoff_s=0, budget=None)
chain = FallbackChainStage({"primary": shared, "cache": cached})
twice = FallbackChainStage({"first": shared, "second": shared})
pipeline = (
    Pipeline()
    .with_stage("plain", search, Kind.WORK)
    .with_stage("retrieve", chain, Kind.WORK, dependencies=("plain",))
    .with_stage("again", shared, Kind.WORK, dependencies=("retrieve",))
    .with_stage("twice", twice, Kind.WORK, dependencies=("again",))
)
graph = pipeline.build()
"""


def fault(kind, **keys):
    return {"name": kind, "type": f"stage_{kind}", "start": "0s", "duration": "30s", **keys}


def durations_ms(served, stage):
    return [row.duration_ms for row in served.stages if row.stage == stage]


@pytest.mark.parametrize(
    ("keys", "kind"),
    [
        ({}, "ConnectionError"),
        ({"error": "KeyError"}, "KeyError"),
        ({"error": "queue:Full"}, "Full"),
        ({"error": "fail()"}, "stage_failed"),
        ({"error": "retry()"}, "retry_not_retried"),
    ],
)
def test_an_error_takes_the_place_of_the_stage(serve, keys, kind):
    served = serve(APP, PIPELINE, faults=[fault("error", stage="plain", **keys)])
    assert (served.kinds, served.replies[0].detail.stage) == ([kind], "plain")
    assert "plain" not in served.app.calls
    assert served.hits == {"error": 1}


def test_delays_add_up_and_count_in_the_time_of_the_stage(serve):
    faults = [fault("delay", name=name, stage="plain", delay="40ms") for name in "ab"]
    served = serve(APP, PIPELINE, faults=faults)
    assert served.outcomes == [Outcome.OK]
    assert durations_ms(served, "plain")[0] > 70


def test_a_hang_lasts_until_it_is_lifted(serve):
    served = serve(APP, PIPELINE, faults=[fault("hang", stage="plain", duration="300ms")])
    assert served.outcomes == [Outcome.OK]
    assert durations_ms(served, "plain")[0] > 100


def test_empty_keeps_the_shape(serve):
    case = {"input": "hi", "expect": {"plain.best.score": 0, "plain.best.text": ""}}
    wanting = {"input": "hi", "expect": {"plain.documents": {"not_empty": True}}}
    served = serve(APP, PIPELINE, [case, wanting], faults=[fault("empty", stage="plain")])
    assert served.outcomes == [Outcome.OK, Outcome.WRONG]


@pytest.mark.parametrize("built", ["app:pipeline", "app:graph"])
@pytest.mark.parametrize("path", ["retrieve.primary", "retrieve.primary.attempt"])
@pytest.mark.parametrize("kind", ["error", "hang"])
def test_it_lands_inside_the_retry_and_spares_others_that_share_it(serve, built, path, kind):
    served = serve(APP, {"pipeline": built}, faults=[fault(kind, stage=path)])
    assert served.outcomes == [Outcome.DEGRADED]
    assert served.hits == {kind: 3}
    assert served.app.calls == ["plain", "again", "twice"]


def test_it_spares_another_tier_that_shares_the_wrapper(serve):
    served = serve(APP, PIPELINE, faults=[fault("error", stage="twice.first")])
    assert (served.outcomes, served.hits) == ([Outcome.DEGRADED], {"error": 3})


@pytest.mark.parametrize(("stage", "hits"), [("retrieve", 1), ("again", 3)])
def test_a_chain_is_faulted_from_outside_and_a_retry_from_inside(serve, stage, hits):
    served = serve(APP, PIPELINE, faults=[fault("error", stage=stage)])
    assert (served.outcomes, served.hits) == ([Outcome.ERROR], {"error": hits})


def test_a_share_is_seeded(serve):
    def outcomes(seed, together):
        faults = [fault("error", call="app:answer", share="30%")]
        source, cases = "async def answer(text): return text", ["hi"] * 150
        target = {"function": "app:answer"}
        return serve(source, target, cases, faults=faults, seed=seed, together=together).outcomes

    first = outcomes(1, together=True)
    assert 25 < first.count(Outcome.ERROR) < 65
    assert first == outcomes(1, together=False) != outcomes(2, together=True)


@pytest.mark.parametrize("aim", [{"stage": "again"}, {"call": "app:search"}])
def test_a_share_of_nothing_installs_nothing(serve, aim):
    def untouched(app):
        return app.shared.parts["attempt"] is app.search and app.search.__code__.co_argcount == 1

    served = serve(APP, PIPELINE, faults=[fault("error", share="0%", **aim)], until=untouched)
    assert (served.outcomes, served.hits) == ([Outcome.OK], {})


def test_a_fault_does_nothing_before_it_starts(serve):
    served = serve(APP, PIPELINE, faults=[fault("error", stage="again", start="20s")])
    assert (served.outcomes, served.hits) == ([Outcome.OK], {})


def test_call_reaches_a_stage_of_a_graph_that_was_built_on_import(serve):
    served = serve(APP, {"pipeline": "app:graph"}, faults=[fault("error", call="app:search")])
    assert served.kinds == ["ConnectionError"]


@pytest.mark.parametrize(
    ("keys", "key", "words"),
    [
        ({"stage": "retreive.primary"}, "stage", "Did you mean 'retrieve'?"),
        ({"stage": "retrieve.primry", "share": "0%"}, "stage", "Did you mean 'primary'?"),
        ({"stage": "plain.inner"}, "stage", "plain has no parts"),
        ({"call": "app:serch"}, "call", "Did you mean 'search'?"),
        ({"call": "app:RetryStage"}, "call", "is a class"),
        ({"call": "time:sleep"}, "call", "not a function written in Python"),
        ({"call": "asyncio:sleep"}, "call", "Stagestorm itself"),
        ({"stage": "plain", "error": "TimeoutErr"}, "error", "Did you mean 'TimeoutError'?"),
        ({"stage": "plain", "error": "app:calls"}, "error", "not an exception class"),
        ({"stage": "plain", "error": "json:JSONDecodeError"}, "error", "cannot be made"),
        ({"call": "app:search", "error": "fail()"}, None, "only a stage"),
        ({}, None, "exactly one of stage, call"),
    ],
)
def test_a_bad_aim_is_refused(serve, keys, key, words):
    with pytest.raises(SetupError) as refusal:
        serve(APP, PIPELINE, faults=[fault("error", **keys)])
    (problem,) = refusal.value.problems
    assert problem.key == ("faults", 0, *([key] if key else []))
    assert words in problem.message


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ({"function": "app:search"}, "only a pipeline target has stages"),
        ({"http": {"url": "http://127.0.0.1:1"}}, "needs a pipeline or a function"),
    ],
)
def test_other_targets_have_no_stages(serve, target, words):
    with pytest.raises(SetupError, match=words):
        serve(APP, target, faults=[fault("hang", stage="plain")])
