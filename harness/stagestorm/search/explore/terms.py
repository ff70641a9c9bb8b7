"""What a plan means for a search: its loads, and which of its expectations hold trials."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import ROUND_DOWN, Context

from stagestorm.errors import SetupError
from stagestorm.judge.expectations import Expectation, stated
from stagestorm.judge.metrics import COUNT
from stagestorm.plan.loader import LoadedPlan
from stagestorm.search.ceiling import ceiling_line, default_max
from stagestorm.search.explore.model import BRISK_PER_S, Terms, load_text
from stagestorm.units import format_number

_USERS_OF_A_SHAPE = 5


@dataclass(frozen=True)
class Rule:
    """What becomes of one of the plan's expectations."""

    stated: str
    applied: str = ""
    """As trials state it. Empty if it is left out."""
    most_load: float = math.inf
    note: str = ""


@dataclass(frozen=True)
class Max:
    """What `--max` says."""

    load: float
    in_users: bool = False


def terms_of(
    loaded: LoadedPlan,
    recovery_s: float | None = None,
    skip: Sequence[str] = (),
    asked: Max | None = None,
) -> Terms:
    """Raises SetupError."""
    load, schedule = loaded.plan.load, loaded.traffic.schedule
    if schedule:
        rates = [rate for rates in _rates(loaded).values() for rate in rates if rate > 0]
        usual, peak = min(rates), max(rates)
        usual = min(max(load.base_per_s or usual, usual), peak)
    else:
        usual = peak = load.users or _USERS_OF_A_SHAPE
    most = _max_load(loaded, asked)
    bounds_s = [e.bound for e in stated(loaded.outline) if e.metric.after_fault]
    return Terms(
        usual_load=min(_rounded(usual), most),
        peak_load=_rounded(peak),
        closed_loop=schedule is None,
        max_load=most,
        recovery_s=recovery_s or max(bounds_s, default=None),
        skip=tuple(skip),
        bound_loads=tuple(sorted({rule.most_load for rule in rules_of(loaded)} - {math.inf})),
    )


def _max_load(loaded: LoadedPlan, asked: Max | None) -> float:
    is_closed = loaded.traffic.schedule is None
    if asked and is_closed and not asked.in_users:
        raise SetupError("--max: the plan's load is a closed loop, so write a number of users.")
    if asked and asked.in_users and not is_closed:
        raise SetupError(f"--max: the plan's load is a rate, so write one like {asked.load:.0f}/s.")
    most = asked.load if asked else default_max(loaded)
    return most if is_closed else _rounded(most)


def _rounded(load: float) -> float:
    """Down, so that no load ends up above a limit."""
    return float(Context(3, ROUND_DOWN).create_decimal(f"{load:.12g}"))


def ceiling_of(loaded: LoadedPlan, terms: Terms, asked: Max | None) -> str | None:
    """What to say of the highest load, if a host is allowed."""
    if not loaded.draft.allowed_hosts:
        return None
    if loaded.plan.load.locustfile and not loaded.plan.load.users:
        return "A host is allowed. Each trial has only the users that the shape class sets."
    return ceiling_line(load_text(terms.max_load, terms), is_default=asked is None)


def rules_of(loaded: LoadedPlan) -> list[Rule]:
    return [_rule(expectation, loaded) for expectation in stated(loaded.outline)]


def _rule(expectation: Expectation, loaded: LoadedPlan) -> Rule:
    clause, metric, outline = expectation.clause, expectation.metric, loaded.outline
    text = clause.text
    if metric.after_fault:
        return Rule(text, note="the longest such bound holds every fault, unless --recovery does")
    is_floor = metric.unit is COUNT and not clause.op.startswith("<") and expectation.bound > 0
    if is_floor or expectation.is_throughput or clause.metric.lower() == "memory_growth":
        return Rule(text, note="it depends on the plan's own load or length")
    if clause.window is None:
        return Rule(text, text)
    window = outline.window(clause.window)
    if window.kind == "fault":
        return Rule(text, note=f"it is about the plan's own fault {window.name}")
    if clause.relation == "after" or metric.relation:
        return Rule(text, note=f"it is about the timing of the phase {window.name}")
    during = (f for f in outline.faults if f.start_s < window.end_s and window.start_s < f.end_s)
    if outline.faults and not any(during):
        return Rule(text, note=f"the plan keeps its faults out of {window.name}")
    applied = re.sub(r"(?i)\s+during\s+\S+$", "", text)
    if len(outline.phases) == 1:
        return Rule(text, applied)
    most = _rounded(max(BRISK_PER_S, *_rates(loaded)[window.name]))
    return Rule(text, applied, most, f"at loads of up to {format_number(most)}/s")


def _rates(loaded: LoadedPlan) -> dict[str, tuple[float, float]]:
    """At each phase's start and end. A trace has its mean."""
    schedule = loaded.traffic.schedule
    assert schedule
    pairs = zip(loaded.traffic.phases, schedule.segments, strict=True)
    return {phase.name: (segment.from_per_s, segment.to_per_s) for phase, segment in pairs}


def remarks_on(loaded: LoadedPlan) -> Iterator[str]:
    """What else of the plan trials leave out."""
    plan = loaded.plan
    if plan.faults:
        yield "The plan's own faults are not run. Their functions and exceptions are used."
    if plan.steady or plan.abort:
        yield "Trials leave out the plan's guard rails, `steady` and `abort`."
    if plan.load.trace:
        yield "Trials send the cases at level rates, and use only the trace's mean rate."
