"""One invalid value neither hides other problems nor causes any."""

import pickle

import pytest

from stagestorm.errors import key_text
from stagestorm.plan.fields import InvalidValue
from stagestorm.plan.loader import InvalidPlan, load_plan

PLAN = {
    "target": {"function": "app:answer"},
    "load": {"phases": [{"name": "calm", "rate": "10/s", "duration": "10s"}]},
    "services": {"store": {"command": "store {port}"}},
    "dependencies": {"db": {"service": "store", "env": "DB"}},
    "metrics": {"cost": "app:cost"},
    "faults": [{"name": "down", "type": "disconnect", "dependency": "db", "during": "calm"}],
    "expect": ["amplification(dependency=db) < 2 during down", "cost < 1 during calm"],
}
DOWN = PLAN["faults"][0]


def refusal(**sections):
    with pytest.raises(InvalidPlan) as raised:
        load_plan(PLAN | sections)
    return raised.value


def keys(**sections):
    return sorted(key_text(problem.key) for problem in refusal(**sections).problems)


@pytest.mark.parametrize(
    ("sections", "key"),
    [
        ({"services": {"store": 5}}, "services.store"),
        ({"dependencies": {"db": {"service": "store", "env": 5}}}, "dependencies.db.env"),
        ({"metrics": {"cost": 5}}, "metrics.cost"),
        ({"faults": [DOWN | {"type": "flood"}]}, "faults[0].type"),
        ({"faults": [DOWN | {"during": []}]}, "faults[0].during"),
        ({"load": {"phases": [{"name": "calm", "rate": "10/s"}]}}, "load.phases[0]"),
        ({"target": {}}, "target"),
        *(({section: 5}, section) for section in PLAN),
    ],
)
def test_what_refers_to_an_invalid_item_or_section_is_no_problem(sections, key):
    assert keys(**sections) == [key]


def test_an_invalid_fault_hides_nothing_in_itself_or_in_another():
    slow = {"type": "latency", "dependency": "bd", "delay": 1, "start": "99s", "duration": "1s"}
    assert keys(faults=[5, slow, DOWN | {"dependency": "bd"}]) == [
        "faults[0]",
        "faults[1].delay",
        "faults[1].dependency",
        "faults[1].start",
        "faults[2].dependency",
    ]


def test_an_invalid_expectation_or_metrics_section_hides_no_other_expectation():
    found = keys(metrics=5, expect=["fast", "cost < 1", "p95 < 300", "p95 < 1s during clam"])
    assert found == ["expect[0]", "expect[2]", "expect[3]", "metrics"]


def test_the_kind_of_an_invalid_target_is_known():
    found = keys(target={"http": 5}, expect=["peak_memory < 1GB"])
    assert found == ["expect[0]", "target.http"]


def test_a_remote_host_in_an_invalid_item_is_refused_and_no_code_is_imported():
    invalid = refusal(dependencies={"db": {"upstream": "db.test:5432", "env": 5}})
    assert {problem.key[-1] for problem in invalid.problems} == {"upstream", "env"}
    assert invalid.draft is None


@pytest.mark.parametrize(
    ("sections", "key"),
    [
        ({"faults": [DOWN | {"dependency": 5}]}, "faults[0].dependency"),
        ({"dependencies": {"db": {"service": 5, "env": "DB"}}}, "dependencies.db.service"),
    ],
)
def test_a_name_that_yaml_reads_as_a_number_must_exist_too(sections, key):
    assert keys(**sections) == [key]


def test_a_null_time_counts_as_left_out():
    late = {"name": "down", "type": "disconnect", "dependency": "db", "start": "99s"}
    assert keys(faults=[late | {"duration": "1s", "every": None}]) == ["faults[0].start"]


def test_a_null_kind_of_load_counts_as_left_out():
    load = PLAN["load"] | {"locustfile": None, "trace": None}
    assert keys(load=load, expect=["p95 < 1s during locust"]) == ["expect[0]"]


def test_an_invalid_plan_keeps_its_valid_values_and_pickles():
    invalid = refusal(
        target={"function": "app:answer", "actors": 0},
        dependencies=PLAN["dependencies"] | {"cache": {"env": "CACHE"}},
        outbound={"expect_refused": ["a.test", "b c"]},
        check="no reference",
    )
    plan = pickle.loads(pickle.dumps(invalid.draft.plan))
    assert plan.target.kind.references == {("target", "function"): "app:answer"}
    assert (list(plan.valid_dependencies), plan.expected_refusals) == (["db"], ["a.test"])
    assert (plan.is_valid, plan.load.is_valid, plan.if_valid("check")) == (False, True, None)
    with pytest.raises(InvalidValue):
        _ = plan.target.actors


def test_a_valid_plan_pickles():
    plan = load_plan(PLAN).plan
    assert pickle.loads(pickle.dumps(plan)) == plan
    assert [clause.window for clause in plan.clauses] == ["down", "calm"]
