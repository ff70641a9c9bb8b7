"""With a host allowed, no trial that a search plans is above the plan's own peak or --max."""

import random
from contextlib import suppress

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from stagestorm.cli.flags import CAPACITY_BUDGET, EXPLORE_BUDGET, budget_s
from stagestorm.errors import SetupError
from stagestorm.judge.summary import Percentiles
from stagestorm.plan.load import Load
from stagestorm.plan.loader import load_plan
from stagestorm.plan.traffic import traffic_of
from stagestorm.search.capacity import planning as capacity
from stagestorm.search.capacity.analysis import TrialAnalysis
from stagestorm.search.capacity.bottleneck import TrialProfile
from stagestorm.search.capacity.conclusion import conclude
from stagestorm.search.capacity.holds import next_trial
from stagestorm.search.capacity.planning import capacity_setup
from stagestorm.search.capacity.steps import Measurement, SearchLimits, TrialResult, TrialSpec
from stagestorm.search.explore.conclusion import report_of
from stagestorm.search.explore.exploration import Exploration, highest_load
from stagestorm.search.explore.model import FaultPlace, Observation, Symptom
from stagestorm.search.explore.planning import (
    MIN_TRIAL_S,
    MaxLoad,
    max_load_notice_of,
    rules_of,
    settings_of,
    trial_plan_of,
)

HOSTS = ["api.invalid"]
PLACES = (
    FaultPlace("find", "stage", 1.0, lookup=True),
    FaultPlace("db", "dependency", 1.0, http=True),
)
RATES = st.integers(7, 200_000).map(lambda per_minute: per_minute / 60)
SEEDS = st.integers(0, 2**32)
# A plan holds a rate to nine decimals.
ROUNDING = 1e-9


def loaded(load, hosts=HOSTS, **keys):
    return load_plan({"target": {"function": "app:echo"}, "load": load, **keys}, (), hosts)


@st.composite
def open_loops(draw):
    if draw(st.booleans()):
        profile = draw(st.sampled_from(["smoke", "steps", "ramp", "burst"]))
        return loaded({"profile": profile, "base": f"{draw(RATES):.9f}/s"})
    phases = [
        {"name": f"p{n}", "rate": f"{rate:.9f}/s", "duration": "30s"}
        | ({"to": f"{draw(RATES):.9f}/s"} if draw(st.booleans()) else {})
        for n, rate in enumerate(draw(st.lists(RATES, min_size=1, max_size=3)))
    ]
    base = {"base": f"{draw(RATES):.9f}/s"} if draw(st.booleans()) else {}
    arrivals = draw(st.sampled_from(["poisson", "uniform", "bursty"]))
    load = {"phases": phases, "arrivals": arrivals, "warmup": "1s", **base}
    return loaded(load, expect=["p50 < 1s during p0"])


def traffic(load):
    return traffic_of(Load.model_validate(load), [])


def capacity_trials(setup, seed=None):
    """Each measurement, with its trial's traffic. With a seed, the target does anything at all."""
    draw, measurements, left_s = random.Random(seed), [], budget_s(CAPACITY_BUDGET)
    wild = 0 if seed is None else draw.random() ** 2
    while (spec := next_trial(measurements, setup.limits, left_s)) and spec.takes_s < left_s:
        measurement = Measurement(spec, TrialResult.UNBROKEN if spec.scout else TrialResult.HELD)
        if draw.random() < wild:
            result = draw.choice([TrialResult.BROKE, *TrialResult])
            pace = spec.rate_per_s * draw.uniform(0.2, 1.3) if draw.random() < 0.7 else None
            measurement = Measurement(
                spec,
                result,
                pace if result is TrialResult.BROKE else None,
                latency_s=draw.random(),
                full_share=draw.choice([1.0, draw.random()]),
                narrow=spec.hold and draw.random() < 0.5,
            )
        measurements.append(measurement)
        left_s -= spec.takes_s + 1
        yield measurement, traffic(setup.trial_plan(spec, len(measurements), None).load)


def explore_trials(plan, setup, seed):
    """The load of each trial, of a target that fails, lingers and spoils trials at random."""
    draw, rules = random.Random(seed), rules_of(plan)
    exploration = Exploration(setup, seed, budget_s(EXPLORE_BUDGET))
    steps, flawed = exploration.steps(), draw.choice(["wrong", "recovery", "p50 < 1s"])
    bears = draw.choice([setup.usual_load, 2 * setup.usual_load, 1e9])
    with suppress(StopIteration):
        candidate = next(steps).candidate
        while exploration.state.left_s > 0:
            yield trial_plan_of(candidate, Observation(), plan, rules).load
            broken = any(fault.place == "db" for fault in candidate.faults) and draw.random() < 0.8
            seen = Observation(
                PLACES,
                symptoms=(Symptom(flawed, clear=draw.random() < 0.8),) * broken,
                lingering="slow" if broken or candidate.load > bears else "",
                inconclusive_reason="spoiled" * (draw.random() < 0.05),
                took_s=4 + candidate.recovery_s,
            )
            candidate = steps.send(seen).candidate


@settings(max_examples=150)
@given(open_loops(), st.none() | RATES, SEEDS)
def test_no_trial_of_capacity_is_above_the_max_load(plan, asked, seed):
    most = asked or plan.traffic.schedule.peak_per_s
    for _, trial in capacity_trials(capacity_setup(plan, None, asked), seed):
        assert trial.schedule.peak_per_s <= most + ROUNDING
        assert trial.duration_s >= capacity.MIN_TRIAL_S


def test_a_pace_that_is_read_too_high_does_not_lift_the_max_load():
    measurements = [
        Measurement(TrialSpec(5.0, 4.0, scout=True), TrialResult.UNBROKEN),
        Measurement(TrialSpec(15.0, 2.5, scout=True), TrialResult.BROKE, ceiling_per_s=19.0),
    ]
    assert next_trial(measurements, SearchLimits(5.0, 15.0)).rate_per_s == 15


@given(open_loops(), st.none() | RATES, SEEDS)
def test_no_trial_of_explore_is_above_the_max_load(plan, asked, seed):
    setup = settings_of(plan, asked=asked and MaxLoad(asked))
    assert highest_load(setup) <= (asked or plan.traffic.schedule.peak_per_s) + ROUNDING
    for trial in map(traffic, explore_trials(plan, setup, seed)):
        assert trial.schedule.peak_per_s <= highest_load(setup)
        assert trial.duration_s >= MIN_TRIAL_S


@given(st.integers(1, 3000), st.none() | st.integers(1, 3000), SEEDS)
@example(1, None, 1629)  # A trial that waits to be watched is run again, and recovers.
def test_no_trial_of_a_closed_loop_has_more_users(users, asked, seed):
    plan = loaded({"users": users, "think": "1s"})
    setup = settings_of(plan, asked=asked and MaxLoad(asked, in_users=True))
    for load in explore_trials(plan, setup, seed):
        assert 1 <= load["users"] <= (asked or users)
        assert load["think"] == "1s"


@pytest.mark.parametrize(("times", "peak"), [([0, 1, 1.2, 1.4, 9], 3), ([0, 0.01, 0.02, 0.03], 4)])
def test_a_traces_peak_is_its_busiest_second(tmp_path, times, peak):
    trace = tmp_path / "trace.csv"
    trace.write_text("\n".join(["timestamp", *(str(1_700_000_000 + at_s) for at_s in times)]))
    plan = loaded({"trace": str(trace)})
    trials = [trial for _, trial in capacity_trials(capacity_setup(plan, None, None))]
    assert max(trial.schedule.peak_per_s for trial in trials) == peak
    trials = map(traffic, explore_trials(plan, settings_of(plan), 0))
    assert max(trial.schedule.peak_per_s for trial in trials) <= peak


@pytest.mark.parametrize(
    ("keys", "most", "said"),
    [
        ({"users": 8}, 8, "peak of 8 users"),
        ({"users": 900, "spawn_rate": 2, "duration": "10s"}, 20, "peak of 20 users"),
        ({}, 1, "shape class"),
    ],
)
def test_a_locustfile_gets_no_more_users_than_the_plan_reaches(keys, most, said):
    plan = load_plan({"load": {"locustfile": __file__, **keys}}, (), HOSTS)
    setup = settings_of(plan)
    assert max(load["users"] for load in explore_trials(plan, setup, 0)) == most
    assert said in max_load_notice_of(plan, setup, None)


def searched(plan, asked=None):
    setup = capacity_setup(plan, None, asked)
    seen = [
        TrialAnalysis(r, [], 0.0, 0.0, Percentiles(), TrialProfile())
        for r, _ in capacity_trials(setup)
    ]
    return conclude("shop", None, setup.limits, setup.criteria, seen, "finished", 60.0)


@pytest.mark.parametrize("base", ["5/s", "100/min", "1235/s"])
def test_capacity_at_the_max_load_is_a_lower_bound_that_says_how_to_go_higher(base):
    plan = loaded({"profile": "smoke", "base": base})
    found = searched(plan)
    assert (found.verdict, found.rate_per_s) == ("pass", plan.traffic.schedule.peak_per_s)
    assert (found.lower_bound, found.limited_by) == (True, "max")
    assert found.confirmed
    assert found.notes[-1].endswith("To go higher, give --max.")


def test_only_max_or_allowing_no_host_lifts_the_max_load():
    assert searched(loaded("smoke"), 80.0).rate_per_s == 80
    assert searched(loaded("smoke", hosts=[])).rate_per_s == 10_000
    assert highest_load(settings_of(loaded("smoke"), asked=MaxLoad(80))) == 80
    assert highest_load(settings_of(loaded("smoke", hosts=[]))) == 500


def test_a_peak_that_is_rounded_does_not_keep_explore_from_a_pass():
    phases = [{"rate": "5/s", "duration": "9s"}, {"rate": "4000/min", "duration": "9s"}]
    plan = loaded({"phases": phases}, expect=["p50 < 1s during phase-2"])
    exploration = Exploration(settings_of(plan), 0, 1e6)
    steps = exploration.steps()
    with suppress(StopIteration):
        next(steps)
        while True:
            steps.send(Observation(PLACES[:1], took_s=3))
    report = report_of(exploration, "shop", "exhausted", [], [], {})
    assert (report.exit_code, report.coverage.loads[-1]) == (0, 66.6)


def test_capacity_needs_max_for_users_as_they_have_no_rate():
    with pytest.raises(SetupError, match="--max 20/s"):
        capacity_setup(loaded({"users": 3}), None, None)
    assert searched(loaded({"users": 3}), 2.0).rate_per_s == 2


@pytest.mark.parametrize(
    ("load", "asked", "said"),
    [
        ({"users": 3}, MaxLoad(9), "number of users"),
        ("smoke", MaxLoad(9, in_users=True), "like 9/s"),
    ],
)
def test_max_must_be_in_the_plans_own_unit(load, asked, said):
    with pytest.raises(SetupError, match=said):
        settings_of(loaded(load), asked=asked)
