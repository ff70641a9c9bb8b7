"""The one place where Ray is started or joined. Call either function before `import ray`."""

import os
import site
from collections.abc import Mapping
from pathlib import Path

_DRIVER_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
# Ray would run the target at a low priority, and hold its libraries to one thread.
WORKER_SETTINGS = {"RAY_worker_niceness": "0", "RAY_NUM_THREADS_ENV_VARS": ""}
_PRIVATE_SETTINGS = {
    **_DRIVER_SETTINGS,
    **WORKER_SETTINGS,
    # Despite its name this holds on Linux too. Without it, Ray listens on the machine's outside
    # address, even when it is told to use 127.0.0.1.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Or a worker's title overwrites its environment, and with it the mark that we find it by.
    "SPT_NOENV": "1",
    # Ray's ports run whatever code they are sent. It makes a token, and keeps it in HOME.
    "RAY_AUTH_MODE": "token",
}


def start_private_ray(
    scratch: Path,
    settings: Mapping[str, str] | None = None,
    *,
    num_cpus: int | None = None,
    num_gpus: int | None = None,
    object_store_memory: int | None = None,
) -> None:
    """Starts a Ray that stays on loopback, and moves HOME into `scratch`, a private folder.

    `settings` take the place of the environment's `RAY_` variables. Ray picks a size left out.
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
        # Ray opens this folder to every user, so it must lie inside one that stays private.
        _temp_dir=str(scratch / ".ray"),
    )


def join_ray(address: str) -> None:
    """Given `auto` or a host and port, Ray starts nothing that could look for a cloud."""
    os.environ.update(_DRIVER_SETTINGS)
    import ray

    ray.init(address=address, log_to_driver=False)
