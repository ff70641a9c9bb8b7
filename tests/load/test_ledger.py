from collections import Counter

from stagestorm.load.ledger import RequestLedger
from stagestorm.outcomes import Kind, Outcome
from stagestorm.plan.schedule import CaseOrder, Schedule, Segment
from stagestorm.record.rows import RequestRow


def two_workers():
    """Ten requests a second for 2 s. Worker 0 has the even ids."""
    ledger = RequestLedger(
        Schedule((Segment(0, 2, 10, 10),), "uniform"), CaseOrder(), 0, scheduled=20
    )
    ledger.assign(0, [0])
    ledger.assign(1, [1])
    return ledger


def ok(ids):
    return [RequestRow(request, 0, 0.0, Outcome.OK) for request in ids]


def unreported(ledger):
    return [row for rows in ledger.unreported(duration_s=2) for row in rows]


def test_a_complete_run_leaves_nothing():
    ledger = two_workers()
    ledger.report(0, ok(range(0, 20, 2)), sent=10)
    ledger.report(1, ok(range(1, 20, 2)), sent=10)
    assert (unreported(ledger), ledger.sent) == ([], 20)


def test_a_failed_workers_requests_are_lost_until_it_failed_and_unsent_after():
    ledger = two_workers()
    ledger.report(0, ok(range(0, 20, 2)), sent=10)
    ledger.report(1, ok([1, 3]), sent=3)
    ledger.fail(1, at_s=1.0)
    rows = unreported(ledger)
    assert [row.id for row in rows if row.outcome is Outcome.LOST] == [5, 7, 9]
    assert [row.id for row in rows if row.outcome is Outcome.UNSENT] == [11, 13, 15, 17, 19]
    assert {row.detail.kind for row in rows} == {Kind.GENERATOR_DIED}


def test_what_a_stopped_worker_never_reported_is_unsent():
    ledger = two_workers()
    ledger.report(0, ok([0, 2]), sent=2)
    kinds = Counter((row.outcome, row.detail.kind) for row in unreported(ledger))
    assert kinds == {(Outcome.UNSENT, Kind.CUT_SHORT): 18}


def test_a_closed_loop_loses_what_was_in_flight():
    ledger = RequestLedger(None, CaseOrder(), 0, scheduled=0)
    ledger.report(0, ok([0, 2]), sent=4)
    ledger.fail(0, at_s=2)
    assert [(row.id, row.outcome) for row in unreported(ledger)] == [
        (1, Outcome.LOST),
        (3, Outcome.LOST),
    ]
    assert ledger.scheduled == 4
