"""What a capacity trial keeps of a plan. Every trial's plan is loaded for real."""

import pytest

from recordings import judged, over_time, request
from stagestorm.errors import SetupError
from stagestorm.plan.loader import load_plan
from stagestorm.search.capacity.planning import capacity_setup
from stagestorm.search.capacity.steps import TrialSpec

SLOW = {"name": "slow", "type": "cpu_pressure", "start": "32s", "duration": "3s"}
PLAN = {
    "target": {"function": "app:echo"},
    "load": {
        "base": "20/s",
        "arrivals": "uniform",
        "phases": [
            {"name": "start", "rate": "1x", "duration": "5s", "warmup": True},
            {"name": "calm", "rate": "1x", "duration": "25s"},
            {"name": "peak", "rate": "9x", "duration": "30s"},
        ],
    },
    "faults": [SLOW],
    "steady": ["error_rate < 1%"],
    "abort": ["error_rate > 80%", "goodput < 5/s"],
    "expect": [
        "p99 < 2s",
        "p95 < 300ms during calm",
        "p50 < 1s during peak",
        "p50 < 9s during start",
        "error_rate < 5% during slow",
        "recovery < 3s after slow",
        "qps >= 150 during peak",
        "goodput > 90%",
        "timeout == 0",
        "degraded < 10",
        "memory_growth < 20MB",
    ],
}


def texts(clauses):
    return [clause.text for clause in clauses]


def trial_of(plan, fault=None):
    setup = capacity_setup(load_plan(plan), fault, 1000.0)
    trial = setup.trial_plan(TrialSpec(50.0, 8.0, scout=False), 3, "p50 > 4000ms")
    return setup, load_plan(plan, trial.overrides)


def test_each_expectation_is_applied_or_left_out_with_a_reason():
    setup, trial = trial_of(PLAN)
    assert texts(trial.plan.expectations) == [
        *("p99 < 2s", "p95 < 300ms", "p50 < 1s", "goodput > 90%", "timeout == 0")
    ]
    told = " | ".join(
        [*setup.criteria.applied, *(left.text for left in setup.criteria.left_out if left.why)]
    )
    assert [t for t in (*PLAN["expect"], *PLAN["abort"], *PLAN["steady"]) if t not in told] == []
    assert "fault slow" in told
    assert texts(trial.plan.abort_conditions) == ["error_rate > 80%", "p50 > 4000ms"]
    assert (trial.plan.faults, texts(trial.plan.steady_state), trial.plan.seed) == ([], [], 3)


@pytest.mark.parametrize(
    ("expect", "kept"),
    [
        (["error_rate < 50% during peak"], []),
        (["error_rate > 0.5% during peak"], []),
        (["wrong_rate < 5% during peak"], []),
        (["fallback_rate < 50% during peak"], []),
        (["degraded_rate < 50% during peak"], []),
        (["error_rate < 0.5% during peak"], ["error_rate < 0.5%"]),
        (["error_rate < 50%"], ["error_rate < 50%"]),
        (
            ["error_rate < 50% during peak", "error_rate < 5% during calm"],
            ["error_rate < 50%", "error_rate < 5%"],
        ),
    ],
)
def test_failures_allowed_in_one_phase_are_not_allowed_at_every_rate(expect, kept):
    setup, _ = trial_of({**PLAN, "expect": expect})
    assert setup.criteria.expect == kept
    assert kept or expect[0] in [left.text for left in setup.criteria.left_out]


@pytest.mark.parametrize(
    ("text", "counted"),
    [("wrong == 0", True), ("wrong_rate == 0%", True), ("wrong_rate < 5%", False)],
)
def test_a_wrong_answer_counts_from_the_moment_that_the_fault_starts(text, counted, tmp_path):
    _, trial = trial_of({**PLAN, "expect": [text]}, "slow")
    rows = over_time(lambda due_s: request("wrong" if due_s == 5.5 else "ok"), 14, per_s=50)
    options = {"phases": trial.outline.phases, "faults": trial.outline.faults, "seconds": 14}
    summary = judged(
        tmp_path, rows, texts(trial.plan.expectations), outline={"warmup_s": 6.0}, **options
    )
    assert (summary.verdict == "fail") == counted


def test_the_warm_up_is_kept_at_the_base_rate():
    _, trial = trial_of(PLAN)
    assert (trial.outline.warmup_s, trial.outline.scheduled) == (6, 5 * 20 + 9 * 50)
    assert trial.plan.load.arrivals == "uniform"


def test_a_named_fault_is_active_throughout_with_its_own_expectations():
    _, trial = trial_of(PLAN, "slow")
    assert trial.outline.window("slow").intervals == ((5, 14),)
    assert "error_rate < 5%" in texts(trial.plan.expectations)
    assert "p95 < 300ms" not in texts(trial.plan.expectations)


@pytest.mark.parametrize(
    ("expect", "bound"), [([], "error_rate < 1%"), (["goodput > 60%"], "error_rate <= 100%")]
)
def test_a_fault_does_not_lift_the_bound_on_errors(expect, bound):
    setup, trial = trial_of({**PLAN, "expect": expect}, "slow")
    assert bound in texts(trial.plan.expectations)
    assert any(text.startswith(bound) for text in setup.criteria.applied)


@pytest.mark.parametrize(
    ("expect", "added"),
    [
        ([], True),
        (["goodput > 99% during slow"], True),
        (["fallback_rate < 50% during slow"], False),
    ],
)
def test_a_fault_does_not_lift_the_bound_on_fallbacks(expect, added):
    _, trial = trial_of({**PLAN, "expect": expect}, "slow")
    assert ("fallback_rate < 1%" in texts(trial.plan.expectations)) == added


def test_a_fault_that_flaps_keeps_its_intervals():
    flapping = {**SLOW, "duration": "1s", "every": "3s"}
    setup, trial = trial_of({**PLAN, "faults": [flapping]}, "slow")
    assert trial.outline.window("slow").intervals == ((5, 6), (8, 9), (11, 12))
    assert setup.limits.shortest_s == 6


def test_random_faults_are_not_drawn_again():
    drawn = {"duration": "1s", "every": "5s", "menu": [{"type": "cpu_pressure"}]}
    _, trial = trial_of({**PLAN, "random_faults": drawn, "steady": []}, "cpu_pressure-2")
    assert [fault.name for fault in trial.plan.faults] == ["cpu_pressure-2"]


@pytest.mark.parametrize(
    ("load", "base", "start", "left_out"),
    [
        ("spike", 5, 5, []),
        ({"phases": [{"rate": "30/s", "duration": "9s"}]}, 30, 30, []),
        ({"phases": [{"rate": "0/s", "to": "900/s", "duration": "9s"}]}, None, 5, []),
        ({"users": 3}, None, 5, ["load.users"]),
        ({"trace": "log.csv", "time_unit": "s"}, 1.5, 1.5, ["load.trace"]),
    ],
)
def test_any_load_becomes_a_steady_rate(load, base, start, left_out, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log.csv").write_text("timestamp\n0\n1\n2\n")
    setup, trial = trial_of({"target": PLAN["target"], "load": load})
    assert (setup.limits.base_per_s, setup.limits.start_per_s) == (base, start)
    assert [left.text for left in setup.criteria.left_out] == left_out
    assert trial.outline.scheduled == 450


def test_a_locustfile_and_an_unknown_fault_are_refused(tmp_path):
    (script := tmp_path / "locustfile.py").touch()
    with pytest.raises(SetupError, match="a locustfile sets its own"):
        trial_of({"load": {"locustfile": script, "users": 1}})
    with pytest.raises(SetupError, match=r"no fault 'slw'.*slow"):
        trial_of(PLAN, "slw")
