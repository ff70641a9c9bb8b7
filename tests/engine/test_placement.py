import pytest
from hypothesis import given
from hypothesis import strategies as st

from stagestorm.engine.placement import bundle_choices, divide, no_room
from stagestorm.engine.ray_driver import Machine
from stagestorm.engine.remote_node import ClockOffset
from stagestorm.errors import SetupError
from stagestorm.plan.model import Plan

STEADY = {"phases": [{"name": "steady", "rate": "1/s", "duration": "9s"}]}
WHEN = {"name": "it", "start": "1s", "duration": "1s"}


def plan(actors, **more):
    target = {"function": "app:f", "actors": actors}
    return Plan.model_validate({"name": "p", "target": target, "load": STEADY} | more)


def machines(*nodes):
    return [Machine(f"id{n}", f"10.0.0.{n}") for n in nodes]


@given(st.lists(st.tuples(st.integers(1, 3), st.integers(0, 4)), min_size=1), st.integers(1, 9))
def test_every_actor_has_a_cpu_and_the_same_share_of_the_schedule(bundles, workers):
    cpus, nodes = zip(*bundles, strict=True)
    actors, placed = sum(cpus), machines(*nodes)
    shares = divide(plan(actors), cpus, placed, workers)
    assert [actor for share in shares for actor in share.actors] == list(range(actors))
    assert len(shares) == len(set(nodes))
    used = [bundle for share in shares for bundle in share.actors.values()]
    assert tuple(map(used.count, range(len(cpus)))) == cpus
    turns = sorted(turn for share in shares for own in share.turns.values() for turn in own)
    numbers = [number for share in shares for number in share.turns]
    assert numbers == list(range(len(numbers)))
    assert len(numbers) >= workers
    for share in shares:
        assert turns == list(range(share.period))
        assert {placed[bundle] for bundle in share.actors.values()} == {share.machine}
        assert sum(map(len, share.turns.values())) * actors == len(turns) * len(share.actors)


def test_actors_spread_over_as_many_nodes_as_there_are():
    assert list(bundle_choices(plan(3))) == [([1, 1, 1], "SPREAD")]


def test_an_actor_that_is_to_be_killed_is_not_left_alone_where_there_is_room():
    killing = plan(5, faults=[{"type": "kill_actor", **WHEN}])
    assert list(bundle_choices(killing)) == [([3, 2], "SPREAD"), ([1] * 5, "PACK")]


def test_a_closed_loop_stays_on_one_node():
    closed = plan(3, load={"users": 5})
    assert [choice.cpus for choice in bundle_choices(closed)] == [[3]]
    assert "runs on one node, and none has 3 CPUs free" in str(no_room(closed, 4, 2))


def test_every_node_gets_at_least_one_call_of_a_rate_limit():
    limited = plan(4, faults=[{"type": "rate_limit", "dependency": "llm", "limit": 2, **WHEN}])
    assert next(bundle_choices(limited)).cpus == [2, 2]
    with pytest.raises(SetupError, match="2 calls cannot be divided between the 4 nodes"):
        divide(limited, [1] * 4, machines(0, 1, 2, 3), 1)


def test_too_few_cpus_are_counted():
    assert "needs 5, and the cluster has 3 CPUs free on 2 nodes" in str(no_room(plan(5), 3, 2))


@pytest.mark.parametrize("limit", [1, 10, 1000])
def test_the_nodes_rate_limits_add_up_to_the_plans(limit):
    limiting = {"type": "rate_limit", "dependency": "llm", "limit": limit, "window": "2s", **WHEN}
    (fault,) = plan(7, faults=[limiting]).faults
    parts = [fault.for_node(actors / 7) for actors in (3, 2, 2)]
    assert sum(part.limit / part.window_s for part in parts) == pytest.approx(limit / 2)


def test_the_shortest_round_trip_gives_the_offset_and_only_proven_drift_counts():
    clock = ClockOffset()
    for trip in [(10.0, 510.9, 11.0), (12.0, 512.01, 12.02), (13.0, 513.0, 13.5)]:
        clock.add(*trip)
    assert (clock.offset_s, clock.error_s) == pytest.approx((500, 0.01))
    clock.fixed = True
    clock.add(20.0, 522.9, 23.0)
    assert clock.error_s == pytest.approx(0.01)
    clock.add(30.0, 530.52, 30.02)
    assert (clock.offset_s, clock.error_s) == pytest.approx((500, 0.5))
