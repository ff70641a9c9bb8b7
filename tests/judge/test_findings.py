import pytest

from recordings import fault, judged, over_time, request
from stagestorm.record.events import FAULT_ENDED, FAULT_STARTED
from stagestorm.record.rows import EventRow

OUTAGE = fault("outage", 4, 2)


def kinds(summary):
    return [finding.kind for finding in summary.findings]


def during_the_outage(row):
    return over_time(lambda due_s: row if 4 <= due_s < 6 else request(), seconds=10)


@pytest.mark.parametrize(
    ("row", "found"),
    [(request(), ["fault_unfelt"]), (request(latency_ms=90), []), (request("degraded"), [])],
)
def test_a_fault_that_changed_nothing_is_pointed_out(tmp_path, row, found):
    assert kinds(judged(tmp_path, during_the_outage(row), faults=[OUTAGE])) == found


def test_a_retry_shows_that_a_fault_was_felt(tmp_path):
    events = [
        EventRow(4, FAULT_STARTED, "outage"),
        EventRow(5, "retry.scheduled"),
        EventRow(6, FAULT_ENDED, "outage"),
    ]
    assert (
        kinds(judged(tmp_path, during_the_outage(request()), faults=[OUTAGE], events=events)) == []
    )


@pytest.mark.parametrize(
    ("expect", "found"), [([], ["errors_not_judged"]), (["error_rate <= 100% during outage"], [])]
)
def test_errors_that_no_bound_covers_are_pointed_out(tmp_path, expect, found):
    rows = during_the_outage(request("error"))
    assert kinds(judged(tmp_path, rows, expect, faults=[OUTAGE])) == found


def test_cases_that_were_never_sent_are_pointed_out(tmp_path):
    (finding,) = judged(tmp_path, [request()] * 5, outline={"cases": 3}).findings
    assert "2 of the 3 cases" in finding.text


def test_a_closed_loop_is_labelled(tmp_path):
    summary = judged(tmp_path, [request()], outline={"closed_loop": True})
    assert (summary.loop, kinds(summary)) == ("closed", ["closed_loop"])
