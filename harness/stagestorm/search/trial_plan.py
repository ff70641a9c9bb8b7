"""Makes a trial's plan from the user's plan. `capacity` and `explore` both use it.

A trial keeps the plan's target, cases and dependencies. It replaces the load, the faults and the
expectations.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stagestorm.judge.expectations import Expectation
from stagestorm.judge.grammar import Clause
from stagestorm.plan.loader import LoadedPlan
from stagestorm.plan.options import Override, overrides_of
from stagestorm.plan.resolve import unfilled
from stagestorm.plan.schedule import DEFAULT_DURATION_S, Locustfile, Users
from stagestorm.record.manifest import Window

PlanKeys = dict[str, Any]
"""Part of a plan, as it would be written in YAML."""


@dataclass(frozen=True)
class TrialPlan:
    """What a trial changes in the user's plan. None keeps the plan's own value."""

    load: PlanKeys
    faults: Sequence[PlanKeys]
    expect: Sequence[str]
    abort: Sequence[str] = ()
    seed: int | None = None
    timeout: str | None = None
    record_parts: bool | None = None

    @property
    def overrides(self) -> list[Override]:
        optional = {
            "seed": self.seed,
            "target.timeout": self.timeout,
            "target.record_parts": self.record_parts,
        }
        return overrides_of(
            {
                "load": self.load,
                "faults": list(self.faults),
                "random_faults": None,
                "expect": list(self.expect),
                "steady": [],
                "abort": list(self.abort),
                **{key: value for key, value in optional.items() if value is not None},
            }
        )


def seconds(value_s: float) -> str:
    return f"{_decimal(value_s)}s"


def _decimal(value: float) -> str:
    return f"{value:.9f}".rstrip("0").rstrip(".")


def phase(name: str, rate_per_s: float, duration_s: float, *, warmup: bool = False) -> PlanKeys:
    keys = {"name": name, "rate": f"{_decimal(rate_per_s)}/s", "duration": seconds(duration_s)}
    return {**keys, "warmup": True} if warmup else keys


def open_loop(loaded: LoadedPlan, phases: list[PlanKeys], arrivals: str | None = None) -> PlanKeys:
    """A `load` section with these phases. `arrivals` defaults to the plan's own."""
    load = loaded.plan.load
    workers = {"workers": load.workers} if load.workers else {}
    return {"arrivals": arrivals or load.arrivals, **workers, "phases": phases}


def closed_loop(loaded: LoadedPlan, users: int, duration_s: float) -> PlanKeys:
    """A `load` section with this many of the plan's own users, or of its locustfile's."""
    load, source, duration = loaded.plan.load, loaded.traffic.source, seconds(duration_s)
    if isinstance(source, Locustfile):
        written = _as_written(loaded, "load")
        kept = {key: written[key] for key in ("host", "service", "options") if getattr(load, key)}
        spawning = {"users": users, "spawn_rate": 10 * users}
        return {"locustfile": source.path, **kept, **spawning, "duration": duration}
    think = {"think": seconds(load.think_s)} if load.think_s else {}
    return {"users": users, **think, "duration": duration}


def retimed_fault(loaded: LoadedPlan, name: str, start_s: float, duration_s: float) -> PlanKeys:
    """One of the plan's faults, moved to these times. One that flaps keeps its own intervals."""
    index, fault = next((n, f) for n, f in enumerate(loaded.plan.faults) if f.name == name)
    keys = {**_as_written(loaded, "faults", index), "name": name, "start": seconds(start_s)}
    keys.pop("until", None)  # It then flaps until the load ends.
    return keys if fault.every_s else {**keys, "duration": seconds(duration_s)}


def _as_written(loaded: LoadedPlan, *key: str | int) -> PlanKeys:
    """With each `${VAR}` in place of its value, because trial plans are saved to disk."""
    written: PlanKeys = unfilled(loaded.draft.document, key)
    return written


def without_window(clause: Clause) -> str:
    """The clause's text without `during WINDOW`, since a trial has none of the plan's windows."""
    return clause.text.rsplit(maxsplit=2)[0] if clause.window else clause.text


def depends_on_run_length(expectation: Expectation) -> bool:
    return expectation.clause.metric.lower() == "memory_growth"


def overlap(first: Window, second: Window) -> bool:
    return first.start_s < second.end_s and second.start_s < first.end_s


def default_max_load(loaded: LoadedPlan) -> float:
    """The highest load without `--max`: requests a second or, in a closed loop, users.

    With a host allowed, requests may cost money, so a search stays within the plan's own load.
    """
    if not loaded.draft.allowed_hosts:
        return math.inf
    source = loaded.traffic.source
    if isinstance(source, Users):
        return source.count
    if isinstance(source, Locustfile):
        # A shape class sets its own users, in trials too. A slow spawn may never reach `users`.
        spawned = (source.spawn_rate or math.inf) * (source.duration_s or DEFAULT_DURATION_S)
        return max(1, int(min(source.users or 1, spawned)))
    return source.peak_per_s


def max_load_notice(load: str, is_default: bool) -> str:
    if is_default:
        return (
            f"A host is allowed, so no trial goes above the plan's own peak of {load}. "
            "To go higher, give --max."
        )
    return f"A host is allowed, and no trial goes above {load}."
