"""The pipeline behind Ray Serve. For each line of input it deploys that many replicas.

A replica's gRPC port listens on every interface whatever Serve is told, so this refuses to run
where there is any interface but loopback.
"""

import json
import sys
from pathlib import Path
from typing import Any

import psutil

from stagestorm.engine.ray_driver import start_private_ray

_PROXY_PORT = 8000
_FIRST_REPLICA_PORT = 30000


class Answerer:
    def __init__(self) -> None:
        from benchmarks.targets import six_stages

        self._pipeline = six_stages()

    async def __call__(self, request: Any) -> Any:
        results = await self._pipeline.run(input_text=(await request.json())["question"])
        return results["stage6"].data


def main(scratch: Path, *, direct: bool) -> None:
    """`direct` turns on Serve's throughput mode, where each replica takes HTTP on its own port."""
    if [name for name, link in psutil.net_if_stats().items() if link.isup] != ["lo"]:
        sys.exit("Ray Serve must run in a network namespace that has only loopback.")
    start_private_ray(scratch, {"RAY_SERVE_THROUGHPUT_OPTIMIZED": "1"} if direct else None)
    import ray
    from ray import serve

    quiet: dict[str, Any] = {"log_level": "WARNING", "enable_access_log": False}
    serve.start(http_options={"host": "127.0.0.1", "port": _PROXY_PORT}, logging_config=quiet)
    for line in sys.stdin:
        replicas = int(line)
        deployment: Any = serve.deployment(
            num_replicas=replicas,
            max_ongoing_requests=1000,
            graceful_shutdown_wait_loop_s=0.1,
            ray_actor_options={"num_cpus": 0},
            logging_config=quiet,
        )(Answerer)
        serve.run(deployment.bind(), logging_config=quiet)
        ports = [_FIRST_REPLICA_PORT + n for n in range(replicas)] if direct else [_PROXY_PORT]
        print(json.dumps({"urls": [f"http://127.0.0.1:{port}" for port in ports]}), flush=True)
    ray.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]), direct=sys.argv[2] == "direct")
