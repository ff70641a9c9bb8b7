"""How a run's actors, Locust workers and requests are divided between nodes."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stagestorm.engine.ray_driver import Machine
from stagestorm.errors import Problem, SetupError
from stagestorm.plan.model import Plan
from stagestorm.units import count_of


class Bundles(NamedTuple):
    """A Ray placement group. Each bundle is some CPUs on one node, and each CPU takes an actor."""

    cpus: list[int]
    strategy: str


class NodeShare(NamedTuple):
    """One node's part of a run."""

    actors: dict[int, int]
    """By each actor's number, its bundle."""
    turns: dict[int, tuple[int, ...]]
    """By each Locust worker's number. It sends the requests whose `id % period` is in its turns."""
    period: int = 1
    machine: Machine | None = None
    """None for the coordinator's own process."""


NO_SHARE = NodeShare({}, {})
LOCUSTFILE_SHARE = NodeShare({}, {0: (0,)})


def bundle_choices(plan: Plan) -> Iterator[Bundles]:
    """The best first: as many nodes as the plan can use. The last is the easiest to fit."""
    actors = plan.target.actors
    if plan.load.users:
        yield Bundles([actors], "PACK")
        return
    # A dead actor's requests go to the others on its node, so it should not be alone there.
    nodes = min(max(1, actors // 2) if loses_actors(plan) else actors, _max_nodes(plan))
    yield Bundles([len(range(node, actors, nodes)) for node in range(nodes)], "SPREAD")
    if nodes < actors:
        yield Bundles([1] * actors, "PACK")


def loses_actors(plan: Plan) -> bool:
    return bool(plan.target.memory_limit) or any(fault.kills == "actor" for fault in plan.faults)


def divide(
    plan: Plan, cpus: Sequence[int], machines: Sequence[Machine | None], workers: int
) -> list[NodeShare]:
    """Gives every actor the same load. `machines` has each bundle's node. Raises SetupError."""
    bundles: dict[Machine | None, list[int]] = defaultdict(list)
    for bundle, (count, machine) in enumerate(zip(cpus, machines, strict=True)):
        bundles[machine] += [bundle] * count
    _check_divisible(plan, len(bundles))
    actors, each = plan.target.actors, math.ceil(workers / len(bundles))
    shares, first = [], 0
    for node, machine in enumerate(sorted(bundles, key=lambda m: (-len(bundles[m]), m and m.host))):
        own = dict(enumerate(bundles[machine], first))
        turns = {node * each + lap: tuple(lap * actors + a for a in own) for lap in range(each)}
        shares.append(NodeShare(own, turns, each * actors, machine))
        first += len(own)
    return shares


def no_room(plan: Plan, free_cpus: int, nodes: int) -> SetupError:
    actors = plan.target.actors
    if plan.load.users and free_cpus >= actors:
        message = f"a closed loop runs on one node, and none has {actors} CPUs free. Lower it."
    else:
        message = (
            f"each actor takes a CPU, so this needs {actors}, and the cluster has "
            f"{count_of(free_cpus, 'CPU')} free on {count_of(nodes, 'node')}. "
            "Add nodes, or lower it."
        )
    return SetupError(Problem(message, ("target", "actors")))


def _max_nodes(plan: Plan) -> int:
    return min((f.max_nodes for f in plan.faults if f.max_nodes), default=plan.target.actors)


def _check_divisible(plan: Plan, nodes: int) -> None:
    for index, fault in enumerate(plan.faults):
        if fault.max_nodes and fault.max_nodes < nodes:
            message = (
                f"a {fault.type} of {count_of(fault.max_nodes, 'call')} cannot be divided between "
                f"the {nodes} nodes that the actors need. Raise it."
            )
            raise SetupError(Problem(message, ("faults", index)))
