import pytest
from hypothesis import given
from hypothesis import strategies as st

from stagestorm.cluster.clock import Clock
from stagestorm.cluster.layout import Machine, lay_out
from stagestorm.errors import SetupError
from stagestorm.plan.model import Plan

STEADY = {"phases": [{"name": "steady", "rate": "1/s", "duration": "9s"}]}
WHEN = {"name": "it", "start": "1s", "duration": "1s"}


def plan(actors, **more):
    target = {"function": "app:f", "actors": actors}
    return Plan.model_validate({"name": "p", "target": target, "load": STEADY} | more)


def machines(*cpus):
    return [Machine(f"id{n}", f"10.0.0.{n}", free) for n, free in enumerate(cpus)]


def counts(parts):
    return {part.machine.node_id: len(part.actors) for part in parts}


@given(st.lists(st.integers(0, 5), min_size=1, max_size=6).filter(any), st.data())
def test_every_actor_has_a_cpu_and_the_same_share_of_the_schedule(cpus, data):
    actors, workers = data.draw(st.integers(1, sum(cpus))), data.draw(st.integers(1, 9))
    parts = lay_out(plan(actors), machines(*cpus), workers)
    assert [actor for part in parts for actor in part.actors] == list(range(actors))
    assert len(parts) == min(actors, sum(map(bool, cpus)))
    turns = sorted(turn for part in parts for own in part.turns.values() for turn in own)
    assert turns == list(range(len(turns)))
    numbers = [number for part in parts for number in part.turns]
    assert numbers == list(range(len(numbers)))
    assert len(numbers) >= workers
    for part in parts:
        assert len(part.actors) <= part.machine.free_cpus
        assert sum(map(len, part.turns.values())) * actors == len(turns) * len(part.actors)


def test_an_actor_that_is_to_be_killed_is_not_left_alone_where_there_is_room():
    killing = plan(4, faults=[{"type": "kill_actor", **WHEN}])
    assert counts(lay_out(killing, machines(0, 4, 4, 4, 4), 1)) == {"id1": 2, "id2": 2}
    assert len(lay_out(killing, machines(1, 1, 1, 1), 1)) == 4


def test_a_closed_loop_stays_on_one_node():
    closed = plan(3, load={"users": 5})
    assert counts(lay_out(closed, machines(2, 3), 1)) == {"id1": 3}
    with pytest.raises(SetupError, match="runs on one node, and none has 3 CPUs free"):
        lay_out(closed, machines(2, 2), 1)


def test_every_node_gets_at_least_one_call_of_a_rate_limit():
    limited = plan(4, faults=[{"type": "rate_limit", "dependency": "llm", "limit": 2, **WHEN}])
    assert len(lay_out(limited, machines(2, 2, 2, 2), 1)) == 2
    with pytest.raises(SetupError, match="2 calls cannot be divided between the 4 nodes"):
        lay_out(limited, machines(1, 1, 1, 1), 1)


def test_too_few_cpus_are_counted():
    with pytest.raises(SetupError, match="needs 5, and the cluster has 3 CPUs free on 2 nodes"):
        lay_out(plan(5), machines(1, 2), 1)


@pytest.mark.parametrize("limit", [1, 10, 1000])
def test_the_nodes_rate_limits_add_up_to_the_plans(limit):
    limiting = {"type": "rate_limit", "dependency": "llm", "limit": limit, "window": "2s", **WHEN}
    (fault,) = plan(7, faults=[limiting]).faults
    parts = [fault.for_node(actors / 7) for actors in (3, 2, 2)]
    assert sum(part.limit / part.window_s for part in parts) == pytest.approx(limit / 2)


def test_the_shortest_round_trip_gives_the_offset_and_only_proven_drift_counts():
    clock = Clock()
    for trip in [(10.0, 510.9, 11.0), (12.0, 512.01, 12.02), (13.0, 513.0, 13.5)]:
        clock.measure(*trip)
    assert (clock.offset_s, clock.doubt_s) == pytest.approx((500, 0.01))
    clock.verify(20.0, 522.9, 23.0)
    assert clock.doubt_s == pytest.approx(0.01)
    clock.verify(30.0, 530.52, 30.02)
    assert (clock.offset_s, clock.doubt_s) == pytest.approx((500, 0.5))
