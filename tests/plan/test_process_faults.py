import pytest

AT = "start: 1s, duration: 1s"
SERVER = "target: {http: {url: 'http://127.0.0.1:8000'}"


def test_a_kill_needs_no_duration_and_is_aimed_at_the_first_actor(load):
    (fault,) = load("faults: [{type: kill_actor, start: 2s}]").plan.faults
    assert (fault.aim, fault.spans) == ("actor-0", [(2, 3)])


def test_sizes_have_units_and_a_fault_can_choose_all_actors(load):
    plan = load(
        f"faults: [{{type: memory_pressure, actor: all, size: 1MiB, {AT}}}]",
        "target.memory_limit=2GB",
    ).plan
    assert (plan.faults[0].size, plan.faults[0].actor) == (2**20, "all")
    assert plan.target.memory_limit == 2e9


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (f"faults: [{{type: kill_actor, actor: 2, {AT}}}]", "there is no actor 2"),
        (f"faults: [{{type: kill_actor, actor: -1, {AT}}}]", "is not an actor"),
        (f"faults: [{{type: kill_actor, actor: true, {AT}}}]", "is not an actor"),
        (f"faults: [{{type: cpu_pressure, share: 100%, {AT}}}]", "use pause_actor"),
        (f"faults: [{{type: memory_pressure, size: 5B, {AT}}}]", "at least 1MB"),
        (f"faults: [{{type: kill_service, service: db, {AT}}}]", "unknown service 'db'"),
        (f"{SERVER}}}\nfaults: [{{type: pause_actor, {AT}}}]", "only relay"),
        (f"{SERVER}, memory_limit: 1GB}}", "only relay"),
    ],
)
def test_what_cannot_be_done_is_refused(problems, text, said):
    (problem,) = problems(text)
    assert said in problem


def test_a_locustfile_has_no_actor_to_kill(problems):
    found = problems(f"load: {{locustfile: users.py}}\nfaults: [{{type: kill_actor, {AT}}}]")
    assert any("a locustfile runs in no actor" in problem for problem in found)
