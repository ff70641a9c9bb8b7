"""The search, on fake targets: functions from a candidate to its observation."""

from contextlib import suppress
from itertools import count

import msgspec
import pytest
from msgspec.structs import replace

from stagestorm.search.explore.conclusion import ExploreReport, report_of
from stagestorm.search.explore.exploration import Exploration
from stagestorm.search.explore.model import (
    Candidate,
    ExploreSettings,
    ExploreState,
    FaultPlace,
    Observation,
    Symptom,
    TrialFault,
    woken,
)
from stagestorm.search.explore.order import CandidateSpace
from stagestorm.search.explore.triage import fewest_faults

WRONG, STUCK = (Symptom("wrong"),), (Symptom("recovery"),)
TIERS = ("get.first", "get.second", "get.third")
SETTINGS = ExploreSettings(20, 100)


def fails(candidate, place):
    broken = ("stage_error", "stage_hang", "http_status", "disconnect")
    return any(f.place == place and f.type in broken for f in candidate.faults)


def has(candidate, kind, place):
    return any((f.type, f.place) == (kind, place) for f in candidate.faults)


def chain(candidate, **seen):
    """Three tiers between two plain stages. Each runs only if those before it fail."""
    used = [all(fails(candidate, tier) for tier in TIERS[:n]) for n in range(3)]
    places = [
        FaultPlace(t, "stage", float(u), lookup=True) for t, u in zip(TIERS, used, strict=True)
    ]
    places += [FaultPlace(name, "stage", 1.0, inner=False) for name in ("guard", "answer")]
    idle = {place.name for place in places if not place.use}
    unmet = tuple(fault for fault in candidate.faults if fault.place in idle)
    failed = float(fails(candidate, "guard") or fails(candidate, "answer"))
    return Observation(**{"places": tuple(places), "unmet": unmet, "failed": failed, **seen})


def explored(target, budget_s=300, settings=SETTINGS, seed=0, most_trials=None):
    exploration, numbers = Exploration(settings, seed, budget_s), count(1)
    steps = exploration.steps()
    with suppress(StopIteration):
        step = next(steps)
        while len(exploration.state.trials) != most_trials:
            took_s = 3 + step.candidate.recovery_s
            if took_s > exploration.state.left_s:
                break
            step = steps.send(replace(target(step.candidate), took_s=took_s, number=next(numbers)))
    ended = "budget" if any(exploration.untried()) else "exhausted"
    ended = "unhealthy" if exploration.state.unhealthy else ended
    plans = [""] * len(exploration.state.discoveries)
    return report_of(exploration, "fake", ended, [], plans, {})


def causes(report):
    return [{(f.type, f.place) for f in found.faults} for found in report.discoveries]


def empty_fallback(candidate):
    broken = fails(candidate, "get.first") and has(candidate, "stage_empty", "get.second")
    return chain(candidate, symptoms=WRONG * broken)


def test_a_healthy_target_passes_and_says_what_is_left():
    report = explored(chain, budget_s=120)
    assert (report.exit_code, report.discoveries, report.suspects) == (0, [], [])
    assert report.spent_s <= 120
    assert report.coverage.loads == [20, 100]
    assert all(report.coverage.covered.values())
    assert all(report.coverage.untried.values())
    assert msgspec.json.decode(msgspec.json.encode(report), type=ExploreReport) == report


def test_it_ends_early_once_it_has_tried_everything_once():
    settings = replace(SETTINGS, skip=("get",))
    report = explored(chain, budget_s=3000, settings=settings)
    assert (report.ended, report.exit_code) == ("exhausted", 0)
    # Three faults on each of two stages, at two loads.
    assert report.coverage.covered == {"singles": 12, "pairs": 18, "threes": 0}
    assert len({tried.candidate for tried in report.trials}) == len(report.trials)


@pytest.mark.parametrize("seed", range(3))
def test_a_woken_fallback_is_faulted_next_and_the_pair_is_shrunk(seed):
    report = explored(empty_fallback, budget_s=150, seed=seed)
    (found,) = report.discoveries
    assert causes(report) == [{("stage_error", "get.first"), ("stage_empty", "get.second")}]
    assert found.first_trial <= 5
    assert (found.load, {fault.share for fault in found.faults}) == (20, {0.5})
    assert len(found.confirmed_in) == 3
    assert any("stage_hang on get.first" in other for other in found.also)
    assert report.exit_code == 1


def test_a_flaw_behind_two_fallbacks_takes_three_faults():
    def target(c):
        spent = fails(c, "get.first") and fails(c, "get.second")
        return chain(c, symptoms=WRONG * (spent and has(c, "stage_empty", "get.third")))

    (cause,) = causes(explored(target, budget_s=120))
    assert {place for _, place in cause} == set(TIERS)


def test_a_fault_that_adds_nothing_is_dropped():
    def target(c):
        spent = fails(c, "get.first") and fails(c, "get.second")
        return chain(c, symptoms=WRONG * spent)

    state = ExploreState(SETTINGS, 300)
    faults = [TrialFault("stage_error", "stage", place) for place in TIERS]
    steps = fewest_faults(state, Candidate.of(faults, 20), "wrong")
    step = next(steps)
    with pytest.raises(StopIteration) as ended:  # noqa: PT012
        while True:
            step = steps.send(target(step.candidate))
    assert ended.value.value == Candidate.of(faults[:2], 20)


def test_a_flaw_that_needs_load_keeps_a_margin_of_it():
    def target(c):
        shown = fails(c, "get.first") and c.load >= 40
        return chain(c, symptoms=(Symptom("wrong", clear=c.load >= 55),) * shown)

    (found,) = explored(target, budget_s=90).discoveries
    assert 55 <= found.load < 100


def test_nothing_that_contains_a_known_cause_is_hunted():
    report = explored(lambda c: chain(c, symptoms=WRONG * has(c, "stage_empty", "get.first")))
    hunted = [t.candidate for t in report.trials if t.purpose == "hunt"]
    assert len(report.discoveries) == 1
    assert sum(has(candidate, "stage_empty", "get.first") for candidate in hunted) == 1


def test_a_dependency_and_its_caller_are_one_cause_and_another_stage_is_not():
    def target(c):
        seen = chain(c, symptoms=WRONG * any(fails(c, p) for p in ("db", "get.first", "answer")))
        db = FaultPlace("db", "dependency", 1.0, http=True, caller="get.first")
        return replace(seen, places=(*seen.places, db))

    first, second = explored(target, budget_s=200).discoveries
    assert {"db", "get.first"} <= set(" ".join([*map(str, first.faults), *first.also]).split())
    assert [fault.place for fault in second.faults] == ["answer"]


def test_a_fallback_whose_calls_are_not_recorded_is_found_too():
    def target(c):
        idle = tuple(f for f in c.faults if f.place == "spare" and not fails(c, "main"))
        places = (FaultPlace("main", "dependency"), FaultPlace("spare", "dependency"))
        return Observation(places, WRONG * (fails(c, "main") and fails(c, "spare")), unmet=idle)

    report = explored(target, budget_s=90)
    assert causes(report) == [{("disconnect", "main"), ("disconnect", "spare")}]
    assert "disconnect on spare at 100/s" in report.coverage.met_no_traffic


def cooling(for_s, breakers=()):
    def target(c):
        if not fails(c, "get.first") or c.recovery_s > for_s:
            return chain(c)
        stuck = STUCK * bool(c.recovery_s)
        return chain(c, lingering="fallback", open_breakers=breakers, symptoms=stuck)

    return target


@pytest.mark.parametrize("target", [cooling(2), cooling(10), cooling(30, ("get.first",))])
def test_a_cool_down_is_no_discovery(target):
    report = explored(target)
    assert (report.exit_code, report.suspects) == (0, [])
    assert sum(report.coverage.covered.values()) > 30


@pytest.mark.parametrize("breakers", [(), ("get.first",)])
def test_what_never_recovers_is_confirmed_within_the_default_budget(breakers):
    report = explored(cooling(1e9, breakers))
    (found,) = report.discoveries
    assert (found.symptom, causes(report)) == ("recovery", [{("stage_error", "get.first")}])
    last = report.trials[found.confirmed_in[-1] - 1]
    assert last.candidate.recovery_s == (35 if breakers else 12)


def test_a_relapse_that_only_a_watch_shows_is_a_discovery():
    relapse = Symptom("error_rate < 1% once recovered", is_relapse=True)

    def target(candidate):
        hit = has(candidate, "stage_error", "get.first")
        if candidate.recovery_s:
            return chain(candidate, symptoms=(relapse,) * hit)
        return chain(candidate, lingering="failing" * hit)

    report = explored(target)
    assert [found.symptom for found in report.discoveries] == [relapse.name]
    assert causes(report) == [{("stage_error", "get.first")}]


def test_a_stated_bound_on_recovery_is_held_to():
    (found,) = explored(cooling(10), 90, replace(SETTINGS, recovery_s=3)).discoveries
    assert found.symptom == "recovery"


def test_a_failing_healthy_run_blames_no_fault():
    report = explored(lambda c: chain(c, symptoms=WRONG))
    assert (report.exit_code, report.discoveries) == (1, [])
    assert report.ended == "unhealthy"
    assert not any(tried.candidate.faults for tried in report.trials)


def test_a_load_that_breaks_the_healthy_target_is_not_explored():
    slow = (Symptom("p95 < 1s"),)
    report = explored(lambda c: chain(c, symptoms=slow * (c.load > 50)), budget_s=120)
    assert (report.exit_code, report.coverage.loads) == (0, [20, 40])
    assert "No fault was tried at 100/s" in report.notes[0]


def test_a_slow_plan_falls_back_to_its_own_load():
    report = explored(
        lambda c: chain(c, lingering="slow" * (c.load > 5)), 60, ExploreSettings(2, 2)
    )
    assert report.coverage.loads == [2]


def test_another_host_gets_no_more_than_the_plans_peak():
    report = explored(chain, 60, ExploreSettings(2, 8, max_load=8, bound_loads=(20,)))
    assert max(tried.candidate.load for tried in report.trials) == 8


def test_wrong_answers_from_load_alone_are_a_discovery_with_no_fault():
    report = explored(lambda c: chain(c, symptoms=WRONG * (c.load > 50)), budget_s=90)
    assert (report.exit_code, causes(report)) == (1, [set()])


def test_what_the_control_shows_too_is_not_blamed_on_the_faults():
    runs = count()
    report = explored(lambda c: chain(c, symptoms=WRONG * (next(runs) >= 2)))
    assert (report.exit_code, report.discoveries) == (1, [])
    assert (report.ended, report.trials[-1].purpose) == ("unhealthy", "control")


def test_a_breach_that_only_the_short_timeout_caused_is_no_discovery():
    def target(c):
        cut = has(c, "stage_hang", "answer") and not c.own_timeout
        return chain(c, symptoms=(Symptom("error_rate < 1%"),) * cut, cut_short=cut)

    report = explored(target, budget_s=150)
    assert any(tried.candidate.own_timeout for tried in report.trials)
    assert report.exit_code == 0


def test_a_wrong_answer_that_does_not_recur_stays_a_suspect():
    runs = count()
    report = explored(lambda c: chain(c, symptoms=WRONG * (next(runs) == 2)), budget_s=90)
    assert (report.exit_code, report.discoveries) == (3, [])
    assert [suspect.why for suspect in report.suspects] == ["it did not fail every time"]


@pytest.mark.parametrize("target", [empty_fallback, cooling(1e9)])
def test_stopped_at_any_trial_after_a_failure_it_never_passes(target):
    first = explored(target, budget_s=200).discoveries[0].first_trial
    for most in range(first, first + 12):
        report = explored(target, most_trials=most)
        assert report.exit_code in (1, 3)
        assert report.suspects or report.discoveries


def test_an_inconclusive_trial_is_neither_a_discovery_nor_coverage():
    def target(c):
        return (
            chain(c, symptoms=WRONG, inconclusive_reason="A proxy died.") if c.faults else chain(c)
        )

    report = explored(target, budget_s=60)
    assert (report.exit_code, report.discoveries) == (3, [])
    assert not any(report.coverage.covered.values())
    assert report.coverage.inconclusive


@pytest.mark.parametrize("budget_s", [15, 30, 45])
def test_an_unfinished_first_round_is_no_pass(budget_s):
    report = explored(chain, budget_s)
    assert any(report.coverage.covered.values())
    assert report.exit_code == 3
    assert report.conclusion.endswith("Raise --budget.")


@pytest.mark.parametrize(("from_load", "exit_code"), [(100, 0), (20, 3)])
def test_a_main_fault_needs_a_conclusive_trial_at_some_load(from_load, exit_code):
    def target(c):
        spoiled = has(c, "stage_hang", "get.first") and c.load >= from_load
        return chain(c, inconclusive_reason="A worker lagged." * spoiled)

    report = explored(target, budget_s=120)
    assert report.exit_code == exit_code
    assert ("stage_hang on get.first" in report.conclusion) == bool(exit_code)


def test_what_was_tried_at_a_load_that_was_given_up_must_be_tried_again():
    history = {t.candidate: t.observation for t in explored(chain, 120).trials}
    history = {c: seen for c, seen in history.items() if c.load == 100 or not c.faults}
    assert not CandidateSpace(history, [20, 100], SETTINGS, 0).first_round_left()
    assert CandidateSpace(history, [20], SETTINGS, 0).first_round_left()


def test_a_bound_on_a_phase_is_tried_at_that_phases_load():
    def target(c):
        broken = fails(c, "answer") and 60 <= c.load <= 90
        return chain(c, symptoms=(Symptom("error_rate < 1%"),) * broken)

    report = explored(target, settings=ExploreSettings(30, 90, bound_loads=(90,)))
    assert report.coverage.loads == [30, 90, 150]
    assert {place for cause in causes(report) for _, place in cause} == {"answer"}


@pytest.mark.parametrize(("budget_s", "exit_code"), [(120, 3), (300, 0)])
def test_a_first_round_at_a_load_above_a_bound_is_no_pass(budget_s, exit_code):
    settings = replace(SETTINGS, bound_loads=(20, 60))
    assert explored(chain, budget_s, settings).exit_code == exit_code


@pytest.mark.parametrize("with_faults", [False, True])
@pytest.mark.parametrize("load", [20, 90])
def test_a_phases_load_that_could_not_be_tried_is_no_pass(load, with_faults):
    def target(c):
        spoiled = c.load == load and bool(c.faults) == with_faults
        return chain(c, inconclusive_reason="A worker lagged." * spoiled)

    assert explored(target, 600, ExploreSettings(30, 90, bound_loads=(20, 90))).exit_code == 3


def test_nothing_to_aim_at_is_no_pass():
    report = explored(lambda c: Observation())
    assert (report.exit_code, report.ended, report.coverage.places) == (3, "exhausted", {})
    assert "nothing to aim" in report.conclusion


def test_the_seed_alone_decides_the_order():
    def order(seed):
        return [tried.candidate for tried in explored(chain, 90, seed=seed).trials]

    assert order(1) == order(1)
    assert len({tuple(order(seed)) for seed in range(4)}) > 1


@pytest.mark.parametrize(
    ("before", "now", "woke"),
    [(0, 0.1, True), (0.05, 0.9, True), (0.3, 0.4, False), (1, 3, False), (None, None, False)],
)
def test_a_place_wakes_when_it_was_idle_or_little_used(before, now, woke):
    healthy, seen = (Observation((FaultPlace("db", "dependency", use),)) for use in (before, now))
    assert bool(woken(healthy, seen)) is woke


def test_equal_candidates_are_one_key():
    a, b = explored(empty_fallback, budget_s=90).discoveries[0].faults
    assert len({Candidate.of([a, b], 20), Candidate.of([b, a], 20.0)}) == 1
