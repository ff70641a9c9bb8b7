"""What a plan comes to in a trial at one steady rate, and what of it has no meaning there."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from stagestorm.engine.guard_rails import ABORT_EVERY_S
from stagestorm.errors import SetupError, suggest
from stagestorm.judge.expectations import Expectation, stated
from stagestorm.judge.grammar import OF_FALLBACKS, parse_clause
from stagestorm.judge.implied import MAX_SHARE, own_bounds
from stagestorm.judge.metrics import COUNT, SHARE
from stagestorm.judge.scope import OF_WRONG_ANSWERS, scope_of
from stagestorm.plan.loader import LoadedPlan
from stagestorm.plan.resolve import unfilled
from stagestorm.record.manifest import Outline, Window
from stagestorm.search.capacity.quota import CONFIRMING_S
from stagestorm.search.capacity.steps import Limits, Step
from stagestorm.search.ceiling import default_max
from stagestorm.units import format_s

SETTLE, TRIAL = "settle", "trial"

_START_PER_S, _MAX_PER_S = 5.0, 10_000.0
_SCOUT_SETTLE_S, _SETTLE_S = 0.5, 1.0
MIN_TRIAL_S = _SCOUT_SETTLE_S + ABORT_EVERY_S
"""An `abort` condition can end a trial at its first look after the settling."""

_TIED_TO_LOAD = "it is tied to the plan's own load; each trial must keep up with its own"
_FEW_ERRORS = "error_rate < 1%"
_FEW_FALLBACKS = "fallback_rate < 1%"
_IMPLIED_SHARES = {
    "error_rate": MAX_SHARE,
    "fallback_rate": MAX_SHARE,
    "degraded_rate": MAX_SHARE,
    "wrong_rate": 0.0,
}


@dataclass(frozen=True)
class LeftOut:
    text: str
    why: str


@dataclass(frozen=True)
class Terms:
    limits: Limits
    applied: list[str]
    """As people read them. `expect` is the same, as a trial's plan has them."""
    left_out: list[LeftOut]
    expect: list[str]
    abort: list[str]
    fault: dict[str, Any] | None
    load: dict[str, Any]
    warmup_s: float
    seed: int

    def changes(self, step: Step, number: int, cut_off: str | None) -> dict[str, Any]:
        """The plan of a trial. Each has its own seed, so that a repeat meets other arrivals."""
        rate = step.rate_per_s
        settle_s = round(max(_SCOUT_SETTLE_S if step.scout else _SETTLE_S, 2 / rate), 3)
        phases = [_phase(SETTLE, rate, settle_s, True), _phase(TRIAL, rate, step.duration_s, False)]
        if self.warmup_s:
            gently = min(rate, self.limits.start_per_s)
            phases.insert(0, _phase("warmup", gently, self.warmup_s, True))
        faults = []
        if self.fault:
            throughout = {"duration": f"{settle_s + step.duration_s:.3f}s"}
            faults.append({**throughout, **self.fault, "start": f"{self.warmup_s:.3f}s"})
        return {
            "seed": (self.seed + number) % 2**63,
            "load": {**self.load, "phases": phases},
            "faults": faults,
            "random_faults": None,
            "expect": self.expect,
            "steady": [],
            "abort": [*self.abort, *([cut_off] if cut_off else [])],
        }


def terms_of(
    loaded: LoadedPlan,
    fault_name: str | None,
    asked_per_s: float | None,
    hold_s: float = CONFIRMING_S,
) -> Terms:
    """`asked_per_s` is `--max`. Raises SetupError."""
    plan, outline = loaded.plan, loaded.outline
    if plan.load.locustfile:
        raise SetupError(
            "capacity sets the rate of requests, and a locustfile sets its own. "
            "Name the server under target.http, with its requests as cases."
        )
    most_per_s = asked_per_s or max_per_s(loaded)
    is_peak = not asked_per_s and most_per_s == default_max(loaded)
    fault = _chosen(outline, fault_name)
    applied, kept, left_out = [], [], list(_rest_of_plan(loaded, fault))
    for expectation in stated(outline):
        if why := _why_not(expectation, outline, fault):
            left_out.append(LeftOut(expectation.clause.text, why))
            continue
        kept.append(expectation)
        bare, text = _bare(expectation), expectation.clause.text
        applied.append(f"{bare} (from {text})" if expectation.clause.window else text)
    expect = list(dict.fromkeys(map(_bare, kept)))
    overall = {e.clause.metric.lower() for e in kept if not e.clause.qualifiers}
    if overall.isdisjoint(OF_WRONG_ANSWERS):
        applied.append("wrong == 0 (implied)")
    any_errors = fault and any(map(_bounds_goodput, kept))
    for metrics, text in (
        (("error_rate",), "error_rate <= 100%" if any_errors else _FEW_ERRORS),
        (OF_FALLBACKS, _FEW_FALLBACKS),
    ):
        if overall.isdisjoint(metrics):
            why = f"as the plan has no bound on it during {fault_name}" if fault else "implied"
            applied.append(f"{text} ({why})")
            # An implied bound ends where a fault starts, so a target that only failed would hold.
            expect += [text] if fault else []
    abort = []
    for text in plan.abort:
        if Expectation.of(parse_clause(text)).is_throughput:
            left_out.append(LeftOut(f"abort: {text}", _TIED_TO_LOAD))
        else:
            abort.append(text)
    applied += [*(f"abort: {text}" for text in abort), "no backlog grows"]
    every_s = next((f.every_s for f in plan.faults if f.name == fault_name), None)
    base_per_s, start_per_s = _base_and_start(loaded)
    workers = {"workers": plan.load.workers} if plan.load.workers else {}
    start_per_s = min(start_per_s, most_per_s)
    return Terms(
        Limits(start_per_s, most_per_s, base_per_s, 2 * (every_s or 0), hold_s, is_peak),
        applied,
        left_out,
        expect,
        abort,
        _untimed(loaded, fault.name) if fault else None,
        {"arrivals": plan.load.arrivals, **workers},
        round(outline.warmup_s, 3),
        plan.seed,
    )


def max_per_s(loaded: LoadedPlan) -> float:
    """The highest rate with no `--max`. Raises SetupError."""
    if loaded.draft.allowed_hosts and not loaded.traffic.schedule:
        raise SetupError(
            "With a host allowed, capacity stays within the plan's own peak rate, and load.users "
            "has none. Give the most that it may send, as in --max 20/s."
        )
    return min(_MAX_PER_S, default_max(loaded))


def _phase(name: str, rate_per_s: float, duration_s: float, warmup: bool) -> dict[str, Any]:
    rate = f"{rate_per_s:.9f}".rstrip("0").rstrip(".")
    return {"name": name, "rate": f"{rate}/s", "duration": f"{duration_s:.3f}s", "warmup": warmup}


def _chosen(outline: Outline, name: str | None) -> Window | None:
    faults = {fault.name: fault for fault in outline.faults}
    if name is not None and name not in faults:
        hint = suggest(name, faults) if faults else "It has no faults."
        raise SetupError(f"--fault: the plan has no fault '{name}'. {hint}")
    return faults[name] if name else None


def _untimed(loaded: LoadedPlan, name: str) -> dict[str, Any]:
    """One that flaps keeps its rhythm."""
    index = [fault.name for fault in loaded.plan.faults].index(name)
    data = unfilled(loaded.draft.document, ("faults", index))
    times = ("start", "until") if "every" in data else ("start", "duration")
    # Windows share their names, and the trial's phases have taken these.
    name = f"{name}-fault" if name in ("warmup", SETTLE, TRIAL) else name
    return {**{key: value for key, value in data.items() if key not in times}, "name": name}


def _base_and_start(loaded: LoadedPlan) -> tuple[float | None, float]:
    load, schedule = loaded.plan.load, loaded.traffic.schedule
    if load.trace and schedule:
        mean_per_s = float(f"{schedule.total / loaded.traffic.duration_s:.3g}")
        return mean_per_s, mean_per_s
    level = (p.rate.per_s(load.base_per_s) for p in load.phases if not (p.to or p.warmup))
    base_per_s = load.base_per_s or min(filter(None, level), default=None)
    return base_per_s, base_per_s or _START_PER_S


def _rest_of_plan(loaded: LoadedPlan, fault: Window | None) -> Iterator[LeftOut]:
    load = loaded.plan.load
    if load.trace:
        why = "trials have random arrivals, and no token counts; its mean rate is the base"
        yield LeftOut("load.trace", why)
    if load.users:
        yield LeftOut("load.users", "trials are open-loop, since users who wait hide an overload")
    for other in loaded.outline.faults:
        if other != fault:
            why = f"only {fault.name} is active" if fault else "name it with --fault"
            yield LeftOut(f"fault {other.name}", why)
    for text in loaded.plan.steady:
        yield LeftOut(f"steady: {text}", "a trial has no time before a fault")


def _why_not(expectation: Expectation, outline: Outline, fault: Window | None) -> str | None:
    clause = expectation.clause
    if clause.relation == "after" or expectation.metric.relation:
        return "it is about a change, and nothing starts or ends in a trial"
    if clause.window and (why := _elsewhere(outline.window(clause.window), outline, fault)):
        return why
    if expectation.is_throughput:
        return _TIED_TO_LOAD
    none_at_all = clause.holds(0, expectation.bound) and not clause.holds(1, expectation.bound)
    if expectation.metric.unit is COUNT and not none_at_all:
        return "a count depends on how many are sent; bound the share instead"
    if clause.metric.lower() == "memory_growth":
        return "it depends on the length of the run"
    if not fault and _is_an_exception(expectation, outline):
        return f"it is an exception for {clause.window}; the implied bound holds elsewhere"
    return None


def _elsewhere(window: Window, outline: Outline, fault: Window | None) -> str | None:
    if window.kind == "fault":
        return None if window == fault else f"{window.name} is not active"
    if window.end_s <= outline.warmup_s:
        return f"it is about the first {format_s(outline.warmup_s)}, which are warm-up"
    if fault:
        overlaps = fault.start_s < window.end_s and window.start_s < fault.end_s
        return None if overlaps else f"{fault.name} is not active in that phase"
    for other in outline.faults:
        if other.start_s <= window.start_s and window.end_s <= other.end_s:
            return f"that phase lies within {other.name}, which is not active"
    return None


def _is_an_exception(expectation: Expectation, outline: Outline) -> bool:
    """Whether it allows failures in one phase that the plan forbids in another, by saying nothing.

    Applied to a whole trial, it would lift the implied bound at every rate.
    """
    clause, metric = expectation.clause, expectation.clause.metric.lower()
    implied = _IMPLIED_SHARES.get(metric)
    if (
        implied is None
        or not clause.window
        or (clause.op[0] != ">" and expectation.bound <= implied)
    ):
        return False
    kin = next((names for names in (OF_WRONG_ANSWERS, OF_FALLBACKS) if metric in names), (metric,))
    own = [e.clause for e in own_bounds(stated(outline), *kin)]
    scopes = [scope_of(c, outline) for c in own if c.qualifiers in ({}, clause.qualifiers)]
    covered_s = outline.warmup_s
    for scope in sorted(scopes, key=lambda scope: scope.start_s):
        if scope.start_s <= covered_s:
            covered_s = max(covered_s, scope.end_s)
    return covered_s < outline.duration_s


def _bounds_goodput(expectation: Expectation) -> bool:
    clause = expectation.clause
    good = clause.metric.lower() in ("goodput", "ok_rate") and expectation.metric.unit is SHARE
    return good and clause.op.startswith(">") and not clause.qualifiers


def _bare(expectation: Expectation) -> str:
    """Without its window."""
    clause = expectation.clause
    return clause.text.rsplit(maxsplit=2)[0] if clause.window else clause.text
