"""Which node of a cluster gets which actors, Locust workers and turns of the schedule."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from stagestorm.errors import Problem, SetupError
from stagestorm.plan.model import Plan
from stagestorm.units import count_of


class Machine(msgspec.Struct, frozen=True):
    node_id: str
    host: str
    free_cpus: int


class Part(NamedTuple):
    machine: Machine
    actors: range
    turns: dict[int, tuple[int, ...]]
    """For each of its workers, by number."""


def lay_out(plan: Plan, machines: Sequence[Machine], workers: int) -> list[Part]:
    """As wide as can be, with the same load on every actor. Raises SetupError."""
    actors, free = plan.target.actors, sum(machine.free_cpus for machine in machines)
    if free < actors:
        has = f"{count_of(free, 'CPU')} free on {count_of(len(machines), 'node')}"
        message = f"each actor takes a CPU, so this needs {actors}, and the cluster has {has}."
        raise SetupError(Problem(f"{message} Add nodes, or lower it.", ("target", "actors")))
    roomiest = sorted(machines, key=lambda machine: (-machine.free_cpus, machine.host))
    counts = _spread(actors, roomiest[: _most_nodes(plan)])
    if plan.load.users and sum(counts) < actors:
        message = f"a closed loop runs on one node, and none has {actors} CPUs free. Lower it."
        raise SetupError(Problem(message, ("target", "actors")))
    if sum(counts) < actors:
        counts = _spread(actors, roomiest)
    if (calls := _smallest_budget(plan)) < sum(map(bool, counts)):
        nodes = count_of(sum(map(bool, counts)), "node")
        message = f"a rate_limit of {count_of(calls, 'call')} cannot be divided between the {nodes}"
        raise SetupError(Problem(f"{message} that the actors need. Raise it.", ("faults",)))
    counts = [count for count in counts if count]
    each, parts, first = math.ceil(workers / len(counts)), [], 0
    for node, (machine, count) in enumerate(zip(roomiest, counts, strict=False)):
        mine = range(first, first + count)
        turns = {node * each + lap: tuple(lap * actors + a for a in mine) for lap in range(each)}
        parts.append(Part(machine, mine, turns))
        first += count
    return parts


def loses_actors(plan: Plan) -> bool:
    return bool(plan.target.memory_limit) or any(f.kills == "actor" for f in plan.faults)


def _most_nodes(plan: Plan) -> int:
    if plan.load.users:
        return 1
    # A dead actor's requests go to the others of its node, so it should not be alone there.
    most = max(1, plan.target.actors // 2) if loses_actors(plan) else plan.target.actors
    return min(most, _smallest_budget(plan))


def _smallest_budget(plan: Plan) -> int:
    """Each node needs at least one of a rate limit's calls."""
    return min((f.max_nodes for f in plan.faults if f.max_nodes), default=plan.target.actors)


def _spread(actors: int, machines: Sequence[Machine]) -> list[int]:
    """One to each in turn, for as long as there is room."""
    counts = [0] * len(machines)
    for _ in range(actors):
        with_room = [i for i, machine in enumerate(machines) if counts[i] < machine.free_cpus]
        if with_room:
            counts[min(with_room, key=counts.__getitem__)] += 1
    return counts
