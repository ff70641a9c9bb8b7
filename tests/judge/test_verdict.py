import pytest

from recordings import fault, judged, over_time, request, verdicts
from stagestorm.judge.reasons import (
    IntervalsMissed,
    LiftedLate,
    NeverInjected,
    NoRequestInFlight,
    OutlastedLoad,
    StartedLate,
    Ungraded,
)
from stagestorm.record.events import FAULT_ENDED, FAULT_STARTED
from stagestorm.record.manifest import Window
from stagestorm.record.problems import Aborted, CoordinatorDied, ProcessDied, Unsteady
from stagestorm.record.rows import EventRow

OUTAGE = fault("outage", 4, 2)


def only_between(start_s, end_s, row):
    return over_time(lambda due_s: row if start_s <= due_s < end_s else request(), seconds=10)


def test_a_clean_run_passes_on_the_two_implied_expectations(tmp_path):
    summary = judged(tmp_path, [request()] * 5)
    assert (summary.verdict, summary.exit_code, summary.reasons) == ("pass", 0, [])
    assert verdicts(summary) == {"wrong == 0": "pass", "error_rate < 1%": "pass"}


@pytest.mark.parametrize(
    ("row", "expect"),
    [
        (request("error", latency_ms=1), []),
        (request("error", latency_ms=1), ["p99 < 100ms"]),
        (request("error", latency_ms=1), ["error_rate <= 100%"]),
        (request("wrong", kind="blocked_wrongly"), ["p99 < 100ms"]),
        (request("blocked"), []),
        (request("timeout"), ["p99 < 60s", "error_rate <= 100%"]),
    ],
)
@pytest.mark.parametrize("faults", [[], [OUTAGE], [fault("at-once", 0, 10)]])
def test_a_target_that_serves_nobody_never_passes(tmp_path, row, expect, faults):
    assert judged(tmp_path, [row] * 1000, expect, faults=faults).verdict != "pass"


def test_a_plan_of_only_blocked_cases_can_pass(tmp_path):
    assert judged(tmp_path, [request("blocked")] * 9, answers_expected=False).verdict == "pass"


def test_a_failure_outranks_an_inconclusive(tmp_path):
    summary = judged(
        tmp_path, [request("wrong")], ["p99 < 1s"], problems=(ProcessDied("toxiproxy"),)
    )
    assert (summary.verdict, summary.exit_code) == ("fail", 1)
    assert summary.reasons == [
        "wrong == 0: observed 1.",
        "toxiproxy died during the run.",
        "p99 < 1s: it needs 300 requests and had 1.",
    ]


def test_a_harness_error_rules_out_a_pass(tmp_path):
    summary = judged(tmp_path, [request()], problems=(ProcessDied("toxiproxy"),))
    assert (summary.verdict, summary.reasons) == ("inconclusive", [str(ProcessDied("toxiproxy"))])


@pytest.mark.parametrize(("signal", "code"), [(2, 130), (15, 143)])
def test_an_interrupted_run_is_inconclusive(tmp_path, signal, code):
    summary = judged(tmp_path, [request()], signal=signal)
    assert (summary.verdict, summary.exit_code) == ("inconclusive", code)


@pytest.mark.parametrize(
    "ending",
    [
        {"signal": 2},
        {"cut_short": CoordinatorDied(3)},
        {"aborted": Aborted(3, "error > 9", "20")},
        {"unsteady": (Unsteady("p95 < 1s", "observed 2s"),)},
    ],
)
def test_the_qps_of_a_run_that_ended_early_is_over_the_time_that_it_ran(tmp_path, ending):
    phases = [Window(name, "phase", 2.0 * n, 2.0) for n, name in enumerate("abcde")]
    rows = only_between(3, 10, request("unsent"))
    summary = judged(tmp_path, rows, ["qps < 50"], phases=phases, **ending)
    assert summary.qps == 100
    assert [window.qps for window in summary.windows.values()] == [100, 100, 0, 0, 0]
    assert verdicts(summary)["qps < 50"] == "inconclusive"


def test_the_qps_of_a_closed_loop_that_ended_early_is_up_to_its_last_request(tmp_path):
    rows = [request()._replace(due_s=n / 100) for n in range(1, 201)]
    assert judged(tmp_path, rows, signal=2, outline={"closed_loop": True}).qps == 100


def test_requests_left_unsent_in_a_whole_run_lower_its_qps(tmp_path):
    assert judged(tmp_path, only_between(3, 10, request("unsent"))).qps == 30


def test_an_abort_is_a_failure_and_an_unsteady_start_is_not(tmp_path):
    rows = [request("error")] * 20 + [request("unsent")] * 80
    options = {"faults": [OUTAGE], "events": []}
    abort, start = Aborted(2, "error > 9", "20"), Unsteady("error == 0", "observed 20")
    aborted = judged(tmp_path, rows, aborted=abort, **options)
    assert (aborted.exit_code, aborted.reasons[0]) == (1, str(abort))
    unsteady = judged(tmp_path, rows, unsteady=(start,), **options)
    assert (unsteady.exit_code, unsteady.reasons[0]) == (3, str(start))


@pytest.mark.parametrize(
    ("intervals", "reasons"), [(2, []), (1, [str(IntervalsMissed("flap", 1, 2))])]
)
def test_each_interval_of_a_flapping_fault_must_have_happened(tmp_path, intervals, reasons):
    flap = Window("flap", "fault", 2, 5, spans=((2, 3), (6, 7)))
    events = [
        EventRow(at_s, kind, "flap")
        for span in flap.spans[:intervals]
        for at_s, kind in zip(span, (FAULT_STARTED, FAULT_ENDED), strict=True)
    ]
    assert judged(tmp_path, [request()] * 100, faults=[flap], events=events).reasons == reasons


def test_a_crashed_check_is_inconclusive(tmp_path):
    summary = judged(tmp_path, [request(), request(kind="check_crashed", message="KeyError: 'x'")])
    assert verdicts(summary) == {"wrong == 0": "inconclusive", "error_rate < 1%": "pass"}
    assert summary.reasons[0] == str(Ungraded(1, "KeyError: 'x'"))


@pytest.mark.parametrize(
    ("times", "reason"),
    [
        ((), NeverInjected("outage")),
        ((5.5, 6), StartedLate("outage", 1.5)),
        ((4, 9), LiftedLate("outage")),
        ((4,), LiftedLate("outage")),
    ],
)
def test_a_fault_that_missed_its_window_is_inconclusive(tmp_path, times, reason):
    events = [
        EventRow(at_s, kind, "outage")
        for at_s, kind in zip(times, (FAULT_STARTED, FAULT_ENDED), strict=False)
    ]
    summary = judged(tmp_path, [request()] * 100, faults=[OUTAGE], events=events)
    assert summary.verdict == "inconclusive"
    assert summary.reasons[0] == str(reason)


def test_a_fault_that_met_no_request_is_inconclusive(tmp_path):
    summary = judged(tmp_path, [request()] * 10, faults=[fault("blink", 4.2, 0.1)])
    assert summary.reasons[0] == str(NoRequestInFlight("blink"))


class TestImpliedExpectations:
    def test_errors_during_a_fault_are_allowed(self, tmp_path):
        assert (
            judged(tmp_path, only_between(4, 6, request("error")), faults=[OUTAGE]).verdict
            == "pass"
        )

    def test_errors_before_the_first_fault_are_not(self, tmp_path):
        assert (
            judged(tmp_path, only_between(1, 2, request("error")), faults=[OUTAGE]).verdict
            == "fail"
        )

    def test_requests_that_the_fault_caught_in_flight_are_no_false_alarm(self, tmp_path):
        rows = over_time(
            lambda due_s: request("error" if 3.5 <= due_s < 6 else "ok", 500), seconds=10
        )
        assert judged(tmp_path, rows, faults=[OUTAGE]).verdict == "pass"

    def test_a_later_fault_does_not_excuse_requests_that_hung_before_it(self, tmp_path):
        assert (
            judged(tmp_path, only_between(1, 2, request("timeout")), faults=[OUTAGE]).verdict
            == "fail"
        )

    def test_a_stated_bound_replaces_the_implied_one(self, tmp_path):
        summary = judged(tmp_path, only_between(1, 2, request("wrong")), ["wrong_rate < 20%"])
        assert verdicts(summary) == {"wrong_rate < 20%": "pass", "error_rate < 1%": "pass"}

    @pytest.mark.parametrize(("wrong_from_s", "verdict"), [(4, "pass"), (8, "fail")])
    def test_but_only_where_it_applies(self, tmp_path, wrong_from_s, verdict):
        rows = only_between(wrong_from_s, wrong_from_s + 1, request("wrong"))
        summary = judged(tmp_path, rows, ["wrong <= 100 during outage"], faults=[OUTAGE])
        assert summary.verdict == verdict


def test_a_wrong_answers_example_names_the_fault_then_active(tmp_path):
    wrong = request("wrong", kind="check:$", input="2+2", expected="4", got="5")
    summary = judged(tmp_path, only_between(4.5, 5, wrong), faults=[OUTAGE, fault("other", 8, 1)])
    (example,) = summary.wrong_examples
    assert (example.count, example.request, example.faults) == (50, 450, ["outage"])
    assert (example.input, example.expected, example.got) == ("2+2", "4", "5")


def test_the_summary_has_the_keys_that_scripts_rely_on(tmp_path):
    summary = judged(tmp_path, [request()] * 1000, ["p95 < 1s"], faults=[OUTAGE]).as_json()
    assert summary.keys() >= {
        *("format", "name", "verdict", "proxy", "scheduled", "outcomes", "latency_ms"),
        *("windows", "expectations", "findings"),
    }
    outcomes = ["ok", "degraded", "blocked", "wrong", "error", "timeout", "lost", "unsent"]
    assert list(summary["outcomes"]) == outcomes
    assert summary["latency_ms"] == {"p50": 20, "p95": 20, "p99": 20, "max": 20}
    window = {
        "start_s": 4,
        "duration_s": 2,
        "scheduled": 200,
        "recovery": "recovered",
        "recovery_s": 0,
    }
    assert summary["windows"]["outage"].items() >= window.items()
    assert (
        summary["expectations"][0].items()
        >= {"text": "p95 < 1s", "verdict": "pass", "observed": 20}.items()
    )


def test_after_ends_at_the_next_interval_of_a_flapping_fault(tmp_path):
    faults = [Window("flap", "fault", 1, 8, spans=((1, 1.5), (8, 9))), fault("blip", 3, 1)]
    expect = ["error == 0 after blip", "recovery < 1s after blip"]
    assert (
        judged(tmp_path, only_between(8, 9, request("error")), expect, faults=faults).reasons == []
    )


def test_intervals_that_all_fall_between_requests_met_no_traffic(tmp_path):
    flap = Window("flap", "fault", 2.2, 3.1, spans=((2.2, 2.3), (5.2, 5.3)))
    summary = judged(tmp_path, [request()] * 10, faults=[flap])
    assert summary.reasons[0] == str(NoRequestInFlight(flap.name))


def test_a_fault_with_no_share_excuses_no_error(tmp_path):
    control = Window("control", "fault", 4, 2, inert=True)
    assert (
        judged(tmp_path, only_between(5, 9, request("error")), faults=[control]).verdict == "fail"
    )


@pytest.mark.parametrize(
    ("warmup_s", "named", "verdict"),
    [
        (7, [], "inconclusive"),
        (5.995, [], "inconclusive"),
        (7, ["p95 < 1s after outage"], "inconclusive"),
        (7, ["error_rate <= 100% during outage"], "pass"),
        (7, ["error_rate < 25% during all"], "pass"),
        (4.5, [], "fail"),
    ],
)
def test_a_fault_within_the_warmup_is_no_pass_unless_a_window_covers_it(
    tmp_path, warmup_s, named, verdict
):
    rows, expect = only_between(4, 6, request("error")), ["error_rate < 1%", *named]
    summary = judged(tmp_path, rows, expect, faults=[OUTAGE], outline={"warmup_s": warmup_s})
    assert summary.verdict == verdict
    assert "errors_not_judged" not in [finding.kind for finding in summary.findings]


def test_a_fault_that_the_end_of_the_load_cut_short_is_no_pass(tmp_path):
    events = [EventRow(9.0, FAULT_STARTED, "down"), EventRow(10.0, FAULT_ENDED, "down")]
    summary = judged(tmp_path, [request()] * 1000, faults=[fault("down", 9, 30)], events=events)
    assert summary.verdict == "inconclusive"
    assert summary.reasons == [str(OutlastedLoad("down", 10))]
