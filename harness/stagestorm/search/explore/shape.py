"""From a candidate to the parts of a plan that run it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stagestorm.plan.loader import LoadedPlan
from stagestorm.plan.resolve import unfilled
from stagestorm.plan.traffic import Locustfile
from stagestorm.record.folder import slug
from stagestorm.search.explore.model import Candidate, Fault, Observation
from stagestorm.search.explore.terms import Rule

# Each stretch is at least so many seconds, requests, and healthy P95s long. Recovery is judged
# from 10 answers before the fault, and 1 s and 10 requests after it.
_LEAD, _FAULT, _TAIL = (0.6, 14, 2), (0.8, 12, 2), (1.2, 16, 3)
_MIN_PATIENCE_S, _PATIENCE_IN_LATENCIES = 1.5, 5
MAX_WARMUP_S = 2.0
MIN_TRIAL_S = _LEAD[0] + _TAIL[0]
# Below this, random arrivals could leave a stretch with too few requests.
_RANDOM_FROM_PER_S = 50


@dataclass(frozen=True)
class Pace:
    """How quick the healthy target is, and so how short a trial can be."""

    p95_s: float = 0.0
    cold_s: float = 0.0
    closed_per_s: float = math.inf
    known: bool = False

    @classmethod
    def of(cls, healthy: Observation) -> "Pace":
        return cls(healthy.p95_s, healthy.cold_s, healthy.per_s or math.inf, known=True)


@dataclass(frozen=True)
class Shape:
    load: dict[str, Any]
    faults: list[dict[str, Any]]
    """In the candidate's order."""
    expect: list[str]
    timeout: str | None
    """None keeps the plan's."""

    @property
    def changes(self) -> dict[str, Any]:
        """As `--set` takes them."""
        return {
            "load": self.load,
            "faults": self.faults,
            "expect": self.expect,
            "random_faults": None,
            "steady": [],
            "abort": [],
            **({"target.timeout": self.timeout} if self.timeout else {}),
        }


def shape_of(candidate: Candidate, pace: Pace, loaded: LoadedPlan, rules: Sequence[Rule]) -> Shape:
    per_s = candidate.load if loaded.traffic.schedule else pace.closed_per_s

    def stretch_s(least_s: float, requests: int, latencies: int) -> float:
        return max(least_s, requests / per_s, latencies * pace.p95_s)

    warmup_s = _tenths(max(min(loaded.traffic.warmup_s, MAX_WARMUP_S), pace.cold_s))
    start_s = _tenths(warmup_s + stretch_s(*_LEAD) + pace.p95_s)
    lasts_s = _tenths(stretch_s(*_FAULT) * candidate.length)
    total_s = _tenths(start_s + lasts_s + candidate.recovery_s + stretch_s(*_TAIL))
    names = _names(candidate.faults)
    faults = [
        {"name": name, **_keys(fault), "start": _text(start_s), "duration": _text(lasts_s)}
        for name, fault in zip(names, candidate.faults, strict=True)
    ]
    expect = [rule.applied for rule in rules if rule.applied and candidate.load <= rule.most_load]
    if candidate.recovery_s and names:
        expect.append(f"recovery < {_text(candidate.recovery_s)} after {names[0]}")
    # A hang ends with its fault, so only what is stuck for good needs a deadline.
    timeout_s = _tenths(lasts_s + max(_MIN_PATIENCE_S, _PATIENCE_IN_LATENCIES * pace.p95_s))
    timeout_s = _tenths(timeout_s + pace.cold_s)
    shortened = pace.known and not candidate.own_timeout
    shortened &= timeout_s < loaded.plan.target.timeout_s
    load = _load(candidate.load, total_s, loaded)
    return Shape(
        {**load, **({"warmup": _text(warmup_s)} if warmup_s else {})},
        faults,
        list(dict.fromkeys(expect)),
        _text(timeout_s) if shortened else None,
    )


def _load(level: float, total_s: float, loaded: LoadedPlan) -> dict[str, Any]:
    own, source, duration = loaded.plan.load, loaded.traffic.source, _text(total_s)
    if isinstance(source, Locustfile):
        written = unfilled(loaded.draft.document, ("load",))
        where = {key: written[key] for key in ("host", "service", "options") if getattr(own, key)}
        users = {"users": int(level), "spawn_rate": 10 * int(level)}
        return {"locustfile": source.path, **where, **users, "duration": duration}
    if own.users:
        think = {"think": _text(own.think_s)} if own.think_s else {}
        return {"users": int(level), **think, "duration": duration}
    is_random = level >= _RANDOM_FROM_PER_S and own.arrivals != "uniform"
    return {
        "arrivals": "poisson" if is_random else "uniform",
        **({"workers": own.workers} if own.workers else {}),
        "phases": [{"name": "level", "rate": f"{level:g}/s", "duration": duration}],
    }


def _keys(fault: Fault) -> dict[str, Any]:
    keys = {
        "type": fault.type,
        fault.aim: fault.place,
        "status": fault.status,
        "error": fault.error,
        "delay": fault.delay_ms and f"{fault.delay_ms}ms",
        "share": fault.share < 1 and f"{fault.share * 100:g}%",
    }
    return {key: value for key, value in keys.items() if value}


def _names(faults: Sequence[Fault]) -> list[str]:
    names = [slug(f"{f.place}-{f.type.removeprefix('stage_')}") for f in faults]
    return [f"{name}-{n}" if names.count(name) > 1 else name for n, name in enumerate(names, 1)]


def _tenths(value_s: float) -> float:
    return math.ceil(round(value_s * 10, 6)) / 10


def _text(value_s: float) -> str:
    return f"{value_s:g}s"
