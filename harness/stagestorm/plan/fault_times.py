"""Places a plan's faults on its timeline: `during`, `every`, and those drawn at random.

It rewrites the plan's data, so that what is saved says when each fault was to happen.
"""

import math
import random
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, get_args

from pydantic import ValidationError

from stagestorm.errors import KeyPath, Problem, suggest
from stagestorm.plan.document import Document
from stagestorm.plan.faults import Fault
from stagestorm.plan.faults.menu import RandomFaults
from stagestorm.plan.model import Plan
from stagestorm.plan.traffic import Traffic
from stagestorm.record.manifest import Window
from stagestorm.units import format_s, parse_duration_s

MAX_SPELLS = 10_000
_MIN_FLAP_S = 0.05
_MIN_STEADY_S = 0.4
_TIMES = ("start", "duration", "during", "every", "until")
_DEFAULT_DURATIONS = {
    get_args(model.model_fields["type"].annotation)[0]: model.default_duration
    for model in get_args(get_args(Fault)[0])
}


def window_of(fault: Fault) -> Window:
    spans = fault.spans
    start_s, end_s = spans[0][0], spans[-1][1]
    description = f"{fault.type} on {fault.aim}"
    if len(spans) > 1:
        description += f", {len(spans)} times for {format_s(fault.duration_s)}"
    duration_s, spells = round(end_s - start_s, 9), tuple(spans) if len(spans) > 1 else ()
    return Window(
        fault.name,
        "fault",
        start_s,
        duration_s,
        description,
        fault.type,
        fault.family,
        fault.aim,
        spells,
        inert=getattr(fault, "share", 1) == 0,
    )


def place_faults(document: Document, traffic: Traffic | None) -> list[Problem]:
    """`traffic` is None if the load is invalid, and then only some things can be checked."""
    problems = list(_draw(document, traffic)) if traffic else []
    faults = document.data.get("faults")
    for index, fault in enumerate(faults if isinstance(faults, list) else ()):
        if isinstance(fault, dict):
            with suppress(_Unreadable):
                found = _place(fault, traffic)
                problems += (Problem(text, ("faults", index, *key)) for key, text in found)
    return problems


def too_soon_for_steady(plan: Plan, traffic: Traffic) -> Iterator[Problem]:
    first_s = min((fault.start_s for fault in plan.faults), default=math.inf)
    if plan.steady and first_s < traffic.warmup_s + _MIN_STEADY_S:
        yield Problem(
            f"needs {format_s(_MIN_STEADY_S)} of load to judge, after any warm-up and before the "
            f"first fault, which starts at {format_s(first_s)}. Start that fault later.",
            ("steady",),
        )


class _Unreadable(Exception):
    """A time does not parse. The model reports that."""


def _seconds(fault: dict[str, Any], key: str) -> float:
    try:
        return parse_duration_s(fault[key])
    except ValueError:
        raise _Unreadable from None


def _written(seconds: float) -> str:
    return f"{seconds:.9f}".rstrip("0").rstrip(".") + "s"


def _place(fault: dict[str, Any], traffic: Traffic | None) -> Iterator[tuple[KeyPath, str]]:
    if "duration" not in fault and (default := _DEFAULT_DURATIONS.get(str(fault.get("type")))):
        fault["duration"] = default
    if problem := _ill_formed(fault):
        yield problem
    elif traffic and "during" in fault:
        yield from _in_phase(fault, traffic)
    elif traffic:
        yield from _within(fault, traffic.duration_s, "the load")


def _ill_formed(fault: dict[str, Any]) -> tuple[KeyPath, str] | None:
    if "during" in fault and (clash := sorted(fault.keys() & {"start", "until"})):
        return (clash[0],), "does not go with `during`, which takes it from the phase."
    if "during" not in fault and "start" not in fault:
        return (), "needs `start` and `duration`, or `during` and a phase."
    if "duration" not in fault and ("during" not in fault or "every" in fault):
        return (), "needs the key 'duration'."
    if "until" in fault and "every" not in fault:
        return ("until",), "ends a fault that repeats, so it needs `every`."
    if "every" in fault and _seconds(fault, "every") < _seconds(fault, "duration") + _MIN_FLAP_S:
        return ("every",), "must be at least 50ms longer than `duration`, to leave a gap."
    return None


def _in_phase(fault: dict[str, Any], traffic: Traffic) -> Iterator[tuple[KeyPath, str]]:
    phases = {phase.name: phase for phase in traffic.phases}
    if (phase := phases.get(name := str(fault["during"]))) is None:
        yield ("during",), f"unknown phase '{name}'. {suggest(name, phases)}"
        return
    del fault["during"]
    fault["start"] = _written(phase.start_s)
    fault.setdefault("duration", _written(phase.duration_s))
    yield from _within(fault, phase.end_s, f"phase {name}")


def _within(fault: dict[str, Any], limit_s: float, what: str) -> Iterator[tuple[KeyPath, str]]:
    start_s = _seconds(fault, "start")
    end_s = round(start_s + _seconds(fault, "duration"), 9)
    if "every" in fault:
        fault.setdefault("until", _written(limit_s))
    until_s = _seconds(fault, "until") if "until" in fault else end_s
    beyond = f"but {what} ends at {format_s(limit_s)}. Move the fault, or lengthen a phase."
    if start_s >= limit_s:
        yield ("start",), f"the fault starts at {format_s(start_s)}, {beyond}"
    elif end_s > limit_s:
        yield ("duration",), f"the fault ends at {format_s(end_s)}, {beyond}"
    elif until_s > limit_s:
        yield ("until",), f"the fault repeats until {format_s(until_s)}, {beyond}"
    elif until_s < end_s:
        yield ("until",), f"comes before the end of the first spell, at {format_s(end_s)}."
    elif "every" in fault and (until_s - start_s) / _seconds(fault, "every") > MAX_SPELLS:
        yield ("every",), f"makes more than the limit of {MAX_SPELLS:,} spells."


def _draw(document: Document, traffic: Traffic) -> Iterator[Problem]:
    """Replace `random_faults` by the faults that it comes to. They never overlap one another."""
    data, key = document.data, ("random_faults",)
    try:
        asked = RandomFaults.model_validate(data.get("random_faults"))
    except ValidationError:
        return
    phases = {phase.name: phase for phase in traffic.phases}
    if problem := _bad_menu(asked, phases, traffic.duration_s):
        yield Problem(problem[1], (*key, *problem[0]))
        return
    faults = data.setdefault("faults", [])
    if not isinstance(faults, list):
        return
    phase = phases.get(asked.during or "")
    start_s = traffic.warmup_s if asked.start_s is None else asked.start_s
    at_s = phase.start_s if phase else start_s
    until_s = phase.end_s if phase else asked.until_s or traffic.duration_s
    # Only `random()` is kept the same between Python's versions.
    draw, first = random.Random(str(data.get("seed", 0))).random, len(faults)
    order: list[int] = []
    while (
        at_s := round(at_s + (asked.every_s - asked.duration_s) * (0.5 + draw()), 2)
    ) + asked.duration_s <= until_s:
        order = order or sorted(range(len(asked.menu)), key=lambda _: draw())
        item = asked.menu[choice := order.pop()]
        document.origins["faults", len(faults)] = (*key, "menu", choice)
        name = f"{item.get('name', item.get('type'))}-{len(faults) - first + 1}"
        faults.append(
            {**item, "name": name, "start": _written(at_s), "duration": _written(asked.duration_s)}
        )
        at_s += asked.duration_s
    if len(faults) - first < len(asked.menu):
        yield Problem(
            f"there is time for {len(faults) - first} of the menu's {len(asked.menu)} faults. "
            "Shorten `every`, or lengthen the run.",
            key,
        )
    del data["random_faults"]


def _bad_menu(
    asked: RandomFaults, phases: dict[str, Window], run_s: float
) -> tuple[KeyPath, str] | None:
    if asked.during and asked.during not in phases:
        return ("during",), f"unknown phase '{asked.during}'. {suggest(asked.during, phases)}"
    if asked.during and (asked.start_s is not None or asked.until_s is not None):
        return ("during",), "does not go with `start` or `until`."
    if asked.every_s < asked.duration_s + _MIN_FLAP_S:
        return ("every",), "must be at least 50ms longer than `duration`, to leave a gap."
    if (asked.until_s or 0) > run_s:
        return ("until",), f"is after the load's end, at {format_s(run_s)}."
    if run_s / asked.every_s > MAX_SPELLS / 10:
        return ("every",), f"makes more than the limit of {MAX_SPELLS // 10:,} faults."
    for index, item in enumerate(asked.menu):
        if times := [name for name in _TIMES if name in item]:
            return ("menu", index, times[0]), "is drawn at random. Leave it out."
    return None
