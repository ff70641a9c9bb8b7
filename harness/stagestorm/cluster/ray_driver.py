"""Joins a running Ray cluster, says what it has, and keeps an agent on each node that is chosen."""

import os
import select
import subprocess
import sys
import tempfile
import threading
import time
from typing import Any

import msgspec

from stagestorm.cluster.layout import Machine
from stagestorm.cluster.messages import Deploy, Failed, Survey
from stagestorm.fleet.ray_start import WORKER_SETTINGS, join_ray
from stagestorm.processes.wire import Channel, connect

_POLL_S = 0.2
_LINGER_S = 3.0
# Ray takes a few seconds to free the CPUs of the run before.
_WAIT_FOR_CPUS_S = 15.0


class Agent:
    """Ray copies this class to the nodes, so it works even where Stagestorm is missing."""

    def serve(self, ticket: bytes) -> str:
        """Returns the agent's last words."""
        # Ray has unpacked the user's code and cases here, for every user to read.
        os.chmod(".", 0o700)  # noqa: PTH101
        command = [sys.executable, "-P", "-m", "stagestorm.cluster.agent"]
        # The agent starts a Ray driver, which must not take itself for a part of this job.
        env = {k: v for k, v in os.environ.items() if k not in ("RAY_JOB_ID", "RAY_RAYLET_PID")}
        with tempfile.TemporaryFile() as log:
            subprocess.run(
                command, input=ticket, stdout=log, stderr=log, env=env, start_new_session=True
            )
            # On a node that is cut off from the cluster, Ray would never end this process.
            threading.Timer(_LINGER_S, os._exit, [0]).start()
            log.seek(max(0, log.tell() - 2000))
            return log.read().decode(errors="replace").strip()


def _machines(wanted_cpus: int) -> list[Machine]:
    import ray
    from ray._private.state import available_resources_per_node

    deadline = time.monotonic() + _WAIT_FOR_CPUS_S
    while True:
        nodes, free = (
            [node for node in ray.nodes() if node["Alive"]],
            available_resources_per_node(),
        )
        cpus = [int(free.get(node["NodeID"], {}).get("CPU", 0)) for node in nodes]
        could_have = sum(int(node["Resources"].get("CPU", 0)) for node in nodes)
        if not sum(cpus) < wanted_cpus <= could_have or time.monotonic() > deadline:
            return [
                Machine(node["NodeID"], node["NodeManagerAddress"], count)
                for node, count in zip(nodes, cpus, strict=True)
            ]
        time.sleep(_POLL_S)


def _keep_agents(order: Deploy, coordinator: Channel[Deploy]) -> None:
    import ray
    from ray._private.runtime_env.working_dir import upload_working_dir_if_needed
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    # Ray uploads a local archive by itself only in `init`, which is before we know the nodes.
    runtime_env = upload_working_dir_if_needed({"working_dir": order.archive}, False)
    runtime_env["env_vars"] = WORKER_SETTINGS
    serving: dict[Any, tuple[str, Any]] = {}
    for ticket in order.tickets:
        there: Any = NodeAffinitySchedulingStrategy(ticket.cluster.node_id, soft=False)
        remote = ray.remote(num_cpus=0, scheduling_strategy=there, runtime_env=runtime_env)
        agent: Any = remote(Agent).remote()
        serving[agent.serve.remote(msgspec.json.encode(ticket))] = ticket.name, agent
    while not coordinator.closed:
        for ended in ray.wait(list(serving), timeout=0)[0] if serving else ():
            try:
                words = ray.get(ended)
            except ray.exceptions.RayError as error:
                words = str(error)
            why = f"The agent on {serving.pop(ended)[0]} ended. {words}"
            print(why, flush=True)
            coordinator.send(Failed(why))
        select.select([coordinator.socket], [], [], _POLL_S)
        coordinator.receive()


def main(control_address: str, address: str, wanted_cpus: int) -> None:
    coordinator: Channel[Deploy] = Channel(connect(control_address), Deploy)
    os.environ.pop("RAY_ADDRESS", None)
    try:
        join_ray(address)
    except Exception as error:
        coordinator.send(Failed(str(error).strip().partition("\n")[0] or type(error).__name__))
        return
    import ray

    joined, host = ray.get_runtime_context().gcs_address, ray.util.get_node_ip_address()
    coordinator.send(Survey(joined, host, _machines(wanted_cpus)))
    if order := coordinator.wait():
        _keep_agents(order, coordinator)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
