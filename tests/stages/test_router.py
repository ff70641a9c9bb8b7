import asyncio
import json
from hashlib import sha256

import numpy as np
import pytest
from stageflow import Pipeline, StageOutput, UnifiedStageExecutionError, stage

from stagestorm.stages import ExplainableRouter, RouteVote, failure_data


def router(vote, **options):
    return ExplainableRouter(
        vote, **{"routes": ["a", "b"], "default": "triage", "policy": "v1", **options}
    )


def for_a(ctx):
    yield RouteVote("a", "always")


def run(*stages, text="hello", **options):
    return asyncio.run(Pipeline.from_stages(*stages).run(input_text=text, **options))["route"].data


@pytest.mark.parametrize(
    ("votes", "decision"),
    [
        ([("a", "x", 0.9)], ("a", "x", 0.9)),
        ([("a", "x", 0.6)], ("a", "x", 0.6)),
        ([("a", "x", 0.7), ("a", "y", 0.9), ("a", "z", 0.1)], ("a", "y", 0.9)),
        ([("a", "x", 0.25), ("b", "y", 1)], ("b", "y", 0.8)),
        ([("a", "x", 1), ("b", "y", 1)], ("triage", "low_confidence", 0.5)),
        ([("a", "x", 0.3)], ("triage", "low_confidence", 0.3)),
        ([("triage", "asked", 1)], ("triage", "asked", 1)),
        ([("admin", "x", 1), ("a", "y", 0.7)], ("a", "y", 0.7)),
        ([("admin", "x", 1)], ("triage", "not_allowed", 0)),
        ([("a", "x", 0)], ("triage", "no_match", 0)),
        ([], ("triage", "no_match", 0)),
    ],
)
def test_each_decision_has_a_reason_and_a_confidence(ctx, sink, votes, decision):
    data = asyncio.run(router(lambda _: [RouteVote(*vote) for vote in votes]).execute(ctx)).data
    assert (data["route"], data["reason_code"], data["confidence"]) == decision
    assert [tuple(vote.values()) for vote in data["audit"]["votes"]] == votes
    assert sink.values("route.decided", "route") == [decision[0]]
    assert sink.values("route.decided", "policy") == [data["policy"]] == ["v1"]


def test_the_record_is_json_and_holds_no_input():
    records = []
    data = run(stage("route", router(for_a, audit=records.append)), text="my secret")
    assert records == [data["audit"]] == json.loads(json.dumps(records))
    assert records[0]["input_sha256"] == sha256(b"my secret").hexdigest()
    assert "secret" not in str(records)


def test_text_that_is_not_valid_unicode_is_routed():
    assert run(stage("route", router(for_a)), text="\ud800")["route"] == "a"


def test_no_route_is_taken_without_its_record(sink):
    async def store(record):
        raise OSError("disk full")

    with pytest.raises(UnifiedStageExecutionError, match="disk full") as failed:
        run(stage("route", router(for_a, audit=store)), event_sink=sink)
    assert failure_data(failed.value)["code"] == "audit_failed"
    assert sink.values("route.decided", "route") == []


def test_it_decides_once_its_guard_has_passed(script):
    guarded = stage("route", router(for_a, guard="guard"), after="guard")
    assert run(stage("guard", script(None), "guard"), guarded)["route"] == "a"


@pytest.mark.parametrize(
    ("verdict", "after"),
    [(None, ()), (StageOutput.skip("off"), "guard"), (StageOutput.retry("busy"), "guard")],
)
def test_it_never_sees_an_input_that_its_guard_has_not_passed(script, verdict, after):
    seen = []
    guarded = stage("route", router(seen.append, guard="guard"), after=after)
    with pytest.raises(UnifiedStageExecutionError) as failed:
        run(stage("guard", script(verdict), "guard"), guarded)
    assert (failure_data(failed.value)["code"], seen) == ("route_unguarded", [])


def test_an_audit_store_that_is_still_empty_gets_the_record_as_json():
    class Store(list):
        __call__ = list.append

    routing = router(lambda _: [RouteVote("a", "x", np.float32(0.75))], audit=(store := Store()))
    run(stage("route", routing))
    assert json.loads(json.dumps(store))[0]["votes"][0]["score"] == 0.75


async def returning(ctx):
    await asyncio.sleep(0)
    return [RouteVote(ctx.snapshot.input_text, "named")]


async def yielding(ctx):
    yield (await returning(ctx))[0]


@pytest.mark.parametrize("vote", [returning, yielding])
def test_decisions_that_overlap_stay_apart(vote):
    pipeline = Pipeline().with_stage("route", router(vote))

    async def overlap():
        return await asyncio.gather(*(pipeline.run(input_text=text) for text in "abba"))

    assert [results["route"].data["route"] for results in asyncio.run(overlap())] == list("abba")


@pytest.mark.parametrize("votes", [None, "a", RouteVote("a", "x"), [("a", "x")]])
def test_what_is_no_vote_is_named(ctx, votes):
    with pytest.raises(TypeError, match="`vote` must return or yield RouteVotes"):
        asyncio.run(router(lambda _: votes).execute(ctx))


@pytest.mark.parametrize("vote", [("a", "x", 1.1), ("a", "x", float("nan")), ("", "x"), ("a", "")])
def test_a_bad_vote_is_refused(vote):
    with pytest.raises(ValueError, match="must be"):
        RouteVote(*vote)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("routes", "ab"),
        ("routes", iter("ab")),
        ("default", ""),
        ("policy", None),
        ("min_confidence", 2),
        ("audit", []),
    ],
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises(ValueError, match=f"`{name}` must be"):
        router(for_a, **{name: value})
