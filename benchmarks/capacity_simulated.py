"""The spread of `stagestorm capacity` over many seeds: its own search, on simulated targets.

python -m benchmarks.capacity_simulated
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from benchmarks.capacity import Floats, Queue, ends_s, theory_per_s
from stagestorm.judge.backlog import ceiling_per_s
from stagestorm.judge.implied import MAX_SHARE
from stagestorm.judge.summary import Percentiles
from stagestorm.search.capacity.analysis import TrialAnalysis
from stagestorm.search.capacity.bottleneck import TrialProfile
from stagestorm.search.capacity.conclusion import CapacityEnding, CapacityReport, conclude
from stagestorm.search.capacity.holds import PARTS, is_narrow, next_trial, sustained_per_s
from stagestorm.search.capacity.planning import Criteria
from stagestorm.search.capacity.steps import (
    MINUTE_S,
    Measurement,
    SearchLimits,
    TrialResult,
    TrialSpec,
)

Mask = NDArray[np.bool_]
Target = Callable[[Floats], tuple[Floats, Mask]]
"""From when a trial's requests are sent, to when each ends and whether with a full answer."""

SEEDS = 200
BUDGET_S = 600.0
_QUICK_S = 0.01
_BETWEEN_TRIALS_S = 2.0


def queueing(queue: Queue, one_in: int = 1) -> Target:
    """One request in `one_in` joins the queue."""

    def serve(sent_s: Floats) -> tuple[Floats, Mask]:
        ended_s = sent_s + _QUICK_S
        ended_s[::one_in] = ends_s(sent_s[::one_in], queue.slots, queue.service_s)
        return ended_s, np.ones(len(sent_s), bool)

    return serve


def shedding(slots: int, service_s: float) -> Target:
    """A request that finds no free slot gets a fallback at once."""

    def serve(sent_s: Floats) -> tuple[Floats, Mask]:
        free_s, full = deque([-math.inf] * slots, maxlen=slots), np.zeros(len(sent_s), bool)
        for index, at_s in enumerate(sent_s.tolist()):
            if free_s[0] <= at_s:
                free_s.append(at_s + service_s)
                full[index] = True
        return sent_s + np.where(full, service_s, _QUICK_S), full

    return serve


@dataclass
class Quota:
    """Refuses what is over `per_minute`. One that is not `shared` starts anew with each trial."""

    kind: str
    per_minute: int
    shared: bool = False
    _admitted_s: deque[float] = field(default_factory=deque)
    _owed: float = 0.0
    _last_s: float = 0.0

    def __call__(self, sent_s: Floats) -> tuple[Floats, Mask]:
        if not self.shared:
            self._admitted_s.clear()
            self._owed = 0.0
        admit = self._from_bucket if self.kind == "token bucket" else self._in_window
        return sent_s + _QUICK_S, np.array([admit(at_s) for at_s in sent_s.tolist()])

    def _in_window(self, at_s: float) -> bool:
        since_s = at_s - (at_s % MINUTE_S if self.kind == "fixed window" else MINUTE_S)
        while self._admitted_s and self._admitted_s[0] < since_s:
            self._admitted_s.popleft()
        if fits := len(self._admitted_s) < self.per_minute:
            self._admitted_s.append(at_s)
        return fits

    def _from_bucket(self, at_s: float) -> bool:
        refilled = (at_s - self._last_s) * self.per_minute / MINUTE_S
        self._owed, self._last_s = max(0.0, self._owed - refilled), at_s
        fits = self._owed + 1 <= self.per_minute
        self._owed += fits
        return fits


def trial(
    random: np.random.Generator, target: Target, p95_s: float, spec: TrialSpec, start_s: float
) -> Measurement:
    rate, settle_s = spec.rate_per_s, 0.5 if spec.scout else 1.0
    settling_s = random.uniform(-settle_s, 0, round(rate * settle_s))
    judged_s = random.uniform(0, spec.duration_s, round(rate * spec.duration_s))
    sent_s = np.sort(np.concatenate([settling_s, judged_s]))
    ended_s, full = target(sent_s + start_s + settle_s)
    ended_s -= start_s + settle_s

    def met(among: Mask) -> bool:
        latency_s = (ended_s - sent_s)[among]
        return not among.any() or (full[among].mean() > 1 - MAX_SHARE and _p95(latency_s) < p95_s)

    ceiling = ceiling_per_s(sent_s, ended_s, np.ones(len(sent_s), bool), rate)
    latency_s = _p95((ended_s - sent_s)[sent_s >= 0])
    if ceiling is not None or not met(sent_s >= 0):
        result = TrialResult.BROKE
    elif latency_s > spec.duration_s / 2:
        result = TrialResult.TOO_SHORT
    else:
        result = TrialResult.UNBROKEN if spec.scout else TrialResult.HELD
    if spec.hold and (ceiling is not None or full.mean() <= 1 - MAX_SHARE):
        ceiling = sustained_per_s(sent_s, ended_s, full, spec.duration_s, ceiling)
    part = np.floor(sent_s / spec.duration_s * PARTS)
    return Measurement(
        spec,
        result,
        ceiling,
        latency_s=latency_s,
        full_share=float(full[sent_s >= max(0, spec.duration_s - MINUTE_S)].mean()),
        narrow=spec.hold
        and result is TrialResult.HELD
        and is_narrow([met(part == n) for n in range(PARTS)]),
    )


def _p95(values: Floats) -> float:
    return float(np.percentile(values, 95))


def search(
    seed: int,
    target: Target,
    limits: SearchLimits,
    p95_s: float = math.inf,
    budget_s: float = BUDGET_S,
) -> CapacityReport:
    """In virtual time, from some moment of a minute."""
    random = np.random.default_rng(seed)
    began_s, took_s = random.uniform(0, MINUTE_S), 0.0
    measurements: list[Measurement] = []
    ended: CapacityEnding = "finished"
    while spec := next_trial(measurements, limits, budget_s - took_s):
        if took_s + spec.takes_s > budget_s:
            ended = "budget"
            break
        measurements.append(trial(random, target, p95_s, spec, began_s + took_s + spec.rest_s))
        took_s += spec.takes_s + _BETWEEN_TRIALS_S
    seen = [
        TrialAnalysis(r, ["simulated"], 0.0, 0.0, Percentiles(), TrialProfile())
        for r in measurements
    ]
    return conclude("simulated", None, limits, Criteria([], [], [], []), seen, ended, took_s)


def _row(name: str, bound: str, theory: float, found: list[CapacityReport]) -> str:
    errors = np.array([one.rate_per_s or 0 for one in found if one.confirmed]) / theory - 1
    cells = [
        name,
        bound,
        f"{theory:.3g}/s",
        f"{len(errors) / len(found):.0%}",
        *(f"{error:+.0%}" for error in np.percentile(errors, [50, 0, 100])),
        f"{np.mean(abs(errors) <= 0.1):.0%}",
        f"{np.median([one.took_s for one in found]):.0f} s",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    print("| Target | Bound | Theory | Confirmed | Median error | Lowest | Highest ", end="")
    print("| Within 10% | Median time |\n" + "|---" * 9 + "|")
    for queue, one_in in [
        (Queue(2, 0.2, "poisson"), 1),
        (Queue(2, 0.2, "poisson"), 20),
        (Queue(4, 0.05, "poisson", 0.12), 1),
        (Queue(2, 0.2, "poisson", 0.6), 1),
    ]:
        target, limits = queueing(queue, one_in), SearchLimits(5.0, 10_000.0, 5.0)
        found = [search(n, target, limits, queue.p95_s or math.inf) for n in range(SEEDS)]
        route = f", for 1 request in {one_in}" if one_in > 1 else ""
        name = f"{queue.slots} x {queue.service_s * 1000:g} ms{route}"
        bound = f"`p95 < {queue.p95_s:g}s`" if queue.p95_s else "none"
        print(_row(name, bound, one_in * theory_per_s(queue), found), flush=True)
    # By Erlang's formula, 1% of requests find no slot when they bring work for 12.03.
    found = [search(n, shedding(20, 0.1), SearchLimits(5.0, 10_000.0, 5.0)) for n in range(SEEDS)]
    print(_row("20 x 100 ms, then a fallback", "none", 120.3, found), flush=True)
    for kind in ("sliding window", "fixed window", "token bucket"):
        for shared in (False, True):
            limits = SearchLimits(5.0, 100.0, 5.0)
            found = [search(n, Quota(kind, 1200, shared), limits) for n in range(SEEDS)]
            name = f"1,200 a minute, {kind}{', outside the run' * shared}"
            print(_row(name, "none", 20.0, found), flush=True)


if __name__ == "__main__":
    main()
