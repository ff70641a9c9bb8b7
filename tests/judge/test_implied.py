"""What the run saw to be broken does not pass for want of a bound."""

import heapq

import numpy as np
import pytest

from recordings import fault, judged, over_time, request
from stagestorm.judge.reasons import Signalled
from stagestorm.record.events import FAULT_ENDED, FAULT_STARTED
from stagestorm.record.manifest import Window
from stagestorm.record.problems import Aborted, Opaque
from stagestorm.record.rows import EventRow
from stagestorm.report.terminal import summary_text

OUTAGE = fault("outage", 4, 2)
ERROR, DEGRADED, SLOW = request("error"), request("degraded"), request(latency_ms=900)


def rows_with(*stretches, seconds=16, per_s=50):
    """Each stretch is (start, end, row), or (start, end, row, n) for every n-th request."""

    def at(due_s):
        for start_s, end_s, row, *nth in stretches:
            if start_s <= due_s < end_s and round(due_s * per_s) % (nth or [1])[0] == 0:
                return row
        return request()

    return over_time(at, seconds, per_s)


def verdict(tmp_path, *stretches, expect=(), seconds=16, faults=(OUTAGE,), **options):
    """The verdict, and the implied rules that did not hold."""
    rows = rows_with(*stretches, seconds=seconds)
    return outcome(judged(tmp_path, rows, expect, seconds=seconds, faults=faults, **options))


def outcome(summary):
    return summary.verdict, {j.rule for j in summary.expectations if j.verdict != "pass"}


PASS = ("pass", set())


class TestItRecovers:
    @pytest.mark.parametrize("row", [ERROR, DEGRADED, SLOW, request("timeout")])
    @pytest.mark.parametrize("until_s", [6, 7, 13])
    def test_in_any_time(self, tmp_path, row, until_s):
        assert verdict(tmp_path, (4, until_s, row)) == PASS

    @pytest.mark.parametrize(
        "for_good", [(ERROR,), (DEGRADED,), (SLOW,), (SLOW, 5), (SLOW, 10), (ERROR, 20)]
    )
    @pytest.mark.parametrize("expect", [[], ["error_rate <= 100%"]])
    def test_never_is_a_failure(self, tmp_path, for_good, expect):
        found, rules = verdict(tmp_path, (4, 99, *for_good), expect=expect)
        assert (found, "recovers" in rules) == ("fail", True)

    def test_a_fifth_that_stays_slow_breaks_a_stated_bound_too(self, tmp_path):
        rows = rows_with((4, 11, SLOW, 5))
        summary = judged(
            tmp_path, rows, ["recovery < 3s after outage"], seconds=16, faults=[OUTAGE]
        )
        assert (summary.verdict, summary.windows["outage"].recovery_s) == ("fail", 4.9)

    @pytest.mark.parametrize("seed", range(10))
    def test_nor_does_a_lucky_end_make_it_recovery(self, tmp_path, seed):
        draw = np.random.default_rng(seed)
        rows = over_time(lambda s: SLOW if s > 4 and draw.random() < 0.2 else request(), 16, 20)
        assert judged(tmp_path, rows, seconds=16, faults=[OUTAGE]).verdict == "fail"

    @pytest.mark.parametrize("seed", range(10))
    def test_latency_that_always_varied_widely_is_no_false_alarm(self, tmp_path, seed):
        draw = np.random.default_rng(seed)
        rows = over_time(lambda _: request(latency_ms=draw.lognormal(6, 0.8)), 16, 10)
        assert outcome(judged(tmp_path, rows, seconds=16, faults=[OUTAGE])) == PASS

    @pytest.mark.parametrize("seed", range(10))
    def test_nor_are_errors_that_it_always_had(self, tmp_path, seed):
        draw = np.random.default_rng(seed)
        rows = over_time(lambda _: ERROR if draw.random() < 0.15 else request(), 7, 50)
        options = {"seconds": 7, "faults": [OUTAGE]}
        assert outcome(judged(tmp_path, rows, ["error_rate < 30%"], **options)) == PASS

    @pytest.mark.parametrize(("until_s", "found"), [(6, "pass"), (99, "inconclusive")])
    def test_a_run_that_ends_soon_after_goes_by_what_was_seen(self, tmp_path, until_s, found):
        assert verdict(tmp_path, (4, until_s, DEGRADED), seconds=6.5)[0] == found

    def test_nor_are_slow_requests_that_the_fault_caught_before_they_had_ended(self, tmp_path):
        rows = over_time(lambda s: SLOW if s % 1 >= 0.85 else request(), 8, 80)
        assert outcome(judged(tmp_path, rows, seconds=8, faults=[fault("early", 1, 2)])) == PASS

    def test_a_stall_in_the_last_moment_is_no_false_alarm(self, tmp_path):
        assert verdict(tmp_path, (7.05, 99, SLOW), seconds=7.2) == PASS

    @pytest.mark.parametrize(("again_s", "found"), [(7, "pass"), (10, "inconclusive")])
    def test_a_fault_that_follows_closely_takes_the_question_over(self, tmp_path, again_s, found):
        faults = [OUTAGE, fault("again", again_s, 1)]
        assert verdict(tmp_path, (4, again_s + 2, ERROR), faults=faults)[0] == found

    def test_each_interval_of_a_flapping_fault_counts(self, tmp_path):
        flap = Window("flap", "fault", 2, 9, spans=((2, 3), (10, 11)))
        assert verdict(tmp_path, (2, 3, ERROR), (10, 11, ERROR), faults=[flap]) == PASS
        assert verdict(tmp_path, (2, 11, ERROR), faults=[flap]) == ("inconclusive", {"recovers"})

    def test_a_break_shorter_than_its_breakers_cool_down_is_no_failure(self, tmp_path):
        flap = Window("flap", "fault", 2, 8, spans=((2, 4), (8, 10)))
        assert verdict(tmp_path, (2, 15, DEGRADED), faults=[flap], seconds=20) == PASS

    @pytest.mark.parametrize("before", [(0, 0.3, SLOW), (0, 4, SLOW, 10)])
    def test_a_long_tail_before_does_not_hide_that_all_are_slow_after(self, tmp_path, before):
        assert verdict(tmp_path, before, (4, 99, SLOW)) == ("fail", {"recovers"})

    def test_nor_do_faults_that_each_leave_it_a_little_slower(self, tmp_path):
        faults = [fault(f"f{n}", 12 * n, 1) for n in range(1, 6)]
        rows = over_time(lambda s: request(latency_ms=500 * 1.4 ** (s // 12)), 72, 10)
        assert judged(tmp_path, rows, seconds=72, faults=faults).verdict == "fail"

    def test_the_warm_up_is_the_baseline_if_nothing_else_is(self, tmp_path):
        options = {"expect": ["error_rate < 20%"], "outline": {"warmup_s": 4.0}}
        assert verdict(tmp_path, (4, 99, SLOW), **options) == ("fail", {"recovers"})

    @pytest.mark.parametrize("span", [(0, 4), (6, 10), (6.5, 1)])
    def test_a_fault_with_no_share_changes_nothing(self, tmp_path, span):
        faults = [OUTAGE, Window("control", "fault", *span, inert=True)]
        assert verdict(tmp_path, (4, 99, SLOW), faults=faults) == ("fail", {"recovers"})
        assert verdict(tmp_path, (4, 7, ERROR), faults=faults) == PASS

    def test_with_no_baseline_it_must_still_stop_failing(self, tmp_path):
        options = {"faults": [fault("at-once", 0, 2)], "expect": ["error_rate <= 100%"]}
        assert verdict(tmp_path, (0, 2, ERROR), **options) == PASS
        assert verdict(tmp_path, (0, 99, ERROR, 2), **options) == ("fail", {"recovers"})

    @pytest.mark.parametrize(("rise_s", "found"), [(9, "pass"), (6, "inconclusive")])
    def test_latency_that_rose_with_the_load_is_not_the_faults(self, tmp_path, rise_s, found):
        calm = [request()._replace(due_s=due_s) for due_s in np.arange(0.01, rise_s, 0.05)]
        busy = [SLOW._replace(due_s=due_s) for due_s in np.arange(rise_s, 16, 0.01)]
        phases = [Window("calm", "phase", 0, rise_s), Window("busy", "phase", rise_s, 16 - rise_s)]
        assert judged(tmp_path, calm + busy, phases=phases, faults=[OUTAGE]).verdict == found

    @pytest.mark.parametrize("lifted", [[EventRow(11, FAULT_ENDED, "outage")], []])
    def test_a_fault_that_outlasted_its_plan_is_not_held_against_it(self, tmp_path, lifted):
        events = [EventRow(9, FAULT_STARTED, "outage"), *lifted]
        assert (
            verdict(tmp_path, (9, 11 if lifted else 99, ERROR), events=events)[0] == "inconclusive"
        )

    def test_a_few_slow_answers_and_then_only_fast_ones_are_recovery(self, tmp_path):
        rows = rows_with((4, 6.3, SLOW), seconds=7, per_s=15)
        assert outcome(judged(tmp_path, rows, seconds=7, faults=[OUTAGE])) == PASS

    def test_a_fault_that_never_started_has_no_recovery_to_miss(self, tmp_path):
        rows = rows_with((2, 99, request("unsent")))
        summary = judged(tmp_path, rows, seconds=16, faults=[OUTAGE], events=[], signal=2)
        assert summary.windows["outage"].recovery == "unknown"
        assert summary.reasons == [str(Signalled(2))]

    def test_nor_has_one_that_was_interrupted(self, tmp_path):
        rows = rows_with((4, 5, ERROR), (5, 99, request("unsent")))
        events = [EventRow(4, FAULT_STARTED, "outage")]
        summary = judged(tmp_path, rows, seconds=16, faults=[OUTAGE], events=events, signal=2)
        assert summary.windows["outage"].recovery == "unknown"


class TestDownAtTheEnd:
    TO_THE_END = (fault("outage", 4, 12),)

    @pytest.mark.parametrize(
        ("stretch", "expect", "found"),
        [
            ((ERROR,), [], "inconclusive"),
            ((ERROR,), ["error_rate > 90% during outage"], "inconclusive"),
            ((ERROR, 5), [], "inconclusive"),
            ((ERROR, 5), ["error_rate < 30% during outage"], "pass"),
            ((DEGRADED,), [], "pass"),
            ((SLOW,), [], "pass"),
        ],
    )
    def test_under_a_fault_that_is_still_on(self, tmp_path, stretch, expect, found):
        options = {"faults": self.TO_THE_END, "expect": expect}
        assert verdict(tmp_path, (4, 99, *stretch), **options)[0] == found

    @pytest.mark.parametrize("expect", [[], ["error_rate < 50%"]])
    def test_with_no_fault_however_long_it_had_been_well(self, tmp_path, expect):
        options = {"faults": [], "expect": expect, "seconds": 200}
        assert verdict(tmp_path, (198.5, 200, ERROR), **options) == ("fail", {"up_at_end"})

    @pytest.mark.parametrize("spared", [request("blocked"), request()])
    def test_though_a_few_requests_still_get_through(self, tmp_path, spared):
        options = {"faults": [], "expect": ["error_rate < 20%"]}
        found = verdict(tmp_path, (0, 99, spared, 10), (14, 99, ERROR), **options)
        assert found == ("fail", {"up_at_end"})

    @pytest.mark.parametrize(
        ("hung", "seconds", "found"), [(4, 12, "fail"), (4, 30, "fail"), (1, 30, "pass")]
    )
    def test_users_that_all_hang_are_an_outage(self, tmp_path, hung, seconds, found):
        rows = []
        for user in range(4):
            due_s = np.arange(0.001 + user / 1000, seconds, 0.05)
            if user < hung:
                rows.append(request("timeout")._replace(due_s=9.99))
                due_s = due_s[(due_s < 9.99) | (due_s > 15)]
            rows += [request()._replace(due_s=at_s) for at_s in due_s]
        summary = judged(tmp_path, rows, seconds=seconds, outline={"closed_loop": True})
        assert summary.verdict == found


class TestErrorsAndFallbacksAreRare:
    def test_asking_for_some_allows_no_more(self, tmp_path):
        found = verdict(tmp_path, (0, 6, DEGRADED), expect=["degraded > 0"])
        assert found == ("fail", {"few_fallbacks"})

    def test_fallbacks_with_no_fault(self, tmp_path):
        found = verdict(tmp_path, (0, 99, DEGRADED), faults=[], expect=["goodput > 95%"])
        assert found == ("fail", {"few_fallbacks"})

    @pytest.mark.parametrize(
        "own",
        ["fallback_rate < 30%", "degraded_rate < 30%", "degraded < 900", "degraded_rate > 5%"],
    )
    def test_unless_the_plan_bounds_them(self, tmp_path, own):
        assert verdict(tmp_path, (0, 99, DEGRADED, 5), faults=[], expect=[own]) == PASS

    @pytest.mark.parametrize(
        ("row", "rule"), [(ERROR, "few_errors_after_faults"), (DEGRADED, "few_fallbacks")]
    )
    @pytest.mark.parametrize("later", [(10, 10.4), (9, 12)])
    def test_a_relapse_is_not_part_of_the_recovery(self, tmp_path, row, rule, later):
        assert verdict(tmp_path, (4, 7, row), (*later, row)) == ("fail", {rule})

    def test_too_few_to_count_as_not_recovered_are_still_too_many(self, tmp_path):
        found = verdict(tmp_path, (4, 6, ERROR), (6, 99, ERROR, 70))
        assert found == ("fail", {"few_errors_after_faults"})

    def test_a_breaker_on_a_rare_route_is_part_of_it(self, tmp_path):
        assert verdict(tmp_path, (4, 11, DEGRADED, 30)) == PASS

    def test_a_stated_bound_on_recovery_excuses_the_time_that_it_measures(self, tmp_path):
        stretches = (4, 6, ERROR), (7.2, 8.2, ERROR)
        assert verdict(tmp_path, *stretches, expect=["recovery < 3s after outage"]) == PASS

    def test_the_next_fault_excuses_what_it_caught_in_flight(self, tmp_path):
        rows = over_time(lambda s: request("error" if 11.6 <= s < 13 else "ok", 500), 18, 50)
        faults = [OUTAGE, fault("again", 12, 1)]
        assert outcome(judged(tmp_path, rows, seconds=18, faults=faults)) == PASS

    def test_they_are_counted_together(self, tmp_path):
        stretches = (0, 4, ERROR, 40), (0, 4, DEGRADED, 20)
        assert verdict(tmp_path, *stretches, faults=[]) == ("fail", {"few_fallbacks"})

    def test_a_busy_phase_does_not_hide_a_quiet_one_that_failed(self, tmp_path):
        calm = [ERROR._replace(due_s=0.5 + n) for n in range(5)]
        busy = [request()._replace(due_s=5 + n / 200) for n in range(1000)]
        phases = [Window("calm", "phase", 0, 5), Window("busy", "phase", 5, 5)]
        summary = judged(tmp_path, calm + busy, phases=phases)
        assert summary.reasons == ["error_rate < 1%: observed 100% (from 0.5s to 4.5s)."]

    def test_the_note_on_unjudged_errors_denies_no_bound(self, tmp_path):
        rows, expect = rows_with((4, 7, ERROR)), ["recovery < 3s after outage"]
        (finding,) = judged(tmp_path, rows, expect, seconds=16, faults=[OUTAGE]).findings
        assert finding.text.startswith("100 requests failed")
        assert "recovery" not in finding.text


class TestALateFaultIsNotTheTargets:
    """The plan has it from 4 to 6 s."""

    def verdict(self, tmp_path, real_s, *stretches, **options):
        events = [
            EventRow(at_s, kind, "outage")
            for at_s, kind in zip(real_s, (FAULT_STARTED, FAULT_ENDED), strict=False)
        ]
        return verdict(tmp_path, *stretches, events=events, **options)[0]

    @pytest.mark.parametrize(
        "expect", [[], ["error_rate < 1% after outage"], ["recovery < 1s after outage"]]
    )
    @pytest.mark.parametrize(
        ("real_s", "failing_s"),
        [
            ((8.2, 8.3), (8, 8.3)),
            ((6.2, 6.4), (6.1, 7.5)),
            ((7.2, 7.3), (7.2, 13)),
            ((4, 9), (4, 11)),
            ((4,), (4, 99)),
        ],
        ids=[
            "harms before it is confirmed",
            "only just",
            "a long cool-down",
            "lifted late",
            "never lifted",
        ],
    )
    def test_what_it_broke(self, tmp_path, real_s, failing_s, expect):
        assert self.verdict(tmp_path, real_s, (*failing_s, ERROR), expect=expect) == "inconclusive"

    def test_requests_that_it_lost(self, tmp_path):
        lost = (6.5, 7, request("lost", kind="actor_died"))
        assert self.verdict(tmp_path, (6.5, 6.51), lost) == "inconclusive"

    def test_harm_that_was_expected_in_the_window_that_it_missed(self, tmp_path):
        expect = ["degraded_rate > 50% during outage"]
        found = self.verdict(tmp_path, (6.5, 6.6), (0, 99, request(latency_ms=1)), expect=expect)
        assert found == "inconclusive"

    def test_the_next_faults_recovery(self, tmp_path):
        rows, later = rows_with((4, 99, ERROR)), fault("later", 8, 1)
        events = [EventRow(4, FAULT_STARTED, "outage"), EventRow(8, FAULT_STARTED, "later")]
        events.append(EventRow(9, FAULT_ENDED, "later"))
        summary = judged(tmp_path, rows, seconds=16, faults=[OUTAGE, later], events=events)
        assert summary.verdict == "inconclusive"

    def test_a_backlog_behind_it(self, tmp_path):
        rows = over_time(lambda s: request(latency_ms=20 + 300 * max(0, s - 6)), 16, 50)
        events = [EventRow(4, FAULT_STARTED, "outage")]
        summary = judged(tmp_path, rows, seconds=16, faults=[OUTAGE], events=events)
        assert summary.verdict == "inconclusive"

    @pytest.mark.parametrize(
        ("real_s", "at_s", "found"),
        [((4, 6), 8, "fail"), ((4, 9), 8, "inconclusive"), ((4, 6.6), 5, "fail")],
    )
    @pytest.mark.parametrize("reason", [Aborted(0.0, "error_rate > 50%", "100%"), Opaque("Old.")])
    def test_an_abort(self, tmp_path, real_s, at_s, reason, found):
        stretches = (4, at_s, ERROR), (at_s, 99, request("unsent"))
        assert self.verdict(tmp_path, real_s, *stretches, aborted=reason) == found

    def test_a_slip_that_is_allowed_is_no_quiet_time(self, tmp_path):
        blink = [fault("outage", 4, 0.1)]
        assert self.verdict(tmp_path, (4.12, 4.5), (4.2, 4.5, ERROR), faults=blink) == "pass"

    @pytest.mark.parametrize(
        ("real_s", "stretch"),
        [
            ((4, 9), (7, 8, request("wrong"))),
            ((4, 9), (1, 2, ERROR)),
            ((4.6, 6.01), (4, 99, ERROR)),
        ],
        ids=["a wrong answer", "earlier errors", "death after a lift on time"],
    )
    def test_but_it_excuses_no_more(self, tmp_path, real_s, stretch):
        assert self.verdict(tmp_path, real_s, stretch) == "fail"


def queued(due_s, service_s, servers=1, share=1.0, seed=0):
    """`share` of the requests wait their turn for one of the servers."""
    draw, free_s, rows = np.random.default_rng(seed), [0.0] * servers, []
    for at_s in due_s:
        end_s = at_s + 0.02
        if draw.random() < share:
            end_s = max(heapq.heappop(free_s), at_s) + service_s
            heapq.heappush(free_s, end_s)
        rows.append(request(latency_ms=(end_s - at_s) * 1000)._replace(due_s=at_s))
    return rows


def poisson(per_s, start_s, end_s, seed=0):
    draw = np.random.default_rng(seed)
    return np.sort(draw.uniform(start_s, end_s, draw.poisson(per_s * (end_s - start_s)))).tolist()


class TestItKeepsUp:
    @pytest.mark.parametrize("seed", range(3))
    @pytest.mark.parametrize(
        ("service_s", "options", "found"),
        [
            (0.03, {}, ("fail", {"keeps_up"})),
            (0.5, {"share": 0.1}, ("fail", {"keeps_up"})),
            (0.014, {}, PASS),
            (4.0, {"servers": 1000}, PASS),
        ],
    )
    def test_a_queue_that_only_grows_fails(self, tmp_path, service_s, options, found, seed):
        rows = queued(poisson(50, 0, 10, seed), service_s, seed=seed, **options)
        assert outcome(judged(tmp_path, rows)) == found

    @pytest.mark.parametrize("start_s", [7, 9.8])
    def test_a_late_fault_does_not_hide_it(self, tmp_path, start_s):
        faults = [fault("late", start_s, 10 - start_s)]
        summary = judged(tmp_path, queued(poisson(50, 0, 10), 0.03), faults=faults)
        assert outcome(summary) == ("fail", {"keeps_up"})

    def test_its_pace_is_shown(self, tmp_path):
        summary = judged(tmp_path, queued(poisson(50, 0, 10), 0.05), ["p95 < 1m"])
        assert (summary.verdict, summary.expectations[-1].observed) == ("fail", pytest.approx(20))

    def test_a_bound_on_throughput_replaces_it(self, tmp_path):
        assert outcome(judged(tmp_path, queued(poisson(50, 0, 10), 0.05), ["qps > 15"])) == PASS

    def test_a_calm_phase_that_drains_it_does_not_undo_it(self, tmp_path):
        rows = queued(poisson(50, 0, 4) + poisson(2, 4, 16), 0.05)
        phases = [Window("burst", "phase", 0, 4), Window("calm", "phase", 4, 12)]
        (broken,) = (j for j in judged(tmp_path, rows, phases=phases).expectations if j.why)
        assert (broken.verdict, broken.window) == ("fail", "burst")

    @pytest.mark.parametrize(("service_s", "found"), [(0.01, "pass"), (0.1, "fail")])
    def test_what_a_heavier_phase_slows_is_not_the_backlog_of_the_one_before(
        self, tmp_path, service_s, found
    ):
        calm = queued(np.arange(0.01, 4, 0.05), service_s)
        calm = [r._replace(latency_ms=900 * r.due_s) if r.due_s > 2.6 else r for r in calm]
        busy = [request()._replace(due_s=due_s) for due_s in np.arange(4, 8, 0.005)]
        phases = [Window("calm", "phase", 0, 4), Window("busy", "phase", 4, 4)]
        assert judged(tmp_path, calm + busy, phases=phases).verdict == found

    def test_a_ramp_is_not_level(self, tmp_path):
        due_s = 10 * np.sqrt(np.arange(1, 500) / 500)
        assert outcome(judged(tmp_path, queued(due_s, 0.02))) == PASS

    def test_a_late_generator_is_not_the_targets_backlog(self, tmp_path):
        rows = over_time(lambda s: request(latency_ms=20 + 200 * s, lag_ms=200 * s), 10)
        assert outcome(judged(tmp_path, rows)) == PASS

    def test_nor_is_one_under_a_load_that_the_harness_could_not_send(self, tmp_path):
        rows = queued(poisson(50, 0, 10), 0.05)
        rows += [request("unsent")._replace(due_s=due_s) for due_s in poisson(50, 0, 10)]
        assert judged(tmp_path, rows).verdict == "inconclusive"

    def test_a_fault_that_is_on_all_along_is_no_excuse(self, tmp_path):
        rows, options = queued(poisson(50, 0, 10), 0.05), {"faults": [fault("far", 0, 10)]}
        assert outcome(judged(tmp_path, rows, ["error_rate < 5%"], **options))[1] == {"keeps_up"}


@pytest.mark.parametrize("expect", [[], ["wrong == 0"], ["wrong_rate < 0.1%"]])
def test_a_wrong_answer_counts_in_the_warm_up(tmp_path, expect):
    rows = [request("wrong")] * 5 + [request()] * 995
    assert judged(tmp_path, rows, expect, outline={"warmup_s": 2.0}).verdict == "fail"


@pytest.mark.parametrize(
    ("kind", "expect", "found"),
    [
        ("check:router.route", ["route_accuracy > 90%"], "pass"),
        ("check:router.route", ["route_accuracy > 90%", "wrong == 0"], "fail"),
        ("check:router.route", ["route_accuracy > 99%"], "fail"),
        ("check:router.route", [], "fail"),
        ("check:answer.text", ["route_accuracy > 90%"], "fail"),
    ],
)
def test_a_bound_on_routing_allows_its_misroutes_alone(tmp_path, kind, expect, found):
    rows = [request("wrong", kind=kind), *[request()] * 19] * 20
    outline = {"routes": {"billing": [0]}, "warmup_s": 1.0}
    assert judged(tmp_path, rows, expect, outline=outline).verdict == found


@pytest.mark.parametrize(("checked", "caveat"), [(True, ""), (False, " (no answer was checked)")])
def test_the_verdict_line_says_if_no_answer_was_checked(tmp_path, checked, caveat):
    summary = judged(tmp_path, [request()._replace(checked=checked)] * 9)
    assert summary_text(summary).splitlines()[-1] == f"PASS  test{caveat}"
