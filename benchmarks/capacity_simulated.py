"""The spread of `stagestorm capacity` over many seeds: its own search, on simulated queues.

python -m benchmarks.capacity_simulated
"""

import numpy as np

from benchmarks.capacity import Queue, ends_s, theory_per_s
from stagestorm.judge.backlog import ceiling_per_s
from stagestorm.search.capacity.steps import (
    Limits,
    Reading,
    Result,
    Step,
    believed,
    bracket,
    next_step,
)

SEEDS = 200
# The queue, how many requests there are for each that joins it, and --hold.
CASES = [
    (Queue(2, 0.2, "poisson"), 1, 0),
    (Queue(2, 0.2, "poisson"), 20, 0),
    (Queue(4, 0.05, "poisson", 0.12), 1, 0),
    (Queue(2, 0.2, "poisson", 0.6), 1, 0),
    (Queue(2, 0.2, "poisson", 0.6), 1, 120),
]
_OTHERS_S = 0.01


def trial(random: np.random.Generator, queue: Queue, one_in: int, step: Step) -> Reading:
    rate, settle_s = step.rate_per_s, 0.5 if step.scout else 1.0
    settling_s = random.uniform(-settle_s, 0, round(rate * settle_s))
    judged_s = random.uniform(0, step.duration_s, round(rate * step.duration_s))
    sent_s = np.sort(np.concatenate([settling_s, judged_s]))
    ended_s = sent_s + _OTHERS_S
    ended_s[::one_in] = ends_s(sent_s[::one_in], queue.slots, queue.service_s)
    ceiling = ceiling_per_s(sent_s, ended_s, np.ones(len(sent_s), bool), rate)
    p95_s = float(np.percentile((ended_s - sent_s)[sent_s >= 0], 95))
    if ceiling is not None or p95_s >= (queue.p95_s or np.inf):
        result = Result.BROKE
    elif p95_s > step.duration_s / 2:
        result = Result.TOO_SHORT
    else:
        result = Result.UNBROKEN if step.scout else Result.HELD
    return Reading(step, result, ceiling, latency_s=p95_s)


def found_per_s(seed: int, queue: Queue, one_in: int, hold_s: float) -> float:
    random, limits = np.random.default_rng(seed), Limits(5.0, 10_000.0, 5.0, hold_s=hold_s)
    readings: list[Reading] = []
    while step := next_step(readings, limits):
        readings.append(trial(random, queue, one_in, step))
    below, _ = bracket(believed(readings))
    return below[-1].rate_per_s if below else 0.0


def main() -> None:
    print("| Target | Bound | `--hold` | Theory | Median error | Lowest | Highest | Within 10% |")
    print("|---" * 8 + "|")
    for queue, one_in, hold_s in CASES:
        theory = one_in * theory_per_s(queue)
        errors = (
            np.array([found_per_s(n, queue, one_in, hold_s) for n in range(SEEDS)]) / theory - 1
        )
        route = f", for 1 request in {one_in}" if one_in > 1 else ""
        cells = [
            f"{queue.slots} x {queue.service_s * 1000:g} ms{route}",
            f"`p95 < {queue.p95_s:g}s`" if queue.p95_s else "none",
            f"{hold_s}s" if hold_s else "",
            f"{theory:.3g}/s",
            *(f"{error:+.0%}" for error in np.percentile(errors, [50, 0, 100])),
            f"{np.mean(abs(errors) <= 0.1):.0%}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
