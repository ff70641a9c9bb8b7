"""`ray.init` and nothing else. It prints when the call returned."""

import json
import sys
import time
from pathlib import Path

from stagestorm.engine.ray_driver import start_private_ray


def main(scratch: Path) -> None:
    start_private_ray(scratch)
    print(json.dumps({"returned_at": time.monotonic()}), flush=True)
    import ray

    ray.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
