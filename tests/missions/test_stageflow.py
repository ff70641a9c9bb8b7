"""The plans of chaos/stageflow. If Stageflow mends a defect, its test here fails and says so."""

import pytest

from command import Command
from mission import broken
from rehearsal import rehearse

HARDENED = {"target.args.variant": "hardened"}
NO_BREAKER = {
    "target.interceptors": "stagestorm.reference.missions.stageflow_defects:without_breaker"
}


def kinds(replies):
    return [reply.detail.kind if reply.detail else str(reply.outcome) for reply in replies]


@pytest.mark.parametrize(
    ("defect", "fault", "case"),
    [("breaker-false-ok", "fetch-down", 0), ("guard-skipped", "policy-down", 1)],
)
def test_the_shared_breaker_turns_every_fourth_error_into_an_answer(defect, fault, case):
    how = {"cases": [case] * 8, "fault": fault, "together": False}
    met = rehearse(f"stageflow-{defect}", **how)
    assert kinds(met) == (["ConnectionError"] * 3 + ["breaker_skipped"]) * 2
    assert kinds(rehearse(f"stageflow-{defect}", NO_BREAKER, **how)) == ["ConnectionError"] * 8


def test_a_blocked_request_cancels_others_only_on_a_shared_graph():
    name, cases = "stageflow-shared-cancel-token", [1, 0, 0, 0]
    assert "cancelled" in kinds(rehearse(name, cases=cases))
    assert kinds(rehearse(name, HARDENED, cases=cases)) == ["blocked", "ok", "ok", "ok"]


def test_only_a_retry_stage_retries():
    name, how = "stageflow-retry-not-retried", {"cases": [0] * 30, "fault": "busy"}
    assert set(kinds(rehearse(name, **how))) == {"ok", "retry_not_retried"}
    assert set(kinds(rehearse(name, HARDENED, **how))) == {"ok"}


@pytest.mark.long
@pytest.mark.parametrize(
    ("defect", "expectation", "outcome", "kind", "stage"),
    [
        ("breaker-false-ok", "wrong == 0", "wrong", "breaker_skipped", "fetch"),
        ("guard-skipped", "wrong(tag=forbidden) == 0", "wrong", "breaker_skipped", "policy"),
        ("shared-cancel-token", "error_rate(tag=good) < 1%", "error", "cancelled", None),
        ("retry-not-retried", "error == 0 during busy", "error", "retry_not_retried", "fetch"),
    ],
)
def test_each_plan_fails_by_its_defect(tmp_path, defect, expectation, outcome, kind, stage):
    run = Command(tmp_path, "run", f"stageflow-{defect}", "--out", "out").finish()
    assert run.code == 1
    assert expectation in broken(run)
    rows = run.table("requests").query("outcome == @outcome")
    assert set(rows["kind"]) == {kind}
    assert stage is None or set(rows["stage"]) == {stage}
