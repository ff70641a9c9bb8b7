"""What happens while a part of the harness is down is not held against the target."""

from recordings import judged, over_time, request, verdicts
from stagestorm.judge.reasons import PartDown
from stagestorm.record.events import PART_DOWN, PART_UP
from stagestorm.record.problems import Aborted
from stagestorm.record.rows import EventRow, StageRow, StageStatus

DIED = [EventRow(5.2, PART_DOWN, "toxiproxy", "died")]
FROZEN = [EventRow(4.2, PART_DOWN, "toxiproxy", "was frozen"), EventRow(6.0, PART_UP, "toxiproxy")]
EXPECT = ["error_rate < 1%", "p95 < 100ms"]


def between(start_s, end_s, **how):
    return over_time(lambda due_s: request(**how) if start_s <= due_s < end_s else request(), 10)


def test_errors_after_a_proxy_died_are_inconclusive(tmp_path):
    summary = judged(tmp_path, between(5, 10, outcome="error"), EXPECT, events=DIED)
    assert summary.verdict == "inconclusive"
    assert summary.reasons[0] == str(PartDown("toxiproxy", "died", 5.2))


def test_answers_that_a_frozen_proxy_slowed_fail_nothing(tmp_path):
    stages = [
        StageRow(n, "ask", 0.0, 900.0 if 400 <= n < 600 else 5.0, StageStatus.OK)
        for n in range(1000)
    ]
    expect = ["p95 < 100ms", "p95(stage=ask) < 100ms"]
    summary = judged(tmp_path, between(4, 6, latency_ms=900), expect, events=FROZEN, stages=stages)
    assert [verdicts(summary)[text] for text in expect] == ["inconclusive"] * 2
    assert [e.shown for e in summary.expectations[:2]] == ["900ms"] * 2


def test_what_went_wrong_at_other_times_still_fails(tmp_path):
    for start_s in (1, 8):
        for how, text in zip(({"outcome": "error"}, {"latency_ms": 200}), EXPECT, strict=True):
            summary = judged(tmp_path, between(start_s, start_s + 1, **how), EXPECT, events=FROZEN)
            assert (summary.verdict, verdicts(summary)[text]) == ("fail", "fail")


def test_a_wrong_answer_is_not_excused(tmp_path):
    assert judged(tmp_path, between(6, 7, outcome="wrong"), events=DIED).verdict == "fail"


def test_a_frozen_actor_excuses_only_its_own_requests(tmp_path):
    for actor, verdict in ((0, "inconclusive"), (1, "fail")):
        events = [EventRow(5.2, PART_DOWN, f"actor-{actor}", "was frozen", actor)]
        assert judged(tmp_path, between(5, 10, outcome="timeout"), events=events).verdict == verdict


def test_an_abort_is_then_no_fail(tmp_path):
    aborted = Aborted(6, "error_rate > 50%", "100%")
    summary = judged(tmp_path, between(5, 10, outcome="error"), events=DIED, aborted=aborted)
    assert (summary.verdict, summary.reasons[1]) == ("inconclusive", str(aborted))
