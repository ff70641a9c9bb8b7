from pathlib import Path

import pytest

from stagestorm.errors import SetupError

HTTP = "target: {http: 'http://127.0.0.1:8000'}"
OPENAI = "target: {openai: {simulate: openai}}"
LOCUSTFILE = "target: {timeout: 1s}\nload: {locustfile: users.py, users: 1}"
FUNCTION = "target: {function: 'app:answer'}"


@pytest.fixture(autouse=True)
def locustfile(load):
    Path("users.py").touch()


@pytest.mark.parametrize(
    ("target", "bound", "said"),
    [
        (HTTP, "peak_memory < 500MB", "a server target runs in none"),
        (OPENAI, "Peak_Memory < 500MB", "a server target runs in none"),
        (HTTP, "memory_growth < 5MB", "a server target runs in none"),
        (HTTP, "fallback_rate < 5%", "target.degraded_when"),
        (HTTP, "degraded == 0", "target.degraded_when"),
        (OPENAI, "degraded_rate < 5%", "target.degraded_when"),
        (HTTP, "blocked_rate < 5%", "status_403_rate"),
        (HTTP, "breaker_open_time < 1s during calm", "do not show its breakers"),
        (LOCUSTFILE, "ttft_p95 < 1s", "do not show ttft_p95"),
        (LOCUSTFILE, "peak_memory < 500MB", "do not show peak_memory"),
        (LOCUSTFILE, "fallback_rate < 5%", "do not show fallback_rate"),
        (LOCUSTFILE, "blocked == 0", "do not show blocked"),
    ],
)
def test_a_bound_on_what_the_target_cannot_show_is_refused(problems, target, bound, said):
    [problem] = problems(f"expect: [{bound}]\n{target}")
    assert problem.startswith("plan.yaml:1: ")
    assert said in problem


def test_degraded_when_cannot_compare_with_a_baseline(load):
    with pytest.raises(SetupError) as refusal:
        load(f"{HTTP[:-1]}, degraded_when: {{source: {{consistent: true}}}}}}")
    assert [each.key for each in refusal.value.problems] == [("target", "degraded_when", "source")]


@pytest.mark.parametrize("blank", ["[]", "''", "false", "False", "0", "{}"])
def test_a_blank_degraded_when_does_not_show_fallbacks(load, blank):
    target = f"{HTTP[:-1]}, degraded_when: {blank}}}"
    load(target)
    with pytest.raises(SetupError) as refusal:
        load(f"expect: [fallback_rate < 5%]\n{target}")
    assert [problem.key for problem in refusal.value.problems] == [("expect", 0)]


def test_so_is_a_guard_rail(problems):
    [problem] = problems(f"abort: [peak_memory > 2GB]\n{HTTP}")
    assert "a server target runs in none" in problem


@pytest.mark.parametrize(
    ("target", "bound"),
    [
        (FUNCTION, "peak_memory < 500MB"),
        (FUNCTION, "fallback_rate < 5%"),
        (FUNCTION, "blocked == 0"),
        (FUNCTION, "ttft_p95 < 1s"),
        (HTTP, "token_gap_p95 < 1s"),
        (OPENAI, "blocked_rate < 5%"),
        (f"{HTTP[:-1]}, degraded_when: {{source: cache}}}}", "fallback_rate < 5%"),
        (f"{HTTP[:-1]}, degraded_when: {{$: []}}}}", "fallback_rate < 5%"),
        (f"{HTTP}\nmetrics: {{peak_memory: 'mine:peak'}}", "peak_memory < 500"),
        (LOCUSTFILE, "error_rate < 1%"),
    ],
)
def test_what_it_can_show_is_taken(load, target, bound):
    assert load(f"expect: [{bound}]\n{target}").outline.expectations == (bound,)


@pytest.mark.parametrize(
    "case", ["{input: b, outcome: blocked}", "{turns: [{input: b, outcome: blocked}, c]}"]
)
def test_a_case_that_an_http_target_must_block_is_refused(load, problems, case):
    cases = f"cases:\n- {{input: a, outcome: any}}\n- {case}"
    [problem] = problems(f"{cases}\n{HTTP}")
    assert problem.startswith("plan.yaml:3: ")
    assert "no reply of an http target counts as blocked" in problem
    assert load(f"{cases}\n{OPENAI}").outline.cases == 2
