"""How near `stagestorm capacity` comes to queueing theory, and how long it takes.

python -m benchmarks.capacity [NAME ...]
"""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Queue:
    slots: int
    service_s: float
    arrivals: str
    p95_s: float | None = None


QUEUES = {
    "slow": Queue(2, 0.2, "poisson", 10.0),
    "slow-uniform": Queue(2, 0.2, "uniform"),
    "fast": Queue(40, 0.02, "poisson"),
    "fast-uniform": Queue(40, 0.02, "uniform", 5.0),
    "tight": Queue(4, 0.05, "poisson", 0.12),
}


def slotted(slots: int, service_s: float) -> Callable[[str], Awaitable[str]]:
    free = asyncio.Semaphore(slots)

    async def serve(question: str) -> str:
        async with free:
            await asyncio.sleep(service_s)
        return question

    return serve


def ends_s(arrivals_s: Floats, slots: int, service_s: float) -> Floats:
    """With one service time, each slot takes every Nth request: Lindley's recursion for each."""
    ends = np.empty_like(arrivals_s)
    for slot in range(slots):
        own_s = arrivals_s[slot::slots]
        work_s = service_s * np.arange(len(own_s))
        ends[slot::slots] = np.maximum.accumulate(own_s - work_s) + work_s + service_s
    return ends


def theory_per_s(queue: Queue) -> float:
    """Slots over service time, or the lower rate at which the steady state meets the bound."""
    low, high = 0.0, queue.slots / queue.service_s
    if queue.p95_s is None or queue.arrivals == "uniform":
        return high
    at_one_per_s = np.random.default_rng(0).exponential(size=500_000).cumsum()
    for _ in range(12):
        arrivals_s = at_one_per_s / (rate := (low + high) / 2)
        latency_s = ends_s(arrivals_s, queue.slots, queue.service_s) - arrivals_s
        low, high = (rate, high) if np.percentile(latency_s, 95) < queue.p95_s else (low, rate)
    return low


def measure(name: str, queue: Queue, folder: Path) -> str:
    args = {"slots": queue.slots, "service_s": queue.service_s}
    plan = {
        "name": name,
        "target": {"function": f"{Path(__file__).absolute()}:slotted", "args": args, "actors": 1},
        "load": {"profile": "smoke", "arrivals": queue.arrivals},
        "expect": [f"p95 < {queue.p95_s}s"] if queue.p95_s else [],
    }
    (path := folder / f"{name}.json").write_text(json.dumps(plan))
    command = [sys.executable, "-m", "stagestorm", "capacity", path, "--out", folder / name]
    began_at = time.monotonic()
    subprocess.run(list(map(str, command)), stdout=sys.stderr, check=True)
    took_s, theory = time.monotonic() - began_at, theory_per_s(queue)
    found = json.loads((folder / name / "capacity.json").read_text())
    cells = [
        f"{queue.slots} x {queue.service_s * 1000:g} ms",
        queue.arrivals,
        f"`p95 < {queue.p95_s:g}s`" if queue.p95_s else "none",
        f"{theory:,.4g}/s",
        f"{'at least ' * found['lower_bound']}{found['rate_per_s']:,g}/s",
        f"{found['rate_per_s'] / theory - 1:+.1%}",
        str(len(found["trials"])),
        f"{took_s:.0f} s",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    if unknown := [name for name in sys.argv[1:] if name not in QUEUES]:
        sys.exit(f"No queue is called {unknown[0]}. Choose from: {', '.join(QUEUES)}.")
    print("| Target | Arrivals | Bound | Theory | Found | Error | Trials | Time |")
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or QUEUES:
            print(measure(name, QUEUES[name], Path(folder)), flush=True)


if __name__ == "__main__":
    main()
