import asyncio

import pytest
from stageflow import Pipeline, StageOutput
from stageflow.testing import create_test_stage_context

from stagestorm.stages import ValidatingGuard

MADE = StageOutput.ok(n=1)


def validate(check, made=MADE, **options):
    ctx = create_test_stage_context(prior_outputs={"make": made} if made else {})
    return asyncio.run(ValidatingGuard("make", check, **options).execute(ctx))


def test_valid_data_is_passed_on_in_a_pipeline():
    async def make(ctx):
        return MADE

    async def is_one(data):
        return data["n"] == 1

    pipeline = (
        Pipeline()
        .with_stage("make", make, "transform")
        .with_stage("valid", ValidatingGuard("make", is_one), "guard", dependencies=("make",))
    )
    assert asyncio.run(pipeline.run())["valid"].data == {"n": 1}


@pytest.mark.parametrize(
    ("check", "code", "says"),
    [
        (lambda data: False, "invalid_output", "did not hold"),
        (lambda data: "", "invalid_output", "did not hold"),
        (lambda data: "Too few.", "invalid_output", "Too few."),
        (lambda data: int("x"), "invalid_output", "ValueError"),
        (lambda data: None, "check_broken", "NoneType"),
        (lambda data: 1, "check_broken", "int"),
        (lambda data: data["m"], "check_broken", "KeyError"),
    ],
)
def test_only_true_passes(check, code, says):
    output = validate(check)
    assert (output.status, output.data["code"]) == ("fail", code)
    assert says in output.error


@pytest.mark.parametrize("made", [None, StageOutput.retry("busy"), StageOutput.skip("no need")])
def test_a_stage_that_made_nothing_does_not_pass(made):
    output = validate(lambda data: True, made)
    assert (output.status, output.data["code"]) == ("fail", "nothing_to_check")


def test_it_can_block_but_a_broken_check_still_fails():
    assert validate(lambda data: False, on_invalid="block").status == "cancel"
    assert validate(lambda data: None, on_invalid="block").status == "fail"
