"""Real pipelines that provoke each finding, and their healthy twins."""

import pytest

from command import Command, run
from stagestorm.reference.flawed import FLAWS

pytestmark = pytest.mark.long

ABOUT_THE_RUN = {"embedded_proxy", "errors_not_judged"}

FLAWED = """
    target: {pipeline: "stagestorm.reference.flawed:build", actors: 1, timeout: 3s}
    dependencies:
      search: {simulate: {api: openai, latency: 5ms}, env: SEARCH_URL}
      llm: {simulate: {api: openai, latency: 5ms}, env: OPENAI_BASE_URL}
    cases: ["Where is order {request_id}?"]
    load: {arrivals: uniform, phases: [{name: steady, rate: 30/s, duration: 18s}]}
    faults:
      - {name: throttled, type: http_status, status: 429, retry_after: 1s, share: 30%,
         dependency: llm, start: 2s, duration: 4s}
      - {name: down, type: http_status, status: 503, dependency: search, start: 9s, duration: 2s}
    expect:
      - error_rate < 50%
      - fallback_rate > 50% during down
      - status_429(dependency=llm) > 10 during throttled
      - breaker_open_time < 1.5s during down
      - breaker_close_time < 4s after down
      - memory_growth < 25MB after down
"""


def kinds(done):
    return {finding["kind"] for finding in done.summary["findings"]} - ABOUT_THE_RUN


def failed(done):
    return [j["text"] for j in done.summary["expectations"] if j["verdict"] != "pass"]


def test_each_flaw_is_found(tmp_path):
    done = run(tmp_path, FLAWED, "--set", f"target.args.flaws=[{', '.join(FLAWS)}]")
    assert kinds(done) == set(FLAWS), done.stdout
    texts = {finding["kind"]: finding["text"] for finding in done.summary["findings"]}
    assert "render" in texts["event_loop_blocked"]
    assert "audit" in texts["work_after_deadline"]
    stated = ["breaker_close_time < 4s after down", "memory_growth < 25MB after down"]
    assert failed(done) == [*stated, "recovery after down"]


def test_the_healthy_twin_raises_none(tmp_path):
    done = run(tmp_path, FLAWED)
    assert (done.code, kinds(done)) == (0, set()), done.stdout


@pytest.mark.parametrize(
    ("plan", "code", "recovery", "found"),
    [
        ("retry-storm", 0, "recovered", set()),
        ("retry-storm-fragile", 1, "never", {"metastable", "retry_storm"}),
    ],
)
def test_a_retry_budget_cures_a_lasting_outage(tmp_path, plan, code, recovery, found):
    done = Command(tmp_path, "run", plan, "--out", "out").finish()
    blip = done.summary["windows"]["blip"]
    assert (done.code, blip["recovery"], kinds(done)) == (code, recovery, found), done.stdout


def test_failing_two_attempts_of_three_triples_the_calls(tmp_path):
    plan = """
        target: {pipeline: "stagestorm.reference.flawed:build", actors: 1, timeout: 3s}
        dependencies:
          search: {simulate: {api: openai, latency: 5ms}, env: SEARCH_URL}
          llm: {simulate: {api: openai, latency: 5ms}, env: OPENAI_BASE_URL}
        cases: ["Where is order {request_id}?"]
        load: {arrivals: uniform, phases: [{name: steady, rate: 20/s, duration: 7s}]}
        faults:
          - {name: flaky, type: fail_first, attempts: 2, dependency: llm, start: 2s, duration: 4s}
        expect: ["amplification(dependency=llm) < 1.5 during flaky"]
    """
    done = run(tmp_path, plan)
    calls = done.summary["windows"]["flaky"]["dependencies"]
    assert (done.code, done.outcomes) == (1, {"ok": 140}), done.stdout
    assert calls["llm"]["amplification"] == pytest.approx(3, abs=0.3)
    assert calls["search"]["amplification"] == pytest.approx(1, abs=0.15)


def test_a_function_that_outlives_its_deadline_is_found(tmp_path):
    plan = """
        target: {function: "stagestorm.reference.flawed:export", actors: 1, timeout: 300ms}
        load: {arrivals: uniform, phases: [{name: steady, rate: 5/s, duration: 3s}]}
    """
    assert kinds(run(tmp_path, plan)) == {"work_after_deadline"}
