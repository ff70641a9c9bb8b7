"""Turns a plan's `load` into traffic: a schedule, closed-loop users, or a locustfile."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stagestorm.errors import Problem, SetupError
from stagestorm.plan.files.trace import read_trace
from stagestorm.plan.load import Load
from stagestorm.plan.ready import require_file
from stagestorm.plan.schedule import (
    DEFAULT_DURATION_S,
    MAX_SHAPE_S,
    Locustfile,
    Replay,
    Schedule,
    Segment,
    Users,
)
from stagestorm.record.manifest import Window
from stagestorm.units import count_of, format_number, format_s

MAX_PER_S = 1_000_000
MAX_REQUESTS = 1_000_000_000
MAX_DURATION_S = 31 * 24 * 3600

LoadSource = Schedule | Users | Locustfile


@dataclass(frozen=True)
class Traffic:
    source: LoadSource
    phases: tuple[Window, ...]
    warmup_s: float = 0.0
    notes: Sequence[str] = ()

    @property
    def schedule(self) -> Schedule | None:
        """None for a closed loop, whose requests are not known beforehand."""
        return self.source if isinstance(self.source, Schedule) else None

    @property
    def duration_s(self) -> float:
        return self.phases[-1].end_s

    def __str__(self) -> str:
        source = self.source
        if isinstance(source, Schedule):
            return f"{count_of(source.total, 'request')} over {format_s(self.duration_s)}"
        if isinstance(source, Locustfile) and source.duration_s is None:
            return f"a closed loop, for {format_s(DEFAULT_DURATION_S)} or as its shape class says"
        return f"a closed loop, for {format_s(self.duration_s)}"


def traffic_of(load: Load, search_paths: Sequence[str]) -> Traffic:
    """Raises SetupError."""
    if load.locustfile:
        path = require_file(load.locustfile, search_paths, ("load", "locustfile"))
        script = Locustfile(str(path), load.users, load.spawn_rate, load.duration_s, load.options)
        traffic = _in_one_phase(script, load, load.duration_s or MAX_SHAPE_S, "closed loop")
    elif load.users:
        users = Users(load.users, load.think_s, load.duration_s or DEFAULT_DURATION_S)
        traffic = _in_one_phase(users, load, users.duration_s, f"{users.count:,}, closed loop")
    elif load.trace:
        traffic = _replay(load, require_file(load.trace, search_paths, ("load", "trace")))
    else:
        traffic = _phases(load)
    if problem := _beyond_limits(traffic):
        raise SetupError(Problem(problem, ("load",)))
    return traffic


def _in_one_phase(
    source: LoadSource, load: Load, duration_s: float, description: str, notes: Sequence[str] = ()
) -> Traffic:
    phase = Window(str(load.sole_phase), "phase", 0.0, duration_s, description)
    return Traffic(source, (phase,), load.warmup_s, notes)


def _phases(load: Load) -> Traffic:
    base_per_s = load.base_per_s
    stretch = load.duration_s / sum(p.duration_s for p in load.phases) if load.duration_s else 1.0
    segments, windows, start_s, elapsed_s, warmup_s = [], [], 0.0, 0.0, load.warmup_s
    for phase in load.phases:
        elapsed_s += phase.duration_s * stretch
        duration_s = round(elapsed_s - start_s, 9)
        rates = (phase.rate.per_s(base_per_s), (phase.to or phase.rate).per_s(base_per_s))
        description = " to ".join(
            f"{format_number(rate / base_per_s)}x" if base_per_s else f"{format_number(rate)}/s"
            for rate in dict.fromkeys(rates)
        )
        segments.append(Segment(start_s, duration_s, *rates))
        windows.append(Window(phase.name, "phase", start_s, duration_s, description))
        start_s = windows[-1].end_s
        warmup_s = max(warmup_s, start_s) if phase.warmup else warmup_s
    notes = []
    if base_per_s and not load.has_multiples:
        notes.append("Warning: load.base changes nothing, as no phase's rate is a multiple of it.")
    return Traffic(Schedule(tuple(segments), load.arrivals), tuple(windows), warmup_s, notes)


def _replay(load: Load, path: Path) -> Traffic:
    trace = read_trace(path, load.time_column, load.time_unit, load.date_order, load.encoding)
    due_s, notes = np.round(trace.offsets_s / load.speed, 9), list(trace.notes)
    # A window leaves out its end, so the run lasts until just after the last row.
    duration_s = min(load.duration_s or math.inf, round(float(due_s[-1]) + 0.001, 3))
    kept = int(np.searchsorted(due_s, duration_s))
    if kept < len(due_s):
        notes.append(f"load.duration ends the replay after {kept:,} of its {len(due_s):,} rows.")
    replay = Replay.of(due_s[:kept], {name: column[:kept] for name, column in trace.tokens.items()})
    segment = Segment(0.0, duration_s, kept / duration_s, kept / duration_s)
    description = f"at {format_number(load.speed)}x speed"
    return _in_one_phase(Schedule((segment,), replay=replay), load, duration_s, description, notes)


def _beyond_limits(traffic: Traffic) -> str | None:
    if schedule := traffic.schedule:
        if schedule.peak_per_s > MAX_PER_S:
            return f"the rate goes above the limit of {MAX_PER_S:,}/s."
        if sum(segment.expected for segment in schedule.segments) > MAX_REQUESTS:
            return f"this is more than the limit of {MAX_REQUESTS:,} requests."
        if not schedule.total:
            return "no request is scheduled. Raise a rate, or lengthen a phase."
    if traffic.duration_s > MAX_DURATION_S:
        return f"it would last {traffic.duration_s / 86400:,.0f} days, and the limit is 31."
    if not all(phase.duration_s for phase in traffic.phases):
        return "a phase is too short to hold anything. Lengthen it."
    if traffic.warmup_s >= traffic.duration_s:
        return "it is all warm-up, so nothing would be judged."
    return None
