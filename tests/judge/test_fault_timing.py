"""A fault whose calls the sockets did not show counts only if the recording shows one."""

import pytest

from recordings import fault, judged, over_time, request
from stagestorm.record.events import FAULT_ENDED, FAULT_STARTED
from stagestorm.record.fault_problems import CallsUnseen, NoCall
from stagestorm.record.manifest import Window
from stagestorm.record.rows import CallRow, EventRow

OUTAGE = fault("outage", 4, 2)
UNSEEN = CallsUnseen("outage", "db", ("db",))


def is_inconclusive(folder, during, problem=UNSEEN, faults=(OUTAGE,), usual=request, **more):
    rows = over_time(lambda due_s: during if 4 <= due_s < 6 else usual(), seconds=10)
    return str(problem) in judged(folder, rows, faults=faults, problems=(problem,), **more).reasons


@pytest.mark.parametrize(
    ("during", "stands"),
    [
        (request(), True),
        (request(latency_ms=25), True),
        (request(latency_ms=90), False),
        (request("degraded"), False),
        (request("error"), False),
    ],
)
def test_requests_that_went_worse_settle_it(tmp_path, during, stands):
    assert is_inconclusive(tmp_path, during) is stands


def test_they_do_not_if_another_fault_may_be_why(tmp_path):
    assert is_inconclusive(tmp_path, request("error"), faults=(OUTAGE, fault("other", 3.5, 3)))


def test_nor_if_they_always_go_so(tmp_path):
    assert is_inconclusive(tmp_path, request("degraded"), usual=lambda: request("degraded"))


def test_nor_if_the_sockets_were_seen_to_be_idle(tmp_path):
    assert is_inconclusive(tmp_path, request("error"), NoCall("outage", "db"))


def test_a_retry_settles_it(tmp_path):
    events = [
        EventRow(4, FAULT_STARTED, "outage"),
        EventRow(5, "retry.scheduled", request=500),
        EventRow(6, FAULT_ENDED, "outage"),
    ]
    assert not is_inconclusive(tmp_path, request(), events=events)


@pytest.mark.parametrize(
    ("dependency", "at_s", "stands"), [("db", 3.9, False), ("db", 3, True), ("llm", 5, True)]
)
def test_so_does_a_recorded_call_that_it_overlapped(tmp_path, dependency, at_s, stands):
    calls = [CallRow(at_s, dependency, "GET", "/", 0, 200, 200.0, None, None)]
    assert is_inconclusive(tmp_path, request(), calls=calls) is stands


@pytest.mark.parametrize(
    ("facts", "verdict"),
    [
        ({"aim": "actor-0", "actor": 0}, "pass"),
        ({"aim": "actor-1", "actor": 1}, "inconclusive"),
        ({"aim": "actor-1", "actor": 1, "takes_memory": True}, "inconclusive"),
        ({"aim": "every actor"}, "pass"),
        ({"aim": "actor-1", "actor": 1, "kills": "actor"}, "pass"),
    ],
)
def test_an_actor_that_was_sent_nothing_was_not_tested(tmp_path, facts, verdict):
    window = Window("f", "fault", 2, 2, **facts)
    assert judged(tmp_path, [request()] * 1000, faults=[window]).verdict == verdict
