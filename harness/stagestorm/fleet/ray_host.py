"""Places this machine's actors: on a private Ray, which it starts on loopback, or on a cluster.

It is a process of its own because a safe start needs its own environment from before
`import ray`, which a program that calls `stagestorm.run` could not give it.
"""

import os
import select
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from stagestorm.fleet.hosting import Hosting
from stagestorm.fleet.ray_start import WORKER_SETTINGS, join_ray, start_private_ray
from stagestorm.processes.fork_server import nurse
from stagestorm.processes.wire import Channel, Hello, Place, connect

_OBJECT_STORE_BYTES = 80 * 2**20  # About the least that Ray accepts; no request goes through it.
_POLL_S = 0.5
# With no actor left and none asked for, ending is how the coordinator learns that none will come.
_MAX_IDLE_S = 15.0


class Actor:
    def serve(self, control_address: str) -> None:
        from stagestorm.worker.actor import main

        _lead_a_session()
        main(control_address)

    def stay_warm(self, nursery_address: str) -> None:
        from stagestorm.worker.actor import main

        nurse(nursery_address, main)


def _lead_a_session() -> None:
    """Linux shares a busy CPU between sessions, so in Ray's, all actors would have one share."""
    with suppress(OSError):
        os.setpgid(0, os.getpgid(os.getppid()))  # The leader of a group cannot start a session.
        os.setsid()


def _start_ray(hosting: Hosting) -> dict[str, Any]:
    """Returns the options that an actor is to be placed with."""
    if cluster := hosting.cluster:
        join_ray(cluster.address)
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        here = NodeAffinitySchedulingStrategy(cluster.node_id, soft=False)
        settings = {"env_vars": WORKER_SETTINGS}
        return {"num_cpus": 1, "scheduling_strategy": here, "runtime_env": settings}
    start_private_ray(
        Path(hosting.scratch),
        num_cpus=len(hosting.control_addresses),
        num_gpus=0,
        object_store_memory=_OBJECT_STORE_BYTES,
    )
    return {"num_cpus": 1}


def main(hosting: Hosting) -> None:
    options = _start_ray(hosting)
    import ray

    if hosting.orders_address is None:
        kept = [ray.remote(**options)(Actor).remote() for _ in hosting.control_addresses]
        pairs = zip(kept, hosting.control_addresses, strict=True)
        ray.get([actor.stay_warm.remote(address) for actor, address in pairs])  # type: ignore[attr-defined]
        return
    orders: Channel[Place] = Channel(connect(hosting.orders_address), Place)
    orders.send(Hello(os.getpid()))
    # An actor lives as long as its handle, so each is kept beside the call that it is serving.
    serving: dict[Any, Any] = {}
    wanted = hosting.control_addresses
    while not orders.closed:
        for address in wanted:
            actor = ray.remote(**options)(Actor).remote()
            serving[actor.serve.remote(address)] = actor  # type: ignore[attr-defined]
        for ended in ray.wait(list(serving), timeout=0)[0] if serving else ():
            try:
                ray.get(ended)
            except ray.exceptions.RayError:
                traceback.print_exc()
            del serving[ended]
        heard = select.select([orders.socket], [], [], _POLL_S if serving else _MAX_IDLE_S)[0]
        if not heard and not serving:
            return
        wanted = [order.address for order in orders.receive()]


if __name__ == "__main__":
    main(msgspec.json.decode(sys.argv[1], type=Hosting))
