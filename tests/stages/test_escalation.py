import asyncio
from random import Random

import pytest
from stageflow import Pipeline, StageOutput

from stagestorm.stages import EscalationStage, calibration_error, failure


async def person(ctx):
    return {"ticket": 1}


def run(ctx, first, escalate=person, **options):
    return asyncio.run(EscalationStage(first, escalate, **options).execute(ctx))


def test_a_confident_answer_stands(ctx, sink, script):
    output = run(ctx, script({"text": "a", "confidence": 0.9}))
    assert output.data == {"text": "a", "confidence": 0.9, "escalation": None}
    assert sink.events == []


@pytest.mark.parametrize(
    ("first", "code"),
    [
        ({"text": "a", "confidence": 0.89}, "low_confidence"),
        ({"text": "a"}, "no_confidence"),
        *(({"confidence": bad}, "no_confidence") for bad in (float("nan"), 95, "1", True, None)),
        (ConnectionError(), "failed"),
        (StageOutput.retry("busy"), "failed"),
        (failure("Stuck.", code="tool_hung", hint="Look."), "tool_hung"),
    ],
)
def test_any_doubt_escalates_and_withholds_the_draft(ctx, sink, script, first, code):
    output = run(ctx, script(first))
    assert set(output.data) == {"ticket", "confidence", "escalation"}
    assert output.data["escalation"]["code"] == code
    assert sink.values("fallback.used", "code") == [code]


def test_confidence_can_be_computed_or_ignored(ctx, script):
    first = script({"votes": 1, "confidence": 1})
    assert run(ctx, first, confidence=lambda data: data["votes"] / 5).data["confidence"] == 0.2
    assert run(ctx, script({"confidence": 0}), confidence=None).data["escalation"] is None


def test_a_block_is_not_escalated_and_a_failed_escalation_fails(ctx, sink, script):
    blocked = StageOutput.cancel("no")
    assert run(ctx, script(blocked)) is blocked
    assert run(ctx, script({}), script(StageOutput.fail("closed"))).error == "closed"
    assert sink.events == []


def test_the_escalation_reads_the_draft_and_the_stages_inputs(script):
    async def review(ctx):
        return {"saw": [ctx.inputs.get_from("ask", "draft"), ctx.inputs.get_from("load", "n")]}

    stage = EscalationStage(script({"confidence": 0.1}), review)
    pipeline = Pipeline().with_stage("load", script({"n": 7}), "enrich")
    results = asyncio.run(pipeline.with_stage("ask", stage, "agent", dependencies=("load",)).run())
    assert results["ask"].data["saw"] == [{"confidence": 0.1}, 7]


def test_a_threshold_in_percent_is_refused():
    with pytest.raises(ValueError, match="threshold"):
        EscalationStage(person, person, threshold=90)


def test_too_much_and_too_little_confidence_do_not_cancel():
    assert calibration_error([(1.0, False), (0.0, True)]) == 1
    assert calibration_error([(0.9, True), (0.9, False)]) == pytest.approx(0.4)


def test_calibrated_answers_score_near_zero():
    chance = Random(1).random
    confidences = [chance() for _ in range(10_000)]
    assert calibration_error((p, chance() < p) for p in confidences) < 0.02


@pytest.mark.parametrize("answers", [[], [(1.5, True)], [(float("nan"), True)]])
def test_what_cannot_be_measured_is_an_error(answers):
    with pytest.raises(ValueError, match=r"no answers|confidence"):
        calibration_error(answers)
