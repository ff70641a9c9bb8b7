"""The metrics that are made of the calls to a dependency."""

import pytest

from recordings import judged, request
from stagestorm.judge.expectations import Expectation, judge_expectation
from stagestorm.judge.grammar import parse_clause
from stagestorm.judge.ledger import Ledger
from stagestorm.judge.scope import Scope
from stagestorm.record.manifest import Outline, Window
from stagestorm.record.recent import RecentRows
from stagestorm.record.rows import CallRow
from stagestorm.report.tables import calls_table

REQUESTS = [request()] * 100


def call(at_s, status=200, dependency="llm"):
    return CallRow(at_s, dependency, "POST", "/", 1, status, 5.0)


def on_llm(connections=""):
    return Window("blip", "fault", 4, 2, aim="llm", on_dependency=True, connections=connections)


ONE_EACH = [call(index / 10) for index in range(100)]
RETRIED = [*ONE_EACH, *(call(4 + index / 20, 429) for index in range(40))]


def check(folder, expected, rows=REQUESTS, counted=("llm",), **options):
    summary = judged(folder, rows, expected, outline={"counted": counted}, **options)
    assert {j.text: j.verdict for j in summary.expectations if not j.implied} == expected
    return summary


def test_calls_and_statuses_are_counted_by_window(tmp_path):
    expected = {
        "amplification(dependency=llm) < 1.5 during blip": "fail",
        "amplification == 3x during blip": "pass",
        "amplification < 1.5 after blip": "pass",
        "amplification(dependency=db) < 9": "inconclusive",
        "status_429 == 40": "pass",
        "status_4xx(dependency=llm) == 0 after blip": "pass",
        "status_429_rate > 60% during blip": "pass",
        "status_429(dependency=db) == 0": "inconclusive",
    }
    calls = [call(-1), *RETRIED]
    summary = check(tmp_path, expected, calls=calls, faults=[on_llm()])
    assert summary.as_json()["windows"]["blip"]["dependencies"]["llm"] == {
        "calls": 60, "amplification": 3, "statuses": {"200": 20, "429": 40}, "at_least": False,
    }  # fmt: skip
    assert ["llm", "⚡blip", "60", "3.00", "20 × 200, 40 × 429"] in calls_table(summary, True).rows


def test_a_count_behind_a_tcp_fault_is_a_lower_bound(tmp_path):
    expected = {
        "amplification < 5 during blip": "inconclusive",
        "amplification < 5": "inconclusive",
        "amplification < 2 during blip": "fail",
        "amplification > 2 during blip": "pass",
        "amplification < 2 after blip": "pass",
    }
    check(tmp_path, expected, calls=RETRIED, faults=[on_llm("broken")])


@pytest.mark.parametrize(("outcome", "verdict"), [("ok", "pass"), ("timeout", "inconclusive")])
def test_latency_may_hold_calls_back_unless_all_were_served(tmp_path, outcome, verdict):
    rows = [*REQUESTS[:50], request(outcome), *REQUESTS[51:]]
    expected = {"amplification < 1.5 during blip": verdict, "amplification < 1.5": "pass"}
    check(tmp_path, expected, rows, calls=ONE_EACH, faults=[on_llm("slowed")])


def test_a_dependency_must_be_named_among_several_and_must_have_been_called(tmp_path):
    expected = {
        "amplification < 2": "inconclusive",
        "amplification(dependency=db) < 2": "inconclusive",
        "status_429 == 40": "pass",
    }
    check(tmp_path, expected, counted=("llm", "db"), calls=RETRIED)


def test_unsent_requests_do_not_thin_the_calls_out(tmp_path):
    expected = {"amplification < 1.5": "inconclusive", "status_429 == 0": "inconclusive"}
    check(tmp_path, expected, [request(), request("unsent")] * 50, calls=ONE_EACH)


@pytest.mark.parametrize("calls", [[], [call(0, None)], [call(0, 429)]])
def test_an_excerpt_counts_the_calls_that_ended_in_it(tmp_path, calls):
    excerpt = RecentRows(1).between(0, 1)
    excerpt.tables.update(requests=[request()._replace(due_s=5.5)], calls=calls)
    phases = (Window("all", "phase", 0, 10),)
    outline = Outline("test", 1, 5, phases, counted=("llm",), routes={"billing": [0]})
    requests = Ledger(excerpt.saved(tmp_path, outline, 0.0)).select(Scope(5, 6))
    observed = {
        metric: judge_expectation(Expectation.of(parse_clause(f"{metric} == 0{unit}")), requests)
        for metric, unit in [
            *(("amplification", ""), ("status_429", ""), ("memory_growth", "B")),
            *(("fallback_rate", "%"), ("route_accuracy", "%")),
        ]
    }
    assert observed["amplification"].observed == (1 if calls else None)
    assert observed["status_429"].observed == (1 if calls and calls[0].status else None)
