"""The only module that uses Ray: it starts or joins a cluster, and has Ray run the actors.

The driver is a process of its own, which the coordinator calls through `processes.rpc`. A safe
start needs its own environment from before `import ray`, and a program that calls
`stagestorm.run` could not provide that.
"""

import asyncio
import gc
import importlib
import os
import site
import sys
import time
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from stagestorm.errors import SetupError
from stagestorm.processes.fork import run_in_fork
from stagestorm.processes.rpc import RpcConnection
from stagestorm.processes.tree import is_alive

ACTOR_MODULE = "stagestorm.worker.actor"

_DRIVER_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_WORKER_SETTINGS = {
    # Ray would run the target at a low priority, and limit its libraries to one thread.
    "RAY_worker_niceness": "0",
    "RAY_NUM_THREADS_ENV_VARS": "",
    # When it ends a node's actor, Ray would also kill the reaper, which has the clean-up to do.
    "RAY_kill_child_processes_on_worker_exit": "0",
}
_PRIVATE_SETTINGS = {
    **_DRIVER_SETTINGS,
    **_WORKER_SETTINGS,
    # Despite its name this applies on Linux too. Without it, Ray listens on the machine's outside
    # address, even when it is told to use 127.0.0.1.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Otherwise a worker's title overwrites its environment, which has the mark that we find it by.
    "SPT_NOENV": "1",
    # Ray's ports run whatever code they are sent. It makes a token, and keeps it in HOME.
    "RAY_AUTH_MODE": "token",
}
_OBJECT_STORE_BYTES = 80 * 2**20  # About the least that Ray accepts. No request goes through it.
# Ray takes a few seconds to free the CPUs of the previous run.
_WAIT_FOR_CPUS_S = 15.0
_POLL_S = 0.2


class Machine(NamedTuple):
    node_id: str
    host: str


class ClusterInfo(NamedTuple):
    address: str
    own_host: str
    machines: list[Machine]
    free_cpus: int


class Actor:
    """Runs the target. When its process dies, Ray starts another and runs the constructor again.

    The work is in the constructor because Ray repeats that at once, whereas it waits up to 5 s
    before it retries a method. The target needs the main thread, as it has in production, and Ray
    can deliver no call while that thread is busy. So the node calls it through a socket.
    """

    def __init__(self, control_address: str) -> None:
        # Linux shares a busy CPU between sessions. In Ray's, all the actors would get one share.
        with suppress(OSError):
            os.setpgid(0, os.getpgid(os.getppid()))  # A group's leader cannot start a session.
            os.setsid()
        if not Path(control_address).exists():
            return
        # The node cannot see a crash before the actor connects, and Ray would restart it forever.
        if (importing := Path(f"{control_address}.importing")).exists():
            raise RuntimeError("its process crashed while importing Stagestorm.")
        importing.touch()
        main = importlib.import_module(ACTOR_MODULE).main
        importing.unlink()
        try:
            main(control_address)
        except BaseException:
            # Ray would not restart an actor that raised, or whose target called `sys.exit(0)`.
            traceback.print_exc()
        if Path(control_address).exists():
            os._exit(1)  # The node wants a replacement, and this process has run the user's code.


class ForkServer:
    """Imports a module once, and forks to run its `main`. It never runs the user's code itself."""

    def __init__(self, module: str) -> None:
        # Patching the standard library would break Ray. Only a locustfile needs it.
        os.environ["LOCUST_SKIP_MONKEY_PATCH"] = "1"
        self._main = importlib.import_module(module).main
        gc.freeze()  # Otherwise a fork's first garbage collection would copy every page.

    def serve(self, control_address: str, log: str) -> None:
        """Replaces the fork whenever it ends, for as long as the node's socket exists."""
        while Path(control_address).exists():
            run_in_fork(partial(self._main, control_address), Path(log))
            time.sleep(0.02)  # In case every fork ends at once.


class NodeActor:
    """Runs the `Node` of another machine. Calls and results cross the driver as bytes."""

    async def start(self, name: str, label: str) -> str:
        from stagestorm.engine.remote_node import NodeHost

        self._host = NodeHost(name, label)
        return version("stagestorm")

    async def call(self, method: str, args: bytes) -> bytes:
        return await self._host.call(method, args)


class Driver:
    """The methods that the coordinator calls. Ray ends every actor when this process ends."""

    def __init__(self, *, joined: bool) -> None:
        import ray

        self._ray: Any = ray
        children = psutil.Process().children()
        self._servers = [each for each in children if each.name() in ("gcs_server", "raylet")]
        """Those of a private Ray."""
        # The workers of a private Ray inherit these settings from this process.
        self._options: dict[str, Any] = {"num_cpus": 0}
        if joined:
            self._options["runtime_env"] = {"env_vars": _WORKER_SETTINGS}
        self._group: Any = None
        self._actors: dict[object, Any] = {}
        """An actor lives only as long as its handle."""

    async def is_up(self) -> bool:
        """Ray takes many seconds to notice that its own servers have died."""
        return all(map(is_alive, self._servers)) and bool(await asyncio.to_thread(self._ray.nodes))

    async def describe(self, wanted_cpus: int) -> ClusterInfo:
        ray, deadline = self._ray, time.monotonic() + _WAIT_FOR_CPUS_S
        while (free := ray.available_resources().get("CPU", 0)) < wanted_cpus:
            if ray.cluster_resources().get("CPU", 0) < wanted_cpus or time.monotonic() > deadline:
                break
            await asyncio.sleep(_POLL_S)
        machines = [
            Machine(n["NodeID"], n["NodeManagerAddress"]) for n in ray.nodes() if n["Alive"]
        ]
        address = ray.get_runtime_context().gcs_address
        return ClusterInfo(address, ray.util.get_node_ip_address(), machines, int(free))

    async def reserve(self, cpus: Sequence[int], strategy: str, wait_s: float) -> list[str] | None:
        """Makes a placement group. Returns the node of each bundle, or None if they do not fit."""
        util = self._ray.util
        group = util.placement_group([{"CPU": count} for count in cpus], strategy)
        if not await asyncio.to_thread(group.wait, wait_s):
            util.remove_placement_group(group)
            return None
        self._group, nodes = group, util.placement_group_table(group)["bundles_to_node_id"]
        return [nodes[bundle] for bundle in range(len(cpus))]

    async def run_actor(self, control_address: str, bundle: int) -> None:
        """Returns when the actor has been stopped. Raises SetupError if it cannot start."""
        options = {**self._options, "max_restarts": -1}
        if self._group:
            strategies = self._ray.util.scheduling_strategies
            there = strategies.PlacementGroupSchedulingStrategy(self._group, bundle)
            options |= {"num_cpus": 1, "scheduling_strategy": there}
        actor = self._create(control_address, Actor, options, control_address)
        await self._result(actor.__ray_ready__.remote())

    async def run_fork(self, module: str, number: int, control_address: str, log: str) -> None:
        """Each number has its own server, since forks of one process would share a hash seed."""
        options = {**self._options, "max_restarts": -1, "max_task_retries": -1}
        key = module, number
        server = self._actors.get(key) or self._create(key, ForkServer, options, module)
        await self._result(server.serve.remote(control_address, log))

    async def start_node(self, node_id: str, name: str, label: str) -> str:
        """Returns the version of Stagestorm there. Raises SetupError."""
        there = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node_id, False)
        actor = self._create(node_id, NodeActor, {**self._options, "scheduling_strategy": there})
        return str(await self._result(actor.start.remote(name, label)))

    async def call_node(self, node_id: str, method: str, args: bytes) -> bytes:
        """Raises SetupError."""
        return bytes(await self._result(self._actors[node_id].call.remote(method, args)))

    async def release(self) -> None:
        """Ends the actors of the placement group for good, and frees their CPUs."""
        if self._group:
            await asyncio.to_thread(self._ray.util.remove_placement_group, self._group)

    def _create(self, key: object, kind: type, options: Mapping[str, Any], *args: object) -> Any:
        self._actors[key] = self._ray.remote(**options)(kind).remote(*args)
        return self._actors[key]

    async def _result(self, call: Any) -> Any:
        try:
            return await call
        except self._ray.exceptions.RayError as error:
            why = str(error).strip().rpartition("\n")[2]
            raise SetupError(f"A Ray actor failed: {why}") from None


def start_private_ray(
    scratch: Path,
    settings: Mapping[str, str] | None = None,
    *,
    num_cpus: int | None = None,
    num_gpus: int | None = None,
    object_store_memory: int | None = None,
) -> None:
    """Starts a Ray that stays on loopback. Call it before `import ray`.

    It moves HOME into `scratch`, a private folder. `settings` replace the environment's `RAY_`
    variables. Ray chooses any size that is left out.
    """
    # Unless it finds this file in HOME, Ray asks cloud metadata addresses where it is running,
    # even with usage statistics off.
    home = scratch / ".home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        del os.environ[name]
    os.environ.update(settings or {})
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    os.environ.update(_PRIVATE_SETTINGS, HOME=str(home))
    import ray

    ray.init(
        address="local",
        include_dashboard=False,
        num_cpus=num_cpus,
        num_gpus=num_gpus,
        object_store_memory=object_store_memory,
        log_to_driver=False,
        # Ray opens this folder to every user, so it must be inside one that stays private.
        _temp_dir=str(scratch / ".ray"),
    )


def _join_ray(address: str) -> None:
    """Given `auto` or a host and port, Ray starts nothing that could look for a cloud."""
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(_DRIVER_SETTINGS)
    import ray

    try:
        ray.init(address=address, log_to_driver=False)
    except Exception as error:
        sys.exit(str(error).strip().partition("\n")[0] or type(error).__name__)


async def _serve(driver: Driver, control_address: str, coordinator_pid: int) -> None:
    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await RpcConnection(reader, writer, serving=driver).wait_closed()

    async with await asyncio.start_unix_server(serve, control_address):
        while os.getppid() == coordinator_pid:  # noqa: ASYNC110
            await asyncio.sleep(1)


def main(control_address: str, cpus: str, address: str = "") -> None:
    """Joins the cluster at `address`, or else starts one with `cpus` workers ready."""
    coordinator_pid = os.getppid()
    if address:
        _join_ray(address)
    else:
        scratch = Path(control_address).parent
        start_private_ray(
            scratch, num_cpus=int(cpus), num_gpus=0, object_store_memory=_OBJECT_STORE_BYTES
        )
    asyncio.run(_serve(Driver(joined=bool(address)), control_address, coordinator_pid))


if __name__ == "__main__":
    # By its real name, as other processes could not unpickle a class of `__main__`.
    importlib.import_module("stagestorm.engine.ray_driver").main(*sys.argv[1:])
