import pytest

SERVER = "\ntarget: {openai: {simulate: openai}}"
TAGGED = "\ncases: [{input: a, tags: [attack]}]"


@pytest.mark.parametrize(
    ("condition", "fix"),
    [
        ("error_rate < 5%", "error_rate >= 5%"),
        ("wrong == 0", "wrong > 0"),
        ("wrong_rate(tag=attack) <= 1%", "wrong_rate(tag=attack) > 1%"),
        ("goodput > 90%", "goodput <= 90%"),
        ("goodput == 100%", "goodput < 100%"),
        ("goodput >= 5/s", "goodput < 5/s"),
        ("qps > 0", "qps <= 0"),
        ("ok_rate > 90%", "ok_rate <= 90%"),
        ("p95 < 1s", "p95 >= 1s"),
        ("ttft_p95 < 1s", "ttft_p95 >= 1s"),
        ("tokens_per_s_p5 > 5", "tokens_per_s_p5 <= 5"),
        ("status_5xx_rate < 1%", "status_5xx_rate >= 1%"),
        ("status_200_rate > 99%", "status_200_rate <= 99%"),
    ],
)
def test_an_abort_written_like_an_expectation_is_refused_with_its_fix(
    load, problems, condition, fix
):
    [problem] = problems(f"abort: ['{condition}']{SERVER}{TAGGED}")
    assert "true of a healthy target" in problem
    assert f"'{fix}'" in problem
    assert load(f"abort: ['{fix}']{SERVER}{TAGGED}").plan.abort_conditions[0].text == fix


@pytest.mark.parametrize(
    "condition", ["qps > 500", "blocked_rate(tag=attack) < 90%", "ok_rate(tag=attack) > 10%"]
)
def test_what_may_be_bad_either_way_is_allowed(load, condition):
    assert load(f"abort: ['{condition}']{TAGGED}").plan.abort_conditions[0].text == condition
