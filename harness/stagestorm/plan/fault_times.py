"""Works out when each fault happens: from `during` and `every`, or at random.

The times are also written to the document, so that the saved plan states them.
"""

import math
import random
from collections.abc import Iterator
from typing import Any

from stagestorm.errors import Problem, unknown
from stagestorm.plan.document import Document
from stagestorm.plan.fault import Fault
from stagestorm.plan.fields import InvalidValue
from stagestorm.plan.model import Plan, RandomFaults
from stagestorm.plan.traffic import Traffic
from stagestorm.plan.validation import validate_fault
from stagestorm.record.manifest import Window
from stagestorm.units import format_s, parse_duration_s

MAX_INTERVALS = 10_000
_MAX_DRAWN = 1_000
_MIN_GAP_S = 0.05
_MIN_STEADY_S = 0.4
_TIMES = ("start", "duration", "during", "every", "until")
_NEEDS_A_GAP = "must be at least 50ms longer than `duration`, to leave a gap."


class _BadTime(Exception):
    def __init__(self, message: str, *key: str | int) -> None:
        self.message, self.key = message, key

    def problem(self, *at: str | int) -> Problem:
        return Problem(self.message, (*at, *self.key))


def place_faults(
    plan: Plan, traffic: Traffic | None, document: Document, problems: list[Problem]
) -> Plan:
    """The plan with its random faults drawn, and with every fault's `start` and `duration` set.

    It adds to `problems`. `traffic` is None if the load is invalid, and then fewer rules apply.
    """
    if traffic and (asked := plan.if_valid("random_faults")) and asked.is_valid:
        try:
            plan = _with_random_faults(plan, asked, traffic, document, problems)
        except _BadTime as error:
            problems.append(error.problem("random_faults"))
    if (faults := plan.if_valid("faults")) is None:
        return plan
    placed = list(faults)
    for index, fault in enumerate(faults):
        try:
            # A fault that is not a mapping has no keys, and has been reported as that.
            if fault.given:
                placed[index] = _placed(fault, traffic)
                _write_times(fault, placed[index], document.at(("faults", index)))
        except _BadTime as error:
            problems.append(error.problem("faults", index))
        except InvalidValue:
            continue
    return plan.model_copy(update={"faults": placed})


def too_soon_for_steady(plan: Plan, traffic: Traffic) -> Iterator[Problem]:
    first_s = min((fault.start_s for fault in plan.faults), default=math.inf)
    if plan.steady_state and first_s < traffic.warmup_s + _MIN_STEADY_S:
        yield Problem(
            f"needs {format_s(_MIN_STEADY_S)} of load to judge, after any warm-up and before the "
            f"first fault, which starts at {format_s(first_s)}. Start that fault later.",
            ("steady",),
        )


def _placed(fault: Fault, traffic: Traffic | None) -> Fault:
    if "duration" not in fault.given and fault.default_duration:
        fault = fault.model_copy(update={"duration_s": parse_duration_s(fault.default_duration)})
    _check_keys(fault)
    if traffic is None:
        return fault
    times: dict[str, Any] = {}
    limit_s, what = traffic.duration_s, "the load"
    if fault.during is not None:
        phase = _phase_named(fault.during, traffic)
        limit_s, what = phase.end_s, f"phase {phase.name}"
        times = {"during": None, "start_s": round(phase.start_s, 9)}
        times["duration_s"] = fault.duration_s or round(phase.duration_s, 9)
    if fault.every_s and not fault.until_s:
        times["until_s"] = round(limit_s, 9)
    fault = fault.model_copy(update=times)
    _check_limit(fault, limit_s, what)
    return fault


def _write_times(fault: Fault, placed: Fault, data: dict[str, Any]) -> None:
    if fault.during and not placed.during:
        del data["during"]
    for key in ("start", "duration", "until"):
        if key in placed.given and data.get(key) is None:
            data[key] = _written(getattr(placed, f"{key}_s"))


def _written(seconds: float) -> str:
    return f"{seconds:.9f}".rstrip("0").rstrip(".") + "s"


def _phase_named(name: str, traffic: Traffic) -> Window:
    phases = {phase.name: phase for phase in traffic.phases}
    if name not in phases:
        raise _BadTime(unknown("phase", name, phases), "during")
    return phases[name]


def _check_keys(fault: Fault) -> None:
    given = fault.given_not_null
    if "during" in given and (clash := sorted(given & {"start", "until"})):
        raise _BadTime("does not go with `during`, which takes it from the phase.", clash[0])
    if not given & {"during", "start"}:
        raise _BadTime("needs `start` and `duration`, or `during` and a phase.")
    if "duration" not in given and ("during" not in given or "every" in given):
        raise _BadTime("needs the key 'duration'.")
    if "until" in given and "every" not in given:
        raise _BadTime("ends a fault that repeats, so it needs `every`.", "until")
    if fault.every_s and fault.every_s < fault.duration_s + _MIN_GAP_S:
        raise _BadTime(_NEEDS_A_GAP, "every")


def _check_limit(fault: Fault, limit_s: float, what: str) -> None:
    start_s = fault.start_s
    end_s = round(start_s + fault.duration_s, 9)
    until_s = fault.until_s or end_s
    beyond = f"but {what} ends at {format_s(limit_s)}. Move the fault, or lengthen a phase."
    if start_s >= limit_s:
        raise _BadTime(f"the fault starts at {format_s(start_s)}, {beyond}", "start")
    if end_s > limit_s:
        raise _BadTime(f"the fault ends at {format_s(end_s)}, {beyond}", "duration")
    if until_s > limit_s:
        raise _BadTime(f"the fault repeats until {format_s(until_s)}, {beyond}", "until")
    if until_s < end_s:
        raise _BadTime(f"comes before the first interval ends, at {format_s(end_s)}.", "until")
    if fault.every_s and (until_s - start_s) / fault.every_s > MAX_INTERVALS:
        raise _BadTime(f"makes more than the limit of {MAX_INTERVALS:,} intervals.", "every")


def _with_random_faults(
    plan: Plan, asked: RandomFaults, traffic: Traffic, document: Document, problems: list[Problem]
) -> Plan:
    """Replaces `random_faults` by the faults that are drawn, in the plan and in the document."""
    draws = _draw(asked, traffic, plan.if_valid("seed") or 0)
    if plan.if_valid("faults") is None:
        return plan
    faults = list(plan.faults)
    del document.data["random_faults"]
    for number, (choice, start_s) in enumerate(draws, 1):
        item = asked.menu[choice]
        name = f"{item.get('name', item.get('type'))}-{number}"
        times = {"start": _written(start_s), "duration": _written(asked.duration_s)}
        document.origins["faults", len(faults)] = ("random_faults", "menu", choice)
        document.data.setdefault("faults", []).append({**item, "name": name, **times})
        fault, found = validate_fault(document, len(faults))
        faults.append(fault)
        problems += found
    if len(draws) < len(asked.menu):
        message = (
            f"there is time for {len(draws)} of the menu's {len(asked.menu)} faults. "
            "Shorten `every`, or lengthen the run."
        )
        problems.append(Problem(message, ("random_faults",)))
    return plan.model_copy(update={"faults": faults, "random_faults": None})


def _draw(asked: RandomFaults, traffic: Traffic, seed: int) -> list[tuple[int, float]]:
    """The index in the menu and the start of each fault. They never overlap."""
    phase = _phase_named(asked.during, traffic) if asked.during else None
    _check_menu(asked, traffic.duration_s)
    start_s = traffic.warmup_s if asked.start_s is None else asked.start_s
    at_s = phase.start_s if phase else start_s
    until_s = phase.end_s if phase else asked.until_s or traffic.duration_s
    # Only `random()` is kept the same between Python's versions.
    draw = random.Random(str(seed)).random
    draws: list[tuple[int, float]] = []
    order: list[int] = []
    while True:
        at_s = round(at_s + (asked.every_s - asked.duration_s) * (0.5 + draw()), 2)
        if at_s + asked.duration_s > until_s:
            return draws
        order = order or sorted(range(len(asked.menu)), key=lambda _: draw())
        draws.append((order.pop(), at_s))
        at_s += asked.duration_s


def _check_menu(asked: RandomFaults, run_s: float) -> None:
    if asked.during and (asked.start_s is not None or asked.until_s is not None):
        raise _BadTime("does not go with `start` or `until`.", "during")
    if asked.every_s < asked.duration_s + _MIN_GAP_S:
        raise _BadTime(_NEEDS_A_GAP, "every")
    if (asked.until_s or 0) > run_s:
        raise _BadTime(f"is after the load's end, at {format_s(run_s)}.", "until")
    if run_s / asked.every_s > _MAX_DRAWN:
        raise _BadTime(f"makes more than the limit of {_MAX_DRAWN:,} faults.", "every")
    for index, item in enumerate(asked.menu):
        if times := [name for name in _TIMES if name in item]:
            raise _BadTime("is drawn at random. Leave it out.", "menu", index, times[0])
